"""What a run's owner does for its children: it watches those that are awaited, and hands their results to the run.

A worker lets go of a parent that only waits, and the store wakes that when a child ends. A caller of `run()` wants the
result, so it stays for as long as a child can move, and drives those that no worker serves.
"""

import asyncio
import contextvars
import functools
import logging
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar

from waypost import clock
from waypost.calls.children import Lineage, Request, Startable, StartOptions
from waypost.errors import ValidationError
from waypost.history.records import Record
from waypost.runtime import events
from waypost.runtime.driving.setup import Setup
from waypost.runtime.driving.tenure import Tenure
from waypost.scheduler import children as waits
from waypost.stores import children as reading
from waypost.stores.children import Prospect
from waypost.stores.database import Transaction
from waypost.stores.store import Store

logger = logging.getLogger("waypost")

T = TypeVar("T")

_LOOK_SECONDS = 0.1
_REST_SECONDS_PER_WAIT = 0.00005  # Taking in results costs time for each open wait, so many are taken in together.
_MOST_DRIVEN = 100  # At once, like a worker.


class ChildWatch:
    """`patience_ms` is how long a caller stays for a child that sleeps. For a worker it is None."""

    def __init__(
        self, setup: Setup, tenure: Tenure, deps: Any, patience_ms: int | None, wake: Callable[[], None]
    ) -> None:
        self.crash: BaseException | None = None
        self._setup, self._tenure, self._deps, self._patience_ms, self._wake = setup, tenure, deps, patience_ms, wake
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._awaited: set[str] = set()
        self._unseen: set[str] = set()  # To be looked at now.
        self._outcomes: dict[str, Record] = {}
        self._inheriting: set[asyncio.Task[None]] = set()
        self._looking: asyncio.Task[None] | None = None
        self._next_look: asyncio.TimerHandle | None = None
        self._closed = False

        # Only a caller has these.
        self._requests: dict[str, Request[Any]] = {}  # Of the children that it has met, until they end.
        self._tended: set[str] = set()  # Those that it drives even if nobody awaits them.
        self._driving: dict[str, asyncio.Task[None]] = {}
        self._tried: set[str] = set()
        self._places = asyncio.Semaphore(_MOST_DRIVEN)
        self._in_hand = False  # An awaited child will move without this process, or soon in it.

    @property
    def _store(self) -> Store:
        store = self._setup.storage.store
        if not isinstance(store, Store):
            raise ValidationError(
                f"Child runs need a built-in store, since a {type(store).__name__} cannot queue a run or wake its "
                "parent. Use SQLite or Postgres, or call the workflow in the same run: await flow(...)."
            )
        return store

    # For the run's steps

    def request(self, workflow: Startable[T], detached: bool, options: StartOptions) -> Request[T]:
        return workflow._as_child((self._store, self._tenure.ledger.run.header), detached, options)

    def generation(self, path: str) -> int:
        return self._tenure.ledger.run.generations.get(path, 0)

    def meet(self, run_id: str, request: Request[Any]) -> None:
        if self._patience_ms is not None and run_id not in self._requests:
            self._requests[run_id] = request
            if not request.detached:
                self._tended.add(run_id)
            if run_id in self._tended or run_id in self._awaited:
                self._look_at([run_id])

    def inherit(self, lineage: Lineage, request: Request[Any]) -> None:
        async def go_on() -> None:
            self.meet(await request.successor(lineage, retry_failed=False), request)

        if not request.detached:
            self._inheriting.add(task := self._spawn(go_on()))
            task.add_done_callback(self._inheriting.discard)

    async def successor(self, lineage: Lineage, request: Request[Any]) -> str:
        run_id = await request.successor(lineage, retry_failed=False)
        if run_id not in self._awaited:  # Otherwise this is a replay of the wait, which is about to end.
            run_id = await request.successor(lineage, retry_failed=True)
        self.meet(run_id, request)
        return run_id

    # For the driver

    @property
    def has_news(self) -> bool:
        return bool(self._outcomes or self._inheriting)

    @property
    def holds_run(self) -> bool:
        """Whether it is too early to suspend the run."""
        return bool(self._unseen or self._looking or self._in_hand or self._driving) or self.has_news

    async def catch_up(self) -> set[str]:
        """For a run that has just been loaded. Return the steps that must replay, for a child's code to be at hand."""
        open_waits = list(waits.open_waits(self._tenure.ledger.run))
        if not open_waits:
            return set()
        await self._look(everything=True)
        await self.deliver()
        self._look_later()
        if self._patience_ms is None:
            return set()
        return {path for path, run_id, _ in open_waits if run_id in self._awaited and run_id not in self._requests}

    def notice_waits(self) -> None:
        """Call it before each commit."""
        for change in self._tenure.ledger.changes:
            if change.waits:
                self._look_at([wait.child for wait in change.waits.values() if wait and wait.child])

    async def deliver(self) -> bool:
        """Add what children have ended with to the ledger. Return whether there was anything."""
        while self._inheriting:  # Once the run has ended, they could not be started.
            await asyncio.wait(self._inheriting)
        outcomes, self._outcomes = self._outcomes, {}
        if outcomes:
            waits.deliver(self._tenure.ledger, outcomes)
            self._awaited.difference_update(outcomes)
        return bool(outcomes)

    async def finish(self) -> None:
        """For a run that has ended. A caller still drives its attached children, which may now have work to undo."""
        self._look_at(self._tended)
        while not self.crash and (tasks := self._tasks()):
            await asyncio.wait(tasks)
        if self.crash:
            raise self.crash

    async def close(self) -> None:
        """Children that are still being driven are handed back."""
        self._closed = True
        if self._next_look:
            self._next_look.cancel()
        if tasks := self._tasks():
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _tasks(self) -> "list[asyncio.Task[None]]":
        return [*filter(None, [self._looking]), *self._inheriting, *self._driving.values()]

    # Looking

    def _look_at(self, run_ids: Collection[str]) -> None:
        self._unseen.update(run_ids)
        if self._unseen and not self._looking:
            self._start_looking(everything=False)

    def _look_later(self) -> None:
        if self._next_look is None and (self._awaited or self._tended) and not self._closed:
            self._next_look = self._loop.call_later(_LOOK_SECONDS, self._look_again)

    def _look_again(self) -> None:
        self._next_look = None
        if self._looking:
            self._look_later()
        else:
            self._start_looking(everything=True)

    def _start_looking(self, *, everything: bool) -> None:
        async def keep_looking() -> None:
            await self._look(everything=everything)
            while self._unseen:
                self._wake()
                await asyncio.sleep(len(self._awaited) * _REST_SECONDS_PER_WAIT)
                await self._look(everything=False)

        def done(task: "asyncio.Task[None]") -> None:
            self._looking = None
            if not (task.cancelled() or self.crash):
                self._look_at(())
                self._look_later()

        if not self._closed:
            self._looking = self._spawn(keep_looking())
            self._looking.add_done_callback(done)

    async def _look(self, *, everything: bool) -> None:
        store, patience_ms = self._store, self._patience_ms
        awaited = self._awaited = {run_id for _, run_id, _ in waits.open_waits(self._tenure.ledger.run)}
        run_ids, self._unseen = self._unseen, set()
        may_leave = patience_ms is not None and not self._driving
        if everything or may_leave:
            run_ids |= awaited | self._tended
        soon_ms = clock.now_ms() + (patience_ms or 0)

        async def look(tx: Transaction) -> tuple[dict[str, Prospect], bool]:
            in_hand = may_leave and awaited and await reading.any_in_hand(tx, store.namespace, awaited, soon_ms)
            return await reading.prospects(tx, store.namespace, run_ids), bool(in_hand)

        prospects, self._in_hand = await store.database.read(look) if run_ids else ({}, False)
        for run_id, prospect in prospects.items():
            self._see_to(run_id, prospect, soon_ms)
        ended = run_ids - prospects.keys()
        self._tended -= ended
        if unread := (ended & awaited) - self._outcomes.keys():
            async for run_id, child in reading.load_each(store, unread):
                self._outcomes[run_id] = waits.outcome_of(run_id, child)

    # Driving

    def _see_to(self, run_id: str, prospect: Prospect, soon_ms: int) -> None:
        request, due_at_ms = self._requests.get(run_id), prospect.due_at_ms
        if prospect.is_served:
            self._tended.discard(run_id)
        elif self._patience_ms is None:
            _say_unserved(prospect.workflow_name)
        elif request is None or run_id in self._driving:
            pass
        elif run_id not in self._tried or (due_at_ms is not None and due_at_ms <= clock.now_ms()):
            self._drive(run_id, request)  # Once even if it is not due, since children of its own may be.
        elif prospect.is_new and due_at_ms is not None and run_id in self._awaited:  # It has a `start_at_ms`.
            self._in_hand |= due_at_ms <= soon_ms or (not self._driving and clock.skip_to(due_at_ms))

    def _drive(self, run_id: str, request: Request[Any]) -> None:
        async def drive() -> None:
            async with self._places:
                await request.drive(run_id, self._deps)

        def done(_: object) -> None:
            del self._driving[run_id]
            self._look_at([run_id])

        self._tried.add(run_id)
        self._driving[run_id] = self._spawn(drive())
        self._driving[run_id].add_done_callback(done)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """It is no part of the step that happens to cause it, nor of the run's stream."""

        def done(task: "asyncio.Task[None]") -> None:
            if not task.cancelled():
                self.crash = self.crash or task.exception()
            self._wake()

        context = self._context.copy()
        context.run(events.listener.set, None)
        task = self._loop.create_task(work, context=context)
        task.add_done_callback(done)
        return task


@functools.cache
def _say_unserved(name: str) -> None:
    """Once is enough."""
    logger.warning("A run waits for a child of %s, which no live worker serves. Give that workflow to a worker.", name)
