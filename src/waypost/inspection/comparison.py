"""Two runs side by side, such as a fork and its source."""

import contextlib
from collections.abc import Sequence

from msgspec import Struct

from waypost.errors import WorkflowRunNotFoundError, WorkflowStoreError
from waypost.history.checkpoint import WorkflowRunStatus
from waypost.history.patch import Edit, Keep, Pieces, Put, Splice
from waypost.history.records import PENDING, Node
from waypost.history.run import Run
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonObject, JsonValue, same
from waypost.inspection.changes import Difference, MarkedDifference, differences, marked
from waypost.stores.log import Log
from waypost.stores.runs import SqlJournal

_MOST_KEPT = 500  # Items, keys or characters. Keeping each form of a value that grows would take quadratic memory.

_Completion = tuple[str, int, int | None]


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


async def lineage(journal: SqlJournal, run_id: str) -> list[Log]:
    """The run's whole log, and then those of the runs that it was forked from, as far as they can be read."""
    logs = {run_id: await journal.log(run_id, whole=True)}
    source = (await journal.load_working(run_id)).header.forked_from_run_id
    with contextlib.suppress(WorkflowRunNotFoundError, WorkflowStoreError):
        while source is not None and source not in logs:
            header = (await journal.load_working(source)).header
            logs[source] = await journal.log(source, whole=True)
            source = header.forked_from_run_id
    return list(logs.values())


def compare(left_lineage: Sequence[Log], right_lineage: Sequence[Log]) -> Comparison:
    (left, left_writes), (right, right_writes) = _with_writes(left_lineage), _with_writes(right_lineage)
    paths, unlike = left.nodes | right.nodes, []
    for path in paths:
        before, after = _outcome(left, path), _outcome(right, path)
        if path in left_writes and path in right_writes:  # Not so if the log that had them is deleted or compacted.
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


def _with_writes(logs: Sequence[Log]) -> tuple[Run, dict[str, JsonObject]]:
    """The run, and what each completed step wrote beside its output, there or in a run that it was forked from."""
    run, writes = _read(logs[0])
    wanted = {_completion(path, node) for path, node in run.nodes.items() if node.status == "completed"}
    for source in logs[1:]:
        if not wanted <= writes.keys():
            writes = _read(source)[1] | writes
    return run, {completion[0]: writes[completion] for completion in wanted & writes.keys()}


def _completion(path: str, node: Node) -> _Completion:
    """A source may have run the step again since the fork, so the path alone does not tell."""
    return path, node.attempt, node.finished_at_ms


def _read(log: Log) -> tuple[Run, dict[_Completion, JsonObject]]:
    writes: dict[_Completion, JsonObject] = {}
    for _, change, replay in log.steps():
        if change.node and change.node.status == "completed":
            path = change.path or ""
            written = writes[_completion(path, replay.run().nodes[path])] = {}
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
