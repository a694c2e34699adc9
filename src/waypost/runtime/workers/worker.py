"""A worker claims the runs that can move, of the definitions that it has, and drives them."""

import asyncio
import contextlib
import functools
import logging
import os
import secrets
import socket
from collections.abc import Collection, Iterable
from typing import Any, Self

from waypost import clock
from waypost.errors import (
    ValidationError,
    WaypostError,
    WorkflowLeaseLostError,
    WorkflowRunNotFoundError,
    WorkflowStoreError,
)
from waypost.history.run import Run
from waypost.history.values import check_count
from waypost.runtime.client import served_as
from waypost.runtime.driving.driver import Driver
from waypost.runtime.driving.parking import Parking
from waypost.runtime.driving.setup import OtherBackendError, Runnable, Setup
from waypost.runtime.operations import Operations
from waypost.runtime.schedules.schedule import Schedule
from waypost.runtime.schedules.ticker import Ticker
from waypost.runtime.workers.hooks import Hooks, OnFinish, OnQuestion, checked_hooks
from waypost.runtime.workers.pruning import Retention, checked_rules, keep_pruning
from waypost.runtime.workers.relay import Relay
from waypost.runtime.workers.sigterm import on_unhandled_sigterm
from waypost.stores import presence, queue
from waypost.stores.database import Transaction
from waypost.stores.log import Log
from waypost.stores.store import Store
from waypost.threads import call_soon

logger = logging.getLogger("waypost.worker")

_SHORT_WAIT_MS = 1000  # A longer one is cheaper to sit out in the store.
_LOOK_SECONDS = 0.5  # For expired leases, and for notices that were lost or cannot be sent.
_CONTENDED_SECONDS = 0.02  # Another worker is claiming what was due.
_ANNOUNCE_SECONDS = 5
_FAREWELL_SECONDS = 2
_SILENCE_SECONDS = 3  # A store outlasts short outages by itself, and says nothing meanwhile.
_SILENCE = "it does not answer, or an async step is blocking the event loop."
_FIRST_PAUSE_MS, _LONGEST_PAUSE_MS = 500, 30_000


class Worker:
    """`await worker.run()` serves as a program of its own; `async with worker:` serves beside an application."""

    def __init__(
        self,
        workflows: Iterable[Runnable] | Runnable,
        *,
        deps: Any = None,
        schedules: Iterable[Schedule] | Schedule = (),
        concurrency: int = 100,
        grace_ms: int = 25_000,
        on_question: OnQuestion | None = None,
        on_finish: OnFinish | None = None,
        retention: Iterable[Retention] | Retention = (),
    ) -> None:
        check_count(concurrency, "concurrency")
        check_count(grace_ms, "grace_ms", least=0)
        self._workflows = list(workflows) if isinstance(workflows, Iterable) else [workflows]
        self._schedules = list(schedules) if isinstance(schedules, Iterable) else [schedules]
        if not all(isinstance(schedule, Schedule) for schedule in self._schedules):
            raise ValidationError("schedules takes a list of Schedule(name, workflow, cron).")
        self._workflows += [schedule.workflow for schedule in self._schedules]
        if not self._workflows or not all(hasattr(type(workflow), "setup") for workflow in self._workflows):
            raise ValidationError("A worker needs one or more built workflows: Worker([workflow, ...]).")
        self.deps = deps
        self.concurrency = concurrency
        self.grace_ms = grace_ms
        self._given_hooks = checked_hooks(on_question, on_finish)
        self._retention = checked_rules(retention)
        self._id = f"worker-{secrets.token_hex(6)}"
        self._drivers: dict[asyncio.Task[None], Driver] = {}  # A task has the name of its run.
        self._pauses_ms: dict[str, int] = {}  # Of the runs that keep stopping with an error.
        self._passed: dict[str, int] = {}  # Runs that need another backend, with the sequence that they were seen at.
        self._parking = Parking()
        self._stopping = False
        self._claiming: asyncio.Timeout | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    async def run(self) -> None:
        """Serve until `stop()`, or until SIGTERM if the program has no handler of its own for that."""
        with on_unhandled_sigterm(self.stop) as terminated:
            await self._begin()
            await self._serve()
        if terminated and len(asyncio.all_tasks()) > 1:
            raise SystemExit  # The rest of the program would go on, though it was told to end.

    async def __aenter__(self) -> Self:
        await self._begin()
        self._serving = asyncio.create_task(self._serve())
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._serving.done():
            self.stop()
        await self._serving

    def stop(self, grace_ms: int | None = None) -> None:
        """Claim no more, give running steps the grace period, and hand the runs back. Any thread may call it."""
        self._stopping = True
        if loop := self._loop:
            call_soon(loop, self._leave, (self.grace_ms if grace_ms is None else grace_ms) / 1000)

    def _leave(self, grace_seconds: float) -> None:
        self._wanted.set()
        self._hooks.leave(grace_seconds)
        if self._claiming and self._claiming.when() is None:  # In an outage, a claim can hang for long.
            self._claiming.reschedule(asyncio.get_running_loop().time() + _FAREWELL_SECONDS)
        for driver in self._drivers.values():
            driver.leave(grace_seconds)

    async def _begin(self) -> None:
        """A store that is wrong from the start is an error. Later ones are outages, which it outlasts."""
        if self._loop:
            raise ValidationError("This worker is already running. Make another one.")
        self._setups = _by_digest(workflow.setup for workflow in self._workflows)
        self._store = _shared_store(self._setups.values())
        self._relay = Relay(self._store)
        self._ticker = Ticker(self._store, self._schedules)
        self._hooks = Hooks(self._given_hooks, self._store, self._setups.values(), self.deps)
        self._started_at_ms = clock.now_ms()
        self._wanted = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        try:
            await self._ticker.register()
            await self._hooks.subscribe()
            await self._announce(self._setups.values())
            namespace, now_ms = self._store.namespace, clock.now_ms()
            await self._store.database.write(lambda tx: queue.offer_changed(tx, namespace, self._setups, now_ms))
        except BaseException:
            self._loop = None
            raise
        names = ", ".join(f"{setup.plan.name} (version {setup.plan.version})" for setup in self._setups.values())
        logger.info("Serving %s from %s.", names, self._store.database.label)

    async def _serve(self) -> None:
        wake = functools.partial(call_soon, asyncio.get_running_loop(), self._wake)
        stop_listening = self._store.database.listen(wake)
        clock.on_jump.add(wake)
        chores = [asyncio.create_task(self._keep_announcing()), asyncio.create_task(self._relay.keep_sending())]
        ticking = asyncio.create_task(self._ticker.keep_ticking())
        chores.append(ticking)
        stop_calling = next(iter(self._setups.values())).storage.limiter(asyncio.get_running_loop()).serve()
        chores.append(asyncio.create_task(self._hooks.keep_telling()))
        names = [setup.plan.name for setup in self._setups.values()]
        chores += [asyncio.create_task(keep_pruning(self._store, rule, names)) for rule in self._retention]
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as self._claiming:
                    await self._keep_claiming()
            self._claiming = None
            ticking.cancel()
            if self._drivers:
                logger.info("Stopping: %d runs are handed back as their steps end.", len(self._drivers))
                await asyncio.wait(self._drivers)
            await self._hooks.drain()
        finally:
            self._stopping, self._claiming = True, None
            clock.on_jump.remove(wake)
            stop_listening()
            stop_calling()
            self._leave(0)
            for chore in chores:
                chore.cancel()
            await asyncio.wait([*chores, *self._drivers])
            await self._parking.drop()
            with contextlib.suppress(WorkflowStoreError, TimeoutError):  # The announcement also expires.
                async with asyncio.timeout(_FAREWELL_SECONDS):
                    await self._announce(())
            self._loop, self._stopping = None, False
            logger.info("Stopped.")

    def _wake(self) -> None:
        self._wanted.set()
        self._hooks.wake()

    # Claiming

    async def _keep_claiming(self) -> None:
        down = False

        def complain(why: object) -> None:
            nonlocal down
            if not down:
                logger.warning("The store cannot be reached, and is being tried again: %s", why)
            down = True

        while not self._stopping:
            self._wanted.clear()
            silence = asyncio.get_running_loop().call_later(_SILENCE_SECONDS, complain, _SILENCE)
            try:
                rest_seconds = await self._claim()
            except WorkflowStoreError as error:
                complain(error)
                await asyncio.sleep(_LOOK_SECONDS)
                continue
            finally:
                silence.cancel()
            if down:
                logger.info("The store is back.")
            down = False
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rest_seconds):
                    await self._wanted.wait()

    async def _claim(self) -> float:
        """Return how long there will be nothing more to claim, unless word comes."""
        if len(self._drivers) >= self.concurrency:
            return _LOOK_SECONDS
        database, namespace = self._store.database, self._store.namespace
        outlook, now_ms = await database.read(lambda tx: queue.look(tx, namespace, self._setups)), clock.now_ms()
        due = [digest for digest, due_at_ms in outlook.timers.items() if due_at_ms <= now_ms]
        if not (outlook.ready or due):
            return min([_LOOK_SECONDS, *((due_at_ms - now_ms) / 1000 for due_at_ms in outlook.timers.values())])
        ttls = {digest: self._setups[digest].lease_ttl_ms for digest in (*outlook.ready, *due)}
        passed, owner_id = await self._still_passed(), database.owner_id
        unwanted = passed | {task.get_name() for task in self._drivers}  # Its own leases may have lapsed.
        room, one_lane = self.concurrency - len(self._drivers), outlook.one_lane and not due

        async def claim(tx: Transaction) -> list[queue.Claim]:
            if due:
                await queue.wake_due(tx, namespace, due, now_ms)
            return await queue.claim(tx, namespace, ttls, owner_id, room, unwanted, one_lane=one_lane)

        claimed = await database.write(claim)
        for digest, lease, log in claimed:
            driver = Driver(
                self._setups[digest],
                lease,
                self.deps,
                patience_ms=_SHORT_WAIT_MS,
                listener=self._relay.hear,
                parking=self._parking,
            )
            driver.tenure.before_commit = functools.partial(self._relay.catch_up, lease.run_id)
            if self._stopping:
                driver.leave(0)
            task = asyncio.create_task(self._drive(driver, lease.run_id, log), name=lease.run_id)
            self._drivers[task] = driver
            task.add_done_callback(self._finished)
        return 0 if claimed else _LOOK_SECONDS if passed else _CONTENDED_SECONDS

    async def _still_passed(self) -> set[str]:
        """Forget those that another process has moved on, or deleted."""
        if seen := self._passed.copy():
            latest = await self._store.journal.sequences(list(seen))
            for run_id, sequence in seen.items():
                if latest.get(run_id) != sequence:
                    del self._passed[run_id]
        return set(self._passed)

    def _finished(self, task: "asyncio.Task[None]") -> None:
        del self._drivers[task]
        self._wake()

    async def _drive(self, driver: Driver, run_id: str, log: Log | None) -> None:
        last_pause_ms = self._pauses_ms.pop(run_id, 0)
        try:
            run = await driver.drive(_intact(log, self._store))
            await Operations(driver.setup).result(run)
            outcome = "handed back" if run.status == "running" else run.status
            logger.info("Run %s of %s is %s.", run_id, run.header.workflow_name, outcome)
        except OtherBackendError:
            self._passed[run_id] = driver.run.sequence
            advice = "It needs one with that adapter, such as: waypost worker FILE.py --send-to URL"
            logger.warning(
                "Run %s sends its steps to %s, so this worker leaves it. %s", run_id, driver.run.backend, advice
            )
        except (WorkflowLeaseLostError, WorkflowRunNotFoundError) as error:
            logger.warning("%s", error)
        except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            logger.error("Run %s stopped: %s", run_id, error, exc_info=not isinstance(error, WaypostError))
            self._pauses_ms[run_id] = min(2 * last_pause_ms or _FIRST_PAUSE_MS, _LONGEST_PAUSE_MS)
            await self._set_aside(driver.setup, run_id, self._pauses_ms[run_id])

    async def _set_aside(self, setup: Setup, run_id: str, pause_ms: int) -> None:
        """A lease that nobody renews keeps every worker off the run for a while, so that it cannot spin them.

        It replaces the one that an outage kept from being released, which would hold the run far longer.
        """
        while not self._stopping:
            with contextlib.suppress(WorkflowStoreError):
                await setup.storage.acquire(run_id, pause_ms)
                return
            await asyncio.sleep(_LOOK_SECONDS)

    # Showing that it is alive

    async def _announce(self, setups: Collection[Setup]) -> None:
        database, namespace, ttl_ms = self._store.database, self._store.namespace, _ANNOUNCE_SECONDS * 3000
        owner_id = database.owner_id
        served = {served_as(setup.plan.digest, backend) for setup in setups for backend in (None, setup.backend)}
        workflows = [presence.ServedWorkflow(each.plan.name, each.plan.version, each.plan.digest) for each in setups]
        about = presence.WorkerSummary(
            *(self._id, socket.gethostname(), os.getpid(), self._started_at_ms, len(self._drivers), self.concurrency),
            workflows,
            [schedule.name for schedule in self._schedules],
            list(database.keyring.keys) if database.keyring else [],
        )
        await database.write(lambda tx: presence.announce(tx, namespace, about, owner_id, served, ttl_ms))

    async def _keep_announcing(self) -> None:
        while True:
            await asyncio.sleep(_ANNOUNCE_SECONDS)
            with contextlib.suppress(WorkflowStoreError):  # Claiming reports the outage.
                await self._announce(self._setups.values())


def _intact(log: Log | None, store: Store) -> Run | None:
    """A damaged run is left for its driver to load, which reports it and lets go of its lease."""
    if log:
        log.source = store.journal.attachments
        with contextlib.suppress(WorkflowStoreError):
            return log.run()
    return None


def _by_digest(setups: Iterable[Setup]) -> dict[str, Setup]:
    found: dict[str, Setup] = {}
    for setup in setups:
        plan = setup.plan
        if found.setdefault(plan.digest, setup).plan is not plan:
            raise ValidationError(
                f"A worker cannot tell the runs of its two workflows named {plan.name!r} apart. "
                "Give one another definition_version."
            )
    return found


def _shared_store(setups: Collection[Setup]) -> Store:
    stores = [
        setup.storage.store for setup in setups if isinstance(setup.storage.store, Store) and setup.storage.fenced
    ]
    if len(stores) < len(setups):
        raise ValidationError("A worker needs a built-in store with its own leases, to find and claim runs.")
    if len({(store.database.identity, store.namespace) for store in stores}) > 1:
        raise ValidationError("A worker's workflows must share one store. Use with_store, or a worker for each.")
    return stores[0]
