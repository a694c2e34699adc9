"""The `Database` for a file. One thread writes and another reads, so that no event loop waits on the disk."""

import asyncio
import contextlib
import functools
import os
import sqlite3
import threading
import weakref
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from waypost.errors import ValidationError, WorkflowStoreError
from waypost.stores.commit import Commit
from waypost.stores.database import BATCH_BYTES, Database, Operation
from waypost.stores.replies import CommitReplies, Reply
from waypost.stores.sqlite import backup, scrubbing
from waypost.stores.sqlite.connection import Request
from waypost.stores.sqlite.file import StoreFile
from waypost.stores.sqlite.forks import ForkAware
from waypost.stores.sqlite.session import Session
from waypost.stores.sqlite.session_thread import SessionThread
from waypost.threads import in_thread

T = TypeVar("T")

_WATCH_SECONDS = 0.02


class SQLiteDatabase(Database):
    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        super().__init__()
        name = os.fspath(path)
        if not name.strip() or name == ":memory:" or "\0" in name:
            raise ValidationError(
                f"{name!r} is no path for a SQLite store. For one in memory, use open_store('memory://')."
            )
        self._file = StoreFile(Path(name).expanduser().resolve(), create=create)
        self.label = self.identity = str(self._file.path)
        self._threads = _Threads(self._file)
        self._commit_replies = CommitReplies()
        weakref.finalize(self, self._threads.stop).atexit = False

    def read(self, operation: Operation[T]) -> Awaitable[T]:
        return self._threads.submit(Request(self.admitted(operation, writes=False)), None)

    def write(self, operation: Operation[T]) -> Awaitable[T]:
        return self._threads.submit(Request(self.admitted(operation, writes=True)), self.owner_id)

    def commit(self, namespace: str, commit: Commit) -> Awaitable[None]:
        send = functools.partial(self._threads.send, Request.to_commit(self, namespace, commit), self.owner_id)
        return self._commit_replies.await_one(commit.run_id, send)

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        return self._threads.watch(wake)

    async def make_room(self) -> int:
        await asyncio.sleep(scrubbing.TURN_SECONDS)
        return await in_thread(self._make_room)

    def _make_room(self) -> int:
        with contextlib.suppress(sqlite3.Error, OSError):  # The batch itself will report what is wrong.
            if scrubbing.room_beside(self._file.path) < BATCH_BYTES:
                with contextlib.closing(Session(self._file, self.owner_id)) as session:
                    session.empty_log()
                    scrubbing.shrink(session)
            return scrubbing.room_beside(self._file.path)
        return 1

    async def reclaim(self) -> None:
        await in_thread(self._reclaim)

    def _reclaim(self) -> None:
        try:
            with contextlib.closing(Session(self._file, self.owner_id)) as session:
                scrubbing.scrub(session)
        except (sqlite3.Error, OSError) as error:
            raise WorkflowStoreError(
                f"The data is deleted, but its bytes are still in {self.label}: {error}. The next deletion erases them."
            ) from error

    async def back_up(self, target: Path) -> None:
        await in_thread(backup.back_up, self._file, target)

    async def check(self) -> list[str]:
        return await in_thread(self._check)

    def _check(self) -> list[str]:
        """On a session of its own, so that this process's other reads need not wait for it."""
        try:
            with contextlib.closing(Session(self._file)) as session, session.transaction() as connection:
                return [row[0] for row in connection.raw.execute("PRAGMA integrity_check") if row[0] != "ok"]
        except (sqlite3.Error, OSError) as error:
            return [str(error)]

    async def close(self) -> None:
        with self._threads.mutex:
            stopping = self._threads.stop()
        for thread in stopping:
            await in_thread(thread.join)


class _Threads(ForkAware):
    """A database's threads, each started when it is first needed."""

    def __init__(self, file: StoreFile) -> None:
        self._file = file
        self._by_owner: dict[str | None, SessionThread] = {}  # The one that reads has no owner id.
        self._watches: list[tuple[threading.Thread, threading.Event]] = []
        super().__init__()

    def submit(self, request: Request, owner_id: str | None) -> Reply:
        self.send(request, owner_id, reply := asyncio.get_running_loop().create_future())
        return reply

    def send(self, request: Request, owner_id: str | None, reply: Reply) -> None:
        with self.mutex:
            if owner_id not in self._by_owner:
                self._by_owner[owner_id] = SessionThread(self._file, owner_id)
            self._by_owner[owner_id].submit(request, reply)

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        stopped = threading.Event()
        thread = threading.Thread(target=_watch, args=(self._file, wake, stopped), name="waypost-watch", daemon=True)
        thread.start()
        with self.mutex:
            self._watches = [each for each in self._watches if each[0].is_alive()] + [(thread, stopped)]
        return stopped.set

    def stop(self) -> list[threading.Thread]:
        """Return those to wait for. It takes no lock, since the garbage collector may call it on any thread."""
        stopping, self._by_owner = self._by_owner, {}
        # A watch is stopped by its listener, but may not have closed its session yet.
        watches = [thread for thread, stopped in self._watches if stopped.is_set()]
        return [each.stop() for each in stopping.values()] + watches

    def in_child(self) -> None:
        self._by_owner, self._watches = {}, []


def _watch(file: StoreFile, wake: Callable[[], None], stopped: threading.Event) -> None:
    """SQLite sends no notice, but asking whether anyone has committed is nearly free."""
    seen = None
    with contextlib.closing(Session(file)) as session:
        while not stopped.wait(_WATCH_SECONDS):
            try:
                with session.transaction() as connection:
                    # The number counts from when the connection was opened.
                    version = connection, connection.raw.execute("PRAGMA data_version").fetchall()
            except (sqlite3.Error, OSError, WorkflowStoreError):
                stopped.wait(1)  # The listener's own next query will meet and report whatever is wrong.
                continue
            if version != seen:
                seen = version
                wake()
