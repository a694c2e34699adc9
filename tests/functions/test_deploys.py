"""Code that changes while its runs wait."""

import asyncio
import random

import pytest

from tests.functions.kit import World, answer, kinds
from waypost import SequentialAgent, WorkflowClient, WorkflowStep, current_step, resume_workflow, task
from waypost.calls import step_frame


def program(world, *calls):
    """It makes the calls in a row. A name with a question mark is a question, and a list is gathered."""

    async def code(ctx):
        def make(call):
            if isinstance(call, list):
                return asyncio.gather(*map(make, call))
            return ctx.interrupt(call) if call.endswith("?") else world.act(call)

        return [await make(call) for call in calls]

    return code


CHANGES = {
    "inserted": (["charge", "ok?"], ["check", "charge", "ok?"]),
    "other arguments": (["charge", "ok?"], ["charge twice", "ok?"]),
    "skipped": (["check", "charge", "ok?"], ["charge", "ok?", "ship"]),
    "inserted before the question": (["charge", "ok?"], ["charge", "check", "ok?"]),
    "a question inserted": (["charge", "ok?"], ["sure?", "charge", "ok?"]),
    "one of a gather": ([["a", "b"], "ok?"], [["a", "c"], "ok?"]),
}


@pytest.fixture(params=CHANGES.values(), ids=CHANGES)
async def changed(request, define, store):
    world, (before, after) = World(), request.param
    old, new = (define(program(world, *calls), store) for calls in (before, after))
    result = await old.run()
    paid = world.tried.copy()
    result = await answer(new, result)
    assert (result.status, kinds(result), world.tried) == ("suspended", ["changed"], paid)
    return world, old, new, result


async def test_with_the_old_code_back_it_goes_on_by_itself(changed):
    world, old, new, result = changed
    paid = world.tried.copy()
    assert (await resume_workflow(new, result.run_id)).interrupts == result.interrupts
    result = await resume_workflow(old, result.run_id)
    assert (result.status, result.interrupts, world.tried) == ("completed", [], paid)


async def test_after_an_approval_records_that_still_match_replay(changed):
    world, _, new, result = changed
    result = await answer(new, result)
    if result.interrupts:
        assert result.interrupts[0].metadata["name"] == "sure?"
        result = await answer(new, result)
    assert (result.status, len(world.tried)) == ("completed", len(set(world.tried)))


async def test_a_refusal_cancels_it(changed):
    _, _, new, result = changed
    client = WorkflowClient(new.checkpoint_store)
    await client.answer(result.run_id, result.interrupts[0].interrupt_id, approved=False)
    assert (await client.get(result.run_id)).status == "cancelled"


async def test_the_question_shows_what_was_recorded_and_what_is_asked_for(define):
    world = World()
    result = await answer(define(program(world, "pay 50", "ok?")), await define(program(world, "pay 40", "ok?")).run())
    [question] = result.interrupts
    assert question.payload["asked"] == [{"kind": "task", "name": "act", "arguments": 'what="pay 50"'}]
    assert question.payload["recorded"][0]["arguments"] == 'what="pay 40"'
    assert 'act(what="pay 50")' in question.reason and 'act(what="pay 40")' in question.reason


async def test_arguments_that_come_of_chance_ask_once_for_each_replay_that_differs(define):
    world = World()

    async def code(ctx):
        await world.act(str(random.random()))
        await ctx.interrupt("ok")

    flow = define(code)
    result = await answer(flow, await flow.run())
    assert (kinds(result), len(world.tried)) == (["changed"], 1)
    assert ((await answer(flow, result)).status, len(world.tried)) == ("completed", 2)


async def test_an_approval_covers_one_change(define):
    world = World()
    flows = [define(program(world, *calls, "a", "ok?", "end?")) for calls in ([], ["b"], ["b", "c"])]
    result = await answer(flows[1], await answer(flows[1], await flows[0].run()))
    assert (kinds(result), world.tried) == (["question"], ["a", "b"])
    assert (kinds(await answer(flows[2], result)), world.tried) == (["changed"], ["a", "b"])


async def test_patched_is_true_only_for_runs_that_have_not_passed_that_point(define):
    world = World()

    async def new(ctx):
        await ctx.interrupt("first?")
        if await ctx.patched("fraud-check"):
            await world.act("check")
        await world.act("charge")
        await ctx.interrupt("last?")
        return await ctx.patched("fraud-check")

    old_flow, new_flow = define(program(world, "first?", "charge", "last?")), define(new)
    early, late = await old_flow.run(), await answer(old_flow, await old_flow.run())
    assert ((await answer(new_flow, late)).value, world.done) == (False, ["charge"])
    assert (await answer(new_flow, await answer(new_flow, early))).value is True
    assert world.done == ["charge", "check", "charge"]


async def test_a_name_keeps_a_task_through_a_rename_and_a_new_default_changes_nothing(define):
    paid = []

    @task
    def charge(cents: int):
        paid.append(cents)

    @task(name="charge")
    def charge_card(cents: int, currency: str = "EUR"):
        paid.append(cents)

    def calling(function):
        async def code(ctx):
            await function(cents=40)
            await ctx.interrupt("ok")

        return define(code)

    assert ((await answer(calling(charge_card), await calling(charge).run())).status, paid) == ("completed", [40])


async def test_a_question_with_another_payload_is_asked_anew_and_what_followed_it_replays(define):
    world, price = World(), [40]

    async def code(ctx):
        await ctx.interrupt("pay", price[0])
        await world.act("charge")
        await ctx.interrupt("ship")

    flow = define(code)
    result = await answer(flow, await flow.run())
    price[0] = 50
    result = await answer(flow, result)
    assert [(each.kind, each.payload) for each in result.interrupts] == [("question", 50)]
    assert ((await answer(flow, result)).status, world.done) == ("completed", ["charge"])


async def test_a_change_inside_a_task_is_found_too(define):
    world = World()

    def calling(*calls):
        @task
        async def order():
            await program(world, *calls)(current_step())

        async def code(ctx):
            await order()

        return define(code)

    result = await answer(calling("b", "ok?"), await calling("a", "ok?").run())
    assert (kinds(result), world.tried) == (["changed"], ["a"])


@pytest.mark.parametrize(("delay", "hold"), [(0.05, 30), (0.3, 0.01)])
async def test_a_steps_slow_task_is_not_taken_for_changed_code(monkeypatch, delay, hold):
    monkeypatch.setattr(step_frame, "HOLD_SECONDS", hold)
    world = World()

    async def code(ctx):
        async def slow():
            await asyncio.sleep(ctx.deps or 0)
            await world.act("a")

        async def quick():
            await ctx.interrupt("ok")
            await world.act("b")

        await asyncio.gather(slow(), quick())

    flow = SequentialAgent(name="flow", steps=[WorkflowStep("code", code)])
    assert ((await answer(flow, await flow.run(), deps=delay)).status, world.tried) == ("completed", ["a", "b"])
