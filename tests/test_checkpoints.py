"""The JSON form of a checkpoint, also when it comes back changed or broken."""

import contextlib
import copy
import functools
import json
import operator
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from waypost import (
    LoopAgent,
    ParallelAgent,
    ValidationError,
    WaypostError,
    WorkflowCheckpoint,
    WorkflowClient,
    WorkflowNodeCheckpoint,
    WorkflowStep,
    deserialize_workflow_checkpoint,
    migrate_workflow_checkpoint_payload,
    open_store,
    serialize_workflow_checkpoint,
    workflow_checkpoint_from_json,
    workflow_checkpoint_to_json,
)

SAMPLES = Path(__file__).parent / "samples"
LINES = [*(SAMPLES / "run-v2.jsonl").read_text().splitlines(), (SAMPLES / "checkpoint-v1.json").read_text()]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=4), inner), max_leaves=4
)


async def ask(ctx):
    return await ctx.interrupt("sure?", [await ctx.once("look", lambda: 1)], schema=int, timeout_ms=10**9)


@functools.cache
def own_checkpoint():
    """Of a run that waits in several ways, so that Waypost's reserved metadata is full."""
    inner = LoopAgent(name="inner", steps=[ask], max_iterations=2)
    steps = [WorkflowStep("each", inner, for_each="items"), WorkflowStep("gated", ask), WorkflowStep("done", repr)]
    flow = ParallelAgent(name="flow", steps=steps, interrupt_before=["gated"], checkpoint_store="memory://")
    return workflow_checkpoint_to_json(flow.run_sync(state={"items": [1]}).checkpoint)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (key,)
        yield from ((key, *rest) for rest in places(value[key]))


@st.composite
def damaged(draw, payload):
    payload = copy.deepcopy(payload)
    *way, last = draw(st.sampled_from(list(places(payload))))
    holder = functools.reduce(operator.getitem, way, payload)
    if draw(st.booleans()):
        del holder[last]
    else:
        holder[last] = draw(VALUES)
    return payload


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_a_checkpoint_is_written_as_it_was_read(line):
    assert json.loads(workflow_checkpoint_to_json(workflow_checkpoint_from_json(line))) == json.loads(line)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"nodes": {"a": WorkflowNodeCheckpoint("b")}}, "node 'b' under the name 'a'"),
        ({"edge_decisions": {"a->b": 1}}, "edge_decisions"),
        ({"forked_from_run_id": "source"}, "needs both"),
        ({"forked_from_checkpoint_id": "source#1"}, "needs both"),
    ],
)
def test_a_checkpoint_that_contradicts_itself_is_not_written(fields, message):
    with pytest.raises(ValidationError, match=message):
        serialize_workflow_checkpoint(WorkflowCheckpoint("id", "run", "flow", "1", "digest", **fields))


def test_version_1_migrates_to_the_sample():
    old, new = (json.loads((SAMPLES / f"checkpoint-v1{end}.json").read_text()) for end in ("", "-migrated"))
    assert migrate_workflow_checkpoint_payload(old, applied_at_ms=new["migration_history"][0]["applied_at_ms"]) == new
    assert "migration_history" not in old


@given(st.text() | st.binary() | VALUES.map(json.dumps) | st.just("[" * 100_000))
def test_text_that_is_no_checkpoint_is_refused(text):
    with pytest.raises(WaypostError):
        workflow_checkpoint_from_json(text)


@pytest.fixture(scope="module")
def sources():
    return [json.loads(line) for line in (LINES[4], LINES[-1], own_checkpoint(), own_checkpoint())]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(data=st.data())
async def test_a_damaged_checkpoint_is_refused_or_stored_as_it_is(sources, data):
    payload = data.draw(st.sampled_from(sources).flatmap(damaged))
    async with open_store("memory://") as store:
        try:
            checkpoint = deserialize_workflow_checkpoint(payload)
            await store.save(checkpoint)
        except WaypostError:
            assert await store.list() == []
            return
        stored = await store.load(checkpoint.checkpoint_id)
        assert serialize_workflow_checkpoint(stored) == serialize_workflow_checkpoint(checkpoint)
        with contextlib.suppress(WaypostError):
            client = WorkflowClient(store)
            result = await client.get(checkpoint.run_id)
            assert (result.checkpoint.state, result.status) == (checkpoint.state, checkpoint.status)
            assert result.checkpoint.checkpoint_id == checkpoint.checkpoint_id
            assert len(result.step_results) <= len(result.checkpoint.nodes)
            await client.inbox()
            await client.cancel(checkpoint.run_id)
