"""The in-memory store: SQLite without a file, so that it cannot behave otherwise than the real one."""

import sqlite3
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

from waypost.errors import WorkflowStoreError
from waypost.stores.database import Database, Operation
from waypost.stores.journal import Commit, write_commit
from waypost.stores.leases import SqlLeaseManager
from waypost.stores.sqlite.connection import Connection
from waypost.stores.store import Store

T = TypeVar("T")


class MemoryDatabase(Database):
    label = "memory://"

    def __init__(self) -> None:
        super().__init__()
        self.identity = object()
        self._lock = threading.Lock()
        self._listeners: list[Callable[[], None]] = []
        raw = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._connection = Connection(raw, lambda owner_id: False)
        self._connection.create_tables()
        weakref.finalize(self, raw.close).atexit = False

    async def _transact(self, operation: Operation[T], *, write: bool) -> T:
        with self._lock:
            try:
                [(result, error)] = self._connection.transact([(operation, False)], write=write)
            except sqlite3.Error as failure:
                raise WorkflowStoreError(f"The store {self.label} failed: {failure}.") from failure
            notified, self._connection.notified = self._connection.notified, False
        if error:
            raise error
        for wake in self._listeners.copy() if notified else ():
            wake()
        return result  # type: ignore[no-any-return]

    def read(self, operation: Operation[T]) -> Awaitable[T]:
        return self._transact(operation, write=False)

    def write(self, operation: Operation[T]) -> Awaitable[T]:
        return self._transact(operation, write=True)

    def commit(self, namespace: str, commit: Commit) -> Awaitable[None]:
        return self.write(lambda tx: write_commit(tx, namespace, commit))

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        self._listeners.append(wake)
        return lambda: self._listeners.remove(wake)

    async def reclaim(self) -> None:
        with self._lock:
            self._connection.raw.execute("VACUUM")

    async def close(self) -> None:
        """Its runs last as long as the object does."""


class InMemoryWorkflowCheckpointStore(Store):
    def __init__(self) -> None:
        super().__init__(MemoryDatabase())


class InMemoryWorkflowLeaseManager(SqlLeaseManager):
    def __init__(self) -> None:
        super().__init__(MemoryDatabase())


create_in_memory_workflow_checkpoint_store = InMemoryWorkflowCheckpointStore
create_in_memory_workflow_lease_manager = InMemoryWorkflowLeaseManager
