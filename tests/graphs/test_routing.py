import asyncio
import itertools

import pytest

from tests.graphs.kit import Hold, abandon, graph, history, launch, never, reaches, statuses, until
from waypost import WorkflowEdge


async def test_a_chain_is_recorded_transition_by_transition(step, store):
    flow = graph(step.each("ab"), "a>b", checkpoint_store=store)
    result = await flow.run()
    checkpoints = await history(flow, result)
    assert [(each.sequence, each.transition.type.removeprefix("workflow-")) for each in checkpoints] == list(
        enumerate(["start", "step-start", "step-finish", "edge-decisions", "step-start", "step-finish", "finish"])
    )
    assert [list(each.state) for each in checkpoints] == [[]] * 2 + [["a"]] * 3 + [["a", "b"]] * 2
    assert checkpoints[-1] == result.checkpoint
    assert (result.status, result.checkpoint.edge_decisions) == ("completed", {"a->b": True})


async def test_a_start_and_the_results_before_it_are_stored_before_a_step_runs(step, store):
    async def look(ctx):
        stored = await store.load_latest(ctx.run_id)
        return [stored.state, stored.nodes["b"].status, stored.nodes["b"].idempotency_key == ctx.idempotency_key]

    result = await graph([step("a"), step("b", look)], "a>b", checkpoint_store=store).run()
    assert result.state["b"] == [{"a": "a"}, "running", True]


async def test_a_finish_is_stored_before_its_condition_is_asked(step, store):
    async def stored(ctx):
        return (await store.load_latest(ctx.run_id)).nodes["a"].status == "completed"

    await graph(step.each("ab"), WorkflowEdge("a", "b", stored), checkpoint_store=store).run()
    assert step.ran == ["a", "b"]


@pytest.mark.parametrize(("score", "taken", "left"), [(9, "high", "low"), (1, "low", "high")])
async def test_conditions_plain_or_async_choose_a_branch(step, score, taken, left):
    async def is_low(ctx):
        return ctx.state["score"] < 5

    steps = [step("score", score), step("high", output_key="answer"), step("low", output_key="answer"), step("end")]
    edges = WorkflowEdge("score", "high", lambda ctx: ctx.source_output >= 5), WorkflowEdge("score", "low", is_low)
    result = await graph(steps, *edges, "high>end", "low>end").run()
    assert step.ran == ["score", taken, "end"]
    assert (result.status, result.state["answer"], statuses(result)[left]) == ("completed", taken, "skipped")


async def test_a_condition_is_asked_once_and_sees_the_writes_of_all_sources(step):
    asked = []

    def note(ctx):
        asked.append((ctx.run_id, ctx.workflow_name, ctx.source, ctx.target, ctx.source_status, ctx.source_output))
        return dict(ctx.state) == {"a": "a", "b": "b", "c": "c"}

    result = await graph(step.each("abcj"), WorkflowEdge("a", "j", note), "b>c>j").run()
    assert asked == [(result.run_id, "flow", "a", "j", "completed", "a")]
    assert result.checkpoint.edge_decisions["a->j"] is True


@pytest.mark.parametrize(("first", "second"), list(itertools.product([False, True], repeat=2)))
async def test_a_step_runs_if_any_edge_is_taken(step, first, second):
    edges = WorkflowEdge("a", "j", lambda ctx: first), WorkflowEdge("b", "j", lambda ctx: second)
    result = await graph(step.each("abj"), *edges).run()
    assert (step.ran.count("j"), result.status) == (int(first or second), "completed")


async def test_named_edges_may_join_the_same_steps(step):
    edges = WorkflowEdge("a", "b", lambda ctx: 0, "no"), WorkflowEdge("a", "b", lambda ctx: [1], "yes")
    result = await graph(step.each("ab"), *edges).run()
    assert (step.ran, result.checkpoint.edge_decisions) == (["a", "b"], {"no": False, "yes": True})


async def test_a_skipped_steps_edges_are_not_taken_nor_their_conditions_asked(step):
    result = await graph(step.each("abcd"), never("a", "b"), WorkflowEdge("b", "c", lambda ctx: 1 / 0), "c>d").run()
    assert statuses(result) == {"a": "completed", "b": "skipped", "c": "skipped", "d": "skipped"}
    assert (result.status, result.state, result.text) == ("completed", {"a": "a"}, "a")


@pytest.mark.parametrize(
    "edges",
    [("a>j", "a>b>c>j"), ("a>j", never("a", "b"), "b>c>j"), ("a>b>j", "a>c>j", "b>c"), ("a>j", "b>j", "c>j")],
    ids=["unequal", "skipped", "crossed", "roots"],
)
async def test_a_join_runs_exactly_once_and_last(step, store, edges):
    await graph(step.each("jabc"), *edges, checkpoint_store=store).run()
    assert step.ran.index("j") == len(step.ran) - 1


async def test_a_condition_that_raises_fails_the_run_and_stops_its_steps(step, store):
    hold = Hold()
    steps = [step("a", error_policy="continue"), step("b", error_policy="continue"), step("slow", hold)]
    result = await graph(steps, WorkflowEdge("a", "b", lambda ctx: ctx.state["gone"]), checkpoint_store=store).run()
    assert (result.status, statuses(result)) == ("failed", {"a": "completed", "slow": "cancelled"})
    assert (type(result.error), hold.cancelled) == (KeyError, 1)


@pytest.mark.parametrize("slow", ["step", "condition"])
async def test_a_slow_branch_holds_up_nothing_else(step, slow):
    hold = Hold()
    steps = [step("x", hold if slow == "step" else ...), step("y"), *step.each("abc")]
    flow = graph(steps, WorkflowEdge("x", "y", hold if slow == "condition" else None), "a>b>c")
    task, run_id = await launch(flow)
    await reaches(flow, run_id, "c")
    assert "y" not in step.ran
    hold.release()
    assert (await task).text == "y"


@pytest.mark.parametrize(("limit", "peak"), [(1, 1), (3, 3), (None, 8)])
async def test_max_concurrency_bounds_the_steps_at_work(step, limit, peak):
    active, counts = set(), []

    async def work(ctx):
        active.add(ctx.step_name)
        counts.append(len(active))
        await asyncio.sleep(0.002)
        active.remove(ctx.step_name)

    await graph([step(name, work) for name in "abcdefgh"], max_concurrency=limit).run()
    assert (max(counts), len(counts)) == (peak, 8)


async def test_a_run_left_between_a_finish_and_its_routing_is_routed_and_gated(step, store):
    hold = Hold(True)
    flow = graph(step.each("ab"), WorkflowEdge("a", "b", hold), interrupt_before=["b"], checkpoint_store=store)
    task, _ = await launch(flow)
    await until(lambda: hold.entered)
    await abandon(task)
    hold.release()
    assert ((await flow.run(idempotency_key="key")).status, step.ran) == ("suspended", ["a"])
