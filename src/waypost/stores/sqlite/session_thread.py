"""A thread with a session. Whatever has queued while it was busy shares its next transaction."""

import asyncio
import contextlib
import queue
import sqlite3
import threading
from typing import Any

from waypost.errors import WorkflowStoreError
from waypost.stores.sqlite.commits import MAX_GROUP
from waypost.stores.sqlite.connection import Outcome, Request
from waypost.stores.sqlite.file import StoreFile
from waypost.stores.sqlite.session import Session
from waypost.threads import call_soon, settle


class SessionThread:
    def __init__(self, file: StoreFile, owner_id: str | None) -> None:
        self._file = file
        self._owner_id = owner_id
        self._waiting: queue.SimpleQueue[tuple[Request, asyncio.Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="waypost-sqlite", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> "asyncio.Future[Any]":
        future = asyncio.get_running_loop().create_future()
        self._waiting.put((request, future))
        return future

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
            outcomes = self._transact(session, [request for request, _ in batch])
            by_loop: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Any], Outcome]]] = {}
            for (_, future), outcome in zip(batch, outcomes, strict=True):
                by_loop.setdefault(future.get_loop(), []).append((future, outcome))
            for loop, settled in by_loop.items():
                call_soon(loop, _deliver, settled)
        return len(batch) == len(taken)

    def _transact(self, session: Session, requests: list[Request]) -> list[Outcome]:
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


def _deliver(settled: "list[tuple[asyncio.Future[Any], Outcome]]") -> None:
    for future, (result, error) in settled:
        settle(future, result, error)
