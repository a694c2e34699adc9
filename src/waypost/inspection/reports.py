"""What there is to show of a run, a checkpoint and a step."""

from collections import Counter

from msgspec import Struct

from waypost.history import transitions
from waypost.history.checkpoint import WorkflowRunStatus
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import inside, is_indexed, parent
from waypost.history.records import PENDING, Answer, Node
from waypost.history.run import Run
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonObject, JsonValue
from waypost.inspection.changes import Difference
from waypost.inspection.questions import Question
from waypost.inspection.story import Moment, Recorded, Span, Story


class Progress(Struct):
    """Where each part of a run stands. Tables are keyed by path, and leave out what has not begun."""

    steps: dict[str, str]
    attempts: dict[str, int]  # Of the steps that have had more than one.
    durations_ms: dict[str, int]
    edges: dict[str, bool]
    gates: dict[str, str]  # From `before:pay` to suspended, completed or cancelled.
    laps: dict[str, int]
    items: dict[str, int]


class RunReport(Struct):
    run_id: str
    workflow_name: str
    definition_digest: str
    status: WorkflowRunStatus
    moment: Moment
    created_at_ms: int | None
    due_at_ms: int | None
    idempotency_key: str | None
    thread_id: str | None
    forked_from_run_id: str | None
    forked_from_checkpoint_id: str | None
    first_sequence: int
    failure: WorkflowFailure | None
    usage: WorkflowUsage
    progress: Progress


class CheckpointReport(Struct):
    moment: Moment
    detail: JsonObject | None
    space: str  # The item whose own state `changes` are of, if not the run's.
    changes: list[Difference]
    state: JsonObject
    prompt: str | None
    metadata: JsonObject
    interrupts: list[Question]


class StepReport(Struct):
    path: str
    node: Node
    input: JsonValue
    output: JsonValue
    usage: WorkflowUsage | None  # With that of all inside it.
    spans: list[Span]
    effects: list[Recorded]
    interrupts: list[Question]
    answers: list[Answer]
    finish: Moment | None


def run_report(story: Story) -> RunReport:
    run = story.run
    header = run.header
    return RunReport(
        header.run_id,
        header.workflow_name,
        header.definition_digest,
        run.status,
        story.moments[-1],
        header.created_at_ms,
        run.due_at_ms,
        header.idempotency_key,
        header.thread_id,
        header.forked_from_run_id,
        header.forked_from_checkpoint_id,
        story.moments[0].sequence,
        run.failure,
        run.usage,
        _progress(run),
    )


def _progress(run: Run) -> Progress:
    nodes = run.nodes.items()
    gates = {
        gate: "suspended" if answer is None else "completed" if answer.approved else "cancelled"
        for gate, key in run.gates.items()
        if (answer := run.answers.get(key)) or key in run.interrupts
    }
    # A finished map no longer has its list, but each of its items has a node.
    items = Counter(parent(path) for path in run.nodes if is_indexed(path))
    return Progress(
        {path: node.status for path, node in nodes},
        {path: node.attempt for path, node in nodes if node.attempt > 1},
        {
            path: node.finished_at_ms - node.started_at_ms
            for path, node in nodes
            if node.started_at_ms and node.finished_at_ms
        },
        run.edges,
        gates,
        run.laps,
        {**items, **{path: len(each) for path, each in run.items.items()}},
    )


def checkpoint_report(story: Story) -> CheckpointReport:
    run = story.run
    return CheckpointReport(
        story.moments[-1],
        run.transition.detail if run.transition else None,
        story.space,
        story.changed(),
        run.state,
        run.header.prompt,
        run.header.metadata,
        [Question.of(each) for each in run.interrupts.values()],
    )


def step_report(story: Story, path: str) -> StepReport:
    run = story.run
    used = [usage for each, usage in run.step_usage.items() if each == path or inside(each, path)]
    finishes = [each for each in story.moments if each.path == path and each.type == transitions.STEP_FINISH]
    return StepReport(
        path,
        run.nodes.get(path, PENDING),
        story.inputs.get(path),
        run.outputs.get(path),
        sum(used[1:], used[0]) if used else None,
        [span for span in story.spans if span.path == path],
        story.effects.get(path, []),
        [Question.of(each) for each in run.interrupts.values() if each.node_name == path],
        [answer for answer in run.answers.values() if answer.path == path],
        finishes[-1] if finishes else None,
    )
