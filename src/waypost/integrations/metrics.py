"""The figures of `waypost status` as OpenTelemetry gauges: call `observe_fleet()` once."""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation

from waypost import clock
from waypost.runtime.client import WorkflowClient
from waypost.runtime.fleet import FleetStatus
from waypost.stores.store import Store
from waypost.threads import in_background

_FRESH_SECONDS = 1  # The gauges of one collection share one reading.

Points = Iterator[tuple[float, dict[str, str]]]
_GAUGES: list[tuple[str, str, Callable[[FleetStatus], Points]]] = []


def observe_fleet(
    store: Store | str | os.PathLike[str] | None = None, *, meter_provider: metrics.MeterProvider | None = None
) -> None:
    """The figures are those of the whole store, so one process is enough. They are read at each collection."""
    client, lock = WorkflowClient(store), threading.Lock()
    latest: tuple[float, FleetStatus] | None = None

    def observe(points: Callable[[FleetStatus], Points], options: CallbackOptions) -> list[Observation]:
        nonlocal latest
        with lock:
            if latest is None or time.monotonic() > latest[0] + _FRESH_SECONDS:
                status = in_background(client.status()).result(options.timeout_millis / 1000)
                latest = time.monotonic(), status
            found = points(latest[1])
        return [
            Observation(value, {f"waypost.{key}": each for key, each in about.items() if each})
            for value, about in found
        ]

    meter = metrics.get_meter("waypost", meter_provider=meter_provider)
    for name, unit, points in _GAUGES:
        meter.create_observable_gauge(name, [functools.partial(observe, points)], unit, points.__doc__ or "")


def _gauge(name: str, unit: str) -> Callable[[Callable[[FleetStatus], Points]], None]:
    return lambda points: _GAUGES.append((f"waypost.{name}", unit, points))


@_gauge("workers", "{worker}")
def _workers(status: FleetStatus) -> Points:
    """Live workers."""
    yield len(status.workers), {}


@_gauge("workers.slots", "{run}")
def _slots(status: FleetStatus) -> Points:
    """How many runs the live workers can drive at once."""
    yield sum(worker.concurrency for worker in status.workers), {}


@_gauge("runs", "{run}")
def _runs(status: FleetStatus) -> Points:
    """Unfinished runs that are running, ready for a worker, or waiting."""
    for each in status.backlogs:
        for state in "running", "ready", "waiting":
            yield getattr(each, state), {"workflow": each.workflow_name, "tenant": each.tenant or "", "state": state}


@_gauge("runs.stranded", "{run}")
def _stranded(status: FleetStatus) -> Points:
    """Unfinished runs that no live process can continue."""
    for each in status.backlogs:
        yield each.stranded, {"workflow": each.workflow_name, "tenant": each.tenant or ""}


@_gauge("queue.oldest_wait", "s")
def _oldest_wait(status: FleetStatus) -> Points:
    """How long the oldest ready run has waited for a worker."""
    for each in status.backlogs:
        yield each.oldest_wait_ms / 1000, {"workflow": each.workflow_name, "tenant": each.tenant or ""}


@_gauge("limit.utilization", "1")
def _utilization(status: FleetStatus) -> Points:
    """The share of a limit's requests or tokens that the last minute used, or of its concurrency that is in use."""
    for use in status.limits:
        for of, used, most in (
            ("requests", use.requests, use.limit.requests_per_minute),
            ("tokens", use.tokens, use.limit.tokens_per_minute),
            ("concurrency", use.running, use.limit.concurrency),
        ):
            if most:
                yield used / most, {"limit": use.limit.name, "tenant": use.tenant or "", "resource": of}


@_gauge("limit.waiting", "{request}")
def _waiting(status: FleetStatus) -> Points:
    """Requests in line at a limit."""
    for use in status.limits:
        yield use.waiting, {"limit": use.limit.name, "tenant": use.tenant or ""}


@_gauge("schedule.overdue", "s")
def _overdue(status: FleetStatus) -> Points:
    """How long ago a schedule's next tick was due, or 0."""
    for each in status.schedules:
        yield max(0, clock.now_ms() - (each.next_tick_ms or clock.now_ms())) / 1000, {"schedule": each.name}


@_gauge("schedule.paused", "1")
def _paused(status: FleetStatus) -> Points:
    """1 for a schedule that is paused."""
    for each in status.schedules:
        yield int(each.paused), {"schedule": each.name}
