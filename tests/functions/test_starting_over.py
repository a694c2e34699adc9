"""`continue_as_new` beside maps, questions and retries."""

import asyncio

from tests.functions.kit import World, answer, signal
from waypost import (
    ParallelAgent,
    SequentialAgent,
    WorkflowClient,
    WorkflowStep,
    fork_workflow,
    resume_workflow,
    retry_workflow,
    upgrade_workflow,
    workflow,
)


async def test_an_item_goes_on_with_the_item_that_it_gave(memory):
    @workflow
    async def add_down(ctx, item: int, total: int = 0) -> int:
        if item and total < 100:
            await ctx.continue_as_new(item - 1, total + item)
        return total

    step = WorkflowStep("add", add_down, for_each="numbers", output_key="sums")
    flow = SequentialAgent(name="flow", steps=[step], checkpoint_store=memory)
    assert (await flow.run(state={"numbers": [2, 3]})).state["sums"] == [3, 6]


async def test_variadic_arguments_that_are_left_out_are_empty(memory):
    @workflow(checkpoint_store=memory)
    async def flow(ctx, first: bool, *rest: int, **options: int):
        if first:
            await ctx.continue_as_new(False)
        return [rest, options]

    assert (await flow.with_args(True, 1, size=2).run()).value == [[], {}]


async def test_a_question_that_was_left_open_is_withdrawn_and_approves_no_later_one(store):
    @workflow(checkpoint_store=store)
    async def flow(ctx, order: int = 1) -> int:
        approval = asyncio.create_task(ctx.interrupt("approve"))
        await asyncio.wait([approval, asyncio.create_task(ctx.wait_for_signal("next"))], return_when="FIRST_COMPLETED")
        return order if approval.done() else await ctx.continue_as_new(order + 1)

    first = await flow.run()
    second = await signal(flow, first, "next")
    [old], [new] = first.interrupts, second.interrupts
    assert new.interrupt_id != old.interrupt_id
    assert (await answer(flow, second)).value == 2


async def test_a_retry_that_runs_an_earlier_step_again_repeats_no_earlier_round(memory):
    world = World("warm up", "page 2")

    async def warm_up(ctx):
        await world.act("warm up")

    @workflow
    async def read(ctx, page: int = 1) -> None:
        await world.act(f"page {page}")
        if page < 2:
            await ctx.continue_as_new(page + 1)

    steps = [WorkflowStep("warm_up", warm_up, error_policy="continue"), read]
    flow = SequentialAgent(name="flow", steps=steps, checkpoint_store=memory)
    failed = await flow.run()
    world.broken.clear()
    assert (await retry_workflow(flow, failed.run_id)).status == "completed"
    assert world.done == ["page 1", "warm up", "page 2"]


async def test_nor_does_a_retry_that_is_upgraded_to_have_a_step_before_it(memory):
    world = World("page 2")

    @workflow
    async def read(ctx, page: int = 1) -> None:
        await world.act(f"page {page}")
        if page < 2:
            await ctx.continue_as_new(page + 1)

    old = SequentialAgent(name="flow", steps=[read], checkpoint_store=memory)
    new = SequentialAgent(name="flow", steps=[WorkflowStep("log_in", lambda ctx: None), read], checkpoint_store=memory)
    retry = await retry_workflow(old, (await old.run()).run_id, queue=True)
    world.broken.clear()
    await upgrade_workflow(new, retry.run_id)
    assert ((await resume_workflow(new, retry.run_id)).status, world.done) == ("completed", ["page 1", "page 2"])


async def test_an_edit_of_the_states_item_leaves_each_item_the_one_that_it_gave(memory):
    @workflow
    async def double(ctx, item: int, is_done: bool = False) -> int:
        if not is_done:
            await ctx.continue_as_new(2 * item, True)
        await ctx.wait_for_signal("go")
        return item

    step = WorkflowStep("double", double, for_each="numbers", output_key="doubled")
    flow = SequentialAgent(name="all", steps=[step], checkpoint_store=memory)
    source = await flow.run(state={"numbers": [1, 2], "item": "lamp"})
    fork = await fork_workflow(flow, source.run_id, state_updates={"item": 9})
    for _ in range(2):
        await WorkflowClient(memory).signal(fork.run_id, "go")
    assert (await resume_workflow(flow, fork.run_id)).state["doubled"] == [2, 4]


async def test_a_fork_keeps_the_list_of_items_that_have_continued_as_new(memory):
    @workflow
    async def double(ctx, item: int, is_done: bool = False) -> int:
        if not is_done:
            await ctx.continue_as_new(2 * item, True)
        await ctx.wait_for_signal("go")
        return item

    async def refill(ctx):
        await ctx.wait_for_signal("refill")
        return [7, 8, 9]

    each = WorkflowStep("double", double, for_each="numbers", output_key="doubled")
    steps, client = [each, WorkflowStep("refill", refill, output_key="numbers")], WorkflowClient(memory)
    flow = ParallelAgent(name="all", steps=steps, checkpoint_store=memory)
    source = await flow.run(state={"numbers": [1, 2]})
    await client.signal(source.run_id, "refill")
    await resume_workflow(flow, source.run_id)
    fork = await fork_workflow(flow, source.run_id)
    for _ in range(3):
        await client.signal(fork.run_id, "go")
    assert (await resume_workflow(flow, fork.run_id)).state["doubled"] == [2, 4]
