"""A worker keeps waiting workflow functions in memory, and may lose any of them."""

from tests.functions.kit import World
from tests.workers.kit import suspended, until
from waypost import Worker, WorkflowClient, resume_workflow, start_workflow, workflow


def counter(world, store, passes):
    @workflow(checkpoint_store=store)
    async def count(ctx, signals: int) -> list[str]:
        passes.append("began")
        try:
            return [await world.act(await ctx.wait_for_signal("next")) for _ in range(signals)]
        finally:
            passes.append("ended")

    return count


async def send(client, run_id, world, *values):
    for value in values:
        await suspended(client, run_id)
        await client.signal(run_id, "next", value)
        await until(lambda value=value: value in world.done)


async def test_signals_wake_a_function_where_it_is(store):
    world, passes, client = World(), [], WorkflowClient(store)
    flow = counter(world, store, passes)
    async with Worker(flow):
        run_id = await start_workflow(flow.with_args(4))
        await send(client, run_id, world, *"abcd")
        await client.wait(run_id)
    assert (await resume_workflow(flow, run_id)).value == world.tried == [*"abcd"]
    assert passes == ["began", "ended"]


async def test_one_that_another_process_has_moved_on_is_replayed(store):
    world, passes, client = World(), [], WorkflowClient(store)
    flow = counter(world, store, passes)
    run_id = await start_workflow(flow.with_args(12))
    async with Worker(flow), Worker(flow):
        await send(client, run_id, world, *"abcdefgh")
        await suspended(client, run_id)
    assert passes.count("began") == passes.count("ended")  # Stopping unwinds them all.
    async with Worker(flow):
        await send(client, run_id, world, *"ijkl")
        await client.wait(run_id)
    assert (await resume_workflow(flow, run_id)).value == world.tried == [*"abcdefghijkl"]


async def test_a_worker_with_the_old_code_takes_up_the_runs_that_found_it_changed(store):
    world, client = World(), WorkflowClient(store)

    def version(*calls):
        @workflow(checkpoint_store=store)
        async def flow(ctx) -> str:
            for what in calls:
                await world.act(what)
            return await world.act(await ctx.wait_for_signal("next"))

        return flow

    run_id = (await version("charge").run()).run_id
    await client.signal(run_id, "next", "ship")
    async with Worker(version("check", "charge")):
        [question] = (await client.wait(run_id)).interrupts
    seen = (await client.summary(run_id)).sequence

    async def was_looked_at():
        summary = await client.summary(run_id)
        return summary.sequence > seen and (summary.status, summary.due_at_ms) == ("suspended", None)

    async with Worker(version("check", "charge")):  # One with the same code leaves the question as it is.
        await until(was_looked_at)
    assert (await client.get(run_id)).interrupts == [question]
    async with Worker(version("charge")):
        assert (await client.wait(run_id, until_finished=True)).value == "ship"
    assert (world.tried, await client.count_questions()) == (["charge", "ship"], 0)
