"""All the checkpoints of a run. Each is as large as the run, so its large fields are made only when they are read."""

import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Any

from waypost.history.checkpoint import WorkflowCheckpoint
from waypost.history.format import Change
from waypost.history.records import Header
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.snapshot import copy_interrupt, latest_id
from waypost.history.tables import clone
from waypost.history.values import copy

_FIELDS = tuple(field.name for field in dataclasses.fields(WorkflowCheckpoint))
_IN_HEADER = tuple(name for name in _FIELDS if name in Header.__struct_fields__ and name != "metadata")
_MILESTONES = 32
_SHORTEST_STRIDE = 100

# These cost only their own size. Reading any other field makes the whole checkpoint.
_MADE_ALONE: dict[str, Callable[[Run], object]] = {
    "state": lambda run: copy(run.state),
    "pending_interrupt": lambda run: next(map(copy_interrupt, run.interrupts.values()), None),
}


class _Tape:
    """One replay that moves to whichever checkpoint is read. To go back, it starts again from a milestone."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self._replay, self._done = Replay(), 0
        self._milestones: dict[int, Run] = {}  # By the number of changes in them.
        self._lock = threading.Lock()

    def read(self, count: int, name: str) -> dict[str, Any]:
        """The field `name` after so many changes, and any others that were made with it."""
        with self._lock:
            replay = self._wind_to(count)
            if name in _MADE_ALONE and not self.changes[count - 1].document:
                return {name: _MADE_ALONE[name](replay.run())}
            whole = replay.checkpoint()
            return {each: getattr(whole, each) for each in _FIELDS}

    def _wind_to(self, count: int) -> Replay:
        start = max((each for each in self._milestones if each <= count), default=0)
        if not start <= self._done <= count:
            self._replay, self._done = Replay(clone(self._milestones[start]) if start else None), start
        stride = max(_SHORTEST_STRIDE, len(self.changes) // _MILESTONES)
        for change in self.changes[self._done : count]:
            self._replay.apply(change)
            self._done += 1
            if self._done % stride == 0 and self._done not in self._milestones and not change.document:
                self._milestones[self._done] = clone(self._replay.run())
        return self._replay


class _Checkpoint(WorkflowCheckpoint):
    """It equals the plain checkpoint, and a copy of it is one."""

    __slots__ = ("_count", "_tape")
    __qualname__ = WorkflowCheckpoint.__qualname__
    _count: int
    _tape: _Tape

    def __getattr__(self, name: str) -> Any:
        """Python calls it only for a slot that is still empty."""
        if name in _FIELDS:
            for each, value in self._tape.read(self._count, name).items():
                try:
                    object.__getattribute__(self, each)  # The caller may have changed that one.
                except AttributeError:
                    setattr(self, each, value)
        return object.__getattribute__(self, name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, WorkflowCheckpoint):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in _FIELDS)

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkflowCheckpoint, tuple(getattr(self, name) for name in _FIELDS)


def checkpoints(steps: Iterable[tuple[Change, Replay]]) -> list[WorkflowCheckpoint]:
    """`steps` are all of a log's changes, each with the replay after it."""
    tape, found = _Tape(), list[WorkflowCheckpoint]()
    for change, replay in steps:
        tape.changes.append(change)
        checkpoint = _Checkpoint.__new__(_Checkpoint)
        checkpoint._tape, checkpoint._count = tape, len(tape.changes)
        for name, value in _heading(change, replay).items():
            setattr(checkpoint, name, value)
        found.append(checkpoint)
    return found


def _heading(change: Change, replay: Replay) -> dict[str, Any]:
    if change.document:
        document = replay.document()
        return {name: document[name] for name in ("checkpoint_id", "sequence", "status", "updated_at_ms", *_IN_HEADER)}
    run = replay.run()
    if transition := run.transition:
        transition.detail = copy(transition.detail)
    return {name: getattr(run.header, name) for name in _IN_HEADER} | {
        "checkpoint_id": latest_id(run),
        "sequence": run.sequence,
        "schema_version": run.schema_version,
        "status": run.status,
        "updated_at_ms": run.updated_at_ms,
        "transition": transition,
    }
