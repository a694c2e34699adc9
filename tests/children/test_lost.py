"""No retry or fork completes without the work of a child that was cancelled with its parent."""

import pytest

from tests.undo.shop import Shop
from tests.workers.kit import chain
from waypost import (
    WorkflowConflictError,
    current_step,
    fork_workflow,
    resume_workflow,
    retry_workflow,
    task,
    workflow,
)


def waiting_child(shop, *, undo):
    book = shop.task("book", undo=undo)

    @workflow
    async def trip(ctx):
        await book()
        await ctx.wait_for_signal("go")

    return trip


async def fail(flow, client, shop):
    """Once its children wait."""
    run_id, shop.broken = (await flow.run()).run_id, {"note"}
    await client.signal(run_id, "note")
    assert (await resume_workflow(flow, run_id)).status == "failed"
    shop.broken = set()
    return run_id


async def take_note(ctx, note):
    await ctx.wait_for_signal("note")
    await note()


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_parent_whose_child_was_undone_is_forked_and_not_retried(store, client, depth):
    trip, note = waiting_child(shop := Shop(), undo=True), shop.task("note", undo=False)

    @workflow
    async def between(ctx):
        await (await ctx.start(trip)).result()

    @workflow(checkpoint_store=store)
    async def parent(ctx):
        await ctx.start(trip if depth == 1 else between)
        await take_note(ctx, note)

    run_id = await fail(parent, client, shop)
    for child in await client.runs(workflow="trip"):
        await resume_workflow(trip.with_store(store), child.run_id)
    with pytest.raises(WorkflowConflictError, match=r"of 'trip' was cancelled with it, and its work was undone\. Fork"):
        await retry_workflow(parent, run_id)
    assert (await fork_workflow(parent, run_id)).status == "completed"
    assert sorted(shop.log) == ["-book", "book", "book", "note"]


@pytest.mark.parametrize("go_on", [retry_workflow, fork_workflow])
@pytest.mark.parametrize("started_in", ["step", "task", "generation"])
async def test_a_child_whose_start_would_not_be_replayed_must_be_seen_to_first(store, client, started_in, go_on):
    trip, note = waiting_child(shop := Shop(), undo=False), shop.task("note", undo=False)

    @task
    async def launch() -> None:
        await current_step().start(trip)

    async def first(ctx):
        await ctx.start(trip)

    @workflow(checkpoint_store=store)
    async def parent(ctx, is_new: bool = True):
        if started_in == "task":
            await launch()
        elif started_in == "generation" and is_new:
            await ctx.start(trip)
            await ctx.continue_as_new(False)
        await take_note(ctx, note)

    flow = chain(store, first, parent) if started_in == "step" else parent
    run_id = await fail(flow, client, shop)
    [child] = await client.runs(parent=run_id)
    with pytest.raises(WorkflowConflictError, match=rf"{child.run_id} of 'trip' .* Fork that child first"):
        await go_on(flow, run_id)
    await fork_workflow(trip.with_store(store), child.run_id)
    assert (await go_on(flow, run_id)).status == "completed"
    assert shop.log == ["book", "note"]
