"""Numbering changes and applying them, and the ids that derive from a run."""

from msgspec.structs import replace

from waypost.history import transitions
from waypost.history.checkpoint import WorkflowInterrupt, WorkflowInterruptPhase
from waypost.history.format import Change, derived_id
from waypost.history.records import Node
from waypost.history.run import Run
from waypost.history.values import JsonObject, JsonValue


class Ledger:
    """A run, and the changes made to it that are not yet committed."""

    __slots__ = ("changes", "now_ms", "run")

    def __init__(self, run: Run, now_ms: int = 0) -> None:
        self.run = run
        self.now_ms = now_ms
        self.changes: list[Change] = []

    def add(self, change: Change) -> None:
        change.sequence = self.run.sequence + 1
        change.at_ms = self.now_ms
        self.run.apply(change)
        self.changes.append(change)

    def suspend(self, nodes: dict[str, Node], due_at_ms: int | None) -> None:
        """If opening an interrupt was the last thing to do, that very change suspends the run."""
        asked = self.changes[-1] if self.changes and self.changes[-1].type == transitions.INTERRUPT else None
        rest = Change(
            transitions.SUSPENDED, nodes=nodes or None, status="suspended", due_at_ms=due_at_ms, released=True
        )
        if asked is None:
            self.add(rest)
            return
        asked.nodes, asked.status, asked.due_at_ms, asked.released = rest.nodes, rest.status, due_at_ms, True
        self.run.trace.pop()
        self.run.apply(replace(rest, type=asked.type, path=asked.path, sequence=asked.sequence, at_ms=asked.at_ms))
        self.run.last = asked

    def note_backend(self, backend: str) -> None:
        """It is no transition of its own, and goes with the one that was made last."""
        self.changes[-1].backend = self.run.backend = backend

    def take(self) -> list[Change]:
        changes, self.changes = self.changes, []
        return changes

    def mint(self, kind: str, of: str) -> str:
        """An id that no other run has. It is derived, so that the scheduler needs no source of chance."""
        return derived_id(kind, self.run.header.run_id, of)

    def interrupt(
        self,
        path: str,
        reason: str | None,
        payload: JsonValue,
        metadata: JsonObject,
        timeout_ms: int | None = None,
        phase: WorkflowInterruptPhase = "before",
    ) -> WorkflowInterrupt:
        """A new interrupt, for the next change to open."""
        if timeout_ms is not None:
            metadata = {**metadata, "deadline_ms": self.now_ms + timeout_ms}
        interrupt_id = self.mint("wfi", f"{self.run.sequence}\0{metadata.get('record')}")
        return WorkflowInterrupt(interrupt_id, path, reason, payload, self.now_ms, phase, metadata)
