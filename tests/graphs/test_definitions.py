import functools
import operator

import pytest

from tests.graphs.kit import answer, graph, never
from waypost import (
    ValidationError,
    WorkflowBuilder,
    WorkflowEdge,
    WorkflowGraph,
    WorkflowRetryPolicy,
    WorkflowStep,
    workflow_step,
)


async def draft(ctx):
    return "a draft"


def publish(ctx):
    return f"published {ctx.state['draft']}"


def generator(ctx):
    yield


def test_a_graph_exposes_its_definition(step, store):
    steps, edges = step.each("abc"), [WorkflowEdge("a", "c"), WorkflowEdge("b", "c", name="merge")]
    flow = WorkflowGraph(name="flow", steps=steps, edges=edges, definition_version="7", checkpoint_store=store)
    assert (flow.name, flow.definition_version, flow.checkpoint_store) == ("flow", "7", store)
    assert (list(flow.steps), list(flow.edges), list(flow.entrypoints)) == (steps, edges, ["a", "b"])
    assert [edge.id for edge in flow.edges] == ["a->c", "merge"]


def test_workflow_step_makes_the_same_step():
    settings = {"executor": draft, "prompt": "go", "output_key": "out", "timeout_ms": 5, "metadata": {"team": "x"}}
    assert workflow_step("a", **settings) == WorkflowStep("a", **settings)


@pytest.mark.parametrize(
    ("names", "edges", "options", "cause"),
    [
        ("", [], {}, "no steps"),
        ("aa", [], {}, "two steps named 'a'"),
        ("ab", ["a>b", "a>b"], {}, "'a->b' twice"),
        ("abc", [WorkflowEdge("a", "b", name="e"), WorkflowEdge("a", "c", name="e")], {}, "'e' twice"),
        ("a", ["a>x"], {}, "no step 'x'"),
        ("a", ["x>a"], {}, "no step 'x'"),
        (["draft", "b"], ["darft>b"], {}, "Did you mean 'draft'"),
        ("a", ["a>a"], {}, "cycle: a -> a"),
        ("abcd", ["a>b>c>d>b"], {}, "cycle.*LoopAgent"),
        ("ab", [("a", "b")], {}, "WorkflowEdge"),
        ("ab", [], {"entrypoints": ["a"]}, "unreachable step 'b'"),
        ("ab", ["a>b"], {"entrypoints": ["b"]}, "'a' is unreachable"),
        ("a", [], {"entrypoints": ["x"]}, "no step 'x'"),
        ("a", [], {"interrupt_before": ["x"]}, "no step 'x'"),
        ("a", [], {"interrupt_after": {"x": "why"}}, "no step 'x'"),
        ("a", [], {"interrupt_after": {"a": 5}}, "reason"),
        ("a", [], {"interrupt_before": True}, "interrupt_before"),
        ("a", [], {"interrupt_before": [WorkflowStep("a", draft)]}, "interrupt_before"),
        ("a", [], {"entrypoints": [WorkflowStep("a", draft)]}, "entrypoints"),
        ("a", [], {"name": " "}, "name"),
        ("a", [], {"definition_version": 2}, "definition_version"),
        ("a", [], {"max_concurrency": 0}, "max_concurrency"),
        ("a", [], {"lease_ttl_ms": 0}, "lease_ttl_ms"),
        ("a", [], {"lease_ttl_ms": 100, "lease_heartbeat_ms": 100}, "lease_heartbeat_ms"),
        ("a", [], {"reducers": {"log": "append"}}, "reducer of 'log'"),
        ("a", [], {"reducers": {"log": draft}}, "plain function"),
        ("a", [], {"reducers": operator.add}, "reducers"),
        ("a", [], {"checkpoint_store": object()}, "checkpoint_store"),
        ("a", [], {"lease_manager": object()}, "lease_manager"),
        ("a", [], {"run_store": object()}, "run_store"),
        ("a", [], {"observer": object()}, "observer"),
    ],
)
def test_a_malformed_graph_is_refused_with_its_cause(step, names, edges, options, cause):
    with pytest.raises(ValidationError, match=cause):
        graph(step.each(names), *edges, **options)


@pytest.mark.parametrize("given", [{"steps": draft}, {"steps": None}, {"edges": WorkflowEdge("draft", "publish")}])
def test_steps_and_edges_must_be_lists(given):
    with pytest.raises(ValidationError, match=f"{next(iter(given))} must be a list"):
        WorkflowGraph(**{"name": "flow", "steps": [draft, publish], "edges": []} | given)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"name": ""}, "name"),
        ({"name": "a\0b"}, "NUL"),
        ({"name": "../a"}, "contains /"),
        ({"name": "a[1]"}, "contains /"),
        ({"executor": None}, "nothing to run"),
        ({"executor": "draft"}, "executor must be a function"),
        ({"executor": generator}, "generator"),
        ({"agent": draft}, "both"),
        ({"executor": None, "agent": dict}, "class"),
        ({"executor": None, "agent": WorkflowBuilder("inner")}, "builder not built"),
        ({"prompt": 5}, "prompt"),
        ({"output_key": ""}, "output_key"),
        ({"output_key": "k", "metadata_key": "k"}, "must differ"),
        ({"timeout_ms": 0}, "timeout_ms"),
        ({"timeout_ms": 1.5}, "timeout_ms"),
        ({"max_retries": -1}, "max_retries"),
        ({"error_policy": "ignore"}, "fail_fast, continue or capture"),
        ({"retry_policy": 3}, "WorkflowRetryPolicy"),
        ({"metadata": {"tags": {1}}}, r"\['tags'\]"),
        ({"for_each": ["a"]}, "for_each"),
        ({"for_each": "items", "max_concurrency": 0}, "max_concurrency"),
        ({"for_each": "items", "max_failures": -1}, "max_failures"),
    ],
)
def test_a_malformed_step_is_refused_with_its_cause(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        WorkflowStep(**{"name": "a", "executor": draft} | settings)


@pytest.mark.parametrize("wrong", [{"max_attempts": 0}, {"backoff_ms": -1}, {"max_backoff_ms": -1}, {"retry_if": 1}])
def test_a_malformed_retry_policy_is_refused(wrong):
    with pytest.raises(ValidationError, match=next(iter(wrong))):
        WorkflowRetryPolicy(**wrong)


def test_an_exception_class_is_no_retry_predicate():
    """Calling one gives an exception, which is true, so that everything would be retried."""
    with pytest.raises(ValidationError, match=r"isinstance\(error, OSError\)"):
        WorkflowRetryPolicy(3, retry_if=OSError)


@pytest.mark.parametrize(("wrong", "cause"), [({"name": "inner/ok"}, "contains /"), ({"on_error": 1}, "True or False")])
def test_a_malformed_edge_is_refused(wrong, cause):
    with pytest.raises(ValidationError, match=cause):
        WorkflowEdge("a", "b", **wrong)


def test_a_condition_must_be_a_function():
    with pytest.raises(ValidationError, match="'a->b' must be a function"):
        WorkflowEdge("a", "b", True)


async def test_a_function_is_a_step_of_its_own_name_and_key():
    flow = WorkflowBuilder("blog").add_step(draft).add_step(publish, after="draft").build()
    assert (await flow.run()).state == {"draft": "a draft", "publish": "published a draft"}


def test_after_takes_several_steps(step):
    flow = WorkflowBuilder("blog").add_step(draft).add_step(step("b")).add_step(publish, after=["draft", "b"]).build()
    assert [edge.id for edge in flow.edges] == ["draft->publish", "b->publish"]


@pytest.mark.parametrize("work", [lambda ctx: 1, functools.partial(draft), "draft"])
def test_work_without_a_name_is_refused(work):
    with pytest.raises(ValidationError, match="no name"):
        WorkflowBuilder("blog").add_step(work)


async def test_the_builder_makes_what_the_constructor_does(step):
    built = (
        WorkflowBuilder("flow", definition_version="2")
        .add_step(step("a"), entrypoint=True)
        .add_step(step("b"))
        .add_edge("a", "b")
        .interrupt_after("a", reason="check")
        .interrupt_before("b", reason="go")
        .build()
    )
    written = graph(step.each("ab"), "a>b", definition_version="2", interrupt_after=["a"], interrupt_before=["b"])
    assert built.definition_digest == written.definition_digest
    first = await built.run()
    second = await answer(built, first)
    assert [result.interrupts[0].reason for result in (first, second)] == ["check", "go"]


def test_a_builder_never_changes_so_variants_can_share_one():
    base = WorkflowBuilder("blog").add_step(draft)
    longer, gated = base.add_step(publish, after="draft"), base.interrupt_before("draft")
    assert [len(builder.build().steps) for builder in (base, longer, gated, base)] == [1, 2, 1, 1]
    assert base.build().definition_digest != gated.build().definition_digest


def test_a_variant_that_was_built_is_not_thrown_away():
    base = WorkflowBuilder("blog").add_step(draft)
    assert len(base.add_step(publish).build().steps) == 2
    assert len(base.build().steps) == 1


@pytest.mark.parametrize(
    ("forget", "call"),
    [
        (lambda builder: builder.interrupt_before("draft"), "interrupt_before"),
        (lambda builder: builder.interrupt_after("draft"), "interrupt_after"),
        (lambda builder: builder.add_edge("draft", "publish"), "add_edge"),
        (lambda builder: builder.add_step(publish).interrupt_before("publish"), "add_step"),
    ],
)
def test_a_forgotten_assignment_cannot_drop_anything(step, forget, call):
    builder = WorkflowBuilder("blog").add_step(draft)
    forget(builder)
    for later in builder, builder.add_step(step("more")):
        with pytest.raises(ValidationError, match=f"builder = builder.{call}"):
            later.build()


def test_a_graph_keeps_its_definition_when_the_lists_change(step):
    steps, edges = step.each("ab"), [WorkflowEdge("a", "b")]
    flow = WorkflowGraph(name="flow", steps=steps, edges=edges)
    steps.clear(), edges.clear()
    assert (len(flow.steps), len(flow.edges)) == (2, 1)


async def test_a_long_chain_meets_no_recursion_limit(step):
    builder = WorkflowBuilder("long").add_step(step("0"))
    for number in range(1, 1500):
        builder = builder.add_step(step(str(number)), after=str(number - 1))
    assert (await builder.build().run()).text == "1499"


def test_mermaid_draws_steps_edges_and_gates(step):
    flow = graph(
        step.each("abcd"), "a>b", never("a", "c"), WorkflowEdge("b", "d", on_error=True), interrupt_before=["b"]
    )
    assert [line.strip() for line in flow.to_mermaid().splitlines()] == [
        "flowchart TD",
        's0["a"]',
        's1["b"]',
        's1before{{"approval"}} --> s1',
        's2["c"]',
        's3["d"]',
        "s0 --> s1before",
        's0 -.->|"if"| s2',
        's1 -.->|"on error"| s3',
    ]


def test_mermaid_keeps_names_as_text(step):
    name = '"<b>`x`|\nend%%'
    drawn = graph([step(name), step("b")], WorkflowEdge(name, "b", name=name)).to_mermaid()
    assert len(drawn.splitlines()) == 4
    assert not any(markup in drawn for markup in ('""', "<b", "`", "%%"))
