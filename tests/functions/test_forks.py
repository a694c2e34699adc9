"""Which of a workflow function's records a fork takes over."""

import pytest

from tests.functions.kit import World, answer
from waypost import (
    SequentialAgent,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowStep,
    current_step,
    fork_workflow,
    task,
    workflow,
)


async def test_an_items_calls_follow_it_through_an_edited_list(memory):
    world = World()

    @task
    async def open_account() -> str:
        return f"account of {current_step().input}"

    @workflow
    async def enrol(ctx, item: str) -> str:
        account = await open_account()
        await world.act(item)
        await ctx.interrupt("go")
        return account

    step = WorkflowStep("enrol", enrol, for_each="names", output_key="accounts")
    flow = SequentialAgent(name="flow", steps=[step], checkpoint_store=memory)
    source = await flow.run(state={"names": ["ann", "bo"]})
    fork = await fork_workflow(flow, source.run_id, state_updates={"names": ["bo", "cy"]})
    done = await answer(flow, await answer(flow, fork))
    assert (done.state["accounts"], sorted(world.done)) == (["account of bo", "account of cy"], ["ann", "bo", "cy"])


async def test_a_finished_workflows_question_is_asked_again_and_none_of_its_calls_repeats(store):
    world = World("first card")

    @workflow
    async def approve(ctx) -> bool:
        await world.act("notify")
        await ctx.interrupt("ok")
        try:
            return bool(await world.act("first card"))
        except ConnectionError:
            return False

    @workflow
    async def review(ctx) -> bool:
        return await approve()

    @workflow(checkpoint_store=store)
    async def flow(ctx, cents: int) -> None:
        if not await review():
            await world.act("second card")
        await ctx.wait_for_signal("go") if cents == 1 else await world.act(f"pay {cents}")

    source = await answer(flow, await flow.with_args(1).run())
    world.broken.clear()
    fork = await fork_workflow(flow, source.run_id, state_updates={"cents": 1000})
    assert (fork.status, world.done) == ("suspended", ["notify", "second card"])
    assert (await answer(flow, fork)).status == "completed"
    assert world.done == ["notify", "second card", "pay 1000"]


async def test_arguments_that_came_of_undone_work_are_not_kept(memory):
    world, holds = World("ship"), iter(["first", "second"])

    @workflow
    async def ship(ctx, hold: str, packed: bool = False) -> str:
        if not packed:
            await ctx.continue_as_new(hold, True)
        await world.act("ship")
        return hold

    reserve = WorkflowStep("reserve", lambda ctx: next(holds), output_key="hold", undo=lambda ctx, hold: None)
    flow = SequentialAgent(name="flow", steps=[reserve, ship], checkpoint_store=memory)
    failed = await flow.run()
    world.broken.clear()
    assert (await fork_workflow(flow, failed.run_id)).text == "second"


async def test_a_fork_that_needs_a_compacted_checkpoint_says_so(memory):
    world = World("ship")
    world.act.undo(lambda result, what: None)

    @workflow(checkpoint_store=memory)
    async def flow(ctx, lap: int = 0) -> None:
        await world.act("ship" if lap == 3 else "charge")
        await ctx.continue_as_new(lap + 1)

    failed = await flow.run()
    await WorkflowClient(memory).compact(failed.run_id)
    with pytest.raises(WorkflowConflictError, match=r"undone work.*compacted"):
        await fork_workflow(flow, failed.run_id)
