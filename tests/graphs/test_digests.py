import pytest

from tests.graphs.kit import answer, attempts, graph, history
from waypost import (
    WorkflowDefinitionMismatchError,
    WorkflowEdge,
    WorkflowStep,
    cancel_workflow,
    fork_workflow,
)


def version(store, *, names="abc", edges=("a>b>c",), b=(), **options):
    """A workflow that waits before b. The arguments edit it."""
    steps = [WorkflowStep(name, **{"executor": lambda ctx: "old"} | dict(b if name == "b" else ())) for name in names]
    return graph(steps, *edges, checkpoint_store=store, **{"interrupt_before": ["b"]} | options)


def test_the_digest_is_the_same_in_every_release():
    assert version(None).definition_digest == "38530e885e355e721a49df328f8fceeaca3d72fbe9c744fe8b13a0f3fb9df459"


async def test_edits_of_code_prompts_and_settings_strand_no_run(store):
    waiting = await version(store).run()
    b = {"executor": lambda ctx: ctx.input, "prompt": "new", "timeout_ms": 60_000, "retry_policy": attempts(3)}
    edges = WorkflowEdge("b", "c", lambda ctx: True), "a>b"
    edited = version(store, names="cba", b=b, edges=edges, interrupt_before={"b": "Sure?"}, max_concurrency=1)
    done = await answer(edited, waiting)
    assert (done.status, done.checkpoint.nodes["b"].output) == ("completed", "new")


@pytest.mark.parametrize(
    ("edit", "difference"),
    [
        ({"names": "abcd"}, "step 'd' was added"),
        ({"names": "ab", "edges": ["a>b"]}, "step 'c' was removed"),
        ({"edges": ["a>b", "a>c"]}, "'b->c' was removed.*'a->c' was added"),
        ({"edges": ["a>b", WorkflowEdge("b", "c", on_error=True)]}, "'b->c'.*on_error"),
        ({"edges": ["a>b", WorkflowEdge("b", "c", definition_revision="2")]}, "'b->c'.*definition_revision"),
        ({"b": {"output_key": "k"}}, "'b'.*output_key"),
        ({"b": {"metadata_key": "k"}}, "'b'.*metadata_key"),
        ({"b": {"for_each": "k"}}, "'b'.*for_each"),
        ({"b": {"executor_ref": "remote"}}, "'b'.*executor_ref"),
        ({"b": {"definition_revision": "2"}}, "'b'.*definition_revision"),
        ({"interrupt_before": []}, "'b'.*gate"),
        ({"interrupt_after": ["c"]}, "'c'.*gate"),
        ({"definition_version": "2"}, "version from 1 to 2"),
        ({"name": "other"}, "'flow', not to 'other'"),
    ],
)
async def test_another_shape_is_refused_with_the_difference_named(store, edit, difference):
    flow, edited = version(store), version(store, **edit)
    waiting = await flow.run()
    assert edited.definition_digest != flow.definition_digest
    for call in answer(edited, waiting), fork_workflow(edited, waiting.run_id):
        with pytest.raises(WorkflowDefinitionMismatchError, match=difference):
            await call
    assert (await history(flow, waiting))[-1] == waiting.checkpoint


async def test_a_run_of_an_older_shape_can_still_be_cancelled(store):
    waiting = await version(store).run()
    assert (await cancel_workflow(version(store, names="abcd"), waiting.run_id)).status == "cancelled"
