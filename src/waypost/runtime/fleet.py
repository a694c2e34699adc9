"""How a store's fleet stands: the one account behind `waypost status`, the inspector's page and the metrics."""

from dataclasses import dataclass

from waypost import clock
from waypost.runtime.schedules.controls import ScheduleSummary, summaries
from waypost.stores import presence
from waypost.stores.backlog import Backlog, backlogs
from waypost.stores.database import Transaction
from waypost.stores.limits.desk import LimitUse, uses
from waypost.stores.presence import WorkerSummary


@dataclass(frozen=True, slots=True)
class FleetStatus:
    workers: list[WorkerSummary]
    backlogs: list[Backlog]
    limits: list[LimitUse]
    schedules: list[ScheduleSummary]


async def fleet_status(tx: Transaction, namespace: str) -> FleetStatus:
    return FleetStatus(
        await presence.live_workers(tx, namespace),
        await backlogs(tx, namespace, clock.now_ms()),
        await uses(tx, namespace),
        await summaries(tx, namespace),
    )
