"""The stored format: the JSON in a store's entries and snapshots, and in exports.

An entry is a list of `Change`s, and a snapshot is one change that holds a whole `StoredRun`. They are made of the
structs in `records.py` and `patch.py`. Every field here is on somebody's disk: add fields, with defaults, but never
rename one or alter its meaning. A reader refuses a field or a transition that it does not know, since it would
otherwise go on from half of what happened.
"""

import dataclasses
import hashlib
import itertools
from typing import Annotated, Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from waypost.history import unknown_fields
from waypost.history.attachments import MARK, Source, revive
from waypost.history.checkpoint import WorkflowCheckpointMigration, WorkflowInterrupt, WorkflowRunStatus
from waypost.history.failure import WorkflowFailure
from waypost.history.hops import Backtrack, Hop, rename_hop, rename_paths
from waypost.history.patch import Edit, Patch
from waypost.history.records import Answer, Effect, Header, Mark, Node, Origin, Owner, Record, Shed, Signal, Wait
from waypost.history.tables import Kept, NewPath, Rule
from waypost.history.transitions import STEP_START
from waypost.history.undos import Ending, Entries, Undos
from waypost.history.usage import NO_USAGE, WorkflowBudget, WorkflowUsage
from waypost.history.values import JsonObject, JsonValue


class Change(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One transition and all that it alters.

    After its heading come the parts of a run that a change can alter, each folded in by one method of `Run`. A change
    sets only a few fields, and `transitions.py` lists which. The parts are not nested objects, because every step
    makes, stores and folds several changes.
    """

    type: str  # One of `transitions`.
    path: str | None = None
    sequence: int = field(default=0, name="seq")
    at_ms: int = field(default=0, name="at")
    detail: JsonObject | None = None  # For people and tools to read.

    # The step at `path` moves.
    node: Node | None = None  # A completed one leaves out its key, turn and times, which follow from the log.

    # State is written.
    space: str = ""  # Whose state: the run's, or that of the item at this path.
    state: dict[str, Patch | None] | None = None  # None means written, with the value that it already had.

    # A step that completes has an output.
    output: JsonValue = None
    shares: Literal["whole", "added", "last"] | None = None  # Instead: the output is this part of its key's value.

    # A step that starts fixes what it works on.
    view: bool = False  # From now on it sees the state as it is now.
    fix_items: str | None = None  # It maps over this key's list as it is now.
    item: tuple[str, int] | None = None  # It gets a private state, with this item of that map.

    # The step gets a record, or has consumed something.
    effect: Effect | None = None
    usage: WorkflowUsage | None = None
    consumed: str | None = None  # It takes the oldest signal of this name.
    mark: Mark | None = None

    # The step's waits open, or close with None. It keeps the others, which `node` then leaves out.
    waits: dict[str, Wait | None] | None = None

    # A workflow function starts over with no records, and with these keys of its view replaced.
    arguments: JsonObject | None = None

    # The graph gets entries in its tables of the same names. None removes an entry.
    nodes: dict[str, Node] | None = None
    edges: dict[str, bool | None] | None = None
    ready: tuple[str, ...] = ()
    laps: dict[str, int] | None = None

    # The run goes on from the visit at `path`, or into a cycle from the step there.
    hop: Hop | None = None

    # A restart forgets what steps saw, and what was approved.
    drop_views: tuple[str, ...] = ()
    drop_gates: tuple[str, ...] = ()  # These ask again.
    regates: tuple[str, ...] = ()
    backtrack: Backtrack | None = None

    # Questions open, or close with None.
    interrupts: dict[str, WorkflowInterrupt | None] | None = None
    answer: Answer | None = None
    budget: WorkflowBudget | None = None  # The one that the answer grants.

    # Work with an undo moves, all that of some steps becomes due, or the run begins to undo.
    undos: Entries | None = None
    disowned: tuple[str, ...] = ()
    ending: Ending | None = None

    # A signal arrives.
    signal: Signal | None = None

    # The run's status changes.
    status: WorkflowRunStatus | None = None
    due_at_ms: int | None = None
    failure: WorkflowFailure | None = None

    # The run changes hands.
    owner: Owner | None = None
    span: str | None = None
    released: bool = False
    takeovers: int | None = None
    backend: str | None = None

    # The run joins its thread.
    inherits: str | None = None  # The thread's previous run.
    inherited: JsonObject | None = None  # Its last state, which is stored here only without `inherits`.

    # The whole run is given, in place of what came before. `Replay` folds these.
    base: "Snapshot | None" = None
    document: Patch | None = None  # A checkpoint written from outside, against the one before it.


class Event(Struct, frozen=True, array_like=True, forbid_unknown_fields=True, gc=False):
    """A transition, as short as a trace needs it."""

    type: str
    path: str | None = None
    status: str | None = None
    error: str | None = None


def _rename_writers(writers: dict[str, str], new_path: NewPath) -> dict[str, str]:
    return {key: new for key, path in writers.items() if (new := new_path(path)) is not None}


def _rename_interrupt(interrupt: WorkflowInterrupt, new_path: NewPath) -> WorkflowInterrupt | None:
    path = new_path(interrupt.node_name)
    return None if path is None else dataclasses.replace(interrupt, node_name=path)


def _rename_answer(answer: Answer, new_path: NewPath) -> Answer | None:
    path = new_path(answer.path)
    return None if path is None else replace(answer, path=path)


class StoredRun(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A run without its state and outputs, which a `Snapshot` holds beside it.

    A field's `Rule` says what forks, retries, upgrades and checkpoints do with it. One without a rule is always kept.
    """

    header: Header
    sequence: Annotated[int, Rule(Kept.NEVER)] = -1
    status: Annotated[WorkflowRunStatus, Rule(Kept.NEVER)] = "running"
    updated_at_ms: int | None = None
    due_at_ms: Annotated[int | None, Rule(Kept.NEVER)] = None
    failure: Annotated[WorkflowFailure | None, Rule(Kept.NEVER)] = None
    stop_reason: Annotated[str | None, Rule(Kept.NEVER)] = None
    schema_version: Annotated[int, Rule(Kept.NEVER)] = 2
    migrations: Annotated[tuple[WorkflowCheckpointMigration, ...], Rule(public=True)] = ()

    # Who runs it.
    owner: Annotated[Owner | None, Rule(Kept.NEVER)] = None  # The latest one.
    owned: Annotated[bool, Rule(Kept.NEVER)] = False  # That owner has not let go.
    span: str | None = None  # That owner's trace, for the next to link to.
    takeovers: Annotated[int, Rule(Kept.NEVER)] = 0  # From dead owners, since the last progress.
    joined_thread: bool = False
    backend: Annotated[str | None, Rule(Kept.BY_RETRY)] = None  # Of the adapter that its steps have been sent to.

    # The steps. `writers` has, by space and key, the step that wrote it last, and `items` the list of a for_each.
    writers: Annotated[dict[str, dict[str, str]], Rule(Kept.IF_BEGUN, "path", _rename_writers, nested=True)] = {}
    nodes: Annotated[dict[str, Node], Rule(by="path")] = {}
    records: Annotated[dict[str, dict[str, Record]], Rule(Kept.BY_RETRY, "path", nested=True)] = {}
    generations: Annotated[dict[str, int], Rule(Kept.BY_RETRY, "path")] = {}  # How often each has continued as new.
    items: Annotated[dict[str, list[JsonValue]], Rule(Kept.IF_BEGUN, "path")] = {}
    laps: Annotated[dict[str, int], Rule(by="path")] = {}
    origins: Annotated[dict[str, Origin], Rule(Kept.BY_RETRY, "path")] = {}
    edges: Annotated[dict[str, bool], Rule(by="edge", public=True)] = {}
    ready: Annotated[dict[str, None], Rule(by="path", public=True)] = {}
    unedited: Annotated[dict[str, Edit], Rule(by="edge")] = {}  # See `Run.state_for_edge`.

    # Cycles. `visits` counts those of each step on one. A visit is open from its first arrival until its departure.
    visits: Annotated[dict[str, int], Rule(by="path")] = {}
    arrivals: Annotated[dict[str, tuple[str, ...]], Rule(by="path", rename=rename_paths)] = {}  # What led to each.
    departures: Annotated[dict[str, Hop], Rule(by="path", rename=rename_hop)] = {}
    rechecks: Annotated[dict[str, None], Rule(by="path")] = {}  # See `Backtrack`.

    # Questions and answers, by interrupt id. `gates` leads from a gate to its latest interrupt, and `regates` are the
    # steps whose inner gates are asked again, as one, once they have finished.
    interrupts: Annotated[dict[str, WorkflowInterrupt], Rule(Kept.NEVER, rename=_rename_interrupt, public=True)] = {}
    answers: Annotated[dict[str, Answer], Rule(rename=_rename_answer)] = {}
    gates: Annotated[dict[str, str], Rule(by="gate")] = {}
    regates: Annotated[dict[str, None], Rule(by="path")] = {}
    resume_values: Annotated[JsonObject, Rule(public=True)] = {}  # Its keys are of three kinds: see `Run.renamed`.

    # The work that has an undo, by step, and how the run will end once it has been undone.
    undos: Annotated[dict[str, Undos], Rule(Kept.BY_RETRY, "path", nested=True)] = {}
    ending: Annotated[Ending | None, Rule(Kept.NEVER)] = None

    # Signals that no step has taken yet, by name, and the keys of all that came.
    signals: Annotated[dict[str, list[Signal]], Rule(nested=True)] = {}
    signal_keys: Annotated[dict[str, None], Rule()] = {}

    # What it has consumed, and the budget that an answer has put in place of the workflow's.
    usage: Annotated[WorkflowUsage, Rule(Kept.BY_RETRY)] = NO_USAGE
    step_usage: Annotated[dict[str, WorkflowUsage], Rule(Kept.BY_RETRY, "path")] = {}
    budget: Annotated[WorkflowBudget | None, Rule(Kept.BY_RETRY)] = None
    budget_refusal: Annotated[Answer | None, Rule(Kept.BY_RETRY)] = None  # It outlasts the step that was asked.
    spenders: Annotated[dict[str, None], Rule()] = {}  # The names of the calls that the budget is checked before.

    # How it got here. Only a working run has shed anything, and its trace then lacks its beginning: see `shedding.py`.
    shed: Annotated[dict[str, Shed], Rule(Kept.NEVER, "path")] = {}
    trace: Annotated[list[Event], Rule(Kept.NEVER, public=True)] = []
    last: Annotated[Change | None, Rule(Kept.NEVER, public=True)] = None
    was: str | None = None  # The status that the last change left behind.
    given_id: Annotated[str | None, Rule(public=True)] = None  # The latest checkpoint's, if it came with its own.


class Snapshot(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A whole run, with each large value stored against an earlier one that it mostly repeats."""

    run: StoredRun
    outputs: dict[str, Patch | None] = {}  # Each against the last output that shared its state key.
    state: dict[str, Patch | None] = {}  # Likewise.
    private: dict[str, Patch | None] = {}  # Against the state, as are the views.
    views: list[tuple[list[str], Patch | None]] = []  # Each with the steps that share it.


class UnknownFormat(ValueError):
    """It is JSON, but holds something that this release does not know."""


def _holds_dataclass(change: Change) -> bool:
    usage = change.usage or (change.effect and change.effect.usage)
    return bool(usage or change.budget or change.interrupts or change.base)


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[Change]).decode


def derived_id(kind: str, run_id: str, of: str) -> str:
    """Stored logs rely on it, so it never changes."""
    digest = hashlib.blake2b(f"{run_id}\0{of}".encode(), digest_size=16)
    return f"{kind}_{digest.hexdigest()}"


def _usual_key(run_id: str, path: str) -> str:
    """The idempotency key that the scheduler gives most steps; see `Place.identity`. Stored logs rely on this too."""
    prefix, slash, step = path.rpartition("/")
    name, _, index = step.partition("[")
    return derived_id("wfs", run_id, f"{prefix}{slash}\0{name}\0{index[:-1] or None}")


def _first_attempt(run_id: str, start: Change) -> Node:
    return Node("running", 1, _usual_key(run_id, start.path or ""), start.sequence, start.at_ms)


def _without_usual_keys(run_id: str, base: Snapshot) -> Snapshot:
    nodes = {
        path: replace(node, key="") if node.key == _usual_key(run_id, path) else node
        for path, node in base.run.nodes.items()
    }
    return replace(base, run=replace(base.run, nodes=nodes))


def encode_changes(changes: list[Change], run_id: str = "") -> bytes:
    """What `decode_changes` can work out is left out.

    That is the sequence and time of a change that follows another at the same moment. Given the run's id, it is also
    the node of a step's first start, and the keys in a whole run: a key cannot be compressed, and would be a third of a
    small step's bytes.
    """
    stored = []
    following = None
    for change in changes:
        follows = (change.sequence, change.at_ms) == following
        following = change.sequence + 1, change.at_ms
        if change.inherits:
            change = replace(change, inherited=None)
        if run_id and change.base:
            change = replace(change, base=_without_usual_keys(run_id, change.base))
        elif change.type == STEP_START and run_id and change.node == _first_attempt(run_id, change):
            change = replace(change, node=None)
        stored.append(replace(change, sequence=0, at_ms=0) if follows else change)
    return _encode(stored)


def decode_changes(data: bytes, run_id: str = "", source: Source | None = None) -> list[Change]:
    """`source` is where their attachments are to be read from."""
    try:
        changes = _decode(data)
        if any(map(_holds_dataclass, changes)):
            unknown_fields.check_json(data)
    except msgspec.ValidationError as error:
        raise UnknownFormat(str(error)) from None
    if MARK in data:
        revive(changes, lambda digest: source)
    for before, change in itertools.pairwise(changes):
        if not change.sequence:
            change.sequence, change.at_ms = before.sequence + 1, before.at_ms
    for change in changes:
        if change.base:
            nodes = change.base.run.nodes
            nodes |= {
                path: replace(node, key=_usual_key(run_id, path)) for path, node in nodes.items() if node.key == ""
            }
        elif change.type == STEP_START and not (change.node or change.document):
            change.node = _first_attempt(run_id, change)
    return changes
