"""A worker's chore of starting scheduled runs.

The store knows how far each schedule has got. One transaction moves that mark, records the ticks and stores the run,
and only if nobody has moved the mark meanwhile. So each tick is dealt with once, however many workers see it.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
from collections.abc import Iterable

from waypost import clock
from waypost.errors import ValidationError, WorkflowStoreError
from waypost.runtime.operations import Operations
from waypost.runtime.schedules.cron import Cron
from waypost.runtime.schedules.schedule import Schedule
from waypost.stores import schedules
from waypost.stores.schedules import Standing, Tick
from waypost.stores.store import Store
from waypost.threads import call_soon

logger = logging.getLogger("waypost.worker")

_LOOK_SECONDS = 0.5  # For triggers, resumptions, and the ends of runs that a tick waits for.
_ON_TIME_MS = 60_000  # A tick that is found later than this was missed.
_MOST_COUNTED = 10_000


class Ticker:
    def __init__(self, store: Store, given: Iterable[Schedule]) -> None:
        self._store = store
        self._schedules: dict[str, Schedule] = {}
        for schedule in given:
            if self._schedules.setdefault(schedule.name, schedule) != schedule:
                raise ValidationError(f"Two schedules are named {schedule.name!r}. Give one another name.")
            # What is wrong with its runs is said now, and not at two in the morning.
            schedule.run_for(Cron(schedule.cron, schedule.timezone).local(clock.now_ms()).isoformat())

    async def register(self, names: Iterable[str] | None = None) -> None:
        namespace, now_ms = self._store.namespace, clock.now_ms()
        for each in map(self._schedules.__getitem__, self._schedules if names is None else names):
            terms = each.name, each.workflow.setup.plan.name, each.cron, each.timezone
            await self._store.database.write(lambda tx: schedules.register(tx, namespace, *terms, now_ms))  # noqa: B023

    async def keep_ticking(self) -> None:
        jumped = asyncio.Event()
        clock.on_jump.add(wake := functools.partial(call_soon, asyncio.get_running_loop(), jumped.set))
        try:
            while self._schedules:
                jumped.clear()
                rest_seconds = _LOOK_SECONDS
                with contextlib.suppress(WorkflowStoreError):  # Claiming reports the outage.
                    rest_seconds = await self._look()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(rest_seconds):
                        await jumped.wait()
        finally:
            clock.on_jump.remove(wake)

    async def _look(self) -> float:
        """Return how long it may rest."""
        stored = await self._store.database.read(lambda tx: schedules.standings(tx, self._store.namespace))
        await self.register(self._schedules.keys() - {standing.name for standing in stored})
        rest_seconds = _LOOK_SECONDS
        for standing in stored:
            if schedule := self._schedules.get(standing.name):
                try:
                    rest_seconds = min(rest_seconds, await self._serve(schedule, standing))
                except WorkflowStoreError:
                    raise
                except Exception:  # It must not stop the others, or go unnoticed.
                    logger.exception("Schedule %s cannot start its run, and is being tried again.", schedule.name)
        return rest_seconds

    async def _serve(self, schedule: Schedule, standing: Standing) -> float:
        cron, now_ms = _cron(standing.cron, standing.timezone), clock.now_ms()
        if standing.triggered_at_ms is not None:
            ticks, reached_ms = [Tick(standing.triggered_at_ms, "triggered")], standing.reached_ms
        elif standing.paused or (next_ms := cron.next(standing.reached_ms)) is None:
            return _LOOK_SECONDS
        elif next_ms > now_ms:
            return (next_ms - now_ms) / 1000
        elif ticks := due_ticks(schedule, cron, standing, now_ms):
            reached_ms = ticks[-1].at_ms
        else:
            return _LOOK_SECONDS
        commit = None
        if ticks[-1].outcome in ("started", "triggered"):
            run = schedule.run_for(cron.local(ticks[-1].at_ms).isoformat())
            commit = Operations(schedule.workflow.setup).queueing(run)
        namespace = self._store.namespace
        if await self._store.database.write(
            lambda tx: schedules.advance(tx, namespace, standing, reached_ms, ticks, commit)
        ):
            for tick in ticks:
                logger.info("Schedule %s, %s: %s.", schedule.name, cron.local(tick.at_ms), tick.outcome)
        return 0


_cron = functools.lru_cache(maxsize=1024)(Cron)


def due_ticks(schedule: Schedule, cron: Cron, standing: Standing, now_ms: int) -> list[Tick]:
    """What becomes of the ticks that are due. Only the last can start a run; with none, the next must wait."""
    due = list(
        itertools.islice(cron.between(standing.reached_ms, now_ms), 1 if schedule.missed == "all" else _MOST_COUNTED)
    )
    at_ms = due[-1] if len(due) < _MOST_COUNTED else cron.latest(now_ms)
    if schedule.missed == "none" and now_ms - at_ms > _ON_TIME_MS:
        return [Tick(at_ms, "missed", count=len(due))]
    missed = [Tick(due[-2], "missed", count=len(due) - 1)] if len(due) > 1 else []
    if standing.busy_since_ms is None or schedule.overlap == "allow":
        return [*missed, Tick(at_ms, "started")]
    # While catching up, the last run began after this tick's time, and so is no reason to skip it.
    if schedule.overlap == "wait" or at_ms <= standing.busy_since_ms:
        return []
    return [*missed, Tick(at_ms, "overlapped")]
