"""A run's calls as the rows of a tree, and one of them in full."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from waypost.errors import WorkflowRunNotFoundError
from waypost.history.failure import WorkflowFailure
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonValue
from waypost.inspection.calls import Call
from waypost.inspection.conversations import as_in_conversation
from waypost.inspection.spans import Span, with_outage
from waypost.inspection.story import Story

_OUTCOME_CHARS = 120
_OF_TIMEOUTS = {"completed": "expired", "abandoned": "completed"}  # Its timer is given up when its block ends in time.
_KINDS = {"ask": "question", "timer": "timeout", "child": "result of", "stop": "cancel"}


class CallRow(Struct, omit_defaults=True, gc=False):
    """A call in one line. `outcome` is its result as JSON, or its error, cut short."""

    path: str
    index: int
    depth: int
    kind: str
    name: str
    arguments: str
    status: str
    outcome: str = ""
    attempts: int = 0
    took_ms: int | None = None
    generation: int = 0
    inherited: bool = False  # It came with the run, as in a fork or a retry.
    child_run_id: str | None = None


class CallReport(Struct):
    """All of one call. `began` and `ended` are checkpoints."""

    row: CallRow
    result: JsonValue
    failure: WorkflowFailure | None
    usage: WorkflowUsage | None
    by: str | None
    reason: str | None
    spans: list[Span]
    began: int | None
    ended: int | None
    outer: CallRow | None
    inner: list[CallRow]


def call_rows(story: Story, path: str | None = None, *, stranded: bool = False) -> Iterator[CallRow]:
    """Those of one step, or of all."""
    for each in story.calls.by_step if path is None else [path]:
        yield from (row_of(call, depth, stranded=stranded) for call, depth in story.calls.tree(each))


def row_of(call: Call, depth: int = 0, *, stranded: bool = False) -> CallRow:
    kind, name, result = as_in_conversation(call.record, call.result) or (
        _KINDS.get(call.kind, call.kind),
        call.name,
        call.result,
    )
    spans = call.spans
    status = status_of(call)
    return CallRow(
        call.path,
        call.index,
        depth,
        kind,
        name,
        call.arguments,
        "interrupted" if stranded and status == "running" else status,
        _outcome(call, result),
        call.attempts,
        spans[-1].end_ms - spans[0].start_ms if spans and spans[-1].end_ms is not None and call.ended else None,
        call.generation,
        call.began is None and call.ended is None,
        call.child,
    )


def status_of(call: Call) -> str:
    return _OF_TIMEOUTS.get(call.status, call.status) if call.kind == "timer" else call.status


def heading_of(call: Call) -> str:
    """As the code would write it, or else by its kind and name."""
    if told := as_in_conversation(call.record, call.result):
        return f"{told[0]} {told[1]}"
    if call.kind in ("task", "workflow", "once"):
        return f"{call.name}({call.arguments})"
    return f"{_KINDS.get(call.kind, call.kind)} {call.name}" + (f"({call.arguments})" if call.kind == "start" else "")


def call_report(story: Story, path: str, index: int, *, stranded: bool = False) -> CallReport:
    calls = story.calls.by_step.get(path, [])
    if not 0 <= index < len(calls):
        raise WorkflowRunNotFoundError(f"Step {path!r} has no call {index} at checkpoint {story.run.sequence}.")
    call = calls[index]
    told = as_in_conversation(call.record, call.result)
    return CallReport(
        row_of(call, stranded=stranded),
        told[2] if told else call.result,
        call.failure,
        call.usage,
        call.by,
        call.reason,
        with_outage(call.spans, story.spans.alive_ms) if stranded else call.spans,
        call.began,
        call.ended,
        None if call.within is None else row_of(calls[call.within]),
        [row_of(each, stranded=stranded) for each in calls if each.within == index],
    )


def _outcome(call: Call, result: JsonValue) -> str:
    if call.failure:
        text = f"{call.failure.type}: {call.failure.message[:_OUTCOME_CHARS]}"
    else:
        text = "" if result is None else msgspec.json.encode(result)[: 4 * _OUTCOME_CHARS + 4].decode(errors="ignore")
    return text if len(text) <= _OUTCOME_CHARS else f"{text[:_OUTCOME_CHARS]}…"
