"""Starting children and waiting for them, with a caller and with workers."""

import asyncio
import logging
from dataclasses import dataclass

import pytest

from tests.stores.own import OwnStore
from tests.workers.kit import HOUR_MS, chain, suspended, types, until
from waypost import (
    Attachment,
    Context,
    Limit,
    ValidationError,
    Worker,
    WorkflowClient,
    WorkflowRunError,
    WorkflowStep,
    current_step,
    open_store,
    resume_workflow,
    retry_workflow,
    start_workflow,
    task,
    workflow,
)
from waypost.clock import now_ms
from waypost.testing import step_context


@dataclass
class Square:
    of: int
    area: int


@task
async def multiply(a: int, b: int) -> int:
    if a < 0:
        raise ValueError("no such side")
    return a * b * (current_step().deps or 1)


@workflow
async def square(ctx: Context, side: int) -> Square:
    return Square(side, await multiply(side, side))


@workflow
async def total(ctx: Context, count: int) -> int:
    children = [await ctx.start(square.with_args(side)) for side in range(count)]
    return sum(each.area for each in await asyncio.gather(*(child.result() for child in children)))


@workflow
async def tree(ctx: Context, depth: int) -> int:
    if not depth:
        return 1
    children = await asyncio.gather(*(ctx.start(tree.with_args(depth - 1)) for _ in range(2)))
    return sum([await child.result() for child in children])


@workflow
async def ask(ctx: Context) -> str:
    return await ctx.interrupt("name")


def parent_of(child, store, **options):
    @workflow(checkpoint_store=store)
    async def parent(ctx: Context):
        return await (await ctx.start(child, **options)).result()

    return parent


def serving(store, *workflows, **options):
    return Worker([each.with_store(store) for each in workflows], **options)


async def test_a_caller_drives_the_children_with_its_deps(store, client):
    result = await total.with_store(store).with_args(4).run(deps=10, priority=3, tenant="acme")
    assert result.value == 140
    children = await client.runs(parent=result.run_id)
    assert [(each.status, each.parent_run_id, each.priority, each.tenant) for each in children] == [
        ("completed", result.run_id, 3, "acme")
    ] * 4


async def test_no_number_of_waiting_parents_fills_a_worker(store, client):
    async with serving(store, tree, concurrency=1):
        run_ids = [await start_workflow(tree.with_store(store).with_args(3)) for _ in range(3)]
        assert [(await client.wait(run_id, timeout_ms=60_000)).value for run_id in run_ids] == [8] * 3
    assert len(await client.runs(limit=100)) == 45
    assert "workflow-child-ended" in types(await client.get(run_ids[0]))


async def test_a_caller_leaves_children_to_a_worker_that_serves_them(store):
    async with serving(store, square, tree, deps=2):
        assert (await total.with_store(store).with_args(3).run(deps=100)).value == 10
        assert (await parent_of(tree.with_args(2), store).run()).value == 4


async def test_any_step_can_start_any_workflow(memory):
    async def shout(ctx):
        return ctx.input.upper()

    def plain(ctx):
        return ctx.start(chain(None, shout), prompt="hi").result()

    async def nested(ctx):
        return await ctx.once("inside", lambda: ctx.start(square.with_args(3)).result().area)

    assert (await chain(memory, plain, nested).run()).state == {"plain": "HI", "nested": 9}


async def test_a_failed_child_raises_with_its_id_on_a_replay_too(store, client):
    @workflow(checkpoint_store=store)
    async def careful(ctx: Context):
        child = await ctx.start(square.with_args(-1))
        try:
            await child.result()
        except WorkflowRunError as error:
            seen.append(
                (error.run_id == child.run_id, error.status, error.__cause__.type, "no such side" in str(error))
            )
        await ctx.interrupt("go_on")

    seen = []
    waiting = await careful.run()
    assert (await resume_workflow(careful, waiting.run_id, node_name="careful")).status == "completed"
    assert seen == [(True, "failed", "ValueError", True)] * 2
    assert len(await client.runs(parent=waiting.run_id)) == 1


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_childs_question_suspends_its_parents_until_it_is_answered(store, client, depth):
    top = parent_of(ask if depth == 1 else parent_of(ask, None), store)
    waiting = await top.run()
    assert waiting.status == (await resume_workflow(top, waiting.run_id)).status == "suspended"
    [item] = await client.inbox()
    await client.answer(item.run_id, item.interrupt.interrupt_id, "Ada")
    assert (await resume_workflow(top, waiting.run_id)).value == "Ada"


async def test_a_result_reaches_a_parent_that_is_busy(store, client):
    @task
    async def hang() -> None:
        await asyncio.Event().wait()

    @workflow(checkpoint_store=store)
    async def race(ctx: Context) -> int:
        child = await ctx.start(square.with_args(5))
        return (await next(asyncio.as_completed([hang(), child.result()]))).area

    assert (await race.run()).value == 25
    async with serving(store, race, square):
        assert (await client.wait(await start_workflow(race))).value == 25


async def test_a_caller_finishes_attached_children_and_leaves_detached_ones_queued(store, client):
    @workflow(checkpoint_store=store)
    async def forget(ctx: Context) -> list[str]:
        return [(await ctx.start(square.with_args(2), detached=each)).run_id for each in (False, True)]

    run_ids = (await forget.run()).value
    assert [(await client.summary(run_id)).status for run_id in run_ids] == ["completed", "running"]


async def test_a_cancel_from_a_client_reaches_all_that_is_attached(store, client):
    @workflow(checkpoint_store=store)
    async def top(ctx: Context):
        await ctx.start(ask, detached=True)
        await (await ctx.start(parent_of(ask, None))).result()

    run_id = (await top.run()).run_id
    await client.cancel(run_id)
    grandchild, child, detached, _ = await client.runs()
    assert [each.status for each in (grandchild, child, detached)] == ["cancelled", "cancelled", "running"]
    assert str((await client.get(child.run_id)).error) == f"Its parent, run {run_id}, was cancelled."
    assert await client.inbox() == []


async def test_a_parents_failure_stops_a_child_at_work(store, client):
    began, stopped = asyncio.Event(), asyncio.Event()

    async def hang(ctx):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async def fail(ctx):
        await ctx.start(chain(None, hang, name="slow"))
        await began.wait()
        raise OSError("down")

    result = await chain(store, fail).run()
    [child] = await client.runs(parent=result.run_id)
    assert (result.status, child.status, stopped.is_set()) == ("failed", "cancelled", True)


@pytest.mark.parametrize("fate", ["cancelled", "deleted"])
async def test_a_child_that_is_cancelled_or_deleted_wakes_its_parent(store, client, fate):
    parent = parent_of(ask, store)
    async with serving(store, parent, ask):
        run_id = await start_workflow(parent)
        [item] = await until(client.inbox)
        await suspended(client, run_id)
        await (client.cancel(item.run_id) if fate == "cancelled" else client.delete(item.run_id, force=True))
        assert str((await client.wait(run_id)).error) == f"Run {item.run_id} of 'ask' was {fate}."


async def test_a_parent_gives_up_on_a_slow_child_and_cancels_it(memory, clock):
    @workflow(checkpoint_store=memory)
    async def impatient(ctx: Context) -> str:
        child = await ctx.start(ask)
        try:
            async with ctx.timeout("answer", HOUR_MS):
                return await child.result()
        except TimeoutError:
            await child.cancel("too slow")
        with pytest.raises(WorkflowRunError, match="was cancelled: too slow"):
            await child.result()
        return "nobody"

    waiting = await impatient.run()
    clock.advance(HOUR_MS)
    assert (await resume_workflow(impatient, waiting.run_id)).value == "nobody"


async def test_a_worker_without_the_childs_workflow_says_so_and_another_runs_it(store, client, caplog):
    @workflow(name=f"rare-{id(store)}")
    async def rare(ctx: Context) -> int:
        return 7

    parent = parent_of(rare, store)
    with caplog.at_level(logging.WARNING):
        async with Worker(parent):
            run_id = await start_workflow(parent)
            await suspended(client, run_id)
            assert f"{rare.name}, which no live worker serves" in caplog.text
            async with serving(store, rare):
                assert (await client.wait(run_id)).value == 7


async def test_each_lap_of_continue_as_new_has_children_of_its_own(memory):
    @workflow(checkpoint_store=memory)
    async def laps(ctx: Context, seen: list[str]) -> list[str]:
        child = await ctx.start(square.with_args(1))
        await child.result()
        if len(seen) < 2:
            await ctx.continue_as_new([*seen, child.run_id])
        return [*seen, child.run_id]

    assert len(set(await laps([]))) == 3


async def test_the_options_of_start_workflow(store, client):
    @workflow(checkpoint_store=store)
    async def options(ctx: Context, at_ms: int) -> list[int]:
        shared = [await ctx.start(square.with_args(2), idempotency_key="two") for _ in range(2)]
        assert shared[0].run_id == shared[1].run_id
        turns = [await ctx.start(square.with_args(side), thread_id="t") for side in (3, 4)]
        later = await ctx.start(square.with_args(5), start_at_ms=at_ms)
        return [(await child.result()).area for child in (*shared, *reversed(turns), later)]

    at_ms = now_ms() + 500
    assert await options(at_ms) == [4, 4, 16, 9, 25]
    assert now_ms() >= at_ms


async def test_an_attachment_goes_to_a_child_and_back(store):
    @task
    async def double(file: Attachment) -> Attachment:
        return Attachment(await file.read() * 2)

    @workflow
    async def doubling(ctx: Context, file: Attachment) -> Attachment:
        return await double(file)

    result = await parent_of(doubling.with_args(Attachment(b"ab")), store).run()
    assert await result.value.read() == b"abab"


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda ctx: ctx.start(square(1)), "takes a workflow"),
        (lambda ctx: ctx.start(multiply), "takes a workflow"),
        (lambda ctx: ctx.start(square), "side"),
        (lambda ctx: ctx.start(ask, deps=1), "has no option 'deps'"),
        (lambda ctx: ctx.start(ask, detached="yes"), "True or False"),
        (lambda ctx: ctx.start(ask, thread_id="t"), "cannot use its parent's thread"),
        (lambda ctx: ctx.start(ask).result(), "Put await before it"),
    ],
)
async def test_mistakes_are_named_and_start_nothing(memory, start, message):
    @workflow(checkpoint_store=memory)
    async def mistaken(ctx: Context):
        await start(ctx)

    result = await mistaken.run(thread_id="t")
    assert message in str(result.error)
    assert len(await memory.list("ask")) == len(await memory.list("square")) == 0


@pytest.mark.parametrize("depth", [0, 1])
async def test_a_child_cannot_be_a_run_above_it_nor_the_retry_of_that(memory, depth):
    async def again(ctx):
        await (await ctx.start(top, idempotency_key="k")).result()

    middle = workflow(again)

    @workflow(checkpoint_store=memory)
    async def top(ctx):
        await ((await ctx.start(middle)).result() if depth else again(ctx))

    failed = await top.run(idempotency_key="k")
    for result in (failed, await retry_workflow(top, failed.run_id)):
        assert "cannot have the idempotency key 'k'" in str(result.error)


async def test_where_there_is_no_queue_it_is_refused():
    assert "need a built-in store" in str((await parent_of(ask, OwnStore()).run()).error)
    with pytest.raises(ValidationError, match="cannot start a child"):
        step_context().start(ask)


@pytest.mark.parametrize("on_worker", [False, True])
async def test_a_step_gives_up_its_place_at_a_limit_while_it_awaits_a_child(store, client, on_worker):
    only_one = Limit("only_one", concurrency=1)

    @task(limit=only_one)
    async def inner(number: int) -> int:
        return number

    @workflow(checkpoint_store=store)
    async def child(ctx: Context, number: int) -> int:
        return await inner(number)

    async def outer(ctx):
        return await (await ctx.start(child.with_args(ctx.input))).result()

    flow = chain(store, WorkflowStep("outer", executor=outer, for_each="numbers", limit=only_one, output_key="out"))
    if on_worker:
        async with Worker([flow, child], concurrency=2):
            result = await client.wait(await start_workflow(flow, state={"numbers": [1, 2, 3]}))
    else:
        result = await flow.run(state={"numbers": [1, 2, 3]})
    assert result.state["out"] == [1, 2, 3]


async def test_a_stream_has_the_parents_events_alone(memory):
    stream = total.with_store(memory).with_args(2).stream()
    assert {event.run_id async for event in stream} == {(await stream.result()).run_id}


async def test_no_wake_is_lost_when_a_child_ends_as_its_parent_suspends(store_url):
    async with open_store(store_url) as one, open_store(store_url) as other:
        parent, client = parent_of(square.with_args(2), one), WorkflowClient(one)
        async with Worker(parent, concurrency=8), serving(other, square):
            run_ids = await asyncio.gather(*(start_workflow(parent) for _ in range(60)))
            assert [(await client.wait(each, timeout_ms=60_000)).value["area"] for each in run_ids] == [4] * 60
