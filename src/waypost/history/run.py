"""A run is a log of changes. `Run.apply` folds one in; nothing else alters a stored run."""

from collections.abc import Mapping
from typing import Literal, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from waypost.history.checkpoint import (
    WorkflowCheckpointMigration,
    WorkflowInterrupt,
    WorkflowRunStatus,
    WorkflowTransition,
)
from waypost.history.outputs import Outputs
from waypost.history.patch import Patch, Splice, patched
from waypost.history.records import (
    PENDING,
    Answer,
    Effect,
    Header,
    Node,
    Owner,
    Record,
    Signal,
    WorkflowFailure,
    for_next_attempt,
)
from waypost.history.usage import NO_USAGE, WorkflowBudget, WorkflowUsage
from waypost.history.values import JsonObject, JsonValue

T = TypeVar("T")


class Change(Struct, omit_defaults=True, gc=False):
    """One transition and all that it alters. In a table of entries, None removes one."""

    type: str
    path: str | None = None
    sequence: int = field(default=0, name="seq")
    at_ms: int = field(default=0, name="at")
    detail: JsonObject | None = None

    # The step at `path`.
    node: Node | None = None  # A completed one leaves out its key, turn and times, which follow from the log.
    space: str = ""  # The state that it lives in: the run's, or that of the item at this path.
    state: dict[str, Patch | None] | None = None  # None: written, with the value that it had.
    output: JsonValue = None
    shares: Literal["whole", "added", "last"] | None = None  # The output is this part of its key's value.
    view: bool = False  # From now on it sees the state as it is now.
    fix_items: str | None = None  # It maps over this key's list as it is now.
    item: tuple[str, int] | None = None  # It gets a private state, with this item of that map.
    effect: Effect | None = None
    usage: WorkflowUsage | None = None
    consumed: str | None = None  # It takes the oldest signal of this name.

    # The graph.
    nodes: dict[str, Node] | None = None
    edges: dict[str, bool | None] | None = None
    ready: tuple[str, ...] = ()
    laps: dict[str, int] | None = None
    drop_views: tuple[str, ...] = ()
    drop_gates: tuple[str, ...] = ()  # These ask again.
    regates: tuple[str, ...] = ()
    interrupts: dict[str, WorkflowInterrupt | None] | None = None
    answer: Answer | None = None
    signal: Signal | None = None

    # The run.
    status: WorkflowRunStatus | None = None
    due_at_ms: int | None = None
    failure: WorkflowFailure | None = None
    owner: Owner | None = None
    span: str | None = None
    released: bool = False
    takeovers: int | None = None
    budget: WorkflowBudget | None = None
    backend: str | None = None
    inherits: str | None = None  # The thread's previous run.
    inherited: JsonObject | None = None  # Its last state, which is stored here only without `inherits`.

    # The whole, in place of what came before.
    base: "Snapshot | None" = None
    document: Patch | None = None  # A checkpoint written from outside, against the one before it.


class Event(Struct, frozen=True, array_like=True, gc=False):
    """A transition, as short as a trace needs it."""

    type: str
    path: str | None = None
    status: str | None = None
    error: str | None = None


class Run(Struct, omit_defaults=True):
    """The changes so far, folded. Tables are keyed by path, such as `review[2]/draft`."""

    header: Header
    sequence: int = -1
    status: WorkflowRunStatus = "running"
    updated_at_ms: int | None = None
    due_at_ms: int | None = None
    failure: WorkflowFailure | None = None
    stop_reason: str | None = None
    schema_version: int = 2
    migrations: tuple[WorkflowCheckpointMigration, ...] = ()

    owner: Owner | None = None  # The last one.
    owned: bool = False  # It has not let go.
    span: str | None = None  # The last owner's trace, for the next to link to.
    takeovers: int = 0  # Unclean ones since the last progress.
    joined_thread: bool = False
    backend: str | None = None  # Of the adapter that its steps have been sent to.

    state: JsonObject = {}
    private: dict[str, JsonObject] = {}
    views: dict[str, JsonObject] = {}
    writers: dict[str, dict[str, str]] = {}  # By space and key, the step that wrote it last.

    nodes: dict[str, Node] = {}
    completed: dict[str, JsonValue] = {}  # These three hold `outputs`, and are stored only as that.
    lines: dict[str, int] = {}
    longest: list[JsonValue] = []
    records: dict[str, dict[str, Record]] = {}
    items: dict[str, list[JsonValue]] = {}
    laps: dict[str, int] = {}
    edges: dict[str, bool] = {}
    ready: dict[str, None] = {}

    interrupts: dict[str, WorkflowInterrupt] = {}
    answers: dict[str, Answer] = {}
    gates: dict[str, str] = {}  # From `before:pay` to its latest interrupt.
    regates: dict[str, None] = {}  # Steps whose inner gates are asked again, as one, once they have finished.
    resume_values: JsonObject = {}
    signals: dict[str, list[Signal]] = {}
    signal_keys: dict[str, None] = {}

    usage: WorkflowUsage = NO_USAGE
    step_usage: dict[str, WorkflowUsage] = {}
    budget: WorkflowBudget | None = None  # Once raised, in place of the workflow's.

    trace: list[Event] = []
    last: Change | None = None
    was: str | None = None  # The status that the last change left behind.
    given_id: str | None = None  # Of the latest checkpoint, if it came from outside with an id of its own.
    log_bytes: int = 0  # What a load reads after the latest snapshot.
    lent: set[str] = set()  # Spaces whose dict a view shares, to be copied before the next write.

    @property
    def run_id(self) -> str:
        return self.header.run_id

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.completed, self.lines, self.longest)

    @property
    def transition(self) -> WorkflowTransition | None:
        if (change := self.last) is None:
            return None
        moved = change.node.status if change.node else change.status
        detail = change.detail or ({"decisions": change.edges} if change.edges and not change.node else {})
        return WorkflowTransition(change.type, change.at_ms, change.path, self.was, moved, detail)

    def space(self, name: str) -> JsonObject:
        return self.private[name] if name else self.state

    def space_of(self, path: str) -> str:
        """The innermost item with a private state that contains `path`."""
        while path := path[: path.rfind("]", 0, -1) + 1]:
            if path in self.private:
                break
        return path

    def lend(self, space: str) -> JsonObject:
        """The state as it is now. Later writes will not show in it."""
        self.lent.add(space)
        return self.space(space)

    def apply(self, change: Change) -> None:
        self.sequence = change.sequence
        self.updated_at_ms = change.at_ms
        self.last = change
        self.was = self.given_id = None
        moved: str | None = change.status
        failure = change.failure

        if change.state:
            self._write(change, change.state)
        if change.node is not None:
            moved, failure = change.node.status, change.node.failure
            self._move_step(change, change.path or "", change.node)
        if change.edges:
            _update(self.edges, change.edges)
        for path in change.ready:
            self.ready[path] = None
        if change.effect or change.usage:
            self._record(change, change.path or "")
        if change.nodes:
            self.nodes.update(change.nodes)
        if change.laps:
            self.laps.update(change.laps)
        if change.drop_views or change.drop_gates or change.regates:
            self.forget(change)
        if change.interrupts:
            self._ask_or_answer(change, change.interrupts)
        if change.signal:
            self._keep(change.signal)
        if change.inherited is not None:
            self.state = {**change.inherited, **self.state}
            self.joined_thread = True
        if change.backend:
            self.backend = change.backend
        if change.status or change.owner or change.released:
            self._move_run(change)
        self.trace.append(Event(change.type, change.path, moved, failure.message if failure else None))

    def forget(self, change: Change) -> None:
        """Drop what steps saw, and what was approved, before a restart that changes what they rest on."""
        for path in change.drop_views:
            self.views.pop(path, None)
        for gate in change.drop_gates:
            self.gates.pop(gate, None)
        self.regates |= dict.fromkeys(change.regates)

    def _write(self, change: Change, patches: dict[str, Patch | None]) -> None:
        space = change.space
        state = self.space(space)
        if space in self.lent:
            self.lent.remove(space)
            state = state.copy()
            if space:
                self.private[space] = state
            else:
                self.state = state
        for key, patch in patches.items():
            state[key] = patched(state.get(key), patch)
        if change.node is not None:
            self.writers.setdefault(space, {}).update(dict.fromkeys(patches, change.path or ""))
        elif change.answer and change.answer.path in self.views:
            path = change.answer.path
            self.views[path] = self.views[path] | {key: state[key] for key in patches}

    def _move_step(self, change: Change, path: str, node: Node) -> None:
        before = self.nodes.get(path, PENDING)
        self.was, self.nodes[path] = before.status, node
        if node.status == "running":
            self.ready.pop(path, None)
            if change.view:
                self.views[path] = self.lend(change.space)
            if change.fix_items:
                self.items[path] = self.space(change.space)[change.fix_items]
            if change.item:
                item = self.items[change.item[0]][change.item[1]]
                self.private[path] = {**self.space(change.space), "item": item}
            if self.was == "pending" and (records := self.records.get(path)):
                self.records[path] = for_next_attempt(records)
            return
        self.takeovers = 0
        if node.status == "completed":
            began, ended = before.started_at_ms, change.at_ms
            self.nodes[path] = replace(
                node, key=before.key, turn=change.sequence, started_at_ms=began, finished_at_ms=ended
            )
            if change.shares:
                self._share_output(change, path, node.output_key or "")
            else:
                self.completed[path] = change.output
            self.records.pop(path, None)
            if self.views.pop(path, None) is None:  # Only a leaf has a view.
                for table in (self.items, self.private, self.writers):
                    table.pop(path, None)
        else:
            self.ready.pop(path, None)

    def _share_output(self, change: Change, path: str, key: str) -> None:
        value = self.space(change.space)[key]
        if change.shares == "whole":
            self.outputs.add(path, value, change.space + key)
        elif change.shares == "last":
            self.completed[path] = value[-1]
        else:
            patch = (change.state or {})[key]
            assert isinstance(patch, Splice)
            self.completed[path] = patch.added

    def _record(self, change: Change, path: str) -> None:
        usage = change.usage
        if effect := change.effect:
            self.records.setdefault(path, {})[effect.name] = effect.record
            self.takeovers = 0
            usage = effect.usage
        if change.consumed:
            del self.signals[change.consumed][0]
        if usage:
            self.usage += usage
            self.step_usage[path] = self.step_usage.get(path, NO_USAGE) + usage

    def _ask_or_answer(self, change: Change, interrupts: dict[str, WorkflowInterrupt | None]) -> None:
        if answer := change.answer:
            self.answers[answer.interrupt_id] = answer
            self.budget = change.budget or self.budget
            kind = self.interrupts[answer.interrupt_id].kind
            if kind == "crashes":
                self.takeovers = 0
            if answer.approved:
                self.resume_values[answer.interrupt_id] = self.resume_values[answer.path] = answer.value
                if kind == "suspension":
                    self.resume_values[f"step:{answer.path}"] = answer.value
        _update(self.interrupts, interrupts)
        for interrupt in interrupts.values():
            if interrupt and interrupt.kind == "gate":
                self.gates[f"{interrupt.phase}:{interrupt.node_name}"] = interrupt.interrupt_id

    def _keep(self, signal: Signal) -> None:
        self.signals.setdefault(signal.name, []).append(signal)
        if signal.key is not None:
            self.signal_keys[signal.key] = None

    def _move_run(self, change: Change) -> None:
        if change.owner:
            self.owner, self.owned, self.span = change.owner, True, change.span
        if change.takeovers is not None:
            self.takeovers = change.takeovers
        if change.released:
            self.owned = False
        if change.status:
            self.was, self.status = self.status, change.status
            self.due_at_ms, self.failure = change.due_at_ms, change.failure
            self.stop_reason = (change.detail or {}).get("stop_reason")


def _update(table: dict[str, T], entries: Mapping[str, T | None]) -> None:
    for key, entry in entries.items():
        if entry is None:
            table.pop(key, None)
        else:
            table[key] = entry


class Snapshot(Struct, omit_defaults=True):
    """A whole run, with each large value stored against an earlier one that it mostly repeats."""

    run: Run
    outputs: dict[str, Patch | None] = {}  # Each against the last output that shared its state key.
    state: dict[str, Patch | None] = {}  # Likewise.
    private: dict[str, Patch | None] = {}  # Against the state, as are the views.
    views: list[tuple[list[str], Patch | None]] = []
