"""Two runs side by side, such as a fork and its source."""

from msgspec import Struct

from waypost.history.checkpoint import WorkflowRunStatus
from waypost.history.patch import Edit, Keep, Pieces, Put, Splice
from waypost.history.records import PENDING
from waypost.history.run import Run
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonObject, JsonValue, same
from waypost.inspection.changes import Difference, MarkedDifference, differences, marked
from waypost.stores.log import Log

_MOST_KEPT = 500  # Items, keys or characters. Keeping each form of a value that grows would take quadratic memory.


class Side(Struct):
    run_id: str
    workflow_name: str
    status: WorkflowRunStatus
    sequence: int
    forked_from_run_id: str | None
    usage: WorkflowUsage


class StepPair(Struct):
    """A step's status in each run, and where its `output`, its `error` and what it `wrote` differ."""

    path: str
    left: str
    right: str
    differences: list[MarkedDifference]


class Comparison(Struct):
    """In a difference, `before` is the left run's value and `after` the right's. `steps` are those that differ."""

    left: Side
    right: Side
    state: list[MarkedDifference]
    steps: list[StepPair]
    steps_alike: int


def compare(left_log: Log, right_log: Log) -> Comparison:
    """Both logs must be whole ones."""
    (left, left_writes), (right, right_writes) = _with_writes(left_log), _with_writes(right_log)
    paths, unlike = left.nodes | right.nodes, []
    for path in paths:
        before, after = _outcome(left, path), _outcome(right, path)
        if path in left_writes and path in right_writes:  # Not so for a step that a fork took over finished.
            before["wrote"], after["wrote"] = left_writes[path], right_writes[path]
        statuses = left.nodes.get(path, PENDING).status, right.nodes.get(path, PENDING).status
        found = [] if same(before, after) else _of_substance(before, after)
        if found or statuses[0] != statuses[1]:
            unlike.append(StepPair(path, *statuses, marked(found)))
    state = marked(_of_substance(left.state, right.state))
    return Comparison(_side(left), _side(right), state, unlike, len(paths) - len(unlike))


def _of_substance(before: JsonValue, after: JsonValue) -> list[Difference]:
    """Parallel steps add their keys in whatever order they finish, which tells nothing."""
    return [each for each in differences(before, after) if each.kind != "reordered"]


def _with_writes(log: Log) -> tuple[Run, dict[str, JsonObject]]:
    """The run, and what each step that completed in it wrote beside its output."""
    writes: dict[str, JsonObject] = {}
    for _, change, replay in log.steps():
        if change.node and change.node.status == "completed":
            written = writes[change.path or ""] = {}
            for key, patch in (change.state or {}).items():
                value = replay.run().space(change.space)[key]
                if key == change.node.output_key or value is change.output is not None:
                    continue
                if isinstance(patch, Put | None) or len(value) <= _MOST_KEPT:
                    written[key] = value
                else:
                    written[key] = _new_part(patch, value)
    with log.reading():
        return replay.run(), writes


def _new_part(patch: Splice | Edit | Pieces, value: JsonValue) -> JsonValue:
    if isinstance(patch, Splice):
        return patch.added
    if isinstance(patch, Edit):
        return {key: value[key] for key in patch.members}
    parts, at = [], 0
    for piece in patch.pieces:
        length = (
            piece.stop - piece.start if isinstance(piece, Keep) else len(piece.value) if isinstance(piece, Put) else 1
        )
        if not isinstance(piece, Keep):
            parts.append(value[at : at + length])
        at += length
    return "".join(parts) if isinstance(value, str) else [item for part in parts for item in part]


def _side(run: Run) -> Side:
    header = run.header
    return Side(run.run_id, header.workflow_name, run.status, run.sequence, header.forked_from_run_id, run.usage)


def _outcome(run: Run, path: str) -> JsonObject:
    node = run.nodes.get(path, PENDING)
    if node.failure:
        return {"error": node.failure.message}
    return {"output": run.outputs.get(path)} if node.status == "completed" else {}
