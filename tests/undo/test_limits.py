"""Work that has an undo and a limit. It is at rest in line, but never once it may have taken effect."""

import asyncio

import pytest
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from tests.undo.shop import chain
from tests.workers.kit import until
from waypost import (
    Limit,
    ParallelAgent,
    Worker,
    WorkflowClient,
    WorkflowStep,
    cancel_workflow,
    current_step,
    resume_workflow,
    retry_workflow,
    start_workflow,
    task,
    workflow,
)

BANK = Limit("bank", concurrency=1)


@pytest.fixture(params=["task", "step"])
def flow(request, memory, shop):
    if request.param == "step":
        return chain(memory, shop.step("charge", limit=BANK))
    charge = shop.task("charge", limit=BANK)

    @workflow(checkpoint_store=memory)
    async def order(ctx):
        await charge()

    return order


async def fill_the_bank(store, shop):
    """Return the run that has the place, and the event that ends it."""
    begun, go = shop.hold("other")
    other = asyncio.create_task(chain(store, shop.step("other", undo=False, limit=BANK), name="other").run())
    await begun.wait()
    return other, go


async def someone_is_in_line(client):
    return any(use.waiting for use in (await client.status()).limits)


@pytest.mark.parametrize("cancelled", ["before it is continued", "while it waits for its place"])
async def test_work_that_was_cut_off_is_finished_and_undone_though_its_limit_is_full(memory, shop, flow, cancelled):
    client, (begun, go) = WorkflowClient(memory), shop.hold("charge")
    run_id = await start_workflow(flow)
    async with Worker([flow], grace_ms=0):
        await begun.wait()
    go.set()
    other, leave = await fill_the_bank(memory, shop)
    if cancelled == "before it is continued":
        await client.cancel(run_id)
    going_on = asyncio.create_task(resume_workflow(flow, run_id))
    while not (going_on.done() or await someone_is_in_line(client)):
        await asyncio.sleep(0.01)
    await client.cancel(run_id)
    leave.set()
    await asyncio.gather(other, going_on)
    assert ((await resume_workflow(flow, run_id)).status, shop.log) == ("cancelled", ["other", "charge", "-charge"])


async def test_work_that_has_waited_for_its_place_is_not_cut_off(memory, shop, flow):
    client, (begun, go) = WorkflowClient(memory), shop.hold("charge")
    other, leave = await fill_the_bank(memory, shop)
    run_id = await start_workflow(flow)
    async with Worker([flow]):
        while (await client.summary(run_id)).status != "suspended":
            await asyncio.sleep(0.01)
        leave.set()
        await asyncio.gather(other, begun.wait())
        await client.cancel(run_id)
        assert (await client.summary(run_id)).status == "running"
        go.set()
        await until(lambda: "-charge" in shop.log)
    assert shop.log == ["other", "charge", "-charge"]


async def test_work_that_only_stands_in_line_is_not_begun_after_a_cancel(memory, shop, flow):
    other, leave = await fill_the_bank(memory, shop)
    run_id = await start_workflow(flow)
    async with Worker([flow]):
        while (await WorkflowClient(memory).summary(run_id)).status != "suspended":
            await asyncio.sleep(0.01)
    assert (await cancel_workflow(flow, run_id)).status == "cancelled"
    leave.set()
    await other
    assert shop.log == ["other"]


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
async def test_an_undo_that_stands_in_line_on_a_worker_is_woken(store, shop, ending):
    client, (shipping, go) = WorkflowClient(store), shop.hold("ship")
    flow = chain(store, shop.step("charge", limit=BANK), shop.step("ship", undo=False))
    run_id, shop.broken = await start_workflow(flow), {"ship"}

    async def is_suspended():
        return (await client.summary(run_id)).status == "suspended"

    async with Worker([flow]):
        await shipping.wait()
        other, leave = await fill_the_bank(store, shop)
        if ending == "failed":
            go.set()
        else:
            await client.cancel(run_id)
        await until(is_suspended)
        leave.set()
        await other
        await until(lambda: "-charge" in shop.log, 10)
        assert (await client.wait(run_id)).status == ending


async def test_calls_that_a_dead_owner_left_in_line_are_not_begun_after_a_cancel(memory, shop):
    charge, (begun, go) = shop.task("charge", limit=BANK), shop.hold("charge1")

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        await asyncio.gather(charge("1"), charge("2"))

    async def has_saved_its_wait():
        return any(node.waits for node in (await memory.journal.load(run_id)).nodes.values())

    run_id = await start_workflow(flow)
    async with Worker([flow], grace_ms=0):
        await begun.wait()
        await until(has_saved_its_wait)
    go.set()
    assert ((await cancel_workflow(flow, run_id)).status, shop.log) == ("cancelled", ["charge1", "-charge1"])


async def test_a_wait_in_line_before_a_retry_does_not_hide_that_the_work_was_then_begun(memory, shop):
    client, (_, fail), (begun, go) = WorkflowClient(memory), shop.hold("check"), shop.hold("charge")
    steps = [shop.step("charge", limit=BANK), shop.step("check", undo=False)]
    flow = ParallelAgent(name="order", steps=steps, checkpoint_store=memory)
    other, leave = await fill_the_bank(memory, shop)
    shop.broken, first = {"check"}, asyncio.create_task(flow.run())
    await until(lambda: someone_is_in_line(client))
    fail.set()
    failed = await first
    leave.set()
    await other

    shop.broken, run_id = set(), (await retry_workflow(flow, failed.run_id, queue=True)).run_id
    async with Worker([flow], grace_ms=0):
        await begun.wait()
    go.set()
    other, leave = await fill_the_bank(memory, shop)
    going_on = asyncio.create_task(resume_workflow(flow, run_id))
    await until(lambda: someone_is_in_line(client))
    await client.cancel(run_id)
    leave.set()
    await asyncio.gather(other, going_on)
    assert shop.log[-2:] == ["charge", "-charge"]


@pytest.fixture(params=["agent", "step", "task", "limited task"])
def booking(request, memory, shop):
    """A workflow whose work books, and then needs the bank."""
    book, confirm = shop.task("book", undo=False), shop.task("confirm", undo=False, limit=BANK)

    def undo(*_):
        shop.log.append("-book")

    async def reserve():
        await book()
        await confirm()

    async def model(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("tool", {})])
        shop.log.append("confirm")
        return ModelResponse([TextPart("Done.")])

    async def tool():
        await book()

    if request.param == "agent":
        agent = Agent(FunctionModel(model), tools=[tool])
        return chain(memory, WorkflowStep("reserve", agent, prompt="Book it.", limit=BANK, undo=undo))
    if request.param == "step":
        return chain(memory, WorkflowStep("reserve", lambda ctx: reserve(), undo=undo))
    whole = task(limit=BANK if request.param == "limited task" else None)(reserve)
    whole.undo(undo)

    @workflow(checkpoint_store=memory)
    async def order(ctx):
        await whole()

    return order


@pytest.mark.parametrize("owner", ["lives", "dies"])
async def test_work_that_has_begun_and_waits_at_a_limit_is_finished_and_undone(memory, shop, booking, owner):
    client, (begun, go) = WorkflowClient(memory), shop.hold("book")
    run_id = await start_workflow(booking)
    async with Worker([booking], grace_ms=0):
        await begun.wait()
        other, leave = await fill_the_bank(memory, shop)
        go.set()
        await until(lambda: someone_is_in_line(client))
        if owner == "lives":
            await client.cancel(run_id)
            leave.set()
            await client.wait(run_id)
    if owner == "dies":
        await client.cancel(run_id)
        going_on = asyncio.create_task(resume_workflow(booking, run_id))
        while not (going_on.done() or await someone_is_in_line(client)):
            await asyncio.sleep(0.01)
        leave.set()
        await going_on
    await other
    assert ((await client.summary(run_id)).status, shop.log) == ("cancelled", ["book", "other", "confirm", "-book"])


@pytest.mark.parametrize("booking", ["agent"], indirect=True)
async def test_an_agent_in_line_for_its_first_request_has_not_begun(memory, shop, booking):
    async def is_suspended():
        return (await WorkflowClient(memory).summary(run_id)).status == "suspended"

    other, leave = await fill_the_bank(memory, shop)
    run_id = await start_workflow(booking)
    async with Worker([booking]):
        await until(is_suspended)
    assert (await cancel_workflow(booking, run_id)).status == "cancelled"
    leave.set()
    await other
    assert shop.log == ["other"]


def with_timeout(store, kind, work, timeout_ms):
    if kind == "step":
        return chain(store, WorkflowStep("work", lambda ctx: work(), timeout_ms=timeout_ms, undo=lambda *_: None))
    whole = task(name="work", timeout_ms=timeout_ms)(work)
    whole.undo(lambda _: None)
    return chain(store, WorkflowStep("outer", lambda ctx: whole()))


@pytest.mark.parametrize("kind", ["step", "task"])
async def test_a_timeout_stands_still_for_as_long_as_all_calls_are_in_line(memory, shop, kind):
    charge, check, seen = shop.task("charge", undo=False, limit=BANK), shop.task("check", undo=False), []

    async def work():
        stopwatch = current_step()._frame.stopwatch
        charges = asyncio.gather(charge("1"), charge("2"))
        await until(lambda: someone_is_in_line(WorkflowClient(memory)))
        await check()
        await until(lambda: not stopwatch.is_running)
        leave.set()
        await charges
        seen.append(stopwatch.is_running)

    other, leave = await fill_the_bank(memory, shop)
    assert ((await with_timeout(memory, kind, work, 60_000).run()).status, seen) == ("completed", [True])
    await other


@pytest.mark.parametrize("kind", ["step", "task"])
async def test_a_timeout_ends_a_call_that_hangs_in_the_place_that_another_waits_for(memory, shop, kind):
    charge, (begun, _) = shop.task("charge", undo=False, limit=BANK), shop.hold("charge1")

    async def second():
        await begun.wait()
        await charge("2")

    async def work():
        await asyncio.gather(charge("1"), second())

    result = await with_timeout(memory, kind, work, 200).run()
    assert [each.kind for each in result.interrupts] == ["undo"]
