"""Limits, through real runs."""

import asyncio
import io
import random
import threading

import httpx
import pytest

from tests.stores.own import OwnStore
from tests.workers import chaos_flows
from tests.workers.kit import chain, suspended, until
from tests.workers.processes import Fleet
from waypost import (
    AgentRunResult,
    CallbackWorkflowAdapter,
    Limit,
    ValidationError,
    Worker,
    WorkflowClient,
    WorkflowRetryPolicy,
    WorkflowStep,
    WorkflowUsage,
    current_step,
    fork_workflow,
    open_store,
    start_workflow,
    task,
    upgrade_workflow,
    workflow,
)
from waypost.clock import now_ms
from waypost.inspection.standing import awaited_in
from waypost.runtime.jobs.step_host import StepHost
from waypost.stores.transfer import export_runs, import_runs
from waypost.testing import SkippingClock, crash_at_every_commit, note_effect, step_context

ONE = Limit("one", concurrency=1)


class Gauge:
    def __init__(self):
        self.now = self.peak = 0
        self.order, self.open = [], asyncio.Event()

    async def work(self, name=None, seconds=0.005):
        self.now += 1
        self.peak = max(self.peak, self.now)
        self.order.append(name)
        try:
            await (self.open.wait() if name == "holder" else asyncio.sleep(seconds))
        finally:
            self.now -= 1


def limited(store, gauge, limit, name="flow", **options):
    async def work(ctx):
        await gauge.work(ctx.input)
        return ctx.attempt

    return chain(store, WorkflowStep("work", work, limit=limit, **options), name=name)


def too_many(**headers):
    request = httpx.Request("GET", "http://127.0.0.1/")
    return httpx.HTTPStatusError("429", request=request, response=httpx.Response(429, headers=headers, request=request))


async def left_over(store):
    sql = "SELECT state FROM waypost_tickets WHERE namespace = $1"
    return [row[0] for row in await store.database.read(lambda tx: tx.rows(sql, store.namespace))]


async def in_line(client, flow, **options):
    await suspended(client, run_id := await start_workflow(flow, **options))
    return run_id


async def test_callers_and_workers_share_a_concurrency(store, client):
    gauge = Gauge()
    flow = limited(store, gauge, Limit("few", concurrency=3))
    async with Worker(flow), Worker(flow):
        ids = await asyncio.gather(*(start_workflow(flow) for _ in range(15)))
        results = await asyncio.gather(*(flow.run() for _ in range(15)), *map(client.wait, ids))
    assert ({result.text for result in results}, len(gauge.order), await left_over(store)) == ({"1"}, 30, [])
    assert gauge.peak <= 3


async def test_the_line_goes_by_priority_and_tenant_and_uses_no_slot_attempt_or_timeout(store, client):
    gauge = Gauge()
    flow = limited(store, gauge, ONE, timeout_ms=400)
    holder = asyncio.create_task(limited(store, gauge, ONE, "holder").run(prompt="holder"))
    await until(lambda: gauge.order)
    async with Worker(flow, concurrency=1):
        ids = [await in_line(client, flow, prompt=f"a{number}", tenant="a") for number in range(4)]
        ids.append(await in_line(client, flow, prompt="b", tenant="b"))
        ids.append(await in_line(client, flow, prompt="urgent", priority=1))
        await client.cancel(await in_line(client, flow, prompt="cancelled", priority=2))
        assert [each.what for each in awaited_in(await store.journal.load(ids[0]))] == ["the limit 'one'"]
        [use] = (await client.status()).limits
        assert (use.limit, use.running, use.waiting) == (ONE, 1, 6)
        await asyncio.sleep(0.45)
        gauge.open.set()
        assert [(await client.wait(run_id)).text for run_id in ids] == ["1"] * 6
    await holder
    assert gauge.order == ["holder", "urgent", "a0", "b", "a1", "a2", "a3"]


async def test_a_tenant_at_its_own_limit_holds_up_no_other(store, client):
    gauge = Gauge()
    flow = limited(store, gauge, [Limit("all", concurrency=2), Limit("own", concurrency=1, per_tenant=True)])
    async with Worker(flow):
        await start_workflow(flow, prompt="holder", tenant="a")
        await until(lambda: gauge.order)
        held_back = await in_line(client, flow, prompt="a", tenant="a", priority=1)
        await client.wait(await start_workflow(flow, prompt="b", tenant="b"))
        gauge.open.set()
        await client.wait(held_back)
    assert gauge.order == ["holder", "b", "a"]


@pytest.mark.parametrize("on_worker", [False, True])
async def test_tasks_that_await_tasks_under_one_limit_do_not_deadlock(store, client, on_worker):
    gauge = Gauge()

    @task(limit=ONE)
    async def inner(number):
        await gauge.work()
        return number

    @task(limit=ONE)
    async def outer(number):
        await gauge.work()
        parts = await asyncio.gather(inner(number), inner(1))
        await gauge.work()
        return sum(parts)

    @workflow(checkpoint_store=store)
    async def both(ctx):
        return await asyncio.gather(*(outer(number) for number in range(3)))

    if on_worker:
        async with Worker(both):
            result = await client.wait(await start_workflow(both))
    else:
        result = await both.run()
    assert (result.text, gauge.peak, await left_over(store)) == ("[1, 2, 3]", 1, [])


async def test_a_step_gives_up_its_place_for_a_question_and_a_fork_has_its_own(store, client):
    async def ask(ctx):
        return await ctx.interrupt("go?") if ctx.input else "free"

    flow = chain(store, WorkflowStep("ask", ask, limit=ONE))
    assert (await flow.run(prompt="ask")).status == "suspended"
    assert (await flow.run()).text == "free"

    gauge = Gauge()
    flow = limited(store, gauge, ONE)
    async with Worker(flow):
        await start_workflow(flow, prompt="holder")
        await until(lambda: gauge.order)
        source = await in_line(client, flow, prompt="waits")
        fork = await fork_workflow(flow, source, queue=True)
        await suspended(client, fork.run_id)
        gauge.open.set()
        assert {(await client.wait(run_id)).status for run_id in (source, fork.run_id)} == {"completed"}


async def test_a_wide_fan_out_runs_each_task_and_its_function_once(memory):
    gauge, passes = Gauge(), []

    @task(limit=Limit("few", concurrency=4))
    async def one(number):
        await gauge.work(number, 0)

    @workflow(checkpoint_store=memory)
    async def wide(ctx):
        passes.append(1)
        await asyncio.gather(*map(one, range(100)))

    assert (await wide.run()).status == "completed"
    assert (gauge.order, len(passes)) == (list(range(100)), 1) and gauge.peak <= 4


async def test_a_task_that_is_given_up_leaves_the_line(store):
    gauge = Gauge()

    @task(limit=ONE)
    async def late():
        await gauge.work("late")

    @workflow(checkpoint_store=store)
    async def impatient(ctx):
        try:
            async with ctx.timeout("patience", 50):
                await late()
        except TimeoutError:
            await ctx.interrupt("what now?")

    holder = asyncio.create_task(limited(store, gauge, ONE).run(prompt="holder"))
    await until(lambda: gauge.order)
    assert (await impatient.run()).interrupts
    assert await left_over(store) == ["held"]
    gauge.open.set()
    await holder
    assert gauge.order == ["holder"]


async def test_a_thread_that_has_timed_out_keeps_its_place(memory):
    stop, gauge = threading.Event(), Gauge()

    @workflow(checkpoint_store=memory)
    async def goes_on(ctx):
        with pytest.raises(TimeoutError):
            await task(name="slow", limit=ONE, timeout_ms=20)(lambda: stop.wait(30))()
        await task(name="next", limit=ONE)(lambda: gauge.order.append(stop.is_set()))()

    running = asyncio.create_task(goes_on.run())
    await asyncio.sleep(0.2)
    stop.set()
    assert ((await running).status, gauge.order) == ("completed", [True])


class Spender:
    name = "spender"

    def __init__(self):
        self.spent = []

    async def respond(self, ctx):
        self.spent.append((now_ms(), ctx.state["tokens"]))
        return AgentRunResult("ok", usage=WorkflowUsage(1, ctx.state["tokens"], 0))


async def test_no_minute_has_more_tokens_than_the_limit_and_unused_estimates_come_back(store):
    chance, spender = random.Random(1), Spender()
    limit = Limit("model", requests_per_minute=100, tokens_per_minute=20_000, tokens_per_request=2000)
    flow = chain(store, WorkflowStep("ask", spender, limit=limit))
    with SkippingClock():
        await asyncio.gather(*(flow.run(state={"tokens": chance.randint(500, 2000)}) for _ in range(40)))
    times = [at for at, _ in spender.spent]
    assert max(sum(tokens for at, tokens in spender.spent if start <= at < start + 60_000) for start in times) <= 20_000


async def test_a_request_that_could_never_fit_fails_at_once_and_says_so(memory):
    flow = limited(memory, Gauge(), Limit("small", tokens_per_minute=2000), retry_policy=WorkflowRetryPolicy(3))
    result = await flow.run(prompt="word " * 1000)
    assert "can never fit limit 'small'" in str(result.error) and result.step_results[0].attempts == 1


@pytest.mark.parametrize("as_task", [False, True])
async def test_a_retry_waits_for_retry_after_without_any_limit(memory, as_task):
    times, policy = [], WorkflowRetryPolicy(2, max_backoff_ms=10)

    async def call(*_):
        times.append(now_ms())
        if len(times) == 1:
            raise RuntimeError from too_many(**{"Retry-After": "3"})

    async def calling(ctx):
        await task(retry_policy=policy)(call)()

    with SkippingClock():
        result = await chain(memory, calling if as_task else WorkflowStep("call", call, retry_policy=policy)).run()
    assert result.status == "completed" and 3000 <= times[1] - times[0] < 4000


@pytest.mark.parametrize(("seconds", "pause_ms"), [("30", 30_000), ("99999999999", 3_600_000)])
async def test_a_429_pauses_all_who_share_the_limit_for_up_to_an_hour(store, client, clock, seconds, pause_ms):
    def refused(ctx):
        raise too_many(**{"Retry-After": seconds})

    gauge = Gauge()
    await chain(store, WorkflowStep("call", refused, limit=ONE), name="refused").run()
    flow = limited(store, gauge, ONE)
    async with Worker(flow):
        run_id = await in_line(client, flow)
        assert pause_ms / 2 < (await client.status()).limits[0].paused_until_ms - now_ms() <= pause_ms
        clock.advance(pause_ms)
        assert (await client.wait(run_id)).status == "completed"


async def test_the_latest_definition_holds_for_those_who_wait(store, client):
    gauge = Gauge()
    flow = limited(store, gauge, Limit("changing", concurrency=1))
    async with Worker(flow, grace_ms=0):
        await start_workflow(flow, prompt="holder")
        await until(lambda: gauge.order)
        waiting = await in_line(client, flow)
        await limited(store, gauge, Limit("changing", concurrency=3), "newer").run()
        gauge.open.set()
        assert (await client.wait(waiting)).status == "completed"
    assert gauge.peak > 1


async def test_a_run_in_line_goes_on_in_another_store_and_after_its_workers_were_gone(store, client, memory):
    gauge = Gauge()
    flow = limited(store, gauge, ONE)
    holder = asyncio.create_task(limited(store, gauge, ONE, "holder").run(prompt="holder"))
    await until(lambda: gauge.order)
    async with Worker(flow):
        run_id = await in_line(client, flow)
    await export_runs(store, file := io.BytesIO(), run_ids=[run_id])
    await import_runs(memory, file, lambda schema: None)
    gauge.open.set()
    await holder
    assert await left_over(store) == []  # No room is kept for a run that nobody would take up.
    for each in store, memory:
        async with Worker(flow.with_store(each)):
            assert (await WorkflowClient(each).wait(run_id)).status == "completed"


async def test_limited_tasks_survive_a_crash_at_every_commit():
    @task(limit=ONE)
    async def double(number):
        note_effect(f"double {number}", key=current_step().effect_key)
        await asyncio.sleep(0)
        return 2 * number

    @workflow
    async def flow(ctx):
        return await asyncio.gather(*map(double, range(3)))

    assert {result.text for result in await crash_at_every_commit(flow)} == {"[0, 2, 4]"}


async def test_a_step_called_alone_has_no_limits():
    with step_context():
        assert await task(name="one", limit=ONE)(lambda: 1)() == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Limit("x"), "needs requests_per_minute"),
        (lambda: Limit("x", concurrency=0), "at least 1"),
        (lambda: Limit("x", tokens_per_minute=10, tokens_per_request=11), "never fit"),
        (lambda: WorkflowStep("s", print, limit=3), "must be a Limit"),
        (lambda: task(limit=[ONE, Limit("one", concurrency=2)])(too_many), "Two different limits"),
        (lambda: WorkflowStep("s", limited(None, None, None), limit=ONE), "takes no limit"),
    ],
)
def test_a_bad_limit_is_refused_when_it_is_made(make, message):
    with pytest.raises(ValidationError, match=message):
        make()


async def test_a_limit_needs_a_built_in_store():
    assert "built-in store" in str((await limited(OwnStore(), Gauge(), ONE).run()).error)


async def test_a_step_on_an_engine_is_counted_by_its_caller_which_hears_of_a_429(memory):
    times = []

    def call(ctx):
        times.append(now_ms())
        if ctx.attempt == 1:
            raise too_many(**{"Retry-After": "3"})

    step = WorkflowStep("call", call, executor_ref="call", limit=ONE, retry_policy=WorkflowRetryPolicy(2))
    flow = chain(memory, step)
    with SkippingClock():
        result = await flow.with_adapter(CallbackWorkflowAdapter("here", StepHost([flow]).dispatch)).run()
        [use] = (await WorkflowClient(memory).status()).limits
    assert (result.status, use.requests) == ("completed", 2) and times[1] - times[0] >= 3000


async def test_a_limit_holds_across_processes_and_a_killed_ones_places_come_free(store_url, tmp_path):
    async with open_store(store_url) as store:
        client, (flow, _) = WorkflowClient(store), chaos_flows.build(store)["limited"]
        with Fleet(chaos_flows.__name__, tmp_path, store_url) as fleet:
            doomed, state = fleet.start(), {"count": {"n": 0}}
            ids = [await start_workflow(flow, prompt="hold", state=state) for _ in range(4)]
            await until(lambda: len(fleet.notes(what="step", path="scarce")) == chaos_flows.SCARCE.concurrency)
            other = fleet.start()
            await until(lambda: fleet.is_serving(other))
            ids.append(await start_workflow(flow, state=state))
            await asyncio.sleep(0.5)
            assert {note.pid for note in fleet.notes(path="scarce")} == {doomed.pid}
            doomed.kill()
            doomed.wait()
            (tmp_path / "go").touch()
            assert {(await client.wait(run_id)).status for run_id in ids} == {"completed"}


@pytest.mark.parametrize(("name", "in_line"), [("work", 3), ("renamed", 0)])
async def test_an_upgrade_leaves_nothing_in_line_that_nobody_would_come_for(store, client, name, in_line):
    """Each such ticket would keep the only place empty for ten seconds."""
    began, go = asyncio.Event(), asyncio.Event()

    async def work(ctx):
        began.set()
        await go.wait()

    async def waiting():
        [use] = (await client.status()).limits
        return use.waiting

    async def all_wait():
        return len(await client.runs(status="suspended")) == 3

    old = chain(store, WorkflowStep("work", work, limit=ONE))
    new = chain(store, WorkflowStep(name, work, limit=ONE), WorkflowStep("more", work))
    first = asyncio.create_task(old.run())
    await began.wait()
    async with Worker([old]):
        run_ids = [await start_workflow(old) for _ in range(3)]
        await until(all_wait)
    for run_id in run_ids:
        await upgrade_workflow(new, run_id, renamed={} if name == "work" else {"work": name})
    assert await waiting() == in_line
    go.set()
    await first

    async def all_done():
        return len(await client.runs(status="completed")) == 4

    async with Worker([new]):
        await until(all_done)
    assert await waiting() == 0
