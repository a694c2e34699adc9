"""What the stored JSON holds, and what a reader does with JSON that it does not know."""

import io
import json
import re
from pathlib import Path
from typing import Annotated

import msgspec
import pytest

from tests.formats.freeze import written
from tests.simulation.test_scheduler import begin
from waypost import (
    ValidationError,
    WorkflowCheckpoint,
    WorkflowStoreError,
    deserialize_workflow_checkpoint,
    open_store,
    serialize_workflow_checkpoint,
)
from waypost.history import tables, transitions
from waypost.history.format import Change, StoredRun, decode_changes, encode_changes
from waypost.history.patch import Put
from waypost.history.records import Header, Node
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.tables import Kept, Rule
from waypost.stores.commit import checksum
from waypost.stores.log import Entry, Log
from waypost.stores.sealing.sealer import CLEAR
from waypost.stores.transfer import import_runs

HEADER = Header("run", "flow", "1", "digest")
ON_ANY = {"type", "path", "sequence", "at_ms", "detail", "backend"}
START = {"type": "workflow-start", "base": {"run": {"header": msgspec.to_builtins(HEADER)}}}
INTERRUPT = {"interrupt_id": "i", "node_name": "a"}
MIGRATION = {"migration_id": "m", "from_version": 1, "to_version": 2, "applied_at_ms": 1}
CHECKPOINT = serialize_workflow_checkpoint(WorkflowCheckpoint("id", "run", "flow", "1", "digest"))


def fields_set(change):
    blank = Change("")
    return {name for name in Change.__struct_fields__ if getattr(change, name) != getattr(blank, name)} - ON_ANY


async def test_transitions_set_only_the_fields_that_they_list(tmp_path, monkeypatch):
    changes, apply = [change for seed in range(30) for change in begin(seed)[2]], Replay.apply
    monkeypatch.setattr(Replay, "apply", lambda replay, change: (changes.append(change), apply(replay, change)))
    await written(str(tmp_path / "runs.db"))
    assert len({change.type for change in changes}) > 12
    for change in changes:
        if not (change.base and change.base.run.sequence == change.sequence):
            assert fields_set(change) <= transitions.FIELDS[change.type], change.type


def test_every_field_of_a_change_belongs_to_a_transition():
    assert set().union(*transitions.FIELDS.values()) == set(Change.__struct_fields__) - ON_ANY


def test_a_snapshot_holds_nothing_that_only_a_process_knows():
    run = Run(HEADER, state={"n": 1}, log_bytes=5)
    run.lend("")
    [stored] = json.loads(encode_changes([Replay(run).whole()]))
    assert stored["base"] == START["base"] | {"state": {"n": ["put", 1]}}


novelties = pytest.mark.parametrize(
    "change",
    [
        {"novel": 1},
        {"type": "workflow-novel"},
        {"node": {"status": "novel"}},
        {"node": {"waits": [{"kind": "sleep", "name": "a", "novel": 1}]}},
        {"effect": {"name": "a", "record": {"novel": 1}}},
        {"effect": {"name": "a", "record": {}, "usage": {"novel": 1}}},
        {"interrupts": {"i": INTERRUPT | {"novel": 1}}},
        {"budget": {"novel": 1}},
        {"state": {"n": ["novel", 1]}},
        {"base": START["base"] | {"novel": {}}},
        {"base": {"run": START["base"]["run"] | {"novel": {}}}},
        {"base": {"run": START["base"]["run"] | {"step_usage": {"a": {"novel": 1}}}}},
    ],
    ids=json.dumps,
)


@novelties
def test_a_reader_refuses_what_it_does_not_know_and_says_to_upgrade(change):
    data = json.dumps([START, {"type": "workflow-effect", "path": "a"} | change]).encode()
    with pytest.raises(WorkflowStoreError, match=r"newer Waypost.*novel.*Upgrade"):
        Log(CLEAR, "run", 1, [Entry(-1, 1, checksum(data), data)]).run()


@novelties
async def test_an_import_refuses_what_it_does_not_know(change):
    changes = [START, {"type": "workflow-effect", "path": "a", "seq": 1} | change]
    lines = [
        {"waypost": "export", "format": 2, "runs": 1},
        {"waypost": "run", "run_id": "run", "sequence": 1},
        {"waypost": "entry", "previous": -1, "changes": changes},
    ]
    async with open_store("memory://") as store:
        with pytest.raises(ValidationError, match=r"Line 3 .*novel"):
            await import_runs(store, io.BytesIO("\n".join(map(json.dumps, lines)).encode()), repr)
        assert await store.list() == []


@pytest.mark.parametrize(
    "added",
    [
        {"novel": 1},
        {"nodes": {"a": {"node_name": "a", "novel": 1}}},
        {"pending_interrupt": INTERRUPT | {"novel": 1}},
        {"transition": {"type": "mine", "at_ms": 1, "novel": 1}},
        {"migration_history": [MIGRATION | {"novel": 1}]},
        {"metadata": {"waypost": {"rest": START["base"], "later_interrupts": [INTERRUPT | {"novel": 1}]}}},
        {"metadata": {"waypost": {"rest": {"run": START["base"]["run"] | {"usage": {"novel": 1}}}}}},
        {"metadata": {"waypost": {"rest": {"run": START["base"]["run"] | {"budget": {"novel": 1}}}}}},
    ],
    ids=json.dumps,
)
async def test_a_checkpoint_with_an_unknown_field_is_not_stored(added):
    async with open_store("memory://") as store:
        with pytest.raises(ValidationError, match="novel"):
            await store.save(deserialize_workflow_checkpoint(CHECKPOINT | added))
        assert await store.list() == []


def test_a_stored_checkpoint_of_a_subclass_still_opens():
    replay = Replay()
    replay.apply(Change(transitions.CHECKPOINT, document=Put(CHECKPOINT | {"state": {"n": 1}, "added": 1})))
    assert replay.run().state == {"n": 1}


def types_in(info, found):
    if isinstance(info, tuple):
        for each in info:
            types_in(each, found)
    elif isinstance(info, msgspec.Struct) and getattr(info, "cls", None) not in found:
        if hasattr(info, "cls"):
            found[info.cls] = getattr(info, "forbid_unknown_fields", False)
        types_in(msgspec.structs.astuple(info), found)
    return found


def test_no_stored_type_drops_unknown_fields():
    """Dataclasses cannot refuse them, so `unknown_fields.py` checks those apart."""
    lenient = {kind.__name__ for kind, strict in types_in(msgspec.inspect.type_info(Change), {}).items() if not strict}
    assert lenient == {"WorkflowUsage", "WorkflowBudget", "WorkflowInterrupt", "WorkflowCheckpointMigration"}


def test_users_values_may_have_any_keys():
    value = {"usage": {"novel": 1}, "interrupts": 3}
    change = Change(transitions.STEP_FINISH, "a", detail=value, output=value, node=Node(metadata=value))
    assert decode_changes(encode_changes([change])) == [change]


def test_a_new_table_is_one_declaration():
    class Later(Run):
        undos: Annotated[dict[str, list], Rule(Kept.BY_RETRY, "path", nested=True)] = msgspec.field(
            default_factory=dict
        )

    run = Later(HEADER, undos={"a": [1], "gone": [2]})
    tables.clone(run).undos["a"].append(3)
    assert tables.for_retry(run).undos == tables.without_public(run).undos == {"a": [1], "gone": [2]}
    assert tables.for_fork(run, []).undos == {}
    assert run.renamed({"a": "b"}.get).undos == {"b": [1]}


def test_a_table_without_a_rule_is_refused():
    class Later(StoredRun):
        undos: dict[str, int] = msgspec.field(default_factory=dict)

    with pytest.raises(TypeError, match="undos needs a Rule"):
        tables.clone(Later(HEADER))


def test_the_reference_lists_every_transition():
    reference = (Path(__file__).parents[2] / "docs/reference.md").read_text("utf-8")
    table = reference.partition("| Transition types")[2].partition("\n\n")[0]
    assert {transitions.label(name) for name in transitions.FIELDS} == set(re.findall(r"`([a-z-]+[a-z])`", table))
