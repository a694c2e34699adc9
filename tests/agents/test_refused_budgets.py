"""A refusal of the budget stands for the whole run, but not for its undos."""

import asyncio

import pytest

from waypost import (
    SequentialAgent,
    WorkflowBudget,
    WorkflowBuilder,
    WorkflowRejectedError,
    WorkflowStep,
    current_step,
    resume_workflow,
    retry_workflow,
    task,
    workflow,
)

BUDGET = WorkflowBudget(max_tokens=50)


@task
async def ask():
    current_step().add_usage(input_tokens=100)


async def spend(ctx):
    await ask()


async def answer(flow, result, *approvals):
    """Return the last result, and the questions that were answered."""
    asked = []
    for approved in approvals:
        asked.append(question := result.interrupts[0])
        result = await resume_workflow(flow, result.run_id, interrupt_id=question.interrupt_id, approved=approved)
    return result, asked


async def test_a_caught_refusal_stands_through_continue_as_new(store):
    @workflow(checkpoint_store=store, budget=BUDGET)
    async def flow(ctx, lap: int = 0, refused: int = 0) -> int:
        try:
            if lap != 2:
                await ask()
        except WorkflowRejectedError:
            refused += 1
        if lap < 3:
            await ctx.continue_as_new(lap + 1, refused)
        return refused

    result, _ = await answer(flow, await flow.run(), False)
    assert result.value == 2


def saga(store, undo):
    @task
    async def book(): ...

    book.undo(undo)

    @workflow(checkpoint_store=store, budget=BUDGET)
    async def flow(ctx):
        await book()
        await ask()
        await ask()

    return flow


@pytest.mark.parametrize("at_once", [1, 2])
@pytest.mark.parametrize("kinds", [["budget"], ["budget", "undo", "budget"]])
async def test_an_undo_asks_for_a_budget_by_itself_each_time_that_it_is_tried(store, kinds, at_once):
    undone = []

    async def unbook(result):
        await asyncio.gather(*(ask() for _ in range(at_once)))
        undone.append(True)

    flow = saga(store, unbook)
    approvals = [True] if len(kinds) == 1 else [False, True, True]
    result, asked = await answer(flow, await flow.run(), False, *approvals)
    while result.interrupts:  # The first of two requests may use up what was granted.
        result, _ = await answer(flow, result, True)
    assert (result.status, undone, [each.kind for each in asked[1:]]) == ("cancelled", [True], kinds)
    assert len({each.interrupt_id for each in asked}) == len(asked)


async def test_an_undo_that_is_tried_again_asks_its_refused_question_again(store):
    async def unbook(result):
        await current_step().interrupt("sure?")

    flow = saga(store, unbook)
    result, asked = await answer(flow, await flow.run(), False, False, True, True)
    assert (result.status, [each.kind for each in asked]) == ("cancelled", ["budget", "question", "undo", "question"])


def with_handler(draft, told, *, cycle=False):
    builder = WorkflowBuilder("flow").add_step(WorkflowStep("plan", spend))
    builder = builder.add_step(WorkflowStep("draft", draft), after="plan").add_step(WorkflowStep("tell", told.append))
    builder = builder.add_edge("draft", "tell", on_reject=True)
    return (builder.add_edge("tell", "draft") if cycle else builder).build(budget=BUDGET)


@pytest.mark.parametrize("cycle", [False, True])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_refused_budget_takes_no_on_reject_edge(cycle, nested):
    told = []
    flow = with_handler(SequentialAgent(name="inner", steps=[spend]) if nested else spend, told, cycle=cycle)
    result, _ = await answer(flow, await flow.run(), False)
    assert (result.status, told) == ("cancelled", [])


async def test_another_refusal_still_takes_its_edge_after_one_of_the_budget_was_caught():
    @task
    async def try_asking():
        with pytest.raises(WorkflowRejectedError):
            await ask()

    async def draft(ctx):
        await try_asking()
        await ctx.interrupt("send?")

    flow = with_handler(draft, told := [])
    result, _ = await answer(flow, await flow.run(), False, False)
    assert (result.status, len(told)) == ("completed", 1)


async def test_a_retry_takes_no_on_reject_edge_for_the_refusal_that_it_replays():
    told, broken = [], [True]

    async def other(ctx):
        await ctx.interrupt("go?")
        assert not broken

    builder = WorkflowBuilder("flow").add_step(WorkflowStep("plan", spend)).add_step(WorkflowStep("tell", told.append))
    builder = builder.add_step(WorkflowStep("draft", spend), after="plan").add_step(other, after="plan")
    flow = builder.add_edge("draft", "tell", on_reject=True).build(budget=BUDGET)
    run_id = (await flow.run()).run_id
    await resume_workflow(flow, run_id, node_name="draft", approved=False)
    assert (await resume_workflow(flow, run_id, node_name="other")).status == "failed"
    broken.clear()
    assert ((await retry_workflow(flow, run_id)).status, told) == ("cancelled", [])
