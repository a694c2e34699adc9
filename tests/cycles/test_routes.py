"""Routes, and what a graph with routes, rejections or cycles is refused for."""

import enum

import pytest

from tests.cycles.kit import on_reject, until_visit
from tests.graphs.kit import flaky, graph, statuses
from waypost import ValidationError, WorkflowBuilder, WorkflowEdge, WorkflowGraph, WorkflowRoute, retry_workflow


class Next(enum.Enum):
    B = "b"


@pytest.mark.parametrize("with_choose", [False, True])
@pytest.mark.parametrize(("choice", "ran"), [("b", "b"), (Next.B, "b"), (("c", "b", "c"), "bc"), (None, ""), ([], "")])
async def test_a_route_takes_one_target_several_or_none(step, with_choose, choice, ran):
    calls = []
    route = WorkflowRoute("a", ["b", "c"], (lambda ctx: calls.append(ctx) or choice) if with_choose else None)
    result = await graph([step("a", "unread" if with_choose else choice), *step.each("bc")], route).run()
    assert (result.status, step.ran[1:], len(calls)) == ("completed", [*ran], with_choose)
    assert {name for name, status in statuses(result).items() if status == "skipped"} == {*"bc"} - {*ran}


async def test_choose_sees_the_state_and_may_be_async(step):
    async def choose(ctx):
        return ctx.state["a"] if (ctx.source, ctx.source_output) == ("a", "c") else "b"

    builder = WorkflowBuilder("flow").add_step(step("a", "c")).add_step(step("b")).add_step(step("c"))
    await builder.add_route("a", ["b", "c"], choose=choose).build().run()
    assert step.ran == ["a", "c"]


@pytest.mark.parametrize("cyclic", [False, True])
async def test_an_output_that_names_no_target_fails_its_step_and_a_retry_chooses_again(step, cyclic):
    outputs = iter(["fnish", "finish"])
    route = WorkflowRoute("a", ["finish", "a"] if cyclic else ["finish"])
    flow = graph([step("a", lambda ctx: next(outputs)), step("finish")], route)
    failed = await flow.run()
    assert statuses(failed) == {"a": "failed"}
    assert "'fnish'" in str(failed.error) and "Did you mean 'finish'?" in str(failed.error)
    assert (await retry_workflow(flow, failed.run_id)).text == "finish"


@pytest.mark.parametrize("choice", ["nowhere", 7, {"b": 1}, ["b", None], {"b"}])
async def test_a_choice_that_names_no_target_fails_the_run_at_once(step, choice):
    result = await graph(step.each("ab"), WorkflowRoute("a", ["a", "b"], lambda ctx: choice)).run()
    assert (result.status, step.ran) == ("failed", ["a"])
    assert "route from 'a'" in str(result.error)


async def test_a_handled_failure_takes_no_route(step):
    edges = WorkflowRoute("a", ["b"], lambda ctx: "b"), WorkflowEdge("a", "sorry", on_error=True)
    await graph([step("a", flaky(1)), *step.each(["b", "sorry"])], *edges).run()
    assert step.ran == ["a", "sorry"]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (["a>b>a", "b>c"], "(a -> b -> a|b -> a -> b), which can never end"),
        (["a>a", "a>b>c"], "a -> a, which can never end"),
        (["a>b>a", "b>c>b", until_visit("c", "a", 2)], "can never end"),
        ([until_visit("b", "c", 2), "c>b"], "unreachable step 'b'"),
        ([WorkflowRoute("a", ["b", "cc"])], "no step 'cc', which the route from 'a' names. Did you mean 'c'"),
        ([WorkflowRoute("x", ["b"])], "no step 'x', which a route names"),
        ([WorkflowRoute("a", ["b"]), WorkflowRoute("a", ["c"])], "two routes from 'a'"),
        ([WorkflowRoute("a", ["b"]), "a>b"], "edge 'a->b' twice"),
        (["a>b>c", on_reject("a", "c")], "refusal at 'a' to 'c', which could never run"),
    ],
)
def test_a_graph_that_cannot_work_is_refused_when_it_is_built(step, edges, message):
    with pytest.raises(ValidationError, match=message):
        graph(step.each("abc"), *edges)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WorkflowRoute("a", []), "no targets"),
        (lambda: WorkflowRoute("a", {"yes": "b"}), "not a mapping"),
        (lambda: WorkflowRoute("a", ["b"], "b"), "choose must be a function"),
        (lambda: WorkflowEdge("a", "b", on_error=True, on_reject=True), "both on_error and on_reject"),
        (lambda: WorkflowBuilder("flow").add_step(print).build(max_visits=0), "max_visits"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(make, message):
    with pytest.raises(ValidationError, match=message):
        make()


def test_the_digest_covers_routes_rejections_and_where_a_cycle_starts_but_not_max_visits(step):
    def digest(*edges, **options):
        return graph(step.each("ab"), "a>b", *edges, **options).definition_digest

    back = until_visit("b", "a", 2)
    digests = [digest(back), digest(back, entrypoints=["b"]), digest(WorkflowRoute("b", ["a"]))]
    assert len({*digests, digest(on_reject("b", "a")), digest()}) == 5
    assert digest(back, max_visits=7) == digests[0]


def test_a_graph_can_be_made_again_from_its_parts(step):
    flow = graph(step.each("ab"), "a>b", WorkflowRoute("b", ["a"]))
    assert WorkflowGraph(name="flow", steps=flow.steps, edges=flow.edges).definition_digest == flow.definition_digest


def test_a_cycle_may_be_thousands_of_steps_long(step):
    names = [f"s{number}" for number in range(3000)]
    flow = graph(step.each(names), ">".join(names), until_visit(names[-1], names[0], 2))
    assert flow.plan.order == tuple(names)


def test_mermaid_draws_the_graph_as_it_was_written(step):
    edges = WorkflowRoute("draft", ["draft", "send"]), on_reject("send", "draft")
    assert graph(step.each(["draft", "send"]), *edges, interrupt_before=["send"]).to_mermaid().splitlines()[1:] == [
        '    s0["draft"]',
        '    s0start(("start")) --> s0',
        '    s1["send"]',
        '    s1before{{"approval"}} --> s1',
        "    s0 -.-> s0",
        "    s0 -.-> s1before",
        '    s1before -.->|"on reject"| s0',
    ]
