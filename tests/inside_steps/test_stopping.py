"""Steps that time out, fail beside others, exit or are handed back while an effect is at work."""

import asyncio
import sys
import threading

import pytest

from tests.graphs.kit import abandon, graph, launch, until
from tests.inside_steps.flows import TWICE, Service, alone, error, output
from waypost import (
    Worker,
    WorkflowClient,
    WorkflowRetryPolicy,
    WorkflowStep,
    WorkflowTimeoutError,
    current_step,
    resume_workflow,
    retry_workflow,
    start_workflow,
)
from waypost.calls.frame import Stage
from waypost.runtime.driving import driver


class Slow:
    """A plain function whose first call lasts until its step is told to stop. It returns its count of calls."""

    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        frame = current_step()._frame
        while self.calls == 1 and frame.stage is Stage.OPEN:
            threading.Event().wait(0.005)
        return self.calls


def plain(slow):
    return lambda ctx: ctx.once("pay", slow)


def awaited(slow):
    async def work(ctx):
        return await ctx.once("pay", slow)

    return work


async def cancelled_driver(workflow, slow):
    task, run_id = await launch(workflow)
    await until(lambda: slow.calls)
    await abandon(task)
    return await resume_workflow(workflow, run_id)


async def stopped_worker(workflow, slow):
    run_id = await start_workflow(workflow)
    async with Worker(workflow, grace_ms=0):
        await until(lambda: slow.calls)
    return await resume_workflow(workflow, run_id)


handed_back = pytest.mark.parametrize("hand_back", [cancelled_driver, stopped_worker])
either_kind = pytest.mark.parametrize("kind", [plain, awaited])


@handed_back
@either_kind
async def test_a_plain_effect_that_ends_during_a_hand_back_is_kept_whatever_it_emits(store, hand_back, kind):
    slow = Slow()
    workflow = alone(kind(lambda: [slow(), current_step().emit("done")]), store)
    assert (output(await hand_back(workflow, slow)), slow.calls) == ([1, None], 1)


@handed_back
@pytest.mark.parametrize("caught", [Exception, BaseException])
@pytest.mark.parametrize("inside_an_effect", [False, True])
async def test_what_a_step_makes_of_a_call_that_a_hand_back_denied_is_discarded(hand_back, caught, inside_an_effect):
    slow, charge = Slow(), Service()

    def order():
        slow()
        try:
            return current_step().once("charge", charge)
        except caught:
            return "declined"

    workflow = alone(plain(order) if inside_an_effect else lambda ctx: order())
    assert (output(await hand_back(workflow, slow)), len(charge.calls)) == (1, 1)


@either_kind
@pytest.mark.parametrize("backoff_ms", [0, 100])
async def test_a_plain_effect_that_outlives_its_timeout_is_replayed_by_the_retry(store, kind, backoff_ms):
    slow = Slow()
    workflow = alone(kind(slow), store, timeout_ms=200, retry_policy=WorkflowRetryPolicy(20, backoff_ms))
    assert (output(await workflow.run()), slow.calls) == (1, 1)


async def test_a_late_per_attempt_effect_is_made_anew():
    slow = Slow()
    workflow = alone(lambda ctx: ctx.once("draft", slow, per_attempt=True), timeout_ms=300, retry_policy=TWICE)
    assert output(await workflow.run()) == 2


async def test_a_late_effect_that_was_denied_a_call_is_not_kept_and_nothing_follows_it():
    slow, followed = Slow(), []

    def order():
        slow()
        try:
            return current_step().once("charge", str, "charged")
        except Exception:
            return "declined"

    workflow = alone(lambda ctx: followed.append(ctx.once("order", order)), timeout_ms=300, retry_policy=TWICE)
    assert ((await workflow.run()).status, followed) == ("completed", ["charged"])


async def test_a_coroutine_that_a_late_thread_returns_is_not_begun():
    slow, pay = Slow(), Service()
    workflow = alone(plain(lambda: pay(slow())), timeout_ms=300, retry_policy=TWICE)
    assert (output(await workflow.run()), pay.calls) == (1, [(2,)])


@either_kind
async def test_a_run_that_fails_records_a_siblings_plain_effect_first(store, kind):
    slow = Slow()

    async def check(ctx):
        await until(lambda: slow.calls)
        assert ctx.deps

    steps = [WorkflowStep("pay", kind(slow), output_key="out"), WorkflowStep("check", check)]
    workflow = graph(steps, checkpoint_store=store)
    failed = await workflow.run()
    assert [step.status for step in failed.step_results] == ["cancelled", "failed"]
    assert (output(await retry_workflow(workflow, failed.run_id, deps=True)), slow.calls) == (1, 1)


async def test_an_effect_that_hangs_does_not_keep_its_run_from_failing(monkeypatch):
    monkeypatch.setattr(driver, "_LATE_CALL_SECONDS", 0.05)
    release = threading.Event()
    result = await alone(lambda ctx: ctx.once("hang", release.wait), timeout_ms=50).run()
    release.set()
    assert isinstance(error(result), TimeoutError)


@pytest.mark.parametrize("step", [lambda ctx: sys.exit(0), plain(lambda: sys.exit(0)), awaited(lambda: sys.exit(0))])
async def test_an_exit_in_a_plain_function_fails_its_step(store, step):
    workflow = alone(step, store)
    async with Worker(workflow):
        result = await WorkflowClient(store).wait(await start_workflow(workflow))
    assert (result.status, str(error(result))) == ("failed", "The function called sys.exit(0).")


async def leave():
    sys.exit(2)


@either_kind
async def test_an_exit_inside_an_async_effect_stops_its_run_and_not_the_worker(store, kind, caplog):
    workflow = alone(lambda ctx: kind(leave)(ctx) if ctx.input == "exit" else "fine", store)
    async with Worker(workflow):
        run_id = await start_workflow(workflow, prompt="exit")
        await until(lambda: f"Run {run_id} stopped: 2" in caplog.text)
        assert output(await WorkflowClient(store).wait(await start_workflow(workflow))) == "fine"


@pytest.mark.parametrize("inside_an_effect", [False, True])
async def test_a_clients_timeout_is_a_failure_like_any_other(store, inside_an_effect):
    async def wait():
        await WorkflowClient(store).wait(await start_workflow(alone(Service(), store)), timeout_ms=1)

    result = await alone(awaited(wait) if inside_an_effect else lambda ctx: wait(), retry_policy=TWICE).run()
    assert (type(error(result)), result.step_results[0].attempts) == (WorkflowTimeoutError, 2)


async def test_a_steps_own_deadline_is_a_refusal_also_in_a_group_or_in_other_words():
    async def ask(ctx):
        try:
            await ctx.wait_for_signal("paid", timeout_ms=0)
        except WorkflowTimeoutError as expired:
            raise WorkflowTimeoutError("Nobody paid.") from expired

    async def work(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(ask(ctx))

    result = await alone(work, retry_policy=TWICE).run()
    assert (result.status, result.step_results[0].attempts) == ("cancelled", 1)
