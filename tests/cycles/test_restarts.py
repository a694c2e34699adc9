"""Forks, retries and upgrades of graphs with cycles, routes and rejections."""

import pytest

from tests.cycles.kit import asked, at_visit, on_reject, until_visit
from tests.graphs.kit import answer, flaky, graph, moment
from waypost import (
    WorkflowDefinitionMismatchError,
    WorkflowGate,
    WorkflowRoute,
    WorkflowStep,
    fork_workflow,
    open_store,
    resume_workflow,
    retry_workflow,
    upgrade_workflow,
)


async def fork_at(flow, result, kind, path, **state):
    at = await moment(flow, result, kind, path)
    return await fork_workflow(flow, result.run_id, checkpoint_id=at, state_updates=state)


async def upgrade(waiting, new, **options):
    await upgrade_workflow(new, waiting.run_id, **options)
    return await resume_workflow(new, waiting.run_id)


async def test_a_fork_goes_on_from_its_visit_with_new_keys(step, store):
    flow = graph(step.each("ab"), "a>b", until_visit("b", "a", 3), checkpoint_store=store)
    await fork_at(flow, await flow.run(), "step-start", "b[2]")
    assert ([ctx.iteration for ctx in step.calls("b")], step.ran[6:]) == ([1, 2, 3, 2, 3], [*"bab"])
    assert len({ctx.idempotency_key for ctx in step.calls("b")}) == 5


async def test_a_forked_nested_workflow_gives_the_output_that_came_last(step):
    inner = graph([step("a"), step("b", lambda ctx: ctx.iteration)], "a>b", until_visit("b", "a", 3), name="inner")
    flow = graph([inner])
    assert (await fork_at(flow, await flow.run(), "step-start", "inner/b[3]")).state["inner"] == 3


@pytest.mark.parametrize("cyclic", [False, True])
async def test_a_fork_with_edited_state_chooses_again_unless_the_choice_has_led_to_finished_work(step, cyclic):
    route = WorkflowRoute("a", ["b", "c"], lambda ctx: ctx.state["go"])
    flow = graph(step.each("abc"), route, *[until_visit("b", "a", 1), until_visit("c", "a", 1)] * cyclic)
    done, b = await flow.run(state={"go": "b"}), "b[1]" if cyclic else "b"
    early, late = (
        await fork_at(flow, done, "step-start", b, go="c"),
        await fork_at(flow, done, "step-finish", b, go="c"),
    )
    assert ({*early.state}, {*late.state}) == ({"go", "a", "c"}, {"go", "a", "b"})


async def test_a_fork_asks_again_at_the_gate_that_this_lap_has_passed(step):
    edges = "sign>prepare>pay", until_visit("pay", "sign", 1)
    flow = graph(step.each(["sign", "prepare", "pay"]), *edges, interrupt_after={"sign": WorkflowGate(show=["sum"])})
    done = await answer(flow, await flow.run(state={"sum": 10}))
    for approved, status in (False, "cancelled"), (True, "completed"):
        fork = await fork_at(flow, done, "step-start", "pay[1]", sum=9999)
        assert [(each.node_name, each.payload) for each in fork.interrupts] == [("sign[1]", {"sum": 9999})]
        assert (await answer(flow, fork, approved=approved)).status == status
    assert step.ran == ["sign", "prepare", "pay", "pay"]


async def test_a_fork_whose_gate_is_now_refused_goes_round_again(step):
    edges = "draft>sign>pay", on_reject("sign", "draft")
    flow = graph(step.each(["draft", "sign", "pay"]), *edges, interrupt_before=["sign"])
    fork = await fork_at(flow, await answer(flow, await flow.run()), "step-start", "pay")
    again = await answer(flow, fork, approved=False)
    assert (asked(fork), asked(again), step.ran[3:]) == (["sign[1]"], ["sign[2]"], ["draft"])
    assert (await answer(flow, again)).text == "pay"


async def test_a_fork_whose_gate_is_now_refused_runs_the_handler_that_its_source_skipped(step):
    edges = "sign>prepare>pay", on_reject("sign", "sorry")
    flow = graph(step.each(["sign", "prepare", "pay", "sorry"]), *edges, interrupt_after=["sign"])
    fork = await fork_at(flow, await answer(flow, await flow.run()), "step-start", "pay")
    assert ((await answer(flow, fork, approved=False)).status, step.ran[3:]) == ("completed", ["sorry"])


async def test_a_fork_keeps_a_refusal_that_has_led_to_its_handler(step):
    flow = graph(step.each(["sign", "pay", "sorry"]), "sign>pay", on_reject("sign", "sorry"), interrupt_after=["sign"])
    done = await answer(flow, await flow.run(), approved=False, by="Ada")
    fork = await fork_at(flow, done, "step-start", "sorry")
    assert (fork.status, step.ran, step.calls("sorry")[1].errors["sign"].by) == (
        "completed",
        ["sign", "sorry", "sorry"],
        "Ada",
    )


async def test_a_fork_of_a_run_that_a_refusal_cancelled_asks_again(step):
    flow = graph(step.each("az"), until_visit("a", "a", 1), "a>z", interrupt_before=["a"])
    fork = await fork_workflow(flow, (await answer(flow, await flow.run(), approved=False)).run_id)
    assert (asked(fork), (await answer(flow, fork)).text) == (["a[1]"], "z")


async def test_a_retry_repeats_only_the_failed_visit_with_its_key_and_approval(step, store):
    connect = flaky(1)
    pay = step("pay", lambda ctx: ctx.iteration == 2 and connect(ctx))
    flow = graph([pay], until_visit("pay", "pay", 2), interrupt_before=["pay"], checkpoint_store=store)
    failed = await answer(flow, await answer(flow, await flow.run()))
    assert (await retry_workflow(flow, failed.run_id)).status == "completed"
    assert [len({ctx.idempotency_key for ctx in step.calls("pay")[start:]}) for start in (0, 1)] == [2, 1]


async def test_a_retry_mends_only_the_latest_lap(step):
    flow = graph([step("a", flaky(3), error_policy="continue")], until_visit("a", "a", 3))
    result = await retry_workflow(flow, (await flow.run()).run_id)
    assert [each.status for each in result.step_results] == ["skipped", "skipped", "completed"]


def version(store, steps, *edges, **options):
    return graph(steps, *edges, checkpoint_store=store, interrupt_before=["send"], **options)


async def test_an_upgrade_keeps_the_visits_and_the_open_question_of_renamed_steps(step, store):
    def named(name):
        return version(store, step.each([name, "send"]), f"{name}>send", on_reject("send", name))

    old, new = named("draft"), named("write")
    waiting = await answer(old, await old.run(), approved=False)
    upgraded = await upgrade(waiting, new, renamed={"draft": "write"})
    assert upgraded.interrupts == waiting.interrupts
    await answer(new, upgraded, approved=False)
    assert [ctx.iteration for ctx in step.calls("write")] == [3]


async def test_an_upgrade_can_put_a_step_into_the_lap_that_is_under_way(step):
    store, back = open_store("memory://"), on_reject("send", "draft")
    waiting = await version(store, step.each(["draft", "send"]), "draft>send", back).run()
    new = version(store, step.each(["draft", "check", "send"]), "draft>check>send", back)
    assert (asked(await upgrade(waiting, new)), step.ran) == (["send[1]"], ["draft", "check"])


async def test_an_upgrade_can_close_a_cycle_around_a_run_that_waits(step, store):
    steps = step.each(["start", "draft", "send", "end"])
    waiting = await version(store, steps, "start>draft>send>end").run()
    new = version(store, steps, "start>draft>send>end", on_reject("send", "draft"))
    upgraded = await upgrade(waiting, new)
    assert upgraded.interrupts[0].interrupt_id == waiting.interrupts[0].interrupt_id
    done = await answer(new, await answer(new, upgraded, approved=False))
    assert (done.status, step.ran) == ("completed", ["start", "draft", "draft", "send", "end"])


async def test_a_new_gate_asks_about_this_laps_visit(step):
    store, steps, edges = (
        open_store("memory://"),
        step.each(["draft", "send"]),
        ("draft>send", at_visit("send", "draft")),
    )
    waiting = await version(store, steps, *edges).run()
    new = version(store, steps, *edges, interrupt_after=["draft"])
    both = await upgrade(waiting, new)
    assert (asked(await answer(new, both, "send[1]")), step.ran) == (["draft[1]"], ["draft"])


async def test_an_upgrade_cannot_take_a_visited_step_off_its_cycle(step):
    store, steps = open_store("memory://"), step.each(["draft", "send"])
    waiting = await version(store, steps, "draft>send", on_reject("send", "draft")).run()
    with pytest.raises(WorkflowDefinitionMismatchError, match="'draft' has been visited on a cycle"):
        await upgrade(waiting, version(store, steps, "draft>send"))


async def test_an_upgrade_keeps_a_route_that_was_decided(step):
    def numbered(number):
        steps = [step("a"), WorkflowStep("send", print), *step.each(["b", "c"])]
        route = WorkflowRoute("a", ["b", "c"], lambda ctx: ctx.state["go"])
        return version(store, steps, route, "send>b", "send>c", definition_version=number)

    store = open_store("memory://")
    waiting, new = await numbered("1").run(state={"go": "b"}), numbered("2")
    done = await answer(new, await upgrade(waiting, new, state_updates={"go": "c"}))
    assert [done.checkpoint.edge_decisions[edge] for edge in ("a->b", "a->c")] == [True, False]
