"""Races have one winner, and waits wake at the first."""

import asyncio
import contextlib

import pytest

from tests.functions.kit import DAY_MS, World, answer, kinds, signal
from tests.graphs.kit import abandon, launch, until
from waypost import (
    SequentialAgent,
    WorkflowClient,
    WorkflowRetryPolicy,
    WorkflowStep,
    resume_workflow,
    workflow,
)
from waypost.testing import SkippingClock


async def first_of(*calls):
    tasks = [asyncio.ensure_future(each) for each in calls]
    done, rest = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for each in rest:
        each.cancel()
    [winner] = done
    return winner.result()


async def buried(call, depth):
    return (await asyncio.gather(buried(call, depth - 1)))[0] if depth else await call


@pytest.mark.parametrize("depth", [0, 3])
@pytest.mark.parametrize("winner", ["a", "b"])
async def test_as_completed_gives_the_same_order_on_every_pass(define, winner, depth):
    world, passes = World(**{"a": 0.05, "b": 0.05, winner: 0}), []

    async def code(ctx):
        calls = [buried(world.act(shop), depth * (shop == winner)) for shop in "ab"]
        passes.append([await each for each in asyncio.as_completed(calls)])
        await ctx.interrupt("buy")

    flow = define(code)
    (await answer(flow, await flow.run())).raise_for_status()
    assert [each[0] for each in passes] == [winner] * 2


async def test_results_that_finish_together_are_handed_over_one_at_a_time(define):
    world = World()

    async def code(ctx):
        winner = await first_of(*map(world.act, "abc"))
        await ctx.interrupt("buy", winner)
        return winner

    flow = define(code)
    waiting = await flow.run()
    assert (await answer(flow, waiting)).value == waiting.interrupts[0].payload


async def test_as_completed_and_sets_of_tasks_go_the_same_way_on_a_replay():
    world = World()

    @workflow
    async def flow(ctx):
        turn = asyncio.Semaphore(2)

        async def one(number):
            async with turn:
                return [number, await world.act("roll")]

        order = [await each for each in asyncio.as_completed([one(number) for number in range(20)])]
        done, _ = await asyncio.wait([asyncio.create_task(world.act(str(number))) for number in range(20)])
        await ctx.interrupt("go", [order, [each.result() for each in done]])

    assert (await answer(flow, (await flow.run()).raise_for_status())).status == "completed"


async def test_a_call_that_was_given_up_is_withheld_on_a_replay(define):
    world, passes = World(slow=30), []

    async def code(ctx):
        try:
            passes.append(await asyncio.wait_for(world.act("slow"), 0.05))
        except TimeoutError:
            passes.append(await world.act("fallback"))
        await ctx.interrupt("go")

    flow = define(code)
    waiting = await flow.run()
    world.delays.clear()
    assert (await answer(flow, waiting)).status == "completed"
    assert (passes, world.tried) == (["fallback"] * 2, ["slow", "fallback"])


async def test_a_late_result_of_once_is_withheld_too():
    world, passes = World(slow=0.2), []

    async def code(ctx):
        with contextlib.suppress(TimeoutError):
            passes.append(await asyncio.wait_for(ctx.once("quote", world.act.function, "slow"), 0.02))
        await ctx.interrupt("go")

    flow = SequentialAgent(name="flow", steps=[code])
    assert ((await answer(flow, await flow.run())).status, passes, world.done) == ("completed", [], ["slow"])


@pytest.mark.parametrize("first", ["paid", "withdrawn"])
async def test_the_first_of_two_signals_wins_and_the_other_is_not_consumed(define, store, first):
    second = {"paid": "withdrawn", "withdrawn": "paid"}[first]

    async def code(ctx):
        winner = await first_of(ctx.wait_for_signal("paid"), ctx.wait_for_signal("withdrawn"))
        await ctx.interrupt("go")
        return [winner, await ctx.wait_for_signal(second)]

    flow = define(code, store)
    with SkippingClock(auto=False) as clock:
        result = await flow.run()
        await WorkflowClient(store).signal(result.run_id, first, first)
        clock.advance(5)
        result = await signal(flow, result, second, second)
        assert (await answer(flow, result)).value == [first, second]


async def test_a_question_that_lost_a_race_leaves_the_inbox(define, store):
    async def code(ctx):
        winner = await first_of(ctx.interrupt("ok"), ctx.wait_for_signal("stop"))
        return [winner, await ctx.wait_for_signal("end")]

    flow = define(code, store)
    asking = await flow.run()
    stopped = await signal(flow, asking, "stop", "stopped")
    assert (kinds(asking), kinds(stopped), list(await WorkflowClient(store).inbox())) == (["question"], [], [])
    assert (await signal(flow, stopped, "end")).value == ["stopped", None]


async def test_a_signal_or_an_answer_reaches_code_whose_other_call_is_still_running(define, store):
    world = World(slow=30)

    async def code(ctx):
        return await first_of(world.act("slow"), ctx.interrupt("stop"))

    running, run_id = await launch(define(code, store))
    client = WorkflowClient(store)
    while not (inbox := await client.inbox()):
        await asyncio.sleep(0.01)
    await client.answer(run_id, inbox[0].interrupt.interrupt_id, "stopped")
    assert ((await running).value, world.done) == ("stopped", [])


@pytest.mark.parametrize(("signal_at", "expected"), [(DAY_MS - 1000, "paid"), (DAY_MS + 1000, "late")])
@pytest.mark.parametrize("nested", [False, True])
async def test_what_happened_first_wins_though_nobody_was_running(define, store, signal_at, expected, nested):
    @workflow
    async def inner(ctx):
        return await ctx.wait_for_signal("paid")

    async def code(ctx):
        try:
            async with ctx.timeout("payment", DAY_MS):
                return await (inner() if nested else ctx.wait_for_signal("paid"))
        except TimeoutError:
            return "late"

    flow = define(code, store)
    with SkippingClock(auto=False) as clock:
        result = await flow.run()
        clock.advance(signal_at)
        await WorkflowClient(store).signal(result.run_id, "paid", "paid")
        clock.advance(DAY_MS)
        assert (await resume_workflow(flow, result.run_id)).value == expected


async def test_a_timeout_cuts_a_running_call_short_and_a_retry_tries_it_again(define):
    world = World(slow=30)

    async def code(ctx):
        if ctx.attempt == 2:
            world.delays.clear()
        async with ctx.timeout("quote", 200):
            return await world.act("slow")

    assert (await define(code, retry_policy=WorkflowRetryPolicy(2, 0)).run()).value == "slow"
    assert (world.tried, len(set(world.keys))) == (["slow"] * 2, 1)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("as_function", [False, True])
async def test_an_uncaught_timeout_that_withdrew_a_question_is_a_refusal(nested, as_function):
    paid = []

    @workflow
    async def inner(ctx):
        await ctx.interrupt("ok")

    async def ask(ctx):
        async with ctx.timeout("approval", DAY_MS):
            await (inner() if nested else ctx.interrupt("ok"))

    step = WorkflowStep("ask", workflow(ask) if as_function else ask, error_policy="continue")
    flow = SequentialAgent(name="flow", steps=[step, WorkflowStep("pay", paid.append)])
    with SkippingClock(auto=False) as clock:
        result = await flow.run()
        clock.advance(DAY_MS)
        result = await resume_workflow(flow, result.run_id)
    assert (result.status, result.interrupts, paid) == ("cancelled", [], [])


async def test_a_step_that_fails_after_withdrawing_its_question_lets_nothing_through():
    world, paid = World("stock", stock=0.05), []

    async def ask(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.interrupt("ok"))
            group.create_task(world.act("stock"))

    steps = [WorkflowStep("ask", ask, error_policy="continue"), WorkflowStep("pay", paid.append)]
    result = await SequentialAgent(name="flow", steps=steps).run()
    assert (result.status, kinds(result), paid) == ("suspended", ["gate"], [])


async def test_unwinding_for_a_suspension_starts_no_call_and_withdraws_nothing(define):
    world = World()

    async def code(ctx):
        try:
            return await asyncio.gather(ctx.interrupt("a"), ctx.interrupt("b"))
        finally:
            await world.act("clean up")

    flow = define(code)
    both = await flow.run()
    one = await answer(flow, both, 1)
    assert (one.interrupts, world.tried) == (both.interrupts[1:], [])
    assert ((await answer(flow, one, 2)).value, world.tried) == ([1, 2], ["clean up"])


async def test_nor_does_unwinding_for_a_shutdown(define, store):
    world = World(slow=30)

    async def code(ctx):
        try:
            return await asyncio.gather(world.act("slow"), ctx.interrupt("ok"))
        finally:
            await world.act("clean up")

    flow = define(code, store)
    running, run_id = await launch(flow)
    await until(lambda: world.tried)
    await abandon(running)
    world.delays.clear()
    assert world.tried == ["slow"]
    assert (await answer(flow, await resume_workflow(flow, run_id), 1)).value == ["slow", 1]
