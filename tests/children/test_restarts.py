"""A parent's retries and forks, and moving or pruning a family. Finished work is never paid for again."""

import asyncio
import collections
import contextlib
import io

import pytest

from tests.workers.kit import chain, suspended, until
from waypost import (
    Context,
    Worker,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowRetryPolicy,
    WorkflowRunError,
    current_step,
    fork_workflow,
    open_store,
    resume_workflow,
    retry_workflow,
    start_workflow,
    task,
    workflow,
)
from waypost.stores.transfer import export_runs, import_runs


class World:
    def __init__(self, **failures):
        self.failures = collections.Counter(failures)  # How often each action fails.
        self.done = collections.Counter()


@task
async def act(what: str) -> str:
    world = current_step().deps
    if world.failures[what]:
        world.failures[what] -= 1
        raise OSError(f"{what} is down")
    world.done[what] += 1
    return what


@workflow
async def order(ctx: Context, name: str, wait: bool = False) -> str:
    await act(f"pay_{name}")
    if wait:
        await ctx.wait_for_signal("go")
    return await act(f"ship_{name}")


@workflow
async def batch(ctx: Context, detached: bool = False) -> list[str]:
    """Its second child waits for a signal."""
    children = [await ctx.start(order.with_args(name, name == "b"), detached=detached) for name in "ab"]
    await ctx.wait_for_signal("collect")
    await act("note")
    return [await child.result() for child in children]


ONCE_EACH = dict.fromkeys(["pay_a", "ship_a", "pay_b", "ship_b", "note"], 1)


async def go_on(flow, run_id, world, *, signal=None):
    if signal:
        await WorkflowClient(flow.checkpoint_store).signal(run_id, signal)
    return await resume_workflow(flow, run_id, deps=world)


async def release(client, **which):
    [waiting] = await client.runs(workflow="order", status="suspended", **which)
    await client.signal(waiting.run_id, "go")


async def test_a_retry_goes_on_with_children_that_failed_or_were_cancelled(store, client):
    flow, world = batch.with_store(store), World(note=1, ship_a=2)
    run = await go_on(flow, (await flow.run(deps=world)).run_id, world, signal="collect")
    assert [each.status for each in await client.runs()] == ["cancelled", "failed", "failed"]
    run = await retry_workflow(flow, run.run_id, deps=world)
    assert "ship_a is down" in str(run.error)
    run = await retry_workflow(flow, run.run_id, deps=world)
    await release(client, parent=run.run_id)
    assert (await go_on(flow, run.run_id, world)).value == ["ship_a", "ship_b"]
    assert world.done == ONCE_EACH


async def test_a_retry_goes_on_with_a_child_that_it_never_awaits(memory):
    @workflow(checkpoint_store=memory)
    async def careless(ctx: Context):
        await ctx.start(order.with_args("a"))
        await act("note")

    world = World(note=1)
    failed = await careless.run(deps=world)
    assert (await retry_workflow(careless, failed.run_id, deps=world)).status == "completed"
    assert world.done["ship_a"] == 1


@pytest.mark.parametrize("retried", ["function", "task"])
@pytest.mark.parametrize(("failures", "status"), [(2, "completed"), (3, "failed")])
async def test_each_attempt_tries_a_failed_child_once(memory, retried, failures, status):
    policies = {retried: WorkflowRetryPolicy(3, backoff_ms=0)}

    @task(retry_policy=policies.get("task"))
    async def delegate() -> str:
        return await (await current_step().start(order.with_args("a"))).result()

    @workflow(checkpoint_store=memory, retry_policy=policies.get("function"))
    async def stubborn(ctx: Context) -> str:
        return await delegate() if retried == "task" else await (await ctx.start(order.with_args("a"))).result()

    world = World(ship_a=failures)
    assert (await stubborn.run(deps=world)).status == status
    assert (world.done["pay_a"], world.failures["ship_a"]) == (1, 0)


async def test_a_childs_failure_that_the_parent_went_on_from_stands(memory):
    @workflow(checkpoint_store=memory)
    async def refunding(ctx: Context):
        try:
            await (await ctx.start(order.with_args("a"))).result()
        except WorkflowRunError:
            await act("refund")
        await act("note")

    world = World(ship_a=1, note=1)
    failed = await refunding.run(deps=world)
    assert (await retry_workflow(refunding, failed.run_id, deps=world)).status == "completed"
    assert world.done == {"pay_a": 1, "refund": 1, "note": 1}


async def test_a_retry_takes_a_childs_own_retry_and_leaves_a_cancel_alone(store, client):
    flow, world = batch.with_store(store), World(ship_a=1)
    run_id = (await flow.run(deps=world)).run_id
    b, a, _ = await client.runs()
    await client.cancel(b.run_id, reason="fraud")
    await go_on(flow, run_id, world, signal="collect")
    await retry_workflow(order.with_store(store), a.run_id, deps=world)
    assert str((await retry_workflow(flow, run_id, deps=world)).error).endswith("was cancelled: fraud")
    assert world.done == {"pay_a": 1, "ship_a": 1, "pay_b": 1, "note": 1}


@pytest.mark.parametrize("source_is", ["waiting", "cancelled"])
async def test_a_fork_has_forks_of_the_unfinished_children(store, client, source_is):
    flow, world = batch.with_store(store), World()
    source = await go_on(flow, (await flow.run(deps=world)).run_id, world, signal="collect")
    if source_is == "cancelled":
        await client.cancel(source.run_id)
    fork = await fork_workflow(flow, source.run_id, checkpoint_id=source.checkpoint.checkpoint_id, deps=world)
    await release(client, parent=fork.run_id)
    assert (await go_on(flow, fork.run_id, world)).value == ["ship_a", "ship_b"]
    assert world.done == ONCE_EACH
    left = [each.status for each in await client.runs(parent=source.run_id)]
    assert left == ["suspended" if source_is == "waiting" else "cancelled", "completed"]


async def test_a_fork_shares_a_detached_child_and_both_are_woken(store, client):
    flow, world = batch.with_store(store), World()
    async with Worker([flow, order.with_store(store)], deps=world):
        source = await start_workflow(flow.with_args(True))
        await client.signal(source, "collect")
        await until(lambda: world.done["note"] and client.runs(workflow="order", status="suspended"))
        fork = (await fork_workflow(flow, source, queue=True, checkpoint_id=await last_stop(client, source))).run_id
        await suspended(client, fork)
        await release(client)
        assert [(await client.wait(each)).value for each in (source, fork)] == [["ship_a", "ship_b"]] * 2
    assert world.done == ONCE_EACH


async def last_stop(client, run_id):
    return (await suspended(client, run_id)).checkpoint.checkpoint_id


async def test_a_fork_starts_anew_a_child_that_is_gone(memory):
    flow, world, client = batch.with_store(memory), World(), WorkflowClient(memory)
    source = await go_on(flow, (await flow.run(deps=world)).run_id, world, signal="collect")
    for child in await client.runs(parent=source.run_id):
        await client.delete(child.run_id, force=True)
    fork = await fork_workflow(flow, source.run_id, checkpoint_id=source.checkpoint.checkpoint_id, deps=world)
    await release(client)
    assert (await go_on(flow, fork.run_id, world)).value == ["ship_a", "ship_b"]
    assert world.done["pay_a"] == 1


async def test_an_export_of_a_parent_brings_its_children_and_they_still_wake_it(store, tmp_path):
    world, file = World(), io.BytesIO()
    async with open_store(tmp_path / "first.db") as first:
        flow = batch.with_store(first)
        run_id = (await go_on(flow, (await flow.run(deps=world)).run_id, world, signal="collect")).run_id
        assert len(await export_runs(first, file, [run_id])) == 3
    await import_runs(store, file, bool)
    client = WorkflowClient(store)
    assert (await client.summary(run_id)).status == "suspended"
    async with Worker([batch.with_store(store), order.with_store(store)], deps=world):
        await release(client, parent=run_id)
        assert (await client.wait(run_id, timeout_ms=30_000)).value == ["ship_a", "ship_b"]
    assert world.done == ONCE_EACH


async def test_pruning_spares_children_for_as_long_as_a_parent_may_ask_for_them(store, client):
    flow, world = batch.with_store(store), World(note=1)
    run_id = (await flow.run(deps=world)).run_id
    assert (await client.prune(older_than_ms=0)).run_ids == []
    [finished] = await client.runs(status="completed")
    with pytest.raises(WorkflowConflictError, match="parent"):
        await client.delete(finished.run_id)

    await go_on(flow, run_id, world, signal="collect")
    assert (await client.prune(status=["completed", "cancelled"])).run_ids == []  # The parent can be retried.
    assert len((await client.prune(older_than_ms=0, dry_run=True)).run_ids) == 3
    retry = await retry_workflow(flow, run_id, deps=world, queue=True)
    assert (await client.prune(older_than_ms=0)).run_ids == [run_id]

    await go_on(flow, retry.run_id, world)
    await release(client)
    assert (await go_on(flow, retry.run_id, world)).value == ["ship_a", "ship_b"]
    assert world.done == ONCE_EACH
    await client.prune(older_than_ms=0)
    assert await client.runs() == []


async def test_deleting_an_unfinished_parent_cancels_its_children(store, client):
    run_id = (await batch.with_store(store).run(deps=World())).run_id
    await client.delete(run_id, force=True)
    assert [each.status for each in await client.runs()] == ["cancelled", "completed"]


async def test_no_child_outlives_a_cancel_that_races_with_its_start(store, client):
    @workflow(checkpoint_store=store)
    async def prolific(ctx: Context):
        while True:
            await asyncio.gather(*(ctx.start(order.with_args("a")) for _ in range(5)))

    async with Worker(prolific):
        for _ in range(5):
            run_id = await start_workflow(prolific)
            await until(lambda: client.runs(parent=run_id))  # noqa: B023
            await client.cancel(run_id)
    assert await client.runs(status=["running", "suspended"]) == []


async def test_a_cancelled_caller_hands_its_children_back(store, client):
    began = asyncio.Event()

    @task
    async def slow() -> int:
        if not began.is_set():
            began.set()
            await asyncio.Event().wait()
        return 1

    @workflow
    async def child(ctx: Context) -> int:
        return await slow()

    @workflow(checkpoint_store=store)
    async def parent(ctx: Context) -> int:
        return await (await ctx.start(child)).result()

    calling = asyncio.create_task(parent.run(idempotency_key="k"))
    await began.wait()
    calling.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await calling
    assert [await client.is_stranded(each.run_id) for each in await client.runs()] == [True, True]
    assert (await parent.run(idempotency_key="k")).value == 1


async def test_a_caller_whose_run_fails_carries_out_its_childrens_undos(store, client):
    @task
    async def book() -> str:
        return await act("book")

    @book.undo
    async def release_booking(booked: str) -> None:
        current_step().deps.done["release"] += 1

    @workflow
    async def trip(ctx: Context):
        await book()
        await ctx.wait_for_signal("go")

    async def fail(ctx):
        await ctx.start(trip)
        await until(lambda: client.runs(status="suspended"))
        raise OSError("down")

    world = World()
    await chain(store, fail).run(deps=world)
    assert [each.status for each in await client.runs()] == ["cancelled", "failed"]
    assert world.done == {"book": 1, "release": 1}
