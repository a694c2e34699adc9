"""A run's log, read for what a folded run forgets: each attempt, each effect, and what the last change did."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from waypost.errors import WorkflowRunNotFoundError
from waypost.history.checkpoint import WorkflowNodeStatus
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change
from waypost.history.paths import is_indexed, parent, split_index
from waypost.history.records import Effect, Node, Record
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.values import JsonObject, JsonValue
from waypost.inspection.changes import Difference, differences
from waypost.stores.log import Log


class Moment(Struct, omit_defaults=True, gc=False):
    """One checkpoint, as short as a list needs it. `keys` are the state keys that it wrote."""

    sequence: int
    type: str
    at_ms: int
    path: str | None = None
    status: str | None = None
    keys: tuple[str, ...] = ()


class Span(Struct, omit_defaults=True, gc=False):
    """A stretch of work, with how it ended, or of waiting, which is `suspended`. At a gate, `attempt` is 0."""

    path: str
    attempt: int
    status: WorkflowNodeStatus
    sequence: int
    start_ms: int
    end_ms: int | None = None
    failure: WorkflowFailure | None = None


class Recorded(Struct, gc=False):
    """An effect. `at_ms` is None if it came with the run, as it does in a retry."""

    effect: Effect
    attempt: int
    at_ms: int | None


class Story:
    """A run up to the checkpoint `at`, by default its latest. The log must be a whole one."""

    def __init__(self, log: Log, at: int | None = None) -> None:
        self.moments: list[Moment] = []
        self.spans: list[Span] = []
        self.effects: dict[str, list[Recorded]] = {}
        self.inputs: dict[str, JsonValue] = {}
        self._open: dict[str, Span] = {}  # By path.
        self._gates: dict[str, Span] = {}  # By interrupt.
        self._seen: dict[str, tuple[str, int]] = {}
        self._records: dict[tuple[str, str], Record] = {}
        with log.reading():
            run = self._read(log, log.head if at is None else at)
        if run is None:
            raise WorkflowRunNotFoundError(f"Run {log.run_id} has no checkpoint {at}. Its latest is {log.head}.")
        self.run = run

    def changed(self) -> list[Difference]:
        """What the last checkpoint did to the state in `space`: the run's, or an item's own."""
        return differences(self._before, self.run.private.get(self.space, {}) if self.space else self.run.state)

    def _read(self, log: Log, at: int) -> Run | None:
        replay, run = Replay(inherited=log.inherited()), None
        for _, changes in log.changes():
            for change in changes:
                if change.sequence == at:
                    self.space = change.space if change.state and run and change.space in run.private else ""
                    self._before: JsonObject = dict(run.space(self.space)) if run else {}
                replay.apply(change)
                run = replay.run()
                self._note(change, run)
                if change.sequence >= at:
                    return run if change.sequence == at else None
        return None

    def _note(self, change: Change, run: Run) -> None:
        path, node = change.path or "", change.node
        status: str | None = node.status if node else change.status
        if change.base or change.document:
            status = run.nodes[path].status if path in run.nodes else run.status
            self._note_whole(change, run)
        if node:
            self._move(path, node, change)
            if node.status == "running" and (change.view or path not in self.inputs):
                told = change.detail or {}
                self.inputs[path] = told["input"] if "input" in told else _input_of(run, path)
        if change.nodes:
            self._move_all(change.nodes, change)
        if change.interrupts or change.base or change.document:
            self._note_gates(change, run)
        if change.effect and not change.answer:
            self._note_effect(path, Recorded(change.effect, run.nodes[path].attempt, change.at_ms))
        keys = tuple(change.state) if change.state else ()
        self.moments.append(Moment(change.sequence, change.type, change.at_ms, change.path, status, keys))

    def _note_effect(self, path: str, recorded: Recorded) -> None:
        """A record is stored again when it is settled whether a retry keeps it. That is no second call."""
        key, record = (path, recorded.effect.name), recorded.effect.record
        if self._records.get(key) != replace(record, per_attempt=not record.per_attempt):
            self.effects.setdefault(path, []).append(recorded)
        self._records[key] = record

    def _note_whole(self, change: Change, run: Run) -> None:
        """A first, imported or upgraded checkpoint tells only where each step stands."""
        if not self.moments and run.header.forked_from_run_id and change.sequence == 0:
            self._seen = {path: (node.status, node.attempt) for path, node in run.nodes.items()}
        self._move_all({path: node for path, node in run.nodes.items() if node.attempt}, change)
        for path, records in run.records.items():
            known = self.effects.setdefault(path, [])
            names = {each.effect.name for each in known}
            known += [Recorded(Effect(name, each), 0, None) for name, each in records.items() if name not in names]

    def _move_all(self, nodes: Mapping[str, Node], change: Change) -> None:
        for path, node in nodes.items():
            if self._seen.get(path) != (node.status, node.attempt):
                self._move(path, node, change)

    def _move(self, path: str, node: Node, change: Change) -> None:
        goes_on, unseen = node.status in ("running", "suspended"), path not in self._seen
        self._seen[path] = node.status, node.attempt
        span = self._open.pop(path, None)
        if span:
            span.end_ms = change.at_ms
        elif unseen and node.attempt and not goes_on:  # Its start is not in the log.
            start_ms, end_ms = node.started_at_ms or change.at_ms, node.finished_at_ms or change.at_ms
            self.spans.append(span := Span(path, node.attempt, "running", change.sequence, start_ms, end_ms))
        if goes_on:
            self.spans.append(Span(path, node.attempt, node.status, change.sequence, change.at_ms))
            self._open[path] = self.spans[-1]
        elif span and span.status == "running":
            span.status, span.failure = "failed" if node.status == "pending" else node.status, node.failure

    def _note_gates(self, change: Change, run: Run) -> None:
        for key in change.interrupts or [*self._gates, *run.interrupts]:
            interrupt = run.interrupts.get(key)
            if interrupt and interrupt.kind == "gate" and key not in self._gates:
                self._gates[key] = Span(interrupt.node_name, 0, "suspended", change.sequence, change.at_ms)
                self.spans.append(self._gates[key])
            elif not interrupt and key in self._gates:
                self._gates.pop(key).end_ms = change.at_ms


def _input_of(run: Run, path: str) -> JsonValue:
    """For a step without a template of its own: its list or item, else the input of what contains it."""
    if path in run.items:
        return run.items[path]
    while path:
        if path in run.nodes and run.nodes[path].input is not None:
            return run.nodes[path].input
        if is_indexed(path) and parent(path) in run.items:
            holder, index = split_index(path)
            return run.items[holder][index]
        path = parent(path)
    return run.header.prompt
