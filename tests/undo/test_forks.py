import contextlib
import dataclasses
import operator

import pytest

from tests.stores.own import OwnStore
from tests.undo.shop import chain, inner
from tests.undo.test_steps import answer, ask
from waypost import (
    WorkflowDefinitionMismatchError,
    WorkflowStep,
    cancel_workflow,
    current_step,
    fork_workflow,
    task,
    upgrade_workflow,
    workflow,
)


def graph(store, shop):
    steps = shop.step("reserve"), shop.step("mail", undo=False), shop.step("charge"), shop.step("ship", undo=False)
    return chain(store, *steps)


def nested(store, shop):
    reserve, mail, charge, ship = graph(store, shop).steps
    return chain(store, inner(reserve, mail, charge), ship)


def function(store, shop):
    reserve, charge = map(shop.task, ("reserve", "charge"))
    mail, ship = (shop.task(name, undo=False) for name in ("mail", "ship"))

    @workflow
    async def pay(ctx):
        await mail()
        await charge()

    @workflow(checkpoint_store=store)
    async def order(ctx):
        await reserve()
        await pay()
        await ship()

    return order


def tasks_in_steps(store, shop):
    reserve, charge = map(shop.task, ("reserve", "charge"))
    _, mail, _, ship = graph(store, shop).steps
    return chain(store, WorkflowStep("a", lambda ctx: reserve()), mail, WorkflowStep("b", lambda ctx: charge()), ship)


@pytest.mark.parametrize("make", [graph, nested, function, tasks_in_steps])
async def test_a_fork_redoes_undone_work_under_new_keys_whatever_the_checkpoint(memory, shop, make):
    shop.broken, flow = {"ship"}, make(memory, shop)
    source = await flow.run()
    assert shop.log == ["reserve", "mail", "charge", "-charge", "-reserve"]
    shop.broken = set()
    for sequence in range(source.checkpoint.sequence + 1):
        shop.log.clear()
        fork = await fork_workflow(flow, source.run_id, checkpoint_id=f"{source.run_id}@{sequence}")
        assert (fork.status, [each for each in shop.log if each != "mail"]) == (
            "completed",
            ["reserve", "charge", "ship"],
        )
    assert "mail" not in shop.log
    assert all(len(set(shop.keys[name])) == len(shop.keys[name]) for name in ("reserve", "charge"))


async def test_a_fork_goes_back_for_items_and_for_writes_through_a_reducer(memory, shop):
    shop.broken = {"ship"}
    charge = shop.step("charge", for_each="orders", max_concurrency=1, output_key="paid")
    flow = chain(memory, shop.step("mail", undo=False), charge, shop.step("ship"), reducers={"paid": operator.add})
    source = await flow.run(state={"orders": [1, 2]})
    shop.broken, shop.log = set(), []
    fork = await fork_workflow(flow, source.run_id)
    assert (shop.log, fork.state["paid"]) == (["charge0", "charge1", "ship"], ["charge0 done", "charge1 done"])


async def test_a_fork_redoes_all_of_a_workflow_whose_own_undo_has_run(memory, shop):
    shop.broken = {"ship"}
    pay = WorkflowStep("pay", inner(shop.step("reserve", undo=False), shop.step("charge")), undo=lambda ctx, out: None)
    flow = chain(memory, pay, shop.step("ship"))
    source = await flow.run()
    shop.broken = set()
    for sequence in range(source.checkpoint.sequence + 1):
        shop.log.clear()
        await fork_workflow(flow, source.run_id, checkpoint_id=f"{source.run_id}@{sequence}")
        assert shop.log == ["reserve", "charge", "ship"], sequence


async def test_a_fork_never_undoes_what_it_inherited(store, shop):
    steps = inner(shop.step("reserve"), WorkflowStep("ask", ask), shop.step("charge"))
    pay = WorkflowStep("pay", steps, undo=lambda ctx, output: shop.log.append("-pay"))
    flow, shop.broken = chain(store, pay, shop.step("ship")), {"ship"}
    fork = await fork_workflow(flow, (await flow.run()).run_id)
    assert ((await answer(flow, fork)).status, shop.log) == ("failed", ["reserve", "charge", "-charge"])


async def test_a_fork_never_undoes_a_call_that_it_inherited(memory, shop):
    reserve, charge = map(shop.task, ("reserve", "charge"))

    @workflow
    async def pay(ctx):
        await reserve()
        await ctx.interrupt("go")
        await charge()
        raise RuntimeError("no stock")

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        with contextlib.suppress(RuntimeError):
            await pay()

    fork = await fork_workflow(flow, (await flow.run()).run_id)
    assert ((await answer(flow, fork)).status, shop.log) == ("completed", ["reserve", "charge", "-charge"])


async def test_a_fork_keeps_what_a_cancel_left_as_it_was(memory, shop):
    flow = chain(memory, shop.step("reserve"), WorkflowStep("ask", ask))
    source = await cancel_workflow(flow, (await flow.run()).run_id, undo=False)
    assert ((await answer(flow, await fork_workflow(flow, source.run_id))).status, shop.log) == (
        "completed",
        ["reserve"],
    )


def test_only_an_undo_changes_the_digest(shop):
    plain, undoable = (chain(None, shop.step("charge", undo=each)).plan for each in (False, True))
    assert plain.digest != undoable.digest
    assert "undo" not in str(list(plain.shape.facts()))


@pytest.mark.parametrize(("had", "has"), [(True, True), (False, True), (True, False)])
async def test_after_an_upgrade_finished_steps_have_the_new_definitions_undos(memory, shop, had, has):
    waiting = WorkflowStep("ask", ask)
    run_id = (await chain(memory, shop.step("charge", undo=had), waiting).run()).run_id
    new = chain(memory, dataclasses.replace(shop.step("charge", undo=has), name="pay"), waiting)
    await upgrade_workflow(new, run_id, renamed={"charge": "pay"})
    assert ((await cancel_workflow(new, run_id)).status, shop.log) == ("cancelled", ["charge", *["-charge"] * has])

    shop.log.clear()
    await fork_workflow(new, run_id)
    assert shop.log == ["charge"] * has


async def test_a_run_can_be_upgraded_while_it_undoes(memory, shop):
    shop.broken = {"ship", "-charge"}
    stuck = await chain(memory, *map(shop.step, ("reserve", "charge", "ship"))).run()
    with pytest.raises(WorkflowDefinitionMismatchError):
        await upgrade_workflow(chain(memory, *map(shop.step, ("reserve", "ship"))), stuck.run_id)
    new = chain(memory, shop.step("reserve"), dataclasses.replace(shop.step("charge"), name="pay"), shop.step("ship"))
    upgraded = await upgrade_workflow(new, stuck.run_id, renamed={"charge": "pay"})
    shop.broken = set()
    assert ((await answer(new, upgraded)).status, shop.log[2:]) == ("failed", ["-charge", "-reserve"])
    assert len(set(shop.keys["-charge"])) == 1


async def test_a_fork_redoes_all_of_a_call_that_had_waited_before_it_was_undone(memory, shop):
    shop.broken, reserve, ship = {"ship"}, shop.task("reserve", undo=False), shop.task("ship")

    @task
    async def pay():
        await reserve()
        await current_step().interrupt("card")

    pay.undo(lambda result: None)

    @workflow(checkpoint_store=memory)
    async def flow(ctx):
        await pay()
        await ship()

    asked = await flow.run()
    await answer(flow, asked)
    await fork_workflow(flow, asked.run_id, checkpoint_id=asked.checkpoint.checkpoint_id)
    assert shop.log == ["reserve", "reserve"]


@pytest.mark.parametrize("make", [nested, function])
async def test_a_store_of_ones_own_undoes_and_forks_alike(shop, make):
    shop.broken, flow = {"ship"}, make(OwnStore(), shop)
    source = await flow.run()
    shop.broken = set()
    assert (await fork_workflow(flow, source.run_id)).status == "completed"
    assert shop.log == ["reserve", "mail", "charge", "-charge", "-reserve", "reserve", "charge", "ship"]
