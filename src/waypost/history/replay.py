"""Folding a log, in which Waypost's own changes and whole checkpoints from outside can alternate."""

from waypost.history import transitions
from waypost.history.checkpoint import (
    WorkflowCheckpoint,
    stored_checkpoint,
    stored_payload,
)
from waypost.history.format import Change, UnknownFormat
from waypost.history.patch import Put, diff, patched
from waypost.history.run import Run
from waypost.history.snapshot import from_checkpoint, restore, take_snapshot, to_checkpoint
from waypost.history.values import JsonObject


class Replay:
    """Holds a run in the form that its latest change came in, and converts only when asked."""

    def __init__(self, run: Run | None = None, inherited: JsonObject | None = None) -> None:
        self._run = run
        self._document: JsonObject | None = None
        self._inherited = inherited
        self.sequence = run.sequence if run else -1

    def apply(self, change: Change) -> None:
        if change.inherits and change.inherited is None:
            if self._inherited is None:
                raise LookupError(f"the state of run {change.inherits}, which it continues, is missing")
            change.inherited = self._inherited
        if change.document:
            if self._run and self._run.shed:
                raise LookupError("a checkpoint was added to it while it was being read")
            before = None if isinstance(change.document, Put) else self.document()
            self._run, self._document = None, patched(before, change.document)
        elif change.base and change.base.run.sequence == change.sequence:
            self._run, self._document = restore(change.base, change.inherited), None
        elif change.type not in transitions.FIELDS:  # The two above are whole, and may bear a name from outside.
            raise UnknownFormat(f"the transition {change.type!r} is unknown")
        else:
            run = restore(change.base) if change.base else self._run or self.run()
            run.apply(change)
            self._run, self._document = run, None
        self.sequence = change.sequence

    def run(self) -> Run:
        if self._run is None:
            self._run = from_checkpoint(self.checkpoint())
        return self._run

    def checkpoint(self) -> WorkflowCheckpoint:
        if self._document is not None:
            return stored_checkpoint(self._document)
        if self._run is None:
            raise LookupError("its first record is missing")
        return to_checkpoint(self._run)

    def document(self) -> JsonObject:
        return self._document or stored_payload(self.checkpoint())

    def whole(self) -> Change:
        """One change that stands for all so far."""
        if self._document is not None:
            return Replay().change_to(self._document)
        run = self.run()
        last = run.last or Change(transitions.CHECKPOINT)
        return Change(last.type, last.path, run.sequence, last.at_ms, base=take_snapshot(run))

    def change_to(self, document: JsonObject) -> Change:
        """The change that makes `document`, a serialized checkpoint, the next in this log."""
        transition = document["transition"] or {}
        return Change(
            transition.get("type", transitions.CHECKPOINT),
            transition.get("node_name"),
            document["sequence"],
            transition.get("at_ms") or document["updated_at_ms"] or 0,
            document=(diff(self.document(), document) if self.sequence >= 0 else None) or Put(document),
        )
