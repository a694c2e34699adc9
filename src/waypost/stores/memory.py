"""The in-memory store: SQLite without a file, on the same path as a store that has one."""

import sqlite3
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from waypost.errors import WorkflowStoreError
from waypost.stores.commit import Commit
from waypost.stores.database import Database, Operation
from waypost.stores.leases import SqlLeaseManager
from waypost.stores.sealing.keys import GivenKeys
from waypost.stores.sqlite import schema
from waypost.stores.sqlite.connection import Connection, Request
from waypost.stores.sqlite.forks import ForkAware
from waypost.stores.store import Store

T = TypeVar("T")


class MemoryDatabase(Database, ForkAware):
    label = "memory://"

    def __init__(self) -> None:
        Database.__init__(self)
        self.identity = object()
        self._listeners: list[Callable[[], None]] = []
        raw = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._connection = Connection(raw, lambda owner_id: False)
        weakref.finalize(self, raw.close).atexit = False
        ForkAware.__init__(self)
        with self.mutex:
            schema.create(self._connection)
            self._connection.prepare_to_write()

    async def _transact(self, request: Request, *, write: bool, wakes: bool = False) -> Any:
        connection = self._connection
        with self.mutex:
            try:
                [(result, error)] = connection.write([request]) if write else connection.read([request])
            except sqlite3.Error as failure:
                raise WorkflowStoreError(f"The store {self.label} failed: {failure}.") from failure
            notified, connection.notified = connection.notified, False
        if error:
            raise error
        for wake in self._listeners.copy() if notified or wakes else ():
            wake()
        return result

    def read(self, operation: Operation[T]) -> Awaitable[T]:
        return self._transact(Request(self.admitted(operation, writes=False)), write=False)

    def write(self, operation: Operation[T]) -> Awaitable[T]:
        return self._transact(Request(self.admitted(operation, writes=True)), write=True)

    def commit(self, namespace: str, commit: Commit) -> Awaitable[None]:
        return self._transact(Request.to_commit(self, namespace, commit), write=True, wakes=commit.wakes)

    def listen(self, wake: Callable[[], None]) -> Callable[[], None]:
        self._listeners.append(wake)
        return lambda: self._listeners.remove(wake)

    async def reclaim(self) -> None:
        with self.mutex:
            self._connection.raw.execute("VACUUM")

    async def close(self) -> None:
        """Its runs last as long as the object does."""


class InMemoryWorkflowCheckpointStore(Store):
    def __init__(self, *, key: GivenKeys = None) -> None:
        super().__init__(MemoryDatabase(), key=key)


class InMemoryWorkflowLeaseManager(SqlLeaseManager):
    def __init__(self) -> None:
        super().__init__(MemoryDatabase())


create_in_memory_workflow_checkpoint_store = InMemoryWorkflowCheckpointStore
create_in_memory_workflow_lease_manager = InMemoryWorkflowLeaseManager
