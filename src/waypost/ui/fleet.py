"""The API of the fleet's page."""

import time
from collections.abc import Sequence
from typing import Literal

from fastapi import params
from pydantic import BaseModel, ConfigDict

from waypost.runtime.client import WorkflowClient
from waypost.runtime.fleet import FleetStatus
from waypost.runtime.schedules.controls import ScheduleSummary
from waypost.ui.routing import Routes

_REST_FACTOR = 10  # Counting a large backlog takes a while, and open pages must not keep the store at it.


class ScheduleBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    name: str
    action: Literal["pause", "resume", "trigger"]


def add_fleet(routes: Routes, client: WorkflowClient, guards: Sequence[params.Depends]) -> None:
    latest: FleetStatus | None = None
    good_until = 0.0

    @routes.add("GET", "/fleet")
    async def fleet() -> FleetStatus:
        """The live workers, the unfinished runs by workflow and tenant, the limits and the schedules."""
        nonlocal latest, good_until
        if latest is None or time.monotonic() > good_until:
            began = time.monotonic()
            latest = await client.status()
            good_until = began + (time.monotonic() - began) * _REST_FACTOR
        return latest

    @routes.add("POST", "/schedules", guards)
    async def steer_schedule(body: ScheduleBody) -> ScheduleSummary:
        """Pause or resume a schedule, or have a worker start one run of it now."""
        nonlocal good_until
        await getattr(client.schedules, body.action)(body.name)
        good_until = 0
        return await client.schedules.get(body.name)
