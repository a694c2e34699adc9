"""A worker claims the runs that can move, of the definitions that it has, and drives them."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Iterable
from typing import Any, Protocol, Self

import msgspec

from waypost import clock
from waypost.errors import ValidationError, WaypostError, WorkflowLeaseLostError, WorkflowStoreError
from waypost.history.values import check_count
from waypost.runtime.driver import Driver
from waypost.runtime.events import WorkflowEvent
from waypost.runtime.operations import Call
from waypost.runtime.setup import Setup
from waypost.stores import queue
from waypost.stores.protocols import WorkflowExecutionLease
from waypost.stores.store import Store
from waypost.threads import call_soon

logger = logging.getLogger("waypost.worker")

_SHORT_WAIT_MS = 1000  # A longer one is cheaper to sit out in the store.
_LOOK_SECONDS = 0.5  # For expired leases, and for notices that were lost or cannot be sent.
_ANNOUNCE_SECONDS = 5
_PUBLISH_SECONDS = 0.05
_PENALTY_SECONDS = 5


class Runnable(Protocol):
    @property
    def setup(self) -> Setup: ...


class Worker:
    """`await worker.run()` serves until `stop()`; `async with worker:` serves beside an application."""

    def __init__(
        self,
        workflows: Iterable[Runnable] | Runnable,
        *,
        deps: Any = None,
        concurrency: int = 100,
        grace_ms: int = 25_000,
    ) -> None:
        check_count(concurrency, "concurrency")
        check_count(grace_ms, "grace_ms", least=0)
        self._workflows = list(workflows) if isinstance(workflows, Iterable) else [workflows]
        if not self._workflows or not all(hasattr(type(workflow), "setup") for workflow in self._workflows):
            raise ValidationError("A worker needs one or more built workflows: Worker([workflow, ...]).")
        self.deps = deps
        self.concurrency = concurrency
        self.grace_ms = grace_ms
        self._id = f"worker-{secrets.token_hex(6)}"
        self._drivers: dict[asyncio.Task[None], Driver] = {}
        self._stopping = False
        self._loop: asyncio.AbstractEventLoop | None = None

    def stop(self, grace_ms: int | None = None) -> None:
        """Claim no more, give running steps the grace period, and hand the runs back. Any thread may call it."""
        self._stopping = True
        if self._loop:
            call_soon(self._loop, self._leave, (self.grace_ms if grace_ms is None else grace_ms) / 1000)

    def _leave(self, grace_seconds: float) -> None:
        self._wanted.set()
        for driver in self._drivers.values():
            driver.leave(grace_seconds)

    async def __aenter__(self) -> Self:
        await self._begin()
        self._serving = asyncio.create_task(self._serve())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await self._serving

    async def run(self) -> None:
        await self._begin()
        await self._serve()

    async def _begin(self) -> None:
        """A store that is wrong from the start is an error. Later ones are outages, which it outlasts."""
        if self._loop:
            raise ValidationError("This worker is already running. Make another one.")
        self._setups = {workflow.setup.plan.digest: workflow.setup for workflow in self._workflows}
        keepers = [setup.keeper for setup in self._setups.values()]
        stores = [keeper.store for keeper in keepers if isinstance(keeper.store, Store) and keeper.fenced]
        if len(stores) < len(keepers):
            raise ValidationError("A worker needs a built-in store with its own leases, to find and claim runs.")
        if len({(store.database.identity, store.namespace) for store in stores}) > 1:
            raise ValidationError("A worker's workflows must share one store. Use with_store, or a worker for each.")
        self._store, self._owner_id = stores[0], keepers[0].owner_id
        await self._announce(self._setups)
        self._wanted, self._emitted = asyncio.Event(), asyncio.Event()
        self._emissions: dict[str, list[WorkflowEvent]] = {}
        self._loop = asyncio.get_running_loop()
        names = ", ".join(f"{setup.plan.name} (version {setup.plan.version})" for setup in self._setups.values())
        logger.info("Serving %s from %s.", names, self._store.database.label)

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        stop_listening = self._store.database.listen(lambda: call_soon(loop, self._wanted.set))
        chores = [asyncio.create_task(self._keep_announcing()), asyncio.create_task(self._keep_publishing())]
        try:
            await self._keep_claiming()
            if self._drivers:
                await asyncio.wait(self._drivers)
        finally:
            stop_listening()
            self._leave(0)
            for chore in chores:
                chore.cancel()
            await asyncio.wait([*chores, *self._drivers])
            with contextlib.suppress(WorkflowStoreError):
                await self._publish()
                await self._announce(())
            self._loop, self._stopping = None, False
            logger.info("Stopped.")

    async def _keep_claiming(self) -> None:
        down = False
        while not self._stopping:
            self._wanted.clear()
            try:
                rest = await self._claim()
                if down:
                    logger.info("The store is back.")
                down = False
            except WorkflowStoreError as error:
                if not down:
                    logger.warning("The store cannot be reached, and is being tried again: %s", error)
                down, rest = True, _LOOK_SECONDS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rest):
                    await self._wanted.wait()

    async def _claim(self) -> float:
        """Return how long there will be nothing more to claim, unless word comes."""
        database, namespace, now_ms = self._store.database, self._store.namespace, clock.now_ms()
        if not (room := self.concurrency - len(self._drivers)):
            return _LOOK_SECONDS
        due_at_ms = await database.read(lambda tx: queue.next_due(tx, namespace, self._setups, now_ms))
        if due_at_ms is None or due_at_ms > now_ms:
            return _LOOK_SECONDS if due_at_ms is None else min(_LOOK_SECONDS, (due_at_ms - now_ms) / 1000)
        ttls = {digest: setup.lease_ttl_ms for digest, setup in self._setups.items()}
        room = self.concurrency - len(self._drivers)
        claimed = await database.write(lambda tx: queue.claim(tx, namespace, ttls, self._owner_id, now_ms, room))
        for digest, lease in claimed:
            driver = Driver(self._setups[digest], lease, self.deps, patience_ms=_SHORT_WAIT_MS)
            driver.listener = self._hear
            if self._stopping:
                driver.leave(0)
            task = asyncio.create_task(self._drive(driver, lease))
            self._drivers[task] = driver
            task.add_done_callback(self._finished)
        return 0 if claimed else 0.01

    def _finished(self, task: "asyncio.Task[None]") -> None:
        del self._drivers[task]
        self._wanted.set()

    async def _drive(self, driver: Driver, lease: WorkflowExecutionLease) -> None:
        try:
            run = await driver.drive()
            await Call(driver.setup).result(run)
            logger.info("Run %s of %s is %s.", run.run_id, run.header.workflow_name, run.status)
        except WorkflowLeaseLostError as error:
            logger.warning("%s", error)
        except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            logger.error("Run %s stopped: %s", lease.run_id, error, exc_info=not isinstance(error, WaypostError))
            # A lease that nobody renews keeps every worker off the run for a while, so that it cannot spin them.
            with contextlib.suppress(WorkflowStoreError):
                await driver.setup.keeper.acquire(lease.run_id, min(driver.setup.lease_ttl_ms, _PENALTY_SECONDS * 1000))

    async def _announce(self, digests: Iterable[str]) -> None:
        store, served, ttl_ms = self._store, list(digests), _ANNOUNCE_SECONDS * 3000
        await store.database.write(
            lambda tx: queue.announce(tx, store.namespace, self._id, self._owner_id, served, ttl_ms)
        )

    async def _keep_announcing(self) -> None:
        while True:
            await asyncio.sleep(_ANNOUNCE_SECONDS)
            with contextlib.suppress(WorkflowStoreError):
                await self._announce(self._setups)

    def _hear(self, event: WorkflowEvent) -> None:
        if event.kind != "transition":
            self._emissions.setdefault(event.run_id, []).append(event)
            self._emitted.set()

    async def _keep_publishing(self) -> None:
        while True:
            await self._emitted.wait()
            self._emitted.clear()
            with contextlib.suppress(WorkflowStoreError):  # They are passing news, and no part of any run.
                await self._publish()
            await asyncio.sleep(_PUBLISH_SECONDS)

    async def _publish(self) -> None:
        batches = {run_id: msgspec.json.encode(events) for run_id, events in self._emissions.items()}
        self._emissions = {}
        if batches:
            await self._store.database.write(lambda tx: queue.publish(tx, self._store.namespace, batches))
