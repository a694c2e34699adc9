"""Seeing and steering the schedules that workers have registered, with nothing but their store."""

from dataclasses import dataclass

from waypost import clock
from waypost.errors import ValidationError
from waypost.history.values import check_count, check_name
from waypost.runtime.schedules.cron import Cron
from waypost.stores import presence, schedules
from waypost.stores.database import Operation, Transaction
from waypost.stores.schedules import Tick
from waypost.stores.store import Store


@dataclass(frozen=True, slots=True)
class ScheduleSummary:
    name: str
    workflow_name: str
    cron: str
    timezone: str
    paused: bool
    served: bool  # A live worker has it.
    last_tick: Tick | None
    next_tick_ms: int | None  # None while it is paused. One in the past has yet to be dealt with.


class Schedules:
    def __init__(self, store: Store) -> None:
        self._database, self._namespace = store.database, store.namespace

    async def all(self) -> list[ScheduleSummary]:
        return await self._database.read(lambda tx: summaries(tx, self._namespace))

    async def get(self, name: str) -> ScheduleSummary:
        found = {each.name: each for each in await self.all()}
        if check_name(name, "A schedule's name") not in found:
            known = f"It has: {', '.join(found)}." if found else "A worker registers its schedules when it starts."
            raise ValidationError(f"There is no schedule {name!r} in {self._database.label}. {known}")
        return found[name]

    async def ticks(self, name: str, *, limit: int = 50) -> list[Tick]:
        """What became of its latest ticks, newest first."""
        check_count(limit, "limit")
        await self.get(name)
        return await self._database.read(lambda tx: schedules.ticks(tx, self._namespace, name, limit))

    async def pause(self, name: str) -> None:
        await self._change(name, lambda tx: schedules.pause(tx, self._namespace, name))

    async def resume(self, name: str) -> None:
        """The ticks that passed while it was paused are not made up for."""
        await self._change(name, lambda tx: schedules.resume(tx, self._namespace, name, clock.now_ms()))

    async def trigger(self, name: str) -> None:
        """Have a worker start one run now, even if the schedule is paused or its last run is unfinished."""
        now_ms = clock.now_ms()
        await self._change(name, lambda tx: schedules.trigger(tx, self._namespace, name, now_ms))

    async def delete(self, name: str) -> None:
        """Forget a schedule that no worker has any more. Its runs stay."""
        if (await self.get(name)).served:
            raise ValidationError(f"A live worker has schedule {name!r}. Take it out of that code first, or pause it.")
        await self._database.write(lambda tx: schedules.delete(tx, self._namespace, name))

    async def _change(self, name: str, operation: Operation[None]) -> None:
        await self.get(name)
        await self._database.write(operation)


async def summaries(tx: Transaction, namespace: str) -> list[ScheduleSummary]:
    served = {name for worker in await presence.live_workers(tx, namespace) for name in worker.schedules}
    return [
        ScheduleSummary(
            *(each.name, each.workflow_name, each.cron, each.timezone, each.paused, each.name in served),
            next(iter(await schedules.ticks(tx, namespace, each.name, 1)), None),
            None if each.paused else Cron(each.cron, each.timezone).next(each.reached_ms),
        )
        for each in await schedules.standings(tx, namespace)
    ]
