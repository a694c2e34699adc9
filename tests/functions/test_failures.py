"""A failure that the code went on from stands. Others are tried again."""

import asyncio
import contextlib

import pytest

from tests.functions.kit import World, answer
from waypost import (
    SequentialAgent,
    ValidationError,
    WorkflowConflictError,
    WorkflowRetryPolicy,
    WorkflowStep,
    retry_workflow,
    task,
    workflow,
)
from waypost.calls import strands


def ordering(world, ship=None, then=None):
    async def code(ctx):
        await world.act("charge")
        try:
            await (ship or world.act)("ship")
        except ConnectionError:
            await (then or world.act)("refund")
            raise

    return code


async def in_a_task(call):
    return await asyncio.create_task(call)


WAYS = {
    "directly": lambda world: (None, None),
    "the failure in a child": lambda world: (lambda what: in_a_task(in_a_task(world.act(what))), None),
    "the refund in a new child": lambda world: (None, lambda what: in_a_task(in_a_task(world.act(what)))),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_a_retry_never_ships_a_refunded_order(define, store, way):
    world = World("ship")
    flow = define(ordering(world, *way(world)), store, retry_policy=WorkflowRetryPolicy(5, 0))
    failed = await flow.run()
    assert (failed.step_results[0].attempts, str(failed.error)) == (1, "no ship")
    assert "again=['act']" in failed.error.__notes__[0]
    world.broken.clear()
    with pytest.raises(WorkflowConflictError, match=r"nothing to try again.*act\(what=\"ship\"\).*refund.*again="):
        await retry_workflow(flow, failed.run_id)
    assert world.done == ["charge", "refund"]


async def test_again_overrides_that_on_record(define, store):
    world = World("ship")
    flow = define(ordering(world), store)
    failed = await flow.run()
    world.broken.clear()
    with pytest.raises(ValidationError, match=r"'shop'.*'act'"):
        await retry_workflow(flow, failed.run_id, again=["shop"])
    retry = await retry_workflow(flow, failed.run_id, again=["act"])
    assert (retry.status, world.done) == ("completed", ["charge", "refund", "ship"])
    assert (await store.list_checkpoints(retry.run_id))[0].transition.detail == {"again": ["act"]}


async def test_it_holds_through_a_called_workflow_and_a_tasks_own_retries():
    world = World("ship")
    inner = workflow(name="inner")(ordering(world))

    @task(retry_policy=WorkflowRetryPolicy(3, 0))
    async def middle():
        await inner()

    @workflow
    async def flow(ctx):
        await middle()

    failed = await flow.run()
    with pytest.raises(WorkflowConflictError, match="nothing to try again"):
        await retry_workflow(flow, failed.run_id)
    world.broken.clear()
    assert (await retry_workflow(flow, failed.run_id, again=["act"])).status == "completed"
    assert world.tried == ["charge", "ship", "refund", "ship"]


async def test_a_retry_tries_the_second_card_again_and_never_the_first(define):
    world = World("first", "second")

    async def code(ctx):
        try:
            return await world.act("first")
        except ConnectionError:
            return await world.act("second")

    flow = define(code)
    failed = await flow.run()
    world.broken.clear()
    assert ((await retry_workflow(flow, failed.run_id)).value, world.done) == ("second", ["second"])


async def test_a_retry_after_a_handled_failure_still_mends_a_later_fault(define):
    world = World("first")

    async def code(ctx):
        try:
            await world.act("first")
        except ConnectionError:
            await world.act("second")
        assert ctx.attempt == 2

    assert (await define(code, retry_policy=WorkflowRetryPolicy(2, 0)).run()).status == "completed"
    assert world.tried == ["first", "second"]


async def test_waits_repeats_and_per_attempt_calls_do_not_make_a_failure_stand(define):
    world = World("ship")

    async def code(ctx):
        for _ in range(2):
            with contextlib.suppress(ConnectionError):
                return await world.act("ship")
            await ctx.sleep("pause", 1)
        await world.alert("help")
        await ctx.interrupt("seen")
        raise RuntimeError("gave up")

    flow = define(code)
    failed = await answer(flow, await flow.run())
    world.broken.clear()
    assert ((await retry_workflow(flow, failed.run_id)).value, world.done) == ("ship", ["help", "ship"])


async def test_a_sibling_that_was_already_there_does_not_follow_the_failure(define):
    world = World("b")

    async def code(ctx):
        turn = asyncio.Semaphore(1)

        async def send(to):
            async with turn:
                return await world.act(to)

        results = await asyncio.gather(*map(send, "abcd"), return_exceptions=True)
        if failures := [each for each in results if isinstance(each, Exception)]:
            raise failures[0]
        return results

    flow = define(code)
    failed = await flow.run()
    world.broken.clear()
    assert ((await retry_workflow(flow, failed.run_id)).value, world.done) == (list("abcd"), list("acdb"))


async def test_the_calls_that_a_task_group_cancelled_are_made_by_the_retry(define):
    world = World("a", b=30)

    async def code(ctx):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(world.act(each)) for each in "ab"]
        return [each.result() for each in tasks]

    flow = define(code)
    failed = await flow.run()
    world.broken.clear(), world.delays.clear()
    assert ((await retry_workflow(flow, failed.run_id)).value, len(set(world.keys))) == (["a", "b"], 2)


async def test_a_retry_may_mend_the_failed_calls_arguments_but_not_a_finished_ones(define):
    world = World("typo")

    def calling(*names):
        async def code(ctx):
            return await asyncio.gather(*map(world.act, names))

        return define(code)

    mended = await retry_workflow(calling("right", "b"), (await calling("typo", "b").run()).run_id)
    assert (mended.value, world.done) == (["right", "b"], ["b", "right"])
    failed = await calling("typo", "b").run()
    world.broken.clear()
    altered = await retry_workflow(calling("typo", "c"), failed.run_id)
    assert ([each.kind for each in altered.interrupts], "c" in world.tried) == (["changed"], False)


@pytest.mark.parametrize("inside_a_task", [False, True])
async def test_a_cancellation_that_waypost_did_not_cause_is_a_failure_and_is_retried(define, inside_a_task):
    tries = []

    async def flaky():
        tries.append(1)
        if len(tries) == 1:
            waiting = asyncio.get_running_loop().create_future()
            waiting.cancel()
            await waiting
        return "fine"

    async def code(ctx):
        return await (task(flaky) if inside_a_task else flaky)()

    assert (await define(code, retry_policy=WorkflowRetryPolicy(2, 0)).run()).value == "fine"


@pytest.mark.parametrize("shape", ["siblings", "polling", "called workflows"])
async def test_caught_failures_are_each_looked_at_a_few_times(memory, monkeypatch, shape):
    world, looks, count = World("broken"), [], 60
    look = strands._Setback.is_followed_in
    monkeypatch.setattr(strands._Setback, "is_followed_in", lambda *args: looks.append(1) or look(*args))

    @workflow
    async def called(ctx, number: int) -> None:
        await world.act("broken")

    async def attempt(ctx, number):
        with contextlib.suppress(ConnectionError):
            await (called(number) if shape == "called workflows" else world.act("broken"))
        await (world.act("broken") if shape == "siblings" else ctx.sleep("pause", 0))

    @workflow(checkpoint_store=memory)
    async def flow(ctx) -> None:
        if shape == "siblings":
            await asyncio.gather(*(attempt(ctx, number) for number in range(count)), return_exceptions=True)
        for number in range(0 if shape == "siblings" else count):
            await attempt(ctx, number)
        await world.act("last")

    assert (await flow.run()).status == "completed"
    assert 0 < len(looks) <= 3 * count


async def test_a_cancellation_from_a_reducer_fails_the_run():
    def reducer(old, new):
        raise asyncio.CancelledError

    flow = SequentialAgent(
        name="flow", steps=[WorkflowStep("log", lambda ctx: [1], output_key="log")], reducers={"log": reducer}
    )
    assert (await flow.run(state={"log": []})).status == "failed"
