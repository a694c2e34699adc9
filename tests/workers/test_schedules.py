import asyncio
import contextlib
import datetime
import itertools
import random
from typing import TypedDict

import pytest

from tests.workers.kit import HOUR_MS, approve, chain, gated, send, until
from waypost import Schedule, ValidationError, Worker, WorkflowClient, WorkflowStep, workflow
from waypost.runtime.schedules import ticker
from waypost.runtime.schedules.cron import Cron


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(ticker, "_LOOK_SECONDS", 0.02)


def ms(text):
    return int(datetime.datetime.fromisoformat(text).timestamp() * 1000)


def go_to(clock, text):
    clock.advance(ms(text) - clock.now_ms())


async def tell(ctx):
    return ctx.state["tick"]


@contextlib.asynccontextmanager
async def workers(schedule, count=3):
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(count):
            await stack.enter_async_context(Worker([], schedules=[schedule]))
        yield


async def caught_up(client, clock):
    async def look():
        return (await client.schedules.get("s")).next_tick_ms > clock.now_ms()

    await until(look)
    for run in await client.runs():
        await client.wait(run.run_id)


async def told(client):
    return [(await client.wait(run.run_id)).text for run in reversed(await client.runs(metadata={"schedule": "s"}))]


async def outcomes(client):
    return [(tick.outcome, tick.count) for tick in reversed(await client.schedules.ticks("s"))]


@pytest.mark.parametrize(
    ("start", "ticks"),
    [
        ("2090-03-25T12:00Z", ["2090-03-26T03:00:00+02:00", "2090-03-27T02:30:00+02:00"]),
        ("2090-10-28T12:00Z", ["2090-10-29T02:30:00+02:00", "2090-10-30T02:30:00+01:00"]),
    ],
)
async def test_three_workers_start_one_run_a_day_across_a_clock_change(store, client, clock, start, ticks):
    go_to(clock, start)
    async with workers(Schedule("s", chain(store, tell), "30 2 * * *", timezone="Europe/Berlin")):
        for _ in range(48):
            clock.advance(HOUR_MS)
            await caught_up(client, clock)
    assert await told(client) == ticks


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "America/Havana"])
def test_a_daily_line_ticks_once_a_day_wherever_it_is_asked_from(zone):
    chance = random.Random(zone)
    for line in "0 0 * * *", "30 2 * * *", "45 1 * * *", "30 23 * * *":
        cron = Cron(line, zone)
        ticks = list(itertools.islice(cron.after(ms("2030-01-01T12:00Z")), 365))
        assert {(cron.local(b).date() - cron.local(a).date()).days for a, b in itertools.pairwise(ticks)} == {1}
        for a, b in itertools.pairwise(ticks):
            for at in a, min(a + chance.randrange(2 * HOUR_MS), b - 1), b - 1:
                assert cron.next(at) == b
            if b - a != 24 * HOUR_MS:
                assert (cron.latest(b - 1), cron.latest(b), cron.latest(b + HOUR_MS)) == (a, b, b)


@pytest.mark.parametrize(
    ("missed", "hours", "recorded"),
    [
        ("latest", ["03"], [("missed", 2), ("started", 1)]),
        ("all", ["01", "02", "03"], [("started", 1)] * 3),
        ("none", [], [("missed", 3)]),
    ],
)
async def test_after_downtime(store, client, clock, missed, hours, recorded):
    schedule = Schedule("s", chain(store, tell), "0 * * * *", missed=missed)
    go_to(clock, "2090-01-01T00:30Z")
    async with workers(schedule, 1):
        pass
    clock.advance(3 * HOUR_MS)
    async with workers(schedule):
        await caught_up(client, clock)
    assert ([tick[11:13] for tick in await told(client)], await outcomes(client)) == (hours, recorded)


async def test_years_of_downtime_run_the_latest_tick(memory, clock):
    client, schedule = WorkflowClient(memory), Schedule("s", chain(memory, tell), "* * * * *")
    async with workers(schedule, 1):
        go_to(clock, "2090-01-01T00:30:05Z")
        await caught_up(client, clock)
    assert await told(client) == ["2090-01-01T00:30:00+00:00"]


@pytest.mark.parametrize(("overlap", "second"), [("skip", "overlapped"), ("allow", "started"), ("wait", "started")])
async def test_a_tick_while_the_last_run_is_unfinished(store, client, clock, overlap, second):
    go_to(clock, "2090-01-01T00:30Z")
    async with workers(Schedule("s", gated(store, send), "0 * * * *", overlap=overlap)):
        clock.advance(HOUR_MS)
        await caught_up(client, clock)
        [first] = await client.runs()
        clock.advance(HOUR_MS)
        if overlap == "wait":
            await asyncio.sleep(0.1)
            assert len(await client.runs()) == 1
            await approve(client, first.run_id)
        await caught_up(client, clock)
    assert await outcomes(client) == [("started", 1), (second, 1)]
    assert len(await client.runs()) == 1 + (second == "started")


async def test_a_triggered_run_does_not_hide_that_the_last_ticks_is_unfinished(store, client, clock):
    async def triggered():
        return next((tick.run_id for tick in await client.schedules.ticks("s") if tick.outcome == "triggered"), None)

    go_to(clock, "2090-01-01T00:30Z")
    async with workers(Schedule("s", gated(store, send), "0 * * * *")):
        clock.advance(HOUR_MS)
        await caught_up(client, clock)
        await client.schedules.trigger("s")
        await client.cancel(await until(triggered))
        clock.advance(HOUR_MS)
        await caught_up(client, clock)
    assert await outcomes(client) == [("started", 1), ("triggered", 1), ("overlapped", 1)]


async def test_pausing_triggering_resuming_changing_and_deleting(store, client, clock):
    flow = chain(store, tell)
    go_to(clock, "2090-01-01T00:30Z")
    async with workers(Schedule("s", flow, "0 * * * *", priority=2, tenant="acme")):
        await client.schedules.pause("s")
        clock.advance(2 * HOUR_MS)
        await client.schedules.trigger("s")
        [run] = await until(client.runs)
        paused = await client.schedules.get("s")
        assert (paused.paused, paused.served, paused.next_tick_ms) == (True, True, None)
        assert (paused.last_tick.run_id, run.priority, run.tenant) == (run.run_id, 2, "acme")
        await client.schedules.resume("s")
        assert (await client.schedules.get("s")).next_tick_ms == ms("2090-01-01T03:00Z")
        async with workers(Schedule("s", flow, "15 1 * * *"), 1):
            assert (await client.schedules.get("s")).next_tick_ms == ms("2090-01-02T01:15Z")
        with pytest.raises(ValidationError, match="live worker"):
            await client.schedules.delete("s")
    assert await outcomes(client) == [("triggered", 1)]
    await client.schedules.delete("s")
    with pytest.raises(ValidationError, match="no schedule 's'"):
        await client.schedules.pause("s")


class Dated(TypedDict):
    tick: datetime.datetime


class Undated(TypedDict):
    folder: str


async def test_a_typed_state_gets_the_tick_only_if_it_declares_it(memory, clock):
    def keys(ctx):
        return repr({key: type(value).__name__ for key, value in ctx.state.items()})

    client = WorkflowClient(memory)
    for state_type, state in (Dated, None), (Undated, {"folder": "in"}):
        async with workers(
            Schedule("s", chain(memory, WorkflowStep("keys", keys), state_type=state_type), "0 * * * *", state=state), 1
        ):
            clock.advance(HOUR_MS)
            await caught_up(client, clock)
    assert await told(client) == ["{'tick': 'datetime'}", "{'folder': 'str'}"]
    with pytest.raises(ValidationError, match="folder"):
        await Worker(
            [], schedules=Schedule("s", chain(memory, WorkflowStep("keys", keys), state_type=Undated), "0 * * * *")
        ).run()


async def test_a_workflow_function_gets_the_tick_only_if_it_has_that_parameter(memory, clock):
    @workflow(checkpoint_store=memory)
    async def dated(ctx, folder: str, tick: datetime.datetime):
        return f"{folder} {tick.minute}"

    @workflow(checkpoint_store=memory)
    async def undated(ctx, folder: str):
        return folder

    client = WorkflowClient(memory)
    for flow, state in (dated, {"folder": "in"}), (undated.with_args("out"), None):
        async with workers(Schedule("s", flow, "7 * * * *", state=state), 1):
            clock.advance(HOUR_MS)
            await caught_up(client, clock)
    assert await told(client) == ["in 7", "out"]


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("0 25 * * *", {}, "Bad hour"),
        ("@daily", {}, "such as '0 2"),
        ("0 0 30 2 *", {}, "Bad day-of-month"),
        ("0 0 2 * * *", {}, "hour must be"),
        (None, {}, "is text"),
        ("0 2 * * *", {"timezone": "Europe/Atlantis"}, "Atlantis"),
        ("0 2 * * *", {"timezone": "../x"}, "unknown"),
        ("0 2 * * *", {"missed": "some"}, "latest, all, none"),
    ],
)
def test_a_bad_schedule_is_refused_when_it_is_made(memory, line, options, message):
    with pytest.raises(ValidationError, match=message):
        Schedule("s", chain(memory, tell), line, **options)


async def test_a_worker_refuses_two_schedules_of_one_name(memory):
    flow = chain(memory, tell)
    with pytest.raises(ValidationError, match="Two schedules"):
        await Worker(flow, schedules=[Schedule("s", flow, "0 1 * * *"), Schedule("s", flow, "0 2 * * *")]).run()
