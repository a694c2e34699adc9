"""A question inside a call holds the call's caller, however the call ends."""

import asyncio
import contextlib

import pytest

from tests.functions.kit import World, answer, kinds, signal
from waypost import (
    SequentialAgent,
    WorkflowRejectedError,
    WorkflowRetryPolicy,
    WorkflowStep,
    current_step,
    fork_workflow,
    retry_workflow,
    task,
    workflow,
)


def asks_on(passes, otherwise=None):
    """It asks only on those passes, as when a lookup changes while the question is open."""
    count = 0

    async def review():
        nonlocal count
        count += 1
        if count in passes:
            await current_step().interrupt("ok")
        elif otherwise:
            raise otherwise

    return review


def within(inner):
    @task
    async def outer():
        await inner()

    return outer


WAYS = {
    "task": task,
    "once": lambda review: lambda: current_step().once("review", review),
    "nested": lambda review: within(task(review)),
    "retried": task(retry_policy=WorkflowRetryPolicy(2, 1)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("otherwise", [None, OSError("down")])
async def test_a_call_that_ends_without_meeting_its_refusal_raises_it(define, way, otherwise):
    world, review = World(), WAYS[way](asks_on({1}, otherwise))

    async def code(ctx):
        with contextlib.suppress(OSError):
            await review()
        await world.act("pay")

    flow = define(code)
    result = await answer(flow, await flow.run(), approved=False, by="Ada", reason="too much")
    assert (result.status, world.tried) == ("cancelled", [])
    assert "refused by Ada: too much" in str(result.step_results[0].error)


async def test_no_error_policy_leads_past_it(memory):
    world, review = World(), task(asks_on({1}, OSError("down")))
    steps = [
        WorkflowStep("review", lambda ctx: review(), error_policy="continue"),
        WorkflowStep("pay", lambda ctx: world.act("pay")),
    ]
    flow = SequentialAgent(name="flow", steps=steps, checkpoint_store=memory)
    result = await answer(flow, await flow.run(), approved=False)
    assert (result.status, world.tried) == ("cancelled", [])


async def test_the_caller_can_catch_it_and_does_so_on_every_replay(define):
    review = task(asks_on({1}))

    async def code(ctx):
        try:
            await review()
            verdict = "approved"
        except WorkflowRejectedError as refusal:
            verdict = f"refused by {refusal.by}"
        await ctx.interrupt("next")
        return verdict

    flow = define(code)
    result = await answer(flow, await answer(flow, await flow.run(), approved=False, by="Ada"))
    assert (result.status, result.text) == ("completed", "refused by Ada")


async def test_a_refusal_that_the_call_catches_is_not_raised_again(define):
    @task
    async def review():
        with contextlib.suppress(WorkflowRejectedError):
            await current_step().interrupt("ok")
        return "dealt with"

    async def code(ctx):
        return await review()

    flow = define(code)
    assert (await answer(flow, await flow.run(), approved=False)).text == "dealt with"


async def test_the_work_of_such_a_call_is_undone(define):
    undone, review = [], task(asks_on({1}))
    review.undo(lambda result: undone.append("review"))

    async def code(ctx):
        await review()

    flow = define(code)
    assert ((await answer(flow, await flow.run(), approved=False)).status, undone) == ("cancelled", ["review"])


@pytest.mark.parametrize("way", ["task", "nested"])
@pytest.mark.parametrize("passes", [range(9), {1, 3, 4}], ids=["met", "unmet"])
async def test_a_fork_asks_a_calls_refused_question_again(memory, way, passes):
    world, review = World(), WAYS[way](asks_on(passes))

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        await review()
        await world.act("pay")

    refused = await answer(flow, await flow.run(), approved=False)
    fork = await fork_workflow(flow, refused.run_id)
    assert (kinds(fork), world.tried) == (["question"], [])
    assert ((await answer(flow, fork)).status, world.done) == ("completed", ["pay"])


@pytest.mark.parametrize("way", ["task", "once", "nested"])
@pytest.mark.parametrize(("approved", "status", "done"), [(True, "completed", ["pay"]), (False, "cancelled", [])])
@pytest.mark.parametrize("otherwise", [None, OSError("down")])
async def test_a_call_that_ends_short_of_its_open_question_waits_for_it(define, way, otherwise, approved, status, done):
    world, review = World(), WAYS[way](asks_on({1}, otherwise))

    async def review_and_pay():
        with contextlib.suppress(OSError):
            await review()
        await world.act("pay")

    async def code(ctx):
        await asyncio.gather(review_and_pay(), ctx.wait_for_signal("wake"))

    flow = define(code)
    asking = await flow.run()
    woken = await signal(flow, asking, "wake")
    assert (woken.interrupts, world.tried) == (asking.interrupts, [])
    assert ((await answer(flow, woken, approved=approved)).status, world.done) == (status, done)


async def test_a_retry_asks_in_place_of_a_question_that_its_call_does_not_reach(define):
    world, review = World("stock", stock=0.05), task(asks_on({1}))

    async def code(ctx):
        await asyncio.gather(review(), world.act("stock"))
        await world.act("pay")

    flow = define(code)
    failed = await flow.run()
    world.broken.clear()
    retry = await retry_workflow(flow, failed.run_id)
    assert "'review' ended before its question 'ok'" in retry.interrupts[0].reason
    assert world.done == ["stock"]
    assert ((await answer(flow, retry)).status, world.done) == ("completed", ["stock", "pay"])
