"""Undo beside the other features."""

import asyncio
import contextlib
import gc
import threading

import pytest

from tests.undo.shop import chain
from tests.undo.test_steps import TWICE, answer, ask
from tests.undo.test_tasks import cancel_only_run
from waypost import (
    Attachment,
    Limit,
    ParallelAgent,
    Worker,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowRetryPolicy,
    WorkflowStep,
    cancel_workflow,
    current_step,
    resume_workflow,
    start_workflow,
    task,
    workflow,
)
from waypost.history.snapshot import from_checkpoint, restore, take_snapshot, to_checkpoint
from waypost.testing import SkippingClock, step_context


async def test_a_plain_call_is_waited_for_and_a_plain_step_goes_no_further(memory):
    log, begun, go = [], threading.Event(), threading.Event()

    @task
    def charge():
        begun.set()
        go.wait()
        log.append("charge")

    charge.undo(lambda result: log.append("-charge"))

    def pay(ctx):
        charge()
        log.append("went on")

    running = asyncio.create_task(chain(memory, pay).run())
    await asyncio.to_thread(begun.wait)
    await cancel_only_run(memory)
    await asyncio.sleep(0.25)
    go.set()
    assert ((await running).status, log) == ("cancelled", ["charge", "-charge"])


@pytest.mark.parametrize("around", ["step", "task"])
async def test_a_timeout_around_a_call_waits_for_it_and_the_retry_replays_it(memory, shop, time_out, around):
    charge, (begun, go) = shop.task("charge"), shop.hold("charge")

    async def pay(ctx=None):
        try:
            return await charge()
        finally:
            go.set()

    async def in_task(ctx):
        return await task(timeout_ms=10**6, retry_policy=TWICE)(pay)()

    step = WorkflowStep("pay", pay, timeout_ms=10**6, retry_policy=TWICE) if around == "step" else in_task
    running = asyncio.create_task(chain(memory, step).run())
    await begun.wait()
    time_out()
    assert ((await running).value, shop.log, len(shop.keys["charge"])) == ("charge done", ["charge"], 1)


@pytest.mark.parametrize("in_graph", [False, True])
async def test_a_call_that_outlasts_a_deadline_is_undone_while_the_run_asks(memory, shop, in_graph):
    book, (_, go) = shop.task("book"), shop.hold("book")

    async def trip(ctx):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(book(), 0.02)
        go.set()
        await ctx.interrupt("other")

    flow = chain(memory, trip) if in_graph else workflow(checkpoint_store=memory)(trip)
    asked = await flow.run()
    assert shop.log == ["book", "-book"]
    assert ((await answer(flow, asked)).status, shop.log) == ("completed", ["book", "-book"])


async def test_a_retry_does_not_rely_on_a_call_that_a_task_group_cancelled(memory, shop):
    book, (begun, go) = shop.task("book"), shop.hold("book")

    @task
    async def check():
        await begun.wait()
        if not go.is_set():
            raise RuntimeError("not yet")

    @workflow
    async def trip(ctx):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(book())
                group.create_task(check())
        finally:
            go.set()

    assert (await chain(memory, WorkflowStep("trip", trip, retry_policy=TWICE)).run()).status == "completed"
    assert (sorted(shop.log), len(set(shop.keys["book"]))) == (["-book", "book", "book"], 2)


async def test_a_call_in_its_backoff_makes_no_more_attempts_after_a_cancel(memory, shop):
    shop.broken = {"charge"}
    reserve, charge = shop.task("reserve"), shop.task("charge", retry_policy=WorkflowRetryPolicy(3, 10**6, 10**6))

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        await reserve()
        await charge()

    result = await cancel_workflow(flow, (await flow.run()).run_id)
    assert (result.status, shop.log, len(shop.keys["charge"])) == ("cancelled", ["reserve", "-reserve"], 1)


async def test_an_undos_long_backoff_holds_no_process(memory, shop):
    shop.broken = {"ship", "-charge"}
    flow = chain(memory, shop.step("charge", retry_policy=WorkflowRetryPolicy(2, 10**6, 10**6)), shop.step("ship"))
    waiting = await flow.run()
    assert (waiting.status, waiting.interrupts) == ("suspended", [])
    shop.broken = set()
    with SkippingClock() as clock:
        clock.advance(10**6)
        assert ((await resume_workflow(flow, waiting.run_id)).status, shop.log) == ("failed", ["charge", "-charge"])


async def test_a_worker_that_stops_leaves_a_call_to_the_next(memory, shop):
    charge, (begun, go) = shop.task("charge"), shop.hold("charge")

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        await charge()

    run_id = await start_workflow(flow)
    async with Worker([flow], grace_ms=0):
        await begun.wait()
        await cancel_only_run(memory)
        await asyncio.sleep(0.25)
    go.set()
    assert ((await resume_workflow(flow, run_id)).status, shop.log) == ("cancelled", ["charge", "-charge"])


async def test_undos_keep_their_works_limit(memory, shop):
    shop.broken, one = {"ship"}, Limit("bank", concurrency=1)
    charge, ship = shop.task("charge", limit=one), shop.task("ship")

    @workflow(checkpoint_store=memory)
    async def flow(ctx, name: str):
        await charge(name)
        await ship()

    (undoing, go), other = shop.hold("-chargea"), flow.with_args("b")
    first = asyncio.create_task(flow.with_args("a").run())
    await undoing.wait()
    asyncio.get_running_loop().call_later(0.1, go.set)
    await asyncio.gather(first, other.run())
    assert shop.log == ["chargea", "-chargea", "chargeb", "-chargeb"]


async def test_an_undo_reads_an_attachment_that_its_call_was_given(store):
    seen = []

    @task
    async def upload(file: Attachment) -> None: ...

    @upload.undo
    async def delete(result: None, file: Attachment) -> None:
        seen.append((await file.read(), current_step().deps))

    async def send(ctx):
        await upload(Attachment(b"minutes"))

    flow = chain(store, send, ask)
    await cancel_workflow(flow, (await flow.run()).run_id, deps="a client")
    assert seen == [(b"minutes", "a client")]


async def test_a_refused_workflow_is_undone_before_its_handler_runs(memory, shop):
    paying = chain(None, shop.step("charge"), ask, name="paying")
    builder = WorkflowBuilder("order").add_step(paying).add_step(shop.step("mail"))
    flow = builder.add_edge("paying", "mail", on_reject=True).build(checkpoint_store=memory)
    result = await answer(flow, await flow.run(), approved=False)
    assert (result.status, shop.log) == ("completed", ["charge", "-charge", "mail"])


async def test_a_failed_workflows_own_work_goes_before_a_newer_siblings(memory, shop):
    shop.broken, (shipping, go) = {"ship"}, shop.hold("ship")

    async def after_mail(ctx):
        go.set()

    async def before_mail(ctx):
        await shipping.wait()

    left = chain(None, shop.step("charge"), shop.step("ship"), name="left")
    right = chain(None, before_mail, shop.step("mail"), after_mail, name="right")
    await chain(memory, ParallelAgent(name="both", steps=[left, right])).run()
    assert shop.log == ["charge", "mail", "-charge", "-mail"]


async def test_a_task_that_the_process_lacks_is_asked_about(memory, shop):
    tasks = [shop.task("vanishing")]

    async def pay(ctx):
        await tasks[0]()

    run_id = (await chain(memory, pay, ask).run()).run_id
    tasks.clear()
    await asyncio.sleep(0)
    gc.collect()
    stuck = await cancel_workflow(chain(memory, pay, ask), run_id)
    assert "This process has no task 'vanishing' with an undo" in stuck.interrupts[0].reason


async def test_every_checkpoint_and_snapshot_of_an_undoing_run_is_whole(memory, shop):
    shop.broken, charge = {"ship"}, shop.task("charge")
    flow = chain(memory, shop.step("reserve"), WorkflowStep("pay", lambda ctx: charge()), shop.step("ship"))
    result = await flow.run()
    assert (await WorkflowClient(memory).get(result.run_id)).status == "failed"
    for sequence in range(result.checkpoint.sequence + 1):
        run = await memory.journal.load_at(f"{result.run_id}@{sequence}")
        for twin in (from_checkpoint(to_checkpoint(run)), restore(take_snapshot(run))):
            assert (twin.undos, twin.ending, twin.views) == (run.undos, run.ending, run.views)
            assert list(twin.outputs) == list(run.outputs)


async def test_a_task_that_an_undo_calls_is_not_undone(memory, shop):
    shop.broken, voucher = {"ship"}, shop.task("voucher")
    charge = WorkflowStep("charge", lambda ctx: 1, undo=lambda ctx, output: voucher())
    assert ((await chain(memory, charge, shop.step("ship")).run()).status, shop.log) == ("failed", ["voucher"])


async def test_a_step_alone_can_call_a_task_with_an_undo(shop):
    charge = shop.task("charge")

    @workflow
    async def flow(ctx):
        return await charge()

    assert await flow.body(step_context()) == "charge done"
