"""What the stored JSON holds, and what a reader does with JSON that it does not know."""

import json
import re
from pathlib import Path
from typing import Annotated

import msgspec
import pytest

from tests.formats.freeze import written
from tests.simulation.test_scheduler import begin
from waypost import WorkflowStoreError
from waypost.history import tables, transitions
from waypost.history.format import Change, StoredRun, decode_changes, encode_changes
from waypost.history.records import Header, Node
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.tables import Kept, Rule
from waypost.stores.commit import checksum
from waypost.stores.log import Entry, Log
from waypost.stores.sealing.sealer import CLEAR

HEADER = Header("run", "flow", "1", "digest")
ON_ANY = {"type", "path", "sequence", "at_ms", "detail", "backend"}
START = {"type": "workflow-start", "base": {"run": {"header": msgspec.to_builtins(HEADER)}}}
INTERRUPT = {"interrupt_id": "i", "node_name": "a"}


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


@pytest.mark.parametrize(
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
def test_a_reader_refuses_what_it_does_not_know_and_says_to_upgrade(change):
    data = json.dumps([START, {"type": "workflow-effect", "path": "a"} | change]).encode()
    with pytest.raises(WorkflowStoreError, match=r"newer Waypost.*novel.*Upgrade"):
        Log(CLEAR, "run", 1, [Entry(-1, 1, checksum(data), data)]).run()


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
    """Dataclasses cannot refuse them, so `decode_changes` checks those apart."""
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
