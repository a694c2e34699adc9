"""Schema versions 1 and 2, against the samples, and checkpoints that come from outside."""

import asyncio
import copy
import dataclasses
import json

import pytest

from tests.graphs.kit import Hold, until
from tests.stores.kit import ROOT, Counter
from tests.stores.own import OwnStore
from waypost import (
    ValidationError,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowRunNotFoundError,
    deserialize_workflow_checkpoint,
    migrate_workflow_checkpoint,
    migrate_workflow_checkpoint_payload,
    migrate_workflow_run_checkpoint,
    resume_workflow,
    serialize_workflow_checkpoint,
    workflow_checkpoint_from_json,
)

SAMPLES = ROOT / "tests/samples"
V1, V2 = (json.loads((SAMPLES / f"checkpoint-{name}.json").read_text()) for name in ("v1", "v1-migrated"))
RUN = (SAMPLES / "run-v2.jsonl").read_text().splitlines()
AT_MS = V2["migration_history"][0]["applied_at_ms"]


def test_version_1_is_written_back_as_it_was_read():
    assert serialize_workflow_checkpoint(deserialize_workflow_checkpoint(V1)) == V1


def test_both_plain_migrations_give_the_sample_and_leave_their_argument_alone():
    payload, checkpoint = copy.deepcopy(V1), deserialize_workflow_checkpoint(V1)
    assert migrate_workflow_checkpoint_payload(payload, applied_at_ms=AT_MS) == V2
    migrated = migrate_workflow_checkpoint(checkpoint, applied_at_ms=AT_MS)
    assert serialize_workflow_checkpoint(migrated) == V2
    migrated.state.clear()
    assert payload == serialize_workflow_checkpoint(checkpoint) == V1
    assert migrate_workflow_checkpoint_payload(V2) == V2


@pytest.mark.parametrize(
    ("payload", "target", "words"),
    [(V2, 1, "downgrade"), (V1, 3, "3 is unknown"), (V1, True, "unknown"), (V1 | {"schema_version": 3}, 2, "Upgrade")],
)
def test_a_downgrade_or_an_unknown_version_is_refused(payload, target, words):
    with pytest.raises(ValidationError, match=words):
        migrate_workflow_checkpoint_payload(payload, target_version=target)


async def test_a_stored_run_is_migrated_by_one_more_checkpoint(store):
    await store.save(old := deserialize_workflow_checkpoint(V1))
    new = await migrate_workflow_run_checkpoint(store, old.run_id, applied_at_ms=AT_MS)
    assert (new.sequence, new.transition.type) == (old.sequence + 1, "workflow-checkpoint-schema-migrated")
    assert new.transition.detail == {"from_schema_version": 1, "to_schema_version": 2}
    payload = serialize_workflow_checkpoint(new)
    assert {key for key in V2 if payload[key] != V2[key]} == {
        "checkpoint_id",
        "sequence",
        "transition",
        "updated_at_ms",
    }
    assert await migrate_workflow_run_checkpoint(store, old.run_id) == new
    assert await store.list_checkpoints(old.run_id) == [old, new]


async def test_rival_migrations_add_one_checkpoint(store):
    await store.save(old := deserialize_workflow_checkpoint(V1))
    rivals = [migrate_workflow_run_checkpoint(store, old.run_id) for _ in range(4)]
    outcomes = await asyncio.gather(*rivals, return_exceptions=True)
    _, new = await store.list_checkpoints(old.run_id)
    assert all(each == new or isinstance(each, WorkflowConflictError) for each in outcomes)


async def test_a_finished_or_unknown_run_is_not_migrated(store):
    await store.save(old := deserialize_workflow_checkpoint(V1 | {"status": "completed"}))
    with pytest.raises(WorkflowConflictError, match="completed"):
        await migrate_workflow_run_checkpoint(store, old.run_id)
    with pytest.raises(WorkflowRunNotFoundError):
        await migrate_workflow_run_checkpoint(store, "other")
    assert await store.list() == [old]


@pytest.mark.parametrize("migrated", [True, False])
async def test_a_waiting_run_in_version_1_resumes(store, migrated):
    source = Counter(OwnStore(), interrupt_before=["add_1"])
    waiting = await source.run()
    await store.save(dataclasses.replace(waiting.checkpoint, schema_version=1))
    if migrated:
        await migrate_workflow_run_checkpoint(store, waiting.run_id)
    result = await resume_workflow(source.flow.with_store(store), waiting.run_id, node_name="add_1")
    assert (result.state["count"], source.ran) == (3, [0, 1, 2])
    assert len((await store.load_latest(waiting.run_id)).migration_history) == migrated


async def test_the_sample_run_comes_back_exactly(store):
    for line in RUN:
        await store.save(workflow_checkpoint_from_json(line))
    assert [serialize_workflow_checkpoint(each) for each in await store.list()] == list(map(json.loads, RUN))


async def test_a_result_s_checkpoint_id_finds_a_checkpoint_that_came_from_outside(store):
    await store.save(old := deserialize_workflow_checkpoint(V1))
    result = await WorkflowClient(store).get(old.run_id)
    assert await store.load(result.checkpoint.checkpoint_id) == old
    assert await store.load(f"{old.run_id}@{old.sequence - 1}") is None


async def test_a_run_with_a_live_owner_is_neither_saved_to_nor_rewound(store):
    hold = Hold()
    counter = Counter(store, meanwhile={1: lambda: hold(None)})
    task = asyncio.create_task(counter.run())
    await until(lambda: hold.entered)
    *older, latest = await store.list()
    with pytest.raises(WorkflowConflictError, match="live owner"):
        await store.save(dataclasses.replace(latest, checkpoint_id="new", sequence=99))
    assert all([await store.delete(each.checkpoint_id) for each in older])
    with pytest.raises(WorkflowConflictError, match="live owner"):
        await store.delete(latest.checkpoint_id)
    hold.release()
    assert (await store.load_latest((await task).run_id)).state == {"count": 3}
