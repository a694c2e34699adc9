import asyncio
import contextlib
import dataclasses

import pytest

from tests.undo.shop import chain
from tests.undo.test_steps import TWICE, answer
from waypost import (
    ValidationError,
    Worker,
    WorkflowClient,
    WorkflowStep,
    cancel_workflow,
    current_step,
    resume_workflow,
    task,
    workflow,
)


@dataclasses.dataclass
class Receipt:
    cents: int


async def cancel_only_run(store):
    client = WorkflowClient(store)
    return await client.cancel((await client.runs())[0].run_id)


async def test_an_undo_gets_the_result_and_then_the_arguments_in_their_types(store):
    seen = []

    @task
    def charge(cents: int, *notes: str, tags: frozenset[str], card: str = "visa") -> Receipt:
        return Receipt(cents)

    @charge.undo
    def refund(receipt: Receipt, cents: int, *notes: str, tags: frozenset[str], card: str) -> object:
        seen.append((receipt, cents, notes, tags, card))
        return object()

    @workflow(checkpoint_store=store)
    async def checkout(ctx):
        await charge(1, "x" * 500, tags=frozenset("a"))
        await charge(2, tags=frozenset(), card="amex")
        raise RuntimeError("no stock")

    assert (await checkout.run()).status == "failed"
    assert seen == [(Receipt(2), 2, (), frozenset(), "amex"), (Receipt(1), 1, ("x" * 500,), frozenset("a"), "visa")]


@pytest.mark.parametrize("undo", [True, False])
async def test_whole_arguments_are_stored_only_for_an_undo(memory, shop, undo):
    note = shop.task("note", undo=undo)
    shop.act = lambda what: asyncio.sleep(0, "")

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        await note("x" * 1000 + "the end")
        await ctx.interrupt("stop")

    assert ("the end" in repr((await flow.run()).checkpoint)) is undo


async def test_tasks_in_a_graphs_steps_are_undone_unless_the_step_has_its_own(memory, shop):
    shop.broken, reserve = {"ship"}, shop.task("reserve")
    first = WorkflowStep("first", lambda ctx: reserve("1"))
    second = WorkflowStep("second", lambda ctx: reserve("2"), undo=lambda ctx, output: shop.log.append("-second"))
    await chain(memory, first, second, shop.step("ship")).run()
    assert shop.log == ["reserve1", "reserve2", "-second", "-reserve1"]


@pytest.mark.parametrize(("broken", "undone"), [("ship", ["-pay"]), ("pay", ["-charge"])])
async def test_the_undo_of_a_finished_call_replaces_those_inside(memory, shop, broken, undone):
    shop.broken, charge, ship = {broken}, shop.task("charge"), shop.task("ship")

    @task
    async def pay():
        await charge()
        await shop.act("pay")

    pay.undo(lambda result: shop.log.append("-pay"))

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        await pay()
        await ship()

    await flow.run()
    assert [each for each in shop.log if each.startswith("-")] == undone


async def test_a_called_workflow_undoes_its_own_before_its_caller_goes_on(store, shop):
    shop.broken = {"ship"}
    reserve, charge, ship, mail = map(shop.task, ("reserve", "charge", "ship", "mail"))

    @workflow
    async def deliver(ctx):
        await charge()
        await ship()

    @workflow(checkpoint_store=store)
    async def flow(ctx):
        await reserve()
        with contextlib.suppress(RuntimeError):
            await deliver()
        await mail()

    assert ((await flow.run()).status, shop.log) == ("completed", ["reserve", "charge", "-charge", "mail"])


async def test_a_steps_retry_undoes_nothing_and_redoes_what_a_called_workflow_undid(memory, shop):
    shop.broken = {"ship"}
    reserve, charge, ship, mail = *map(shop.task, ("reserve", "charge", "ship")), shop.task("mail", undo=False)

    @workflow
    async def deliver(ctx):
        await mail()
        await charge()
        await ship()

    async def step(ctx):
        shop.broken = {"ship"} if ctx.attempt == 1 else set()
        await reserve()
        await deliver()

    assert (await chain(memory, WorkflowStep("step", step, retry_policy=TWICE)).run()).status == "completed"
    assert shop.log == ["reserve", "mail", "charge", "-charge", "charge", "ship"]
    assert len(set(shop.keys["charge"])) == 2


@pytest.mark.parametrize("how", ["cancelled", "left", "inside a workflow", "in a graph"])
async def test_a_call_that_loses_a_race_finishes_and_is_undone(memory, shop, how):
    book, (begun, go) = shop.task("book"), shop.hold("book slow")

    @task
    async def fast():
        await begun.wait()
        asyncio.get_running_loop().call_later(0.05, go.set)
        return await book(" fast")

    @workflow
    async def slowly(ctx):
        await book(" first")
        await book(" slow")
        await book(" never")

    async def race(ctx):
        slow = asyncio.ensure_future(slowly() if how == "inside a workflow" else book(" slow"))
        await asyncio.wait([slow, asyncio.ensure_future(fast())], return_when=asyncio.FIRST_COMPLETED)
        if how != "left":
            slow.cancel()
        return "won"

    flow = chain(memory, race) if how == "in a graph" else workflow(checkpoint_store=memory)(race)
    assert (await flow.run()).value == "won"
    first = ["book first"] * (how == "inside a workflow")
    assert shop.log == [*first, "book fast", "book slow", "-book slow", *(f"-{each}" for each in first)]


@pytest.mark.parametrize("crash", [False, True])
async def test_a_cancel_starts_no_call_but_lets_one_with_an_undo_finish(store, shop, crash):
    reserve, charge, ship, mail = *map(shop.task, ("reserve", "charge", "ship")), shop.task("mail", undo=False)
    (charging, go), (mailing, _) = shop.hold("charge"), shop.hold("mail")

    @workflow(checkpoint_store=store)
    async def flow(ctx):
        await reserve()
        try:
            await asyncio.gather(charge(), mail(), ctx.interrupt("gift"))
        finally:
            await ship()

    running = asyncio.create_task(flow.run())
    await asyncio.gather(charging.wait(), mailing.wait())
    if crash:
        running.cancel()
        await asyncio.wait([running])
    pending = await cancel_only_run(store)
    assert (pending.status, pending.interrupts) == ("running", [])
    if crash:
        running = asyncio.create_task(resume_workflow(flow, pending.run_id))
    await asyncio.sleep(0.25)
    go.set()
    assert ((await running).status, shop.log) == ("cancelled", ["reserve", "charge", "-charge", "-reserve"])
    assert (len(shop.keys["charge"]), len(set(shop.keys["charge"])), len(shop.keys["mail"])) == (1 + crash, 1, 1)


async def test_a_cancel_withdraws_the_wait_of_a_call_with_an_undo(memory, shop):
    reserve = shop.task("reserve")

    @task
    async def charge():
        await reserve()
        await current_step().interrupt("card")
        await shop.act("charge")

    charge.undo(lambda result: shop.log.append("-charge"))

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        await charge()

    result = await cancel_workflow(flow, (await flow.run()).run_id)
    assert (result.status, shop.log) == ("cancelled", ["reserve", "-reserve"])
    assert (await answer(flow, await flow.run())).status == "completed"


async def test_a_call_that_timed_out_is_asked_about_even_if_the_run_completes(memory, shop, time_out):
    charge, (begun, _) = shop.task("charge", timeout_ms=10**6), shop.hold("charge visa")

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        try:
            return await charge(" visa")
        except TimeoutError:
            return await charge(" amex")

    running = asyncio.create_task(flow.run())
    await begun.wait()
    time_out()
    asked = await running
    assert asked.interrupts[0].payload["arguments"] == {"suffix": " visa"}
    assert ((await answer(flow, asked)).value, shop.log) == ("charge amex done", ["charge amex", "-charge visa"])


async def test_a_result_that_cannot_be_stored_is_asked_about(memory):
    @task
    async def charge() -> int:
        return "one"

    charge.undo(lambda result: None)

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        await charge()

    assert "whether the call 'charge' in step 'flow' took effect" in (await flow.run()).interrupts[0].reason


async def test_undos_outlast_continue_as_new(memory, shop):
    charge = shop.task("charge")

    @workflow(checkpoint_store=memory)
    async def monthly(ctx, month: int = 1):
        await charge(str(month))
        if month == 3:
            raise RuntimeError("fraud")
        await ctx.continue_as_new(month + 1)

    await monthly.run()
    assert shop.log[3:] == ["-charge3", "-charge2", "-charge1"]


@pytest.mark.parametrize("approved", [True, False])
async def test_calls_that_changed_code_passes_over_keep_their_undos(memory, shop, approved):
    charge, cards = shop.task("charge"), [" visa"]

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        await charge(cards[0])
        await ctx.interrupt("go")
        raise RuntimeError("no stock")

    asked = await flow.run()
    cards[0] = " amex"
    changed = await answer(flow, asked)
    assert changed.interrupts[0].kind == "changed"
    result = await answer(flow, changed, approved=approved)
    redone = ["charge amex", "-charge amex"] * approved
    assert (result.status, shop.log) == (
        "failed" if approved else "cancelled",
        ["charge visa", *redone, "-charge visa"],
    )


@pytest.mark.parametrize("undo", [True, False])
async def test_a_cancelled_parents_children_are_undone(store, shop, undo):
    charge = shop.task("charge")

    @workflow(checkpoint_store=store)
    async def child(ctx):
        await charge(" child")
        await ctx.interrupt("go")

    @workflow(checkpoint_store=store)
    async def parent(ctx):
        await charge(" parent")
        await (await ctx.start(child)).result()

    client = WorkflowClient(store)
    await client.cancel((await parent.run()).run_id, undo=undo)
    async with Worker([parent, child]):
        for each in await client.runs():
            await client.wait(each.run_id)
    assert sorted(shop.log[2:]) == ["-charge child", "-charge parent"] * undo
    assert [each.status for each in await client.runs()] == ["cancelled"] * 2


@pytest.mark.parametrize(
    "undo",
    [
        lambda result: None,
        lambda result, order, more, *, card: None,
        lambda order, result, *, card: None,
        lambda result, order: None,
        None,
    ],
)
def test_an_undo_that_does_not_fit_is_refused(undo):
    @task
    def charge(order, *, card): ...

    with pytest.raises(ValidationError, match="The undo of task 'charge' must"):
        charge.undo(undo)


def test_a_task_has_one_undo_and_a_per_attempt_task_none(shop):
    with pytest.raises(ValidationError, match="has an undo already"):
        shop.task("charge").undo(lambda result, suffix: None)
    with pytest.raises(ValidationError, match="is per_attempt"):
        shop.task("alert", per_attempt=True)


async def test_with_no_worker_the_caller_of_a_cancel_undoes_the_children_too(store, shop):
    charge = shop.task("charge")

    @workflow(checkpoint_store=store)
    async def generation(ctx, number: int):
        await charge(str(number))
        await (ctx.interrupt("go") if number == 3 else (await ctx.start(generation.with_args(number + 1))).result())

    await cancel_workflow(generation, (await generation.with_args(1).run()).run_id)
    assert shop.log == ["charge1", "charge2", "charge3", "-charge1", "-charge2", "-charge3"]
    assert [each.status for each in await WorkflowClient(store).runs()] == ["cancelled"] * 3
