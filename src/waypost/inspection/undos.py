"""The work of a run that has an undo, and how each piece stands."""

from typing import Literal, TypeAlias

from msgspec import Struct

from waypost.history.checkpoint import FINISHED
from waypost.history.paths import record_label, undo_path
from waypost.history.records import PENDING
from waypost.history.run import Run
from waypost.history.undos import Undo, each_undo
from waypost.inspection.call_tree import heading_of
from waypost.inspection.story import Story

UndoStanding: TypeAlias = Literal[
    "can be undone",  # It will be if the run fails or is cancelled.
    "finishes first",
    "to be undone",
    "being undone",
    "in doubt",
    "undo failed",
    "undone",
    "left as it is",  # A person refused the undo, or stopped the run without it.
]


class UndoRow(Struct, omit_defaults=True, gc=False):
    """The step at `path`, or its `call`. The undo runs like a step, and once it has begun or asked, at `undo_path`."""

    path: str
    what: str
    standing: UndoStanding
    call: int | None = None
    undo_path: str | None = None


def undo_rows(story: Story) -> list[UndoRow]:
    """The newest work first, as it is undone. What a completed run keeps, and what a fork inherited, is left out."""
    run, rows = story.run, []
    began = {(path, call.began): call for path in run.undos for call in story.calls.by_step.get(path, ())}
    for path, _, undo in sorted(each_undo(run.undos), key=lambda each: -(each[2].ended or run.sequence)):
        own_path = undo_path(path, undo.began if undo.call else None)
        if standing := _standing(run, undo, own_path):
            call = (began.get((path, undo.began)) or story.calls.find(path, undo.call)) if undo.call else None
            what = heading_of(call) if call else record_label(undo.call) if undo.call else path
            has_begun = own_path in run.nodes or undo.question is not None
            rows.append(UndoRow(path, what, standing, call.index if call else None, own_path if has_begun else None))
    return rows


def _standing(run: Run, undo: Undo, own_path: str) -> UndoStanding | None:
    node = run.nodes.get(own_path, PENDING)
    if not undo.is_open:
        return None if undo.state == "inherited" else "undone" if undo.state == "undone" else "left as it is"
    if run.status in FINISHED:
        return None if run.status == "completed" else "left as it is"
    if node.attempt:
        return "undo failed" if node.status == "failed" else "being undone"
    if not (undo.due or (run.ending and (run.ending.status != "completed" or undo.state != "owed"))):
        return "can be undone"
    return "finishes first" if undo.state == "working" else "in doubt" if undo.state == "doubtful" else "to be undone"
