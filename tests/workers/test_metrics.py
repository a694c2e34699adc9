from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from tests.workers.kit import HOUR_MS, chain, draft, gated, send
from waypost import Schedule, Worker, start_workflow
from waypost.integrations.metrics import observe_fleet


async def test_the_gauges_are_the_figures_of_the_status(store, client, clock):
    served, unserved = gated(store, send), chain(store, draft)
    await served.run()
    for _ in range(2):
        await start_workflow(unserved, tenant="acme")
    clock.advance(HOUR_MS)
    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    observe_fleet(store, meter_provider=provider)
    async with Worker(served, concurrency=7, schedules=[Schedule("rare", served, "0 0 29 2 *")]):
        [resource] = reader.get_metrics_data().resource_metrics
    points = {
        (metric.name.removeprefix("waypost."), *point.attributes.values()): point.value
        for metric in resource.scope_metrics[0].metrics
        for point in metric.data.data_points
    }
    assert 3600 <= points.pop(("queue.oldest_wait", "flow", "acme")) < 3700
    assert {name: value for name, value in points.items() if value} == {
        ("workers",): 1,
        ("workers.slots",): 7,
        ("runs", "flow", "acme", "ready"): 2,
        ("runs", "gated", "waiting"): 1,
        ("runs.stranded", "flow", "acme"): 2,
    }
    assert points["schedule.overdue", "rare"] == 0
