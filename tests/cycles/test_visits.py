"""Going round: what each visit has of its own, and what waits for what."""

import asyncio
import operator

import pytest

from tests.cycles.kit import asked, at_visit, on_reject, says, until_visit
from tests.graphs.kit import Hold, answer, attempts, flaky, graph, history, launch, reaches
from waypost import (
    LoopAgent,
    WorkflowEdge,
    WorkflowRoute,
    WorkflowStep,
    cancel_workflow,
    open_store,
    resume_workflow,
)


async def test_each_visit_has_its_own_path_key_and_iteration(step, store):
    edges = "start>draft>review", until_visit("review", "draft", 3), at_visit("review", "send", 3)
    result = await graph(step.each(["start", "draft", "review", "send"]), *edges, checkpoint_store=store).run()
    assert (result.status, step.ran) == ("completed", ["start", *["draft", "review"] * 3, "send"])
    assert [ctx.iteration for ctx in (*step.calls("draft"), *step.calls("send"))] == [1, 2, 3, None]
    assert len({ctx.idempotency_key for ctx in step.calls("draft")}) == 3
    assert {*result.checkpoint.nodes} == {"start", "send", *(f"{n}[{v}]" for n in ("draft", "review") for v in "123")}
    assert [(each.name, each.iteration) for each in result.step_results[:4]] == [
        ("start", None),
        ("draft", 1),
        ("review", 1),
        ("draft", 2),
    ]


async def test_a_graph_that_is_all_one_cycle_starts_at_its_first_step(step):
    flow = graph(step.each("ab"), "a>b", until_visit("b", "a", 2))
    assert ((await flow.run()).text, step.ran, flow.entrypoints) == ("b", [*"abab"], ("a",))


async def test_each_visit_has_its_own_effects_and_attempts(step):
    paid, connect = [], flaky(1)

    async def pay(ctx):
        await ctx.once("pay", paid.append, "coin")
        return connect(ctx)

    await graph([step("pay", pay, retry_policy=attempts(2))], until_visit("pay", "pay", 3)).run()
    assert (len(paid), [ctx.attempt for ctx in step.calls("pay")]) == (3, [1, 2, 1, 1])


async def test_a_step_after_a_cycle_starts_once_when_it_has_been_left(step):
    await graph(step.each(["a", "b", "log"]), "a>b", "a>log", until_visit("b", "a", 2)).run()
    assert step.ran == [*"abab", "log"]


async def test_taking_a_chosen_way_out_ends_a_cycle_of_plain_edges(step):
    await graph(step.each("abz"), "a>b>a", at_visit("b", "z", 2)).run()
    assert step.ran == [*"ababz"]


async def test_a_lap_begins_once_when_all_branches_have_come_back(step):
    steps = [step("boss", says(["quick", "slow"], "quick", None)), step("quick")]
    steps.append(step("slow", lambda ctx: asyncio.sleep(0.02)))
    await graph(steps, WorkflowRoute("boss", ["quick", "slow"]), "quick>boss", "slow>boss").run()
    assert step.ran == ["boss", "quick", "slow", "boss", "quick", "boss"]


async def test_a_join_waits_for_a_branch_that_goes_round_a_cycle_of_its_own(step):
    edges = "s>a>j", "s>b", until_visit("b", "b", 3), at_visit("b", "j", 3, 4), until_visit("j", "s", 2)
    await graph(step.each("sabj"), *edges).run()
    assert "".join(step.ran) == "sabbbj" + "sabj"


async def test_a_join_does_not_wait_for_a_branch_that_cannot_reach_it(step):
    hold = Hold()
    edges = "s>a>j", "s>b>j", "s>far", until_visit("j", "s", 1), until_visit("far", "s", 1)
    flow = graph([*step.each("sabj"), step("far", hold)], *edges)
    task, run_id = await launch(flow)
    await reaches(flow, run_id, "j[1]")
    hold.release()
    assert (await task).status == "completed"


async def test_a_cycle_can_be_entered_at_any_step(step):
    edges = WorkflowRoute("in", ["a", "b"]), "a>b", until_visit("b", "a", 2)
    await graph([step("in", "b"), *step.each("ab")], *edges).run()
    assert step.ran == ["in", *"bab"]


async def test_a_cycle_that_nothing_leads_to_leaves_no_record(step):
    edges = WorkflowRoute("in", ["a"]), until_visit("a", "a", 2), "a>z"
    result = await graph([step("in", None), *step.each("az")], *edges).run()
    assert [(each.name, each.status) for each in result.step_results] == [("in", "completed"), ("z", "skipped")]


async def test_an_error_can_lead_round_again_with_its_message(step):
    flow = graph([step("plan"), step("act", flaky(2))], "plan>act", WorkflowEdge("act", "plan", on_error=True))
    assert (await flow.run()).status == "completed"
    assert [{name: str(error) for name, error in ctx.errors.items()} for ctx in step.calls("plan")] == [
        {},
        *[{"act": "flaky"}] * 2,
    ]


async def test_a_failure_that_a_cycle_goes_on_from_fails_the_run_in_the_end(step):
    result = await graph([step("a", flaky(1), error_policy="continue")], until_visit("a", "a", 2)).run()
    assert (result.status, str(result.error), len(step.ran)) == ("failed", "flaky", 2)


async def test_branches_race_for_a_key_only_within_one_lap(step):
    def flow(*choices):
        steps = [step("boss", says(*choices, None)), step("a", output_key="k"), step("b", output_key="k")]
        return graph(steps, WorkflowRoute("boss", ["a", "b"]), "a>boss", "b>boss")

    assert (await flow("a", "b", "a").run()).state["k"] == "a"
    assert "'a[2]' and 'b[1]' both write 'k'" in str((await flow("a", ["a", "b"]).run()).error)


async def test_a_visit_can_be_a_map_a_workflow_or_a_loop(step, store):
    steps = [
        step("each", lambda ctx: f"{ctx.input}{ctx.iteration}", for_each="items", output_key="log"),
        WorkflowStep("loop", LoopAgent(name="loop", steps=[step("lap")], max_iterations=2)),
    ]
    edges = "each>loop", until_visit("loop", "each", 2)
    flow = graph(steps, *edges, reducers={"log": operator.add}, checkpoint_store=store)
    result = await flow.run(state={"items": ["x", "y"]})
    assert result.state["log"] == ["x1", "y1", "x2", "y2"]
    assert {"each[2][1]", "loop[2][2]/lap"} <= result.checkpoint.nodes.keys()
    assert len({ctx.idempotency_key for ctx in (*step.calls("each"), *step.calls("lap"))}) == 8


async def test_each_item_goes_round_its_own_cycle(step):
    grow = step("grow", lambda ctx: ctx.state["item"] * ctx.iteration)
    inner = graph([grow], WorkflowEdge("grow", "grow", lambda ctx: ctx.source_output < 6), name="inner")
    result = await graph([WorkflowStep("each", inner, for_each="items", output_key="out")]).run(state={"items": [2, 7]})
    assert result.state["out"] == [6, 7]


async def test_each_visit_has_its_own_gate_and_can_be_answered_by_its_steps_name(step, store):
    pay = step("pay", lambda ctx: ctx.resume_values["pay"])
    flow = graph([pay], until_visit("pay", "pay", 2), interrupt_before=["pay"], checkpoint_store=store)
    first = await flow.run()
    second = await resume_workflow(flow, first.run_id, node_name="pay", resume_value=1)
    assert (asked(first), asked(second), second.state) == (["pay[1]"], ["pay[2]"], {"pay": 1})
    assert (await answer(flow, second, resume_value=2)).state == {"pay": 2}


async def test_every_max_visits_th_visit_asks_whether_to_go_on(step):
    flow = graph([step("a")], until_visit("a", "a", 99), on_reject("a", "a"), max_visits=3)
    first = await flow.run()
    second = await answer(flow, first)
    assert [(each.kind, each.node_name) for each in (*first.interrupts, *second.interrupts)] == [
        ("visits", "a[3]"),
        ("visits", "a[6]"),
    ]
    assert ((await answer(flow, second, approved=False)).status, len(step.ran)) == ("cancelled", 5)


async def test_a_cancel_stops_the_visit_in_flight(step):
    hold = Hold()
    flow = graph([step("a", lambda ctx: hold(ctx) if ctx.iteration == 2 else None)], until_visit("a", "a", 9))
    task, run_id = await launch(flow)
    await reaches(flow, run_id, "a[2]", "running")
    await cancel_workflow(flow, run_id)
    assert [each.status for each in (await task).step_results] == ["completed", "cancelled"]


def ring(step, size, hops, **options):
    """Every step can go to every other, and goes to the next."""
    names, count = [f"s{number:02}" for number in range(size)], iter(range(1, hops))
    steps = [
        step(name, lambda ctx: next((names[each % size] for each in count), None), output_key=None) for name in names
    ]
    return graph(steps, *(WorkflowRoute(name, names) for name in names), **options)


async def test_a_hop_stores_the_same_among_many_states_as_among_few(step):
    counts = []
    for size in (3, 50):
        flow = ring(step, size, 60)
        result = await flow.run()
        counts.append((len(await history(flow, result)), len(result.step_results), result.checkpoint.edge_decisions))
    assert counts[0] == counts[1] == (3 * 60 + 3, 60, {})


@pytest.mark.parametrize(("choose", "commits_a_hop"), [(None, 1), (lambda ctx: ctx.source_output, 2)])
async def test_a_route_that_reads_only_its_steps_output_needs_no_second_commit(step, choose, commits_a_hop):
    store, commits = open_store("memory://"), []
    commit = store.journal.commit
    store.journal.commit = lambda each: commits.append(each) or commit(each)
    flow = graph([step("a", says(*"a" * 9, None))], WorkflowRoute("a", ["a"], choose), checkpoint_store=store)
    await flow.run()
    assert len(commits) == 1 + 10 * commits_a_hop
