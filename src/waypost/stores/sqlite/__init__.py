"""The SQLite store. One thread writes and another reads, so that no event loop waits on the disk."""

import asyncio
import contextlib
import os
import queue
import sqlite3
import threading
import weakref
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from waypost.errors import ValidationError, WorkflowStoreError
from waypost.stores.database import Database, Operation, Row
from waypost.stores.journal import Commit, write_commit
from waypost.stores.leases import SqlLeaseManager
from waypost.stores.sqlite import commits
from waypost.stores.sqlite.connection import Connection, Outcome
from waypost.stores.sqlite.file import StoreFile
from waypost.stores.store import Store
from waypost.threads import call_soon, in_thread, settle

T = TypeVar("T")

_WATCH_SECONDS = 0.02


class _Request(NamedTuple):
    operation: Operation[Any]
    guarded: bool
    row: Row | None  # Of a common commit.
    future: "asyncio.Future[Any]"


def _described(file: StoreFile, error: Exception) -> Exception:
    if not isinstance(error, sqlite3.Error | OSError):
        return error
    described = WorkflowStoreError(
        f"The store {file.path} failed: {error}. Nothing was saved; once that is mended, its runs can continue."
    )
    described.__cause__ = error
    return described


class _Lane:
    """A thread with a connection. Whatever has queued while it was busy shares its next transaction."""

    def __init__(self, file: StoreFile, owner_id: str | None) -> None:
        self.pid = os.getpid()
        self.requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._file = file
        self._owner_id = owner_id  # Only the lane that writes has one.
        self._connection: Connection | None = None
        self.thread = threading.Thread(target=self._serve, name="waypost-sqlite", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        while self._serve_batch():
            pass
        self._disconnect()

    def _serve_batch(self) -> bool:
        waiting = [self.requests.get()]
        while not self.requests.empty() and len(waiting) < commits.MAX_GROUP:
            waiting.append(self.requests.get())
        if batch := [request for request in waiting if request]:
            by_loop: dict[asyncio.AbstractEventLoop, list[tuple[_Request, Outcome]]] = {}
            for request, outcome in zip(batch, self._transact(batch), strict=True):
                by_loop.setdefault(request.future.get_loop(), []).append((request, outcome))
            for loop, outcomes in by_loop.items():
                call_soon(loop, _deliver, outcomes)
        return len(batch) == len(waiting)

    def _transact(self, batch: list[_Request]) -> list[Outcome]:
        try:
            if self._connection is None:
                self._connection = self._file.connect()
                if self._owner_id:
                    self._file.show_alive(self._owner_id)
                    commits.prepare(self._connection.raw)
            rows = [request.row for request in batch if request.row]
            if len(rows) == len(batch) and commits.write_group(self._connection.raw, rows):
                return [(None, None)] * len(batch)
            return self._connection.transact([request[:2] for request in batch], write=self._owner_id is not None)
        except Exception as error:
            self._disconnect()  # A connection that opened the file read-only would stay so.
            if len(batch) > 1 and getattr(error, "sqlite_errorname", "") != "SQLITE_BUSY":
                return [outcome for request in batch for outcome in self._transact([request])]
            return [(None, _described(self._file, error)) for _ in batch]

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(sqlite3.Error):
                connection.raw.close()


def _deliver(outcomes: list[tuple[_Request, Outcome]]) -> None:
    for request, (result, error) in outcomes:
        settle(request.future, result, error)


def _stop(lanes: dict[bool, _Lane]) -> list[_Lane]:
    stopped = [lanes.pop(write) for write in list(lanes)]
    for lane in stopped:
        lane.requests.put(None)
    return stopped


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
        self._lanes: dict[bool, _Lane] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _stop, self._lanes).atexit = False

    def _submit(
        self, operation: Operation[T], *, write: bool, guarded: bool = False, row: Row | None = None
    ) -> "asyncio.Future[T]":
        future = asyncio.get_running_loop().create_future()
        with self._lock:
            lane = self._lanes.get(write)
            if lane is None or lane.pid != os.getpid():
                lane = self._lanes[write] = _Lane(self._file, self.owner_id if write else None)
            lane.requests.put(_Request(operation, guarded, row, future))
        return future

    def read(self, operation: Operation[T]) -> Awaitable[T]:
        return self._submit(operation, write=False)

    def write(self, operation: Operation[T]) -> Awaitable[T]:
        return self._submit(operation, write=True)

    def commit(self, namespace: str, commit: Commit) -> Awaitable[None]:
        row = commit.as_row(namespace) if commit.is_common else None
        return self._submit(lambda tx: write_commit(tx, namespace, commit), write=True, guarded=True, row=row)

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        stopped = threading.Event()
        threading.Thread(target=_watch, args=(self._file, wake, stopped), name="waypost-watch", daemon=True).start()
        return stopped.set

    async def reclaim(self) -> None:
        def reclaim() -> None:
            try:
                with contextlib.closing(self._file.connect().raw) as raw:
                    raw.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")
            except sqlite3.Error as error:
                raise WorkflowStoreError(f"The data is deleted, but {self.label} kept its space: {error}.") from error

        await in_thread(reclaim)

    async def close(self) -> None:
        with self._lock:
            lanes = _stop(self._lanes)
        for lane in lanes:
            await in_thread(lane.thread.join)


def _watch(file: StoreFile, wake: Callable[[], None], stopped: threading.Event) -> None:
    """SQLite sends no notice, but asking whether anyone has committed is nearly free."""
    while not stopped.is_set():
        # The listener's own next query will meet and report whatever is wrong.
        with (
            contextlib.suppress(sqlite3.Error, OSError, WorkflowStoreError),
            contextlib.closing(file.connect().raw) as raw,
        ):
            seen = None
            while not stopped.wait(_WATCH_SECONDS):
                if (version := raw.execute("PRAGMA data_version").fetchone()) != seen:
                    seen = version
                    wake()
        stopped.wait(1)


class SQLiteWorkflowCheckpointStore(Store):
    def __init__(self, path: str | os.PathLike[str], *, namespace: str = "default") -> None:
        super().__init__(SQLiteDatabase(path), namespace)


class SQLiteWorkflowLeaseManager(SqlLeaseManager):
    def __init__(self, path: str | os.PathLike[str], *, namespace: str = "default") -> None:
        super().__init__(SQLiteDatabase(path), namespace)


create_sqlite_workflow_checkpoint_store = SQLiteWorkflowCheckpointStore
create_sqlite_workflow_lease_manager = SQLiteWorkflowLeaseManager
