"""How each step spent its time, read from the log: at work, waiting, backing off, or with no process to run it."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from waypost.history import transitions
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change
from waypost.history.records import Node
from waypost.history.run import Run
from waypost.inspection.standing import is_backoff_of_call, object_of

SpanKind: TypeAlias = Literal["work", "wait", "backoff", "outage", "holds"]

DIED = "Its process died in this time"
_ENDS_OF_WORK = {"pending": "failed", "suspended": "paused", "running": "paused"}  # By the status that follows.
_MOST_NAMED = 4  # Of the things that a step waits for at once.
_FROM_OUTSIDE = (transitions.RESUME, transitions.SIGNAL, transitions.RECOVERED)


class Span(Struct, omit_defaults=True, gc=False):
    """A stretch of one step's time. Work has a `status`, for how it ended. At a gate, `attempt` is 0."""

    path: str
    kind: SpanKind
    label: str
    attempt: int
    sequence: int
    start_ms: int
    end_ms: int | None = None
    status: str | None = None
    failure: WorkflowFailure | None = None


class Spans:
    """It is shown each change in turn. `all` has the spans in the order that they began."""

    def __init__(self) -> None:
        self.all: list[Span] = []
        self.alive_ms = 0  # The last sign of the process that runs it. When that died, nobody knows.
        self._open: dict[str, Span] = {}  # By path.
        self._gates: dict[str, Span] = {}  # By interrupt.
        self._seen: dict[str, tuple[str, int]] = {}

    def note(self, change: Change, run: Run) -> None:
        if change.base or change.document:  # It tells only where each step stands.
            if run.header.forked_from_run_id and change.sequence == 0:
                self._seen = {path: (node.status, node.attempt) for path, node in run.nodes.items()}
            self._move_all({path: node for path, node in run.nodes.items() if node.attempt}, change)
        if change.type in (transitions.RECOVERED, transitions.CLAIMED):
            self._note_takeover(change)
        if change.node:
            self._move(change.path or "", run.nodes[change.path or ""], change)
        if change.nodes:
            self._move_all(change.nodes, change)
        if change.interrupts or change.base or change.document:
            self._note_gates(change, run)
        if change.type not in _FROM_OUTSIDE:
            self.alive_ms = change.at_ms

    def _note_takeover(self, change: Change) -> None:
        for path, span in list(self._open.items()):
            if span.kind == "work":
                self.all.append(cut_by_takeover(span, self.alive_ms, change))
                self._begin(path, "work", f"Attempt {span.attempt}, begun again", span.attempt, change)

    def _move_all(self, nodes: Mapping[str, Node], change: Change) -> None:
        for path, node in nodes.items():
            if self._seen.get(path) != (node.status, node.attempt):
                self._move(path, node, change)

    def _move(self, path: str, node: Node, change: Change) -> None:
        earlier = self._seen.get(path)
        self._seen[path] = node.status, node.attempt
        span = self._open.pop(path, None)
        if span:
            span.end_ms = change.at_ms
        elif not earlier and node.attempt and node.status not in ("running", "suspended"):  # Its start is not logged.
            span = self._span(path, "work", f"Attempt {node.attempt}", node.attempt, change)
            span.start_ms, span.end_ms = node.started_at_ms or change.at_ms, node.finished_at_ms or change.at_ms
        if span and span.kind == "work":
            span.status, span.failure = _ENDS_OF_WORK.get(node.status, node.status), node.failure

        if node.status == "running":
            continued = ", continued" if earlier and earlier[1] == node.attempt else ""
            continued = ", started over" if change.type == transitions.CONTINUED else continued
            self._begin(path, "work", f"Attempt {node.attempt}{continued}", node.attempt, change)
        elif node.status == "suspended":
            objects = " or ".join(dict.fromkeys(map(object_of, node.waits[:_MOST_NAMED]))) or "what is inside it"
            is_backoff = node.waits and all(map(is_backoff_of_call, node.waits))
            self._begin(path, "backoff" if is_backoff else "wait", f"Waiting for {objects}", node.attempt, change)
        elif node.status == "pending" and node.due_at_ms:
            self._begin(path, "backoff", f"Backoff before attempt {node.attempt + 1}", node.attempt, change)

    def _note_gates(self, change: Change, run: Run) -> None:
        for key in change.interrupts or [*self._gates, *run.interrupts]:
            interrupt = run.interrupts.get(key)
            if interrupt and interrupt.kind in ("gate", "visits") and key not in self._gates:
                self._gates[key] = self._span(interrupt.node_name, "wait", "Waiting for approval", 0, change)
            elif not interrupt and key in self._gates:
                self._gates.pop(key).end_ms = change.at_ms

    def _begin(self, path: str, kind: SpanKind, label: str, attempt: int, change: Change) -> None:
        self._open[path] = self._span(path, kind, label, attempt, change)

    def _span(self, path: str, kind: SpanKind, label: str, attempt: int, change: Change) -> Span:
        status = "running" if kind == "work" else None
        self.all.append(span := Span(path, kind, label, attempt, change.sequence, change.at_ms, None, status))
        return span


def cut_by_takeover(work: Span, alive_ms: int, takeover: Change) -> Span:
    label = DIED if takeover.type == transitions.RECOVERED else "Handed back to the queue"
    return outage_after(work, alive_ms, takeover.at_ms, label)


def with_outage(spans: list[Span], alive_ms: int) -> list[Span]:
    """For a run that no process has: whatever was at work has stopped, though the log does not say so yet."""
    told = []
    for span in spans:
        is_cut = span.kind == "work" and span.end_ms is None
        told += [cut := replace(span), outage_after(cut, alive_ms, None, DIED)] if is_cut else [span]
    return told


def outage_after(work: Span, alive_ms: int, end_ms: int | None, label: str) -> Span:
    """End `work` at the last sign of life, and return the time without a process that followed."""
    work.end_ms, work.status = max(alive_ms, work.start_ms), "interrupted"
    return Span(work.path, "outage", label, work.attempt, work.sequence, work.end_ms, end_ms)
