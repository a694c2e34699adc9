import asyncio
from dataclasses import dataclass

import pytest

from waypost import ValidationError, WorkflowRejectedError, WorkflowTimeoutError, current_step
from waypost.calls.recording import Recording
from waypost.testing import step_context


async def refund(ctx):
    amount = await ctx.once("look up", ctx.deps, ctx.state["order"])
    ctx.emit({"amount": amount})
    reason = await ctx.interrupt("why?", amount)
    await ctx.sleep("cool off", 1000)
    return [ctx.input, reason, await ctx.wait_for_signal("returned")]


def plain_refund(ctx):
    amount = ctx.once("look up", ctx.deps, ctx.state["order"])
    ctx.emit({"amount": amount})
    reason = ctx.interrupt("why?", amount)
    ctx.sleep("cool off", 1000)
    return [ctx.input, reason, ctx.wait_for_signal("returned")]


def context(**more):
    given = {"answers": {"why?": lambda amount: f"{amount} is fair"}, "signals": {"returned": True}}
    return step_context(state={"order": "abc"}, input="hi", deps=len, **given | more)


def check(ctx, output):
    assert output == ["hi", "3 is fair", True]
    assert (ctx.effects, ctx.questions) == ([("look up", 3)], [("why?", 3)])
    assert (ctx.emitted, ctx.slept_ms) == ([{"amount": 3}], 1000)


async def test_an_async_step_runs_through_all_its_waits_and_is_noted():
    check(ctx := context(), await refund(ctx))


def test_so_does_a_plain_one():
    check(ctx := context(), plain_refund(ctx))


def test_so_does_an_async_step_in_a_plain_test():
    check(ctx := context(), asyncio.run(refund(ctx)))


async def test_so_does_a_plain_step_on_a_thread_of_an_async_test():
    check(ctx := context(), await asyncio.to_thread(plain_refund, ctx))


@pytest.mark.parametrize("error", [WorkflowRejectedError, WorkflowTimeoutError])
@pytest.mark.parametrize("form", [lambda error: error("no"), lambda error: error], ids=["instance", "class"])
async def test_an_exception_among_the_answers_is_raised(error, form):
    with pytest.raises(error):
        await refund(context(answers={"why?": form(error)}))


@pytest.mark.parametrize(("missing", "name"), [("answers", r"why\?"), ("signals", "returned")])
async def test_a_missing_reply_says_how_to_give_it(missing, name):
    with pytest.raises(ValidationError, match=rf"{missing}=\{{'{name}': "):
        await refund(context(**{missing: {}}))


async def test_an_answer_must_fit_its_schema_as_in_a_run():
    @dataclass
    class Offer:
        amount: int

    assert await step_context(answers={"offer": {"amount": 5}}).interrupt("offer", schema=Offer) == Offer(5)
    for schema in Offer, {"type": "object", "properties": {"amount": {"type": "integer"}}}:
        with pytest.raises(ValidationError, match="amount"):
            await step_context(answers={"offer": {"amount": "five"}}).interrupt("offer", schema=schema)


async def test_values_are_json_and_the_state_is_read_only_as_in_a_run():
    ctx = step_context(state={"pair": (1, 2)})
    assert (ctx.state["pair"], await ctx.once("pair", lambda: (1, 2))) == ([1, 2], [1, 2])
    with pytest.raises(ValidationError, match="set"):
        await ctx.once("set", lambda: {1})
    with pytest.raises((TypeError, ValidationError)):
        ctx.state["pair"] = 1


async def test_each_effect_has_a_key_of_its_own():
    ctx = step_context()
    keys = [await ctx.once("charge", lambda: ctx.effect_key) for _ in range(2)]
    assert len({*keys, ctx.idempotency_key}) == 3


def test_inside_with_it_is_the_current_step():
    with step_context(errors={"charge": ConnectionError("down")}, attempt=2):
        assert (current_step().errors["charge"].message, current_step().attempt) == ("down", 2)
    with pytest.raises(ValidationError, match="outside a workflow step"):
        current_step()


async def test_a_question_with_an_opaque_record_goes_by_the_name_that_people_see():
    ctx = step_context(answers={"refund": True})
    with ctx:
        asked = Recording().ask("agent#1/1/refund-cc20", 40, reason="", schema=None, metadata={"name": "refund"})
    assert await asked is True
    assert ctx.questions == [("refund", 40)]
