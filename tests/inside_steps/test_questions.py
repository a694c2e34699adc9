import asyncio
import contextlib
import dataclasses
import datetime
from typing import Literal

import pydantic
import pytest

from tests.inside_steps.flows import TWICE, Service, alone, answer, output
from waypost import (
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
    WorkflowClient,
    WorkflowInterruptError,
    WorkflowRejectedError,
    WorkflowStep,
    WorkflowTimeoutError,
    fork_workflow,
    resume_workflow,
)
from waypost.testing import SkippingClock

DAY_MS = 86_400_000


async def test_a_question_shows_its_payload_and_returns_its_answer(store):
    workflow = alone(lambda ctx: ctx.interrupt("refund", {"amount": 40}, reason="Over the limit"), store)
    waiting = await workflow.run()
    [question] = waiting.interrupts
    assert waiting.status == "suspended"
    assert (question.kind, question.node_name) == ("question", "work")
    assert (question.payload, question.reason) == ({"amount": 40}, "Over the limit")
    assert output(await answer(workflow, waiting, {"amount": 30})) == {"amount": 30}


async def test_each_question_in_a_loop_waits_for_its_own_answer_and_none_is_one(store):
    async def work(ctx):
        return [await ctx.interrupt("next") for _ in range(3)]

    workflow = alone(work, store)
    result = await workflow.run()
    for value in (None, False, "last"):
        assert len(result.interrupts) == 1
        result = await answer(workflow, result, value)
    assert output(result) == [None, False, "last"]


async def test_parallel_branches_that_ask_under_one_name_each_get_their_own_answer(store):
    steps = [WorkflowStep(name, lambda ctx: ctx.interrupt("ok"), output_key=name) for name in "ab"]
    workflow = ParallelAgent(name="both", steps=steps, checkpoint_store=store)
    result = await workflow.run()
    first, second = [each.node_name for each in result.interrupts]
    result = await answer(workflow, result, "one", index=1)
    assert (result.status, result.state) == ("suspended", {second: "one"})
    assert (await answer(workflow, result, "two")).state == {second: "one", first: "two"}


async def test_of_two_callers_that_answer_together_one_wins(store):
    pay = Service()

    async def work(ctx):
        return await ctx.once("pay", pay, await ctx.interrupt("amount"))

    workflow = alone(work, store)
    waiting = await workflow.run()
    outcomes = await asyncio.gather(*(answer(workflow, waiting, amount) for amount in (0, 1)), return_exceptions=True)
    [winner] = [amount for amount in (0, 1) if not isinstance(outcomes[amount], WorkflowInterruptError)]
    assert (output(outcomes[winner]), pay.calls) == (1, [(winner,)])


async def test_each_lap_of_each_item_asks_for_itself(store):
    pay = Service()

    async def ask(ctx):
        await ctx.once("pay", pay)
        return await ctx.interrupt("ok", [ctx.item_index, ctx.iteration])

    loop = LoopAgent(name="laps", steps=[WorkflowStep("ask", ask)], max_iterations=2)
    workflow = alone(loop, store, for_each="items")
    result, asked = await workflow.run(state={"items": ["a", "b"]}), []
    while result.interrupts:
        asked.append(result.interrupts[0].payload)
        result = await answer(workflow, result, asked[-1])
    assert sorted(asked) == [[0, 1], [0, 2], [1, 1], [1, 2]]
    assert (output(result), len(pay.calls)) == ([[0, 2], [1, 2]], 4)


async def test_gathered_questions_are_open_together_and_keep_their_ids():
    async def work(ctx):
        return await asyncio.gather(ctx.interrupt("legal"), ctx.interrupt("finance"))

    workflow = alone(work)
    both = await workflow.run()
    one = await answer(workflow, both, "from finance", index=1)
    assert one.interrupts == both.interrupts[:1]
    assert output(await answer(workflow, one, "from legal")) == ["from legal", "from finance"]


async def _gather(*calls):
    return await asyncio.gather(*calls)


async def _task_group(*calls):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(call) for call in calls]
    return [task.result() for task in tasks]


@pytest.mark.parametrize("together", [_gather, _task_group])
@pytest.mark.parametrize("order", [1, -1])
async def test_an_effect_beside_a_question_happens_once(store, together, order):
    pay = Service()

    async def work(ctx):
        return (await together(*[ctx.once("pay", pay), ctx.interrupt("check")][::order]))[::order]

    workflow = alone(work, store)
    assert output(await answer(workflow, await workflow.run(), "fine")) == [1, "fine"]
    assert len(pay.calls) == 1


@pytest.mark.parametrize("then", ["returns", "raises", "pays"])
async def test_a_step_cannot_swallow_its_suspension(then):
    pay = Service()

    async def work(ctx):
        try:
            return await ctx.interrupt("check")
        except BaseException:
            if then == "raises":
                raise RuntimeError("wrapped") from None
            return await ctx.once("pay", pay) if then == "pays" else "swallowed"

    workflow = alone(work, retry_policy=TWICE)
    waiting = await workflow.run()
    assert (waiting.status, pay.calls) == ("suspended", [])
    done = await answer(workflow, waiting, "answered")
    assert (output(done), done.step_results[0].attempts) == ("answered", 1)


async def test_an_effect_that_swallows_its_own_question_is_not_recorded():
    async def work(ctx):
        async def careless():
            with contextlib.suppress(BaseException):
                return await ctx.interrupt("check")

        return await ctx.once("effect", careless)

    workflow = alone(work)
    assert output(await answer(workflow, await workflow.run(), "answered")) == "answered"


async def test_an_approval_does_not_cover_another_amount(store):
    price = {"amount": 40}

    async def work(ctx):
        await ctx.interrupt("pay", price)
        return price["amount"]

    workflow = alone(work, store)
    first = await workflow.run()
    price["amount"] = 4000
    second = await answer(workflow, first)
    assert [each.payload for each in second.interrupts] == [{"amount": 4000}]
    assert output(await answer(workflow, second)) == 4000


async def test_a_fork_between_an_approval_and_its_payment_asks_again(store):
    pay = Service()

    async def work(ctx):
        await ctx.interrupt("pay", ctx.state["amount"])
        await ctx.once("pay", pay, ctx.state["amount"])

    workflow = alone(work, store)
    paid = await answer(workflow, await workflow.run(state={"amount": 40}))
    history = await store.list_checkpoints(paid.run_id)
    approved = next(each for each in history if each.transition.type == "workflow-resume")
    fork = await fork_workflow(
        workflow, paid.run_id, checkpoint_id=approved.checkpoint_id, state_updates={"amount": 4000}
    )
    assert ([each.payload for each in fork.interrupts], pay.calls) == ([4000], [(40,)])


@pytest.mark.parametrize("policy", ["fail_fast", "continue", "capture"])
@pytest.mark.parametrize("together", [_gather, _task_group])
async def test_nothing_runs_after_a_refused_question(policy, together):
    ran = []

    async def ask(ctx):
        await together(ctx.interrupt("ok"))

    steps = [WorkflowStep("ask", ask, error_policy=policy, retry_policy=TWICE), WorkflowStep("pay", ran.append)]
    workflow = SequentialAgent(name="flow", steps=steps)
    result = await answer(workflow, await workflow.run(), approved=False)
    assert (result.status, ran) == ("cancelled", [])


async def test_a_step_can_catch_a_refusal():
    async def work(ctx):
        try:
            await ctx.interrupt("ok")
        except WorkflowRejectedError as refusal:
            return [refusal.by, refusal.reason]

    workflow = alone(work)
    result = await answer(workflow, await workflow.run(), approved=False, reason="Too much", by="finance")
    assert output(result) == ["finance", "Too much"]


async def test_a_deadline_raises_in_the_step_and_a_late_answer_is_refused(store):
    async def work(ctx):
        try:
            return await ctx.interrupt("ok", timeout_ms=DAY_MS)
        except WorkflowTimeoutError:
            return "nobody answered"

    workflow = alone(work, store, timeout_ms=60_000)
    with SkippingClock(auto=False) as clock:
        waiting = await workflow.run()
        clock.advance(DAY_MS)
        with pytest.raises(WorkflowInterruptError, match="expired"):
            await answer(workflow, waiting, "late")
        assert output(await resume_workflow(workflow, waiting.run_id)) == "nobody answered"


async def test_a_step_sleeps_then_takes_its_signals_in_order(store):
    async def work(ctx):
        await ctx.sleep("cool_off", DAY_MS)
        return [await ctx.wait_for_signal("paid") for _ in range(2)]

    workflow = alone(work, store)
    with SkippingClock(auto=False) as clock:
        run_id = (await workflow.run()).run_id
        for amount in (1, 2):
            await WorkflowClient(store).signal(run_id, "paid", amount)
        assert (await resume_workflow(workflow, run_id)).status == "suspended"
        clock.advance(DAY_MS)
        assert output(await resume_workflow(workflow, run_id)) == [1, 2]


@dataclasses.dataclass
class Plan:
    amount: int
    on: datetime.date


class Refund(pydantic.BaseModel):
    amount: int = pydantic.Field(le=100)

    @pydantic.field_validator("amount")
    @classmethod
    def even(cls, amount):
        if amount % 2:
            raise ValueError("it must be even")
        return amount


@pytest.mark.parametrize(
    ("schema", "wrong", "reason", "right", "received"),
    [
        (bool, "yes", "not of type 'boolean'", False, False),
        (int, True, "not of type 'integer'", 3, 3),
        (int | None, "3", "not of type|not valid", None, None),
        (Literal["a", "b"], "c", "not one of", "b", "b"),
        ({"type": "array", "items": {"minimum": 1}}, [1, 0], r"\$\[1\]: 0 is less", [1], [1]),
        (
            Plan,
            {"amount": 1},
            "'on' is a required",
            {"amount": 1, "on": "2030-01-02"},
            Plan(1, datetime.date(2030, 1, 2)),
        ),
        (Refund, {"amount": 200}, r"\$.amount: 200 is greater", {"amount": 20}, Refund(amount=20)),
        (list[Refund], [{"amount": 200}], r"\$\[0\].amount", [{"amount": 20}], [Refund(amount=20)]),
        (Refund | None, "no", "not of type|not valid", {"amount": 20}, Refund(amount=20)),
    ],
)
async def test_an_answer_that_does_not_fit_is_refused_and_the_question_stays_open(
    schema, wrong, reason, right, received
):
    got = []
    workflow = alone(lambda ctx: got.append(ctx.interrupt("how", schema=schema)))
    waiting = await workflow.run()
    client = WorkflowClient(workflow.checkpoint_store)
    with pytest.raises(WorkflowInterruptError, match=reason):
        await client.answer(waiting.run_id, waiting.interrupts[0].interrupt_id, wrong)
    assert (await client.get(waiting.run_id)).interrupts == waiting.interrupts
    output(await answer(workflow, waiting, right))
    assert got == [received]


async def test_an_answer_that_only_the_type_can_fault_is_asked_for_again_with_the_reason():
    workflow = alone(lambda ctx: ctx.interrupt("how", reason="How much?", schema=Refund))
    again = await answer(workflow, await workflow.run(), {"amount": 21})
    reason = again.interrupts[0].reason
    assert reason.startswith("How much?") and "it must be even" in reason
    assert output(await answer(workflow, again, {"amount": 20})) == {"amount": 20}
