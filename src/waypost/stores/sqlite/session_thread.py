"""A thread with a session. Whatever has queued while it was busy shares its next transaction."""

import contextlib
import queue
import sqlite3
import threading
from collections.abc import Sequence

from waypost.errors import WorkflowStoreError
from waypost.stores.replies import Outcome, Reply, deliver
from waypost.stores.sqlite.commits import MAX_GROUP
from waypost.stores.sqlite.connection import Request
from waypost.stores.sqlite.file import StoreFile
from waypost.stores.sqlite.session import Session


class SessionThread:
    def __init__(self, file: StoreFile, owner_id: str | None) -> None:
        self._file = file
        self._owner_id = owner_id
        self._waiting: queue.SimpleQueue[tuple[Request, Reply] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="waypost-sqlite", daemon=True)
        self._thread.start()

    def submit(self, request: Request, reply: Reply) -> None:
        self._waiting.put((request, reply))

    def stop(self) -> threading.Thread:
        """The thread ends once it has served what is waiting."""
        self._waiting.put(None)
        return self._thread

    def _serve(self) -> None:
        with contextlib.closing(Session(self._file, self._owner_id)) as session:
            while self._serve_batch(session):
                pass

    def _serve_batch(self, session: Session) -> bool:
        """Return whether to go on."""
        taken = [self._waiting.get()]
        while not self._waiting.empty() and len(taken) < MAX_GROUP:
            taken.append(self._waiting.get())
        if batch := [each for each in taken if each]:
            requests, replies = zip(*batch, strict=True)
            deliver(zip(replies, self._transact(session, requests), strict=True))
        return len(batch) == len(taken)

    def _transact(self, session: Session, requests: Sequence[Request]) -> list[Outcome]:
        try:
            with session.transaction() as connection:
                return connection.write(requests) if self._owner_id else connection.read(requests)
        except Exception as error:
            timed_out = isinstance(error, TimeoutError) or getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY"
            if len(requests) > 1 and not timed_out:  # One of them may be to blame, so each is tried alone.
                return [outcome for request in requests for outcome in self._transact(session, [request])]
            return [(None, self._described(error)) for _ in requests]

    def _described(self, error: Exception) -> Exception:
        if not isinstance(error, sqlite3.Error | OSError):
            return error
        advice = "Nothing was saved; once that is mended, its runs can continue."
        if getattr(error, "sqlite_errorname", "") == "SQLITE_FULL":
            advice += " Pruning needs a little room too: if it fails, first free 5 MB on that disk."
        described = WorkflowStoreError(f"The store {self._file.path} failed: {error}. {advice}")
        described.__cause__ = error
        return described
