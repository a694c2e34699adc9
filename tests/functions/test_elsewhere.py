"""The tasks of a workflow function, through an adapter. tests/engines has the real engines."""

import asyncio
import contextlib
import threading

import httpx
import pytest

from tests.functions.kit import answer, signal
from tests.functions.programs import generate
from tests.functions.test_at_random import SEEDS, Trial
from tests.workers.kit import until
from waypost import (
    Limit,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowRejectedError,
    WorkflowRetryPolicy,
    WorkflowStepOutcome,
    WorkflowStepRequest,
    current_step,
    resume_workflow,
    retry_workflow,
    task,
    workflow,
)
from waypost.calls.registry import TASKS
from waypost.engines.calling import _key_of
from waypost.errors import WorkflowEngineError
from waypost.runtime.jobs.losses import lost
from waypost.runtime.jobs.step_host import StepHost


class Engine:
    """Like the real ones, it runs each key once, and goes on when its caller is gone."""

    backend, capabilities, takes_every_step = "test", None, True

    def __init__(self, flow):
        self.host = StepHost([flow], deps="the worker's")
        self.flow = flow.with_adapter(self)
        self.steps, self.sent, self.cancelled = {}, [], []

    async def dispatch(self, request):
        if (key := _key_of(request)) not in self.steps:
            self.sent.append(request.executor_ref)
            self.steps[key] = asyncio.create_task(self.host.dispatch(WorkflowStepRequest.from_json(request.to_json())))
        await asyncio.wait([self.steps[key]])
        if self.steps[key].cancelled():
            return lost(request, WorkflowEngineError("It was cancelled."), retryable=True)
        return WorkflowStepOutcome.from_json(self.steps[key].result().to_json())

    async def cancel(self, request):
        self.cancelled.append(request.executor_ref)
        self.steps[_key_of(request)].cancel()
        await asyncio.wait([self.steps[_key_of(request)]])


@task
def whose(number: int) -> tuple[str, int]:
    return current_step().deps, number


@task
async def hang() -> None:
    await asyncio.Event().wait()


async def test_only_the_tasks_are_sent(memory):
    @workflow
    async def inner(ctx) -> tuple[str, int]:
        return await whose(2)

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> list[tuple[str, int]]:
        return [await whose(1), await inner(), (await ctx.once("here", lambda: ctx.deps), 3)]

    engine = Engine(flow)
    result = await engine.flow.run(deps="the caller's")
    assert result.value == [("the worker's", 1), ("the worker's", 2), ("the caller's", 3)]
    assert engine.sent == ["whose", "whose"]


async def test_a_task_that_waits_comes_home_and_repeats_no_call_inside_it(store):
    paid = []

    @task
    async def pay(what: str) -> str:
        paid.append(what)
        return what

    @task
    async def order() -> list[str]:
        ctx, first = current_step(), await pay("deposit")
        with pytest.raises(WorkflowRejectedError) as refusal:
            await ctx.interrupt("discount")
        return [first, refusal.value.reason, await pay(await ctx.wait_for_signal("rest"))]

    @workflow(checkpoint_store=store)
    async def flow(ctx) -> list[str]:
        return await order()

    remote = Engine(flow).flow
    waiting = await answer(remote, await remote.run(), approved=False, reason="no")
    assert (await signal(remote, waiting, "rest", "balance")).value == ["deposit", "no", "balance"]
    assert paid == ["deposit", "balance"]


async def test_an_error_comes_back_as_itself_and_the_tasks_policy_decides(memory):
    @task(retry_policy=WorkflowRetryPolicy(3, 1, retry_if=lambda error: error.response.status_code == 503))
    async def fetch() -> None:
        request = httpx.Request("GET", "http://shop.invalid")
        httpx.Response(503 if current_step().attempt == 1 else 404, request=request).raise_for_status()

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> int:
        try:
            await fetch()
        except httpx.HTTPStatusError as error:
            return error.response.status_code

    engine = Engine(flow)
    assert ((await engine.flow.run()).value, engine.sent) == (404, ["fetch", "fetch"])


async def test_a_failure_that_a_task_went_on_from_stands(memory):
    @task
    async def ship() -> None:
        raise ConnectionError

    @task
    async def fulfil() -> None:
        try:
            await ship()
        except ConnectionError:
            await whose(0)
            raise

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> None:
        await fulfil()

    remote = Engine(flow).flow
    with pytest.raises(WorkflowConflictError, match="went on to whose"):
        await retry_workflow(remote, (await remote.run()).run_id)


async def test_a_call_that_loses_a_race_or_times_out_is_cancelled_there(memory):
    slow = task(name="slow", timeout_ms=20)(hang.function)

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> None:
        loser = asyncio.create_task(hang())
        with pytest.raises(TimeoutError):
            await slow()
        loser.cancel()
        await whose(0)

    engine = Engine(flow)
    assert ((await engine.flow.run()).status, engine.cancelled) == ("completed", ["slow", "hang"])


async def test_a_question_inside_a_call_that_is_given_up_leaves_the_inbox(memory):
    @task
    async def consult() -> None:
        await current_step().interrupt("advice")

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> None:
        loser = asyncio.create_task(consult())
        await ctx.wait_for_signal("enough")
        loser.cancel()
        await ctx.wait_for_signal("end")

    remote = Engine(flow).flow
    waiting = await signal(remote, await remote.run(), "enough")
    assert (waiting.status, waiting.interrupts) == ("suspended", [])


async def test_a_quick_plain_task_does_not_wait_for_a_slow_ones_thread(memory):
    release = threading.Event()

    @task
    def blocked() -> bool:
        return release.wait(30)

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> bool:
        slow = asyncio.create_task(blocked())
        await whose(0)
        await ctx.once("release", release.set)
        return await slow

    assert (await Engine(flow).flow.run()).value is True


@pytest.mark.parametrize("ending", ["the caller stops", "the run is cancelled"])
async def test_a_task_goes_on_without_its_caller_but_not_without_its_run(memory, ending):
    release = asyncio.Event()

    @task
    async def held() -> str:
        await release.wait()
        return "done"

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> str:
        return await held()

    engine, client = Engine(flow), WorkflowClient(memory)
    running = asyncio.create_task(engine.flow.run())
    await until(lambda: engine.sent)
    [run] = await client.runs()
    if ending == "the run is cancelled":
        await client.cancel(run.run_id)
        assert ((await running).status, engine.cancelled) == ("cancelled", ["held"])
        return
    running.cancel()
    await asyncio.wait([running])
    release.set()
    assert (await resume_workflow(engine.flow, run.run_id)).value == "done"
    assert (engine.sent, engine.cancelled) == (["held"], [])


async def test_an_undo_runs_there_too(memory):
    undone = []

    @task
    async def book(room: int) -> str:
        return f"booking {room}"

    @book.undo
    async def unbook(booking: str, room: int) -> None:
        undone.append((booking, current_step().deps))

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> None:
        await book(7)
        raise ConnectionError

    assert ((await Engine(flow).flow.run()).status, undone) == ("failed", [("booking 7", "the worker's")])


async def test_a_task_that_the_worker_cannot_tell_from_another_fails_the_run_past_any_except(memory):
    twins = [task(name="twin")(whose.function) for _ in range(2)]

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> None:
        try:
            await twins[0](1)
        except Exception:
            await whose(0)

    engine = Engine(flow)
    assert "2 tasks named 'twin'" in str((await engine.flow.run()).error)
    assert engine.sent == ["twin"]


async def test_a_limit_that_the_worker_cannot_keep_fails_the_run_past_any_except(memory):
    limited = task(name="limited", limit=Limit("scarce", concurrency=1))(whose.function)

    @task
    async def around() -> None:
        await limited(1)

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> None:
        with contextlib.suppress(Exception):
            await around()

    assert "Give the limit to the step or task around it" in str((await Engine(flow).flow.run()).error)


@pytest.mark.parametrize("seed", SEEDS[::3])
async def test_random_programs_survive_crashes_of_their_caller(seed, memory, monkeypatch):
    tree = generate(seed, 2)
    for crash_at in range(1 + seed % 4, 24, 4):
        trial = Trial(seed, memory, monkeypatch, crash_at)
        monkeypatch.setattr(TASKS, "find", lambda name, *_, shop=trial.shop: [getattr(shop, name)])
        engine = Engine(trial.shop.workflow(tree, checkpoint_store=memory))
        trial.check(await trial.to_the_end(engine.flow))
        await asyncio.gather(*engine.steps.values(), return_exceptions=True)
