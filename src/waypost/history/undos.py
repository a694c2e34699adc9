"""What a run knows of its work that has an undo.

    working -> owed -> undone        It finished, so it is undone unless the run completes.
       |                 ^
       +-> doubtful -----+-> waived  It timed out, or its result was lost, so a person decides.

Work that plainly failed, or that only waits, has no entry. An entry is `due` when its work came to nothing though the
run goes on: it lost a race, or the workflow around it failed.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from waypost.history.checkpoint import WorkflowRunStatus
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import made_in, made_within, record_label
from waypost.history.records import Node, Record, Undoable, Wait
from waypost.history.values import JsonObject, JsonValue

UndoState: TypeAlias = Literal["working", "owed", "doubtful", "undone", "waived", "inherited"]


class Undo(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One piece of work that has an undo: a step, or a call of a task."""

    state: UndoState
    began: int = 0  # The sequence at which the work first did.
    ended: int = 0  # Likewise. Undos go by this, the highest first.
    due: bool = False
    doubt: WorkflowFailure | None = None  # What left it unknown whether an attempt took effect.
    question: str | None = None  # The interrupt that asks a person about it.

    # Of a call. A step's result is its output, unless a person has given one.
    call: str = ""
    task: Undoable | None = None
    result: JsonValue = None

    # Of a step, what its context had.
    input: JsonValue = None
    iteration: int | None = None
    item_index: int | None = None

    @property
    def is_open(self) -> bool:
        return self.state in ("working", "owed", "doubtful")

    def closed(self, state: UndoState) -> "Undo":
        """Without the values, which nothing needs any more."""
        return Undo(state, self.began, self.ended, self.due, self.doubt, call=self.call)

    def describe(self, path: str) -> str:
        return f"the call {record_label(self.call)!r} in step {path!r}" if self.call else f"step {path!r}"


class Ending(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a run will end, once its work is undone."""

    transition: str
    status: WorkflowRunStatus
    failure: WorkflowFailure | None = None
    detail: JsonObject | None = None


Undos: TypeAlias = dict[str, Undo]  # One step's, by `undo_id`, in the order in which their work began.
Entries: TypeAlias = dict[str, dict[str, Undo | None]]  # New ones, by path and id. None removes one.

OWN = ""  # The id of a step's own.
CUT_OFF = WorkflowFailure("It was begun, and its end is not on record.", "Cancelled")


def undo_id(step_key: str | None, call: str) -> str:
    """Record names repeat after `continue_as_new`, but the step then has a new key."""
    return f"{step_key}/{call}"


def each_undo(table: Mapping[str, Undos]) -> Iterator[tuple[str, str, Undo]]:
    return ((path, key, undo) for path, undos in table.items() for key, undo in undos.items())


def leaves_doubt(failure: WorkflowFailure | None) -> bool:
    return failure is not None and (failure.in_doubt or failure.type == "TimeoutError")


def without_result(undo: Undo, failure: WorkflowFailure | None, sequence: int) -> Undo | None:
    """An attempt has stopped short. A doubt lasts until a later attempt, which has the same key, succeeds."""
    doubt = failure if leaves_doubt(failure) else undo.doubt
    return replace(undo, state="doubtful", doubt=doubt, ended=sequence) if doubt else None


def update(undos: Undos, entries: Mapping[str, Undo | None]) -> None:
    for key, undo in entries.items():
        if undo is None:
            undos.pop(key, None)
        else:
            undos[key] = undo


def note_call(undos: Undos, node: Node, records: Mapping[str, Record], name: str, sequence: int) -> None:
    """The record of a call with an undo has been written."""
    key, record = undo_id(node.key, name), records[name]
    assert record.start is not None
    undo = undos.get(key) or Undo("working", sequence, call=name, task=record.start.undo)
    undo = replace(undo, due=undo.due or record.undone)
    if undo.state not in ("working", "doubtful"):
        undos[key] = undo
    elif record.failure:
        update(undos, {key: without_result(undo, record.failure, sequence)})
    elif record.open:
        undos[key] = replace(undo, state="working")
    elif undo.due or key in undos or not _is_covered(records, name):
        inner = undos.items() if record.has_calls else ()
        replaced = replaced_by_outer({at: each for at, each in inner if _is_inside(at, each, node, name)})
        finished = replace(undo, state="owed", ended=sequence, doubt=None, result=record.value)
        update(undos, {key: None} if replaced is None else {**replaced, key: finished})


def _is_inside(key: str, undo: Undo, node: Node, outer: str) -> bool:
    return made_within(undo.call, outer) and (undo.state == "inherited" or key == undo_id(node.key, undo.call))


def _is_covered(records: Mapping[str, Record], name: str) -> bool:
    """An engine brings a step's records all at once, so a call around this one may have finished already."""
    while name := made_in(name):
        if (outer := records.get(name)) and outer.has_undo and not (outer.open or outer.failure):
            return True
    return False


def disown(undos: Undos, keys: Iterable[str]) -> None:
    undos |= {key: replace(undos[key], due=True) for key in keys if key in undos and undos[key].is_open}


def replaced_by_outer(inner: Undos) -> dict[str, Undo | None] | None:
    """What the undo of finished work around them replaces. None if that would take back inherited work too."""
    if any(undo.state == "inherited" for undo in inner.values()):
        return None
    return {key: None for key, undo in inner.items() if undo.state == "owed" and not undo.due}


def at_rest(undos: Undos, node: Node, waits: Iterable[Wait], sequence: int) -> dict[str, Undo | None]:
    """The entries for a step that now only waits. Neither it nor the calls around those waits are at work."""
    keys = [OWN]
    for name in (wait.name for wait in waits if wait.kind != "deadline"):
        while name := made_in(name):
            keys.append(undo_id(node.key, name))
    return _resting(undos, keys, sequence)


def in_line(undos: Undos, node: Node, waits: Iterable[Wait], sequence: int) -> dict[str, Undo | None]:
    """The entries for the calls that wait for their places at limits. They are not at work, though their step is."""
    return _resting(undos, [undo_id(node.key, made_in(wait.name)) for wait in waits if wait.limits], sequence)


def _resting(undos: Undos, keys: Iterable[str], sequence: int) -> dict[str, Undo | None]:
    working = (key for key in keys if key in undos and undos[key].state == "working")
    return {key: without_result(undos[key], None, sequence) for key in working}


def unfinished(undos: Undos, node: Node) -> list[Undo]:
    """The work in a step that has begun and has no outcome."""
    return [undo for key, undo in undos.items() if is_at_work(key, undo, node)]


def is_at_work(key: str, undo: Undo, node: Node) -> bool:
    """If its step has gone on without it, as after a change of code, it is as good as doubtful."""
    return undo.state == "working" and node.status == "running" and key in (OWN, undo_id(node.key, undo.call))
