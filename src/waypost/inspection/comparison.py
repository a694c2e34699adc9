"""Two runs side by side, such as a fork and its source."""

from msgspec import Struct

from waypost.history.checkpoint import WorkflowRunStatus
from waypost.history.records import PENDING
from waypost.history.run import Run
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonValue, same
from waypost.inspection.changes import Difference, differences


class Side(Struct):
    run_id: str
    workflow_name: str
    status: WorkflowRunStatus
    sequence: int
    forked_from_run_id: str | None
    usage: WorkflowUsage


class Outcome(Struct):
    status: str
    output: JsonValue
    error: str | None


class StepPair(Struct):
    path: str
    left: Outcome
    right: Outcome


class Comparison(Struct):
    """In `state`, `before` is the left run's value and `after` the right's. `steps` are those that differ."""

    left: Side
    right: Side
    state: list[Difference]
    steps: list[StepPair]
    steps_alike: int


def compare(left: Run, right: Run) -> Comparison:
    pairs = [StepPair(path, _outcome(left, path), _outcome(right, path)) for path in left.nodes | right.nodes]
    unlike = [pair for pair in pairs if pair.left != pair.right or not same(pair.left.output, pair.right.output)]
    # Parallel steps add their keys in whatever order they finish, which tells nothing.
    state = [each for each in differences(left.state, right.state) if each.path]
    return Comparison(_side(left), _side(right), state, unlike, len(pairs) - len(unlike))


def _side(run: Run) -> Side:
    header = run.header
    return Side(run.run_id, header.workflow_name, run.status, run.sequence, header.forked_from_run_id, run.usage)


def _outcome(run: Run, path: str) -> Outcome:
    node = run.nodes.get(path, PENDING)
    return Outcome(node.status, run.outputs.get(path), node.failure.message if node.failure else None)
