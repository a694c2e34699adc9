"""A process's dealings with the limits of a store.

Errands that wait at the same time share one transaction. While any ticket of the process waits, and for as long as a
worker serves, it also looks at the store, and holds the desk when a rate is due to have room again.
"""

import asyncio
import contextlib
import contextvars
import functools
import time
import weakref
from collections.abc import Callable, Collection

from waypost import clock
from waypost.errors import WorkflowStoreError
from waypost.stores.database import Transaction
from waypost.stores.limits import desk, tickets
from waypost.stores.limits.desk import Errand, Receipt, Take
from waypost.stores.limits.tickets import Ticket
from waypost.stores.store import Store
from waypost.threads import call_soon, settle

_WATCH_SECONDS = 0.05
_LOOK_SECONDS = 0.5
_RECHECK_SECONDS = 2  # For tickets that were dropped, rather than called.


class Limiter:
    """It belongs to one event loop, and has a task only while there is something to do."""

    def __init__(self, store: Store, loop: asyncio.AbstractEventLoop) -> None:
        # A workflow function calls it from a loop of its own. The reference is weak, since the loop is its key.
        self._loop: asyncio.AbstractEventLoop = weakref.proxy(loop)
        self._database, self._namespace = store.database, store.namespace
        self._errands: list[tuple[Errand, asyncio.Future[Ticket | None]]] = []
        self._watched: dict[str, Callable[[], None]] = {}
        self._unchecked: set[str] = set()
        self._rechecked_at = 0.0
        self._workers = 0
        self._task: asyncio.Task[None] | None = None
        self._stirred: asyncio.Event | None = None

    def submit(self, errand: Errand) -> "asyncio.Future[Ticket | None]":
        """Errands are done in order, even if their futures are cancelled. A `Take` gives its ticket if it holds."""
        self._errands.append((errand, future := self._loop.create_future()))
        self._stir()
        return future

    async def still_waiting(self, ticket_ids: Collection[str]) -> set[str]:
        return await self._database.read(lambda tx: tickets.still_waiting(tx, self._namespace, ticket_ids))

    def watch(self, ticket_id: str, on_turn: Callable[[], None]) -> None:
        """Call `on_turn` once, when the ticket no longer waits. It is then time to ask again."""
        self._watched[ticket_id] = on_turn
        self._unchecked.add(ticket_id)
        self._stir()

    def unwatch(self, ticket_id: str) -> None:
        self._watched.pop(ticket_id, None)
        self._rest_if_idle()

    def serve(self) -> Callable[[], None]:
        """For a worker, which calls the tickets of suspended runs. Return the function that stops this."""

        def stop() -> None:
            self._workers -= 1
            self._rest_if_idle()

        self._workers += 1
        self._stir()
        return stop

    def _stir(self) -> None:
        if self._task is None or self._stirred is None:
            self._stirred = asyncio.Event()
            self._task = self._loop.create_task(self._keep_going(self._stirred), context=contextvars.Context())
        self._stirred.set()

    def _rest_if_idle(self) -> None:
        if self._stirred and not (self._watched or self._workers):
            self._stirred.set()

    async def _keep_going(self, stirred: asyncio.Event) -> None:
        clock.on_jump.add(wake := functools.partial(call_soon, asyncio.get_running_loop(), stirred.set))
        try:
            while self._errands or self._watched or self._workers:
                stirred.clear()
                again_in_ms = None
                with contextlib.suppress(WorkflowStoreError):  # Whoever asked for something has been told.
                    again_in_ms = await (self._hold_desk() if self._errands and not self._unchecked else self._look())
                if clock.skipping and (again_in_ms or 0) > desk.LOOK_AGAIN_MS:  # Only a rate is waited for so long.
                    clock.jump(again_in_ms or 0)
                if self._errands or not (self._watched or self._workers):
                    continue
                longest = _WATCH_SECONDS if self._watched else _LOOK_SECONDS
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(longest if again_in_ms is None else min(longest, again_in_ms / 1000)):
                        await stirred.wait()
        finally:
            clock.on_jump.remove(wake)
            self._task = self._stirred = None

    async def _hold_desk(self) -> int | None:
        batch, self._errands = self._errands, []
        errands = [errand for errand, _ in batch]
        try:
            receipt: Receipt = await self._database.write(lambda tx: desk.hold(tx, self._namespace, errands))
        except Exception as error:
            for errand, future in batch:  # A place that cannot be given back comes free with its run's lease.
                settle(future, None, error if isinstance(errand, Take) else None)
            if not batch:
                raise
            return None
        for errand, future in batch:
            settle(future, receipt.held.get(errand.ticket.id) if isinstance(errand, Take) else None, None)
        self._tell(receipt.called)
        return receipt.again_in_ms

    async def _look(self) -> int | None:
        if time.monotonic() > self._rechecked_at + _RECHECK_SECONDS:
            self._unchecked, self._rechecked_at = set(self._watched), time.monotonic()
        unchecked, self._unchecked, watching = self._unchecked, set(), bool(self._watched)

        async def look(tx: Transaction) -> tuple[set[str], int | None]:
            ready = unchecked - await tickets.still_waiting(tx, self._namespace, unchecked)
            ready |= await tickets.called(tx, self._namespace) if watching else set()
            return ready, await desk.again_in_ms(tx, self._namespace)

        try:
            ready, again_in_ms = await self._database.read(look)
        except WorkflowStoreError:
            if not self._errands:
                raise
            return await self._hold_desk()
        self._tell(ready)
        is_due = again_in_ms is not None and again_in_ms <= 0
        return await self._hold_desk() if is_due or self._errands else again_in_ms

    def _tell(self, ticket_ids: set[str]) -> None:
        for ticket_id in ticket_ids:
            if on_turn := self._watched.pop(ticket_id, None):
                on_turn()
