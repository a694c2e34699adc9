"""What there is to show of a run, a checkpoint and a step."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct

from waypost.definition.shape import Shape
from waypost.history import transitions
from waypost.history.checkpoint import WorkflowInterrupt, WorkflowRunStatus
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import around, edge_name, inside, is_indexed, is_undo, last_name, parent
from waypost.history.records import PENDING, Answer, Node
from waypost.history.run import Run
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonObject, JsonValue
from waypost.inspection.call_tree import CallRow, call_rows
from waypost.inspection.changes import MarkedDifference, marked
from waypost.inspection.conversations import Conversation, conversations_in, is_in_conversation
from waypost.inspection.questions import Decision, Question
from waypost.inspection.spans import Span
from waypost.inspection.standing import Awaited, Ending, awaited_in, ending_of, shown_status, standing_failures
from waypost.inspection.story import Moment, Story
from waypost.inspection.subjects import subjects_of
from waypost.inspection.timeline import timeline_of
from waypost.inspection.undos import UndoRow, undo_rows

_MOST_QUESTIONS = 20


class Progress(Struct):
    """Where each part of a run stands. Tables are keyed by path, and leave out what has not begun."""

    steps: dict[str, str]
    attempts: dict[str, int]  # Of the steps that have had more than one.
    durations_ms: dict[str, int]
    waits: dict[str, str]  # What a step waits for, other than an answer.
    failed: dict[str, list[str]]  # The laps, items or steps directly inside it that failed or hold a failure.
    edges: dict[str, bool]
    gates: dict[str, str]  # From `before:pay` to open, approved, rejected or expired.
    laps: dict[str, int]
    items: dict[str, int]
    visits: dict[str, int]  # Of the steps on cycles.
    hops: dict[str, int]  # How often the way from one of those to another was taken, by names such as `check->plan`.


class RunReport(Struct):
    """It is `interrupted` if its process has died, and no other has taken it over."""

    run_id: str
    workflow_name: str
    definition_digest: str
    status: WorkflowRunStatus
    interrupted: bool
    moment: Moment
    created_at_ms: int | None
    due_at_ms: int | None
    idempotency_key: str | None
    thread_id: str | None
    forked_from_run_id: str | None
    forked_from_checkpoint_id: str | None
    parent_run_id: str | None  # Of a run that another started as its child.
    first_sequence: int
    failure: WorkflowFailure | None
    ending: Ending | None
    standing_failures: list[str]
    undoing: bool  # It has stopped, and ends once its work is undone.
    undos: list[UndoRow]
    usage: WorkflowUsage
    progress: Progress
    queued: bool
    priority: int
    tenant: str | None


class _Waiting(Struct, kw_only=True):
    """`interrupts` are the oldest of the `open_questions`."""

    interrupts: list[Question]
    open_questions: int
    decisions: list[Decision]
    awaited: list[Awaited]


class CheckpointReport(_Waiting):
    moment: Moment
    detail: JsonObject | None
    space: str  # The item whose own state `changes` are of, if not the run's.
    changes: list[MarkedDifference]
    state: JsonObject
    prompt: JsonValue
    metadata: JsonObject


class StepReport(_Waiting):
    path: str
    node: Node
    input: JsonValue
    output: JsonValue
    usage: WorkflowUsage | None  # With that of all inside it.
    worked_ms: int | None
    spans: list[Span]
    conversations: list[Conversation]
    calls: list[CallRow]
    finish: Moment | None
    came_from: tuple[str, ...]  # For a visit of a step on a cycle.
    led_to: tuple[str, ...]


def run_report(story: Story, *, stranded: bool = False) -> RunReport:
    run = story.run
    header = run.header
    return RunReport(
        header.run_id,
        header.workflow_name,
        header.definition_digest,
        run.status,
        stranded and run.status == "running" and run.owned,
        story.moments[-1],
        header.created_at_ms,
        run.due_at_ms,
        header.idempotency_key,
        header.thread_id,
        header.forked_from_run_id,
        header.forked_from_checkpoint_id,
        header.parent_run_id if header.tie else None,
        story.moments[0].sequence,
        _failure(run),
        _ending(story),
        standing_failures(run),
        run.ending is not None,
        undo_rows(story),
        run.usage,
        progress_of(run, stranded=stranded),
        shown_status(run) == "queued",
        header.priority,
        header.tenant,
    )


def _failure(run: Run) -> WorkflowFailure | None:
    return run.ending.failure if run.ending else run.failure


def _ending(story: Story) -> Ending | None:
    ending, failure = ending_of(story.run), _failure(story.run)
    if ending and ending.path and failure:
        for call in story.calls.by_step.get(ending.path, ()):  # The last that fits is the innermost.
            if call.failure and (call.failure.type, call.failure.message) == (failure.type, failure.message):
                ending.call = call.index
    return ending


def progress_of(run: Run, *, stranded: bool = False) -> Progress:
    """In a run that is `stranded` nothing is running, so a step that was is `interrupted`."""
    nodes = run.nodes.items()
    gates = {
        gate: _gate_standing(answer)
        for gate, key in run.gates.items()
        if (answer := run.answers.get(key)) or key in run.interrupts
    }
    # A finished map no longer has its list, but each of its items has a node.
    items = Counter(parent(path) for path in run.nodes if is_indexed(path) and parent(path) not in run.visits)
    return Progress(
        {path: "interrupted" if stranded and node.status == "running" else node.status for path, node in nodes},
        {path: node.attempt for path, node in nodes if node.attempt > 1},
        {
            path: node.finished_at_ms - node.started_at_ms
            for path, node in nodes
            if node.started_at_ms and node.finished_at_ms
        },
        {each.path: f"awaits {each.what}" for each in awaited_in(run)},
        _failed_inside(path for path, node in nodes if node.status == "failed" and not is_undo(path)),
        run.edges,
        gates,
        run.laps,
        {**items, **{path: len(each) for path, each in run.items.items()}},
        run.visits,
        _hops(run),
    )


def _hops(run: Run) -> dict[str, int]:
    return Counter(
        edge_name(parent(visit), last_name(parent(target)), on_reject=hop.refusal == "handled")
        for visit, hop in run.departures.items()
        for target in filter(is_indexed, hop.targets)
    )


def _gate_standing(answer: Answer | None) -> str:
    return "open" if answer is None else "approved" if answer.approved else "expired" if answer.expired else "rejected"


def _failed_inside(failed: Iterable[str]) -> dict[str, list[str]]:
    inner: dict[str, dict[str, None]] = defaultdict(dict)
    for path in failed:
        for each in filter(None, (*around(path), path)):
            inner[parent(each)][each] = None
    return {holder: list(paths) for holder, paths in inner.items()}


def _questions(interrupts: Iterable[WorkflowInterrupt], run: Run, shape: Shape | None) -> list[Question]:
    return [Question.of(each, subjects_of(each, run, shape)) for each in list(interrupts)[:_MOST_QUESTIONS]]


def checkpoint_report(story: Story, shape: Shape | None = None) -> CheckpointReport:
    run = story.run
    return CheckpointReport(
        story.moments[-1],
        run.transition.detail if run.transition else None,
        story.space,
        marked(story.changed()),
        run.state,
        run.header.prompt,
        run.header.metadata,
        interrupts=_questions(run.interrupts.values(), run, shape),
        open_questions=len(run.interrupts),
        decisions=list(story.decisions.values()),
        awaited=awaited_in(run),
    )


def step_report(story: Story, path: str, shape: Shape | None = None, *, stranded: bool = False) -> StepReport:
    run = story.run
    used = [usage for each, usage in run.step_usage.items() if each == path or inside(each, path)]
    finishes = [each for each in story.moments if each.path == path and each.type == transitions.STEP_FINISH]
    lane = next((each for each in timeline_of(story, stranded=stranded, within=path).lanes if each.path == path), None)
    asking = [each for each in run.interrupts.values() if each.node_name == path]
    made = story.calls.by_step.get(path, [])
    return StepReport(
        path,
        run.nodes.get(path, PENDING),
        None if is_undo(path) else story.inputs.get(path),
        run.outputs.get(path),
        sum(used[1:], used[0]) if used else None,
        lane.worked_ms if lane else None,
        lane.spans if lane else [],
        conversations_in(story, path),
        [row for row in call_rows(story, path, stranded=stranded) if not is_in_conversation(made[row.index].record)],
        finishes[-1] if finishes else None,
        run.arrivals.get(path, ()),
        run.departures[path].targets if path in run.departures else (),
        interrupts=_questions(asking, run, shape),
        open_questions=len(asking),
        decisions=[each for each in story.decisions.values() if each.path == path],
        awaited=[each for each in awaited_in(run) if each.path == path],
    )
