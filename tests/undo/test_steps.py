import asyncio
import dataclasses
from decimal import Decimal

import pytest

from tests.undo.shop import chain, inner
from waypost import (
    LoopAgent,
    ParallelAgent,
    ValidationError,
    Worker,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowRetryPolicy,
    WorkflowStep,
    cancel_workflow,
    resume_workflow,
    retry_workflow,
    start_workflow,
)
from waypost.testing import SkippingClock

TWICE = WorkflowRetryPolicy(2, backoff_ms=0)


async def ask(ctx):
    return await ctx.interrupt("go")


async def answer(flow, result, **more):
    return await resume_workflow(flow, result.run_id, interrupt_id=result.interrupts[0].interrupt_id, **more)


async def test_a_failure_undoes_finished_work_newest_first(store, shop):
    shop.broken = {"ship"}
    flow = chain(store, shop.step("reserve"), shop.step("mail", undo=False), shop.step("charge"), shop.step("ship"))
    result = await flow.run()
    assert (result.status, str(result.error)) == ("failed", "ship is broken")
    assert shop.log == ["reserve", "mail", "charge", "-charge", "-reserve"]
    assert len({keys[0] for keys in shop.keys.values()}) == len(shop.keys)
    with pytest.raises(WorkflowConflictError, match="its work was undone"):
        await retry_workflow(flow, result.run_id)


async def test_a_run_that_completes_keeps_its_work(memory, shop):
    result = await chain(memory, shop.step("reserve"), shop.step("charge")).run()
    assert (result.status, result.value, shop.log) == ("completed", "charge done", ["reserve", "charge"])


async def test_a_run_with_nothing_to_undo_ends_in_one_change_and_can_be_retried(memory, shop):
    shop.broken = {"reserve"}
    flow = chain(memory, shop.step("reserve"))
    result = await flow.run()
    assert not any("undo" in event.type for event in result.trace)
    shop.broken = set()
    assert (await retry_workflow(flow, result.run_id)).status == "completed"


async def test_a_refusal_undoes(store, shop):
    flow = chain(store, shop.step("reserve"), WorkflowStep("ask", ask), shop.step("ship"))
    result = await answer(flow, await flow.run(), approved=False)
    assert (result.status, shop.log) == ("cancelled", ["reserve", "-reserve"])


async def test_a_cancel_without_code_is_carried_out_by_a_worker(store, shop):
    flow, client = chain(store, shop.step("reserve"), WorkflowStep("ask", ask)), WorkflowClient(store)
    run_id = (await flow.run()).run_id
    pending = await client.cancel(run_id, reason="No stock")
    assert (pending.status, pending.interrupts, shop.log) == ("running", [], ["reserve"])
    async with Worker([flow]):
        result = await client.wait(run_id)
    assert (result.status, str(result.error), shop.log) == ("cancelled", "No stock", ["reserve", "-reserve"])


@pytest.mark.parametrize(("undo", "log"), [(True, ["reserve", "-reserve"]), (False, ["reserve"])])
async def test_a_cancel_with_code_undoes_unless_told_not_to(memory, shop, undo, log):
    flow = chain(memory, shop.step("reserve"), WorkflowStep("ask", ask))
    result = await cancel_workflow(flow, (await flow.run()).run_id, undo=undo)
    assert (result.status, shop.log) == ("cancelled", log)


async def test_a_cancel_lets_a_step_with_an_undo_finish_and_cuts_off_the_others(store, shop):
    (charging, go), (mailing, _) = shop.hold("charge"), shop.hold("mail")
    both = ParallelAgent(name="both", steps=[shop.step("charge"), shop.step("mail", undo=False)])
    flow, client = chain(store, shop.step("reserve"), both, shop.step("ship")), WorkflowClient(store)
    running = asyncio.create_task(flow.run())
    await asyncio.gather(charging.wait(), mailing.wait())
    assert (await client.cancel((await client.runs())[0].run_id)).status == "running"
    await asyncio.sleep(0.25)
    go.set()
    assert (await running).status == "cancelled"
    assert (shop.log, len(shop.keys["charge"])) == (["reserve", "charge", "-charge", "-reserve"], 1)


async def test_undo_false_also_stops_a_run_that_is_undoing(memory, shop):
    shop.broken, (undoing, _) = {"ship"}, shop.hold("-charge")
    flow, client = chain(memory, *map(shop.step, ("reserve", "charge", "ship"))), WorkflowClient(memory)
    running = asyncio.create_task(flow.run())
    await undoing.wait()
    run_id = (await client.runs())[0].run_id
    assert (await client.cancel(run_id)).status == "running"
    assert (await client.cancel(run_id, undo=False)).status == "cancelled"
    assert ((await running).status, shop.log) == ("cancelled", ["reserve", "charge"])


async def test_a_timeout_of_the_run_undoes(memory, shop):
    async def wait(ctx):
        await ctx.sleep("long", 10**7)

    flow = chain(memory, shop.step("reserve"), WorkflowStep("wait", wait))
    run_id = await start_workflow(flow, timeout_ms=60_000)
    with SkippingClock():
        result = await resume_workflow(flow, run_id)
    assert (result.status, result.error.type, shop.log) == ("cancelled", "RunTimeout", ["reserve", "-reserve"])


async def test_a_superseded_run_is_undone_before_its_successor_begins(store, shop):
    flow = chain(store, shop.step("reserve"), WorkflowStep("ask", ask))
    await flow.run(thread_id="t")
    successor = await start_workflow(flow, thread_id="t", if_busy="supersede")
    async with Worker([flow]):
        await WorkflowClient(store).wait(successor)
    assert shop.log == ["reserve", "-reserve", "reserve"]


async def test_only_the_last_attempt_of_a_nested_workflow_is_undone(memory, shop):
    shop.broken = {"ship"}
    nested = WorkflowStep("inner", inner(shop.step("charge"), shop.step("ship")), retry_policy=TWICE)
    assert (await chain(memory, shop.step("reserve"), nested).run()).status == "failed"
    assert (shop.log, len(shop.keys["ship"])) == (["reserve", "charge", "-charge", "-reserve"], 2)


async def test_a_nested_workflows_next_attempt_keeps_a_step_that_was_in_flight(memory, shop):
    begun, go = shop.hold("charge")

    async def flaky(ctx):
        await begun.wait()
        if not go.is_set():
            asyncio.get_running_loop().call_later(0.05, go.set)
            raise RuntimeError("not yet")

    graph = WorkflowBuilder("both").add_step(shop.step("charge")).add_step(WorkflowStep("flaky", flaky)).build()
    result = await chain(memory, WorkflowStep("both", graph, retry_policy=TWICE)).run()
    assert (result.status, shop.log, len(shop.keys["charge"])) == ("completed", ["charge"], 1)


async def test_a_nested_workflow_undoes_its_own_before_its_handler_runs(memory, shop):
    shop.broken = {"ship"}
    builder = WorkflowBuilder("order").add_step(shop.step("reserve"))
    builder = builder.add_step(WorkflowStep("inner", inner(shop.step("charge"), shop.step("ship"))))
    builder = builder.add_step(shop.step("apologise")).add_edge("reserve", "inner")
    result = await builder.add_edge("inner", "apologise", on_error=True).build(checkpoint_store=memory).run()
    assert (result.status, shop.log) == ("completed", ["reserve", "charge", "-charge", "apologise"])


async def test_a_failed_item_undoes_its_own_and_the_others_are_kept(memory, shop):
    shop.broken = {"ship1"}
    each = inner(shop.step("charge"), shop.step("ship"))
    flow = chain(memory, WorkflowStep("all", each, for_each="orders", max_failures=1, max_concurrency=1))
    assert (await flow.run(state={"orders": [1, 2, 3]})).status == "completed"
    assert sorted(shop.log) == ["-charge1", "charge0", "charge1", "charge2", "ship0", "ship2"]


async def test_each_item_is_undone_with_its_own_input(memory, shop):
    shop.broken, seen = {"ship"}, []
    each = WorkflowStep(
        "double",
        lambda ctx: ctx.input * 2,
        for_each="numbers",
        max_concurrency=1,
        undo=lambda ctx, output: seen.append((ctx.item_index, ctx.input, output)),
    )
    await chain(memory, each, shop.step("ship")).run(state={"numbers": [3, 4]})
    assert seen == [(1, 4, 8), (0, 3, 6)]


async def test_each_visit_and_lap_is_undone_with_the_state_that_it_left(memory, shop):
    shop.broken, seen = {"ship"}, []
    count = WorkflowStep(
        "count",
        lambda ctx: ctx.state.get("n", 0) + 1,
        output_key="n",
        undo=lambda ctx, output: seen.append((ctx.iteration, ctx.state["n"], output)),
    )
    builder = WorkflowBuilder("cycle").add_step(count).add_step(shop.step("ship"))
    builder = builder.add_route("count", ["count", "ship"], choose=lambda c: "count" if c.state["n"] < 3 else "ship")
    await builder.build(checkpoint_store=memory).run()
    await chain(memory, LoopAgent(name="laps", steps=[count], max_iterations=3), shop.step("ship")).run()
    assert seen == [(3, 3, 3), (2, 2, 2), (1, 1, 1)] * 2


async def test_the_undo_of_a_finished_workflow_replaces_those_inside(memory, shop):
    shop.broken = {"ship"}
    paying = inner(shop.step("reserve"), shop.step("charge"))
    whole = WorkflowStep("pay", paying, undo=lambda ctx, output: shop.log.append(f"-pay of {output}"))
    await chain(memory, whole, shop.step("ship")).run()
    assert shop.log == ["reserve", "charge", "-pay of charge done"]


async def test_an_undo_gets_its_output_as_the_states_type(memory, shop):
    @dataclasses.dataclass
    class State:
        price: Decimal = Decimal(0)

    shop.broken, seen = {"ship"}, []
    step = WorkflowStep("quote", lambda ctx: Decimal("1.10"), output_key="price", undo=lambda c, out: seen.append(out))
    await chain(memory, step, shop.step("ship"), state_type=State).run()
    assert seen == [Decimal("1.10")]


async def test_an_undo_has_its_works_retry_policy_and_then_asks(store, shop):
    shop.broken = {"ship", "-charge"}
    flow = chain(store, shop.step("reserve"), shop.step("charge", retry_policy=TWICE), shop.step("ship"))
    stuck = await flow.run()
    assert (stuck.status, stuck.interrupts[0].kind, shop.log) == ("suspended", "undo", ["reserve", "charge"])
    assert "The undo of step 'charge' failed: -charge is broken" in stuck.interrupts[0].reason
    shop.broken = set()
    result = await answer(flow, stuck)
    assert (result.status, shop.log[2:]) == ("failed", ["-charge", "-reserve"])
    assert (len(shop.keys["-charge"]), len(set(shop.keys["-charge"]))) == (3, 1)


async def test_a_refusal_passes_over_an_undo_that_fails(memory, shop):
    shop.broken = {"ship", "-charge"}
    flow = chain(memory, *map(shop.step, ("reserve", "charge", "ship")))
    result = await answer(flow, await flow.run(), approved=False)
    assert (result.status, shop.log) == ("failed", ["reserve", "charge", "-reserve"])


async def test_an_undo_can_wait_and_keeps_its_records(memory, shop):
    async def refund(ctx, output):
        await ctx.once("refund", shop.act, "refund")
        await ctx.interrupt("arrived")

    shop.broken = {"ship"}
    flow = chain(memory, WorkflowStep("charge", lambda ctx: 1, undo=refund), shop.step("ship"))
    assert ((await answer(flow, await flow.run())).status, shop.log) == ("failed", ["refund"])


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, [None]), ({"resume_value": "ch_1"}, ["ch_1"]), ({"approved": False}, [])],
)
@pytest.mark.parametrize("fault", ["timeout", "unstorable"])
async def test_where_nobody_can_know_the_run_asks(memory, time_out, fault, given, expected):
    async def charge(ctx):
        if fault == "timeout":
            time_out()
            await asyncio.Event().wait()
        return object()

    seen = []
    flow = chain(memory, WorkflowStep("charge", charge, timeout_ms=10**6, undo=lambda ctx, output: seen.append(output)))
    asked = await flow.run()
    assert "Nobody can know whether step 'charge' took effect" in asked.interrupts[0].reason
    assert ((await answer(flow, asked, **given)).status, seen) == ("failed", expected)


async def test_a_later_attempt_that_succeeds_ends_the_doubt(memory, time_out):
    async def charge(ctx):
        if ctx.attempt == 1:
            time_out()
            await asyncio.Event().wait()

    step = WorkflowStep("charge", charge, timeout_ms=10**6, retry_policy=TWICE, undo=lambda ctx, output: None)
    assert (await chain(memory, step).run()).status == "completed"


@pytest.mark.parametrize("undo", [lambda ctx: None, lambda ctx, output, more: None, "refund"])
def test_an_undo_that_does_not_fit_is_refused(undo):
    with pytest.raises(ValidationError, match="Step 'charge': undo must"):
        WorkflowStep("charge", lambda ctx: 1, undo=undo)
