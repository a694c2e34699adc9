"""A store as this process uses it: its journal, the leases that it keeps alive, and a watch on their runs."""

import asyncio
import contextlib
import contextvars
import logging
import os
import secrets
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from waypost.errors import ValidationError
from waypost.runtime.limiter import Limiter
from waypost.stores.foreign import ForeignJournal
from waypost.stores.leases import SqlLeaseManager, new_token
from waypost.stores.memory import InMemoryWorkflowLeaseManager
from waypost.stores.protocols import WorkflowCheckpointStore, WorkflowExecutionLease, WorkflowLeaseManager
from waypost.stores.runs import Journal
from waypost.stores.store import Store
from waypost.threads import background_loop, call_soon

logger = logging.getLogger("waypost")

_TICK_SECONDS = 0.1
_FOREIGN_TICK_SECONDS = 0.5  # Each look at a user's store loads a whole checkpoint.


@dataclass(slots=True, eq=False)
class Holding:
    lease: WorkflowExecutionLease
    ttl_ms: int
    heartbeat_ms: int
    loop: asyncio.AbstractEventLoop
    sequence: Callable[[], int]  # How far the owner knows the run.
    on_change: Callable[[], None]
    on_loss: Callable[[], None]
    renewed_at: float = 0


class _Rounds:
    """Calls `visit` with all holdings, again and again while there are any. No step can block the background."""

    def __init__(self, visit: Callable[[list[Holding]], Awaitable[None]], tick: float, *, background: bool) -> None:
        self._visit = visit
        self._tick = tick
        self._background = background
        self._lock = threading.Lock()
        self._groups: dict[asyncio.AbstractEventLoop, set[Holding]] = {}
        self._tasks: dict[asyncio.AbstractEventLoop, asyncio.Task[None]] = {}

    def _loop_for(self, holding: Holding) -> asyncio.AbstractEventLoop:
        return background_loop() if self._background else holding.loop

    def add(self, holding: Holding) -> None:
        loop = self._loop_for(holding)
        with self._lock:
            if loop not in self._groups:
                self._groups[loop] = set()
                loop.call_soon_threadsafe(self._start, loop, self._groups[loop], context=contextvars.Context())
            self._groups[loop].add(holding)

    def remove(self, holding: Holding) -> None:
        loop = self._loop_for(holding)
        with self._lock:
            group = self._groups.get(loop, set())
            group.discard(holding)
            if not group and not self._background:  # The caller's loop may be about to close.
                self._groups.pop(loop, None)
                if task := self._tasks.pop(loop, None):
                    task.cancel()

    def _start(self, loop: asyncio.AbstractEventLoop, group: set[Holding]) -> None:
        if self._groups.get(loop) is group:
            self._tasks[loop] = loop.create_task(self._go_round(loop, group))

    async def _go_round(self, loop: asyncio.AbstractEventLoop, group: set[Holding]) -> None:
        failing = False
        while True:
            await asyncio.sleep(min([self._tick, *(holding.heartbeat_ms / 2000 for holding in group.copy())]))
            with self._lock:
                if not group:
                    del self._groups[loop], self._tasks[loop]
                    return
                holdings = list(group)
            try:
                await self._visit(holdings)
                failing = False
            except Exception as error:
                if not failing:  # Fencing keeps the runs safe meanwhile.
                    logger.warning("The store cannot be reached to keep leases, and is being tried again: %s", error)
                failing = True


class Storage:
    """A store's journal and the leases that go with it."""

    _all: ClassVar["weakref.WeakValueDictionary[tuple[int, int, int], Storage]"] = weakref.WeakValueDictionary()
    _making = threading.Lock()

    @classmethod
    def of(cls, store: WorkflowCheckpointStore, manager: WorkflowLeaseManager | None) -> "Storage":
        key = os.getpid(), id(store), id(manager)  # It holds both, so their ids stay theirs.
        with cls._making:
            storage = cls._all.get(key) or cls._all.setdefault(key, cls(store, manager))
        return storage

    def __init__(self, store: WorkflowCheckpointStore, manager: WorkflowLeaseManager | None) -> None:
        self.store = store
        self._given = manager
        self.journal: Journal = store.journal if isinstance(store, Store) else ForeignJournal(store)
        # Whether the store itself checks the lease, in each commit's transaction.
        self.fenced = isinstance(store, Store) and (manager is None or _same_tables(store, manager))
        self.manager: WorkflowLeaseManager
        if isinstance(store, Store) and self.fenced:
            self.manager = store.leases
        else:
            self.manager = InMemoryWorkflowLeaseManager() if manager is None else manager
        database = self.manager.database if isinstance(self.manager, SqlLeaseManager) else None
        self.owner_id = database.owner_id if database else f"waypost-{os.getpid()}-{secrets.token_hex(6)}"
        self._renewals = _Rounds(self._renew, _TICK_SECONDS, background=database is not None and database.any_loop)
        if isinstance(store, Store):
            self._watch = _Rounds(self._look, _TICK_SECONDS, background=store.database.any_loop)
        else:
            self._watch = _Rounds(self._look, _FOREIGN_TICK_SECONDS, background=False)
        self._limiters: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Limiter] = weakref.WeakKeyDictionary()
        self._unreleased: dict[str, WorkflowExecutionLease] = {}

    def limiter(self, loop: asyncio.AbstractEventLoop) -> Limiter:
        if not (isinstance(self.store, Store) and self.fenced):
            raise ValidationError("A limit needs a built-in store with its own leases, to count in.")
        return self._limiters.get(loop) or self._limiters.setdefault(loop, Limiter(self.store, loop))

    async def acquire(self, run_id: str, ttl_ms: int) -> WorkflowExecutionLease | None:
        if lease := self._unreleased.pop(run_id, None):
            await self.release(lease)
        return await self.manager.acquire(run_id, owner_id=self.owner_id, ttl_ms=ttl_ms)

    async def first_lease(self, run_id: str, ttl_ms: int) -> WorkflowExecutionLease:
        """Where the store fences, the commit that creates the run takes this lease."""
        if self.fenced:
            return WorkflowExecutionLease(run_id, self.owner_id, new_token(), 1, 0, 0, ttl_ms)
        if lease := await self.acquire(run_id, ttl_ms):
            return lease
        raise ValidationError(f"The lease manager refused the lease of the new run {run_id}, which nobody can hold.")

    async def holds(self, lease: WorkflowExecutionLease) -> bool:
        """For a lease manager apart from the store, which has to be asked before each commit."""
        return self._given is None or await self.manager.validate(
            lease.run_id, token=lease.token, fencing_token=lease.fencing_token
        )

    async def release(self, lease: WorkflowExecutionLease) -> None:
        """If the store is down, the lease expires; this process need not wait for that."""
        self._unreleased[lease.run_id] = lease
        with contextlib.suppress(Exception):
            await self.manager.release(lease.run_id, token=lease.token)
            self._unreleased.pop(lease.run_id, None)

    def hold(self, holding: Holding) -> None:
        holding.renewed_at = time.monotonic()
        self._renewals.add(holding)
        self._watch.add(holding)

    def drop(self, holding: Holding) -> None:
        self._renewals.remove(holding)
        self._watch.remove(holding)

    async def _renew(self, holdings: list[Holding]) -> None:
        now = time.monotonic()
        if all(now - holding.renewed_at < holding.heartbeat_ms / 1000 for holding in holdings):
            return
        if isinstance(self.manager, SqlLeaseManager):
            held = await self.manager.renew_together({holding.lease: holding.ttl_ms for holding in holdings})
        else:
            renewed = await asyncio.gather(
                *(
                    self.manager.renew(each.lease.run_id, token=each.lease.token, ttl_ms=each.ttl_ms)
                    for each in holdings
                )
            )
            held = {holding.lease.token for holding, lease in zip(holdings, renewed, strict=True) if lease}
        for holding in holdings:
            holding.renewed_at = now
            if holding.lease.token not in held:
                call_soon(holding.loop, holding.on_loss)

    async def _look(self, holdings: list[Holding]) -> None:
        sequences = await self.journal.sequences([holding.lease.run_id for holding in holdings])
        for holding in holdings:
            stored = sequences.get(holding.lease.run_id)
            if stored is None or stored > holding.sequence():
                call_soon(holding.loop, holding.on_change)


def _same_tables(store: Store, manager: Any) -> bool:
    return isinstance(manager, SqlLeaseManager) and (
        (manager.database.identity, manager.namespace) == (store.database.identity, store.namespace)
    )
