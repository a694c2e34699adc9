"""Failures that stand in for an outcome which an engine cannot bring home, and keep what undoing needs."""

from collections.abc import Iterator

from msgspec.structs import replace

from waypost.adapters import WorkflowStepOutcome, WorkflowStepRequest
from waypost.history.attachments import to_builtins
from waypost.history.checkpoint import RESERVED
from waypost.history.failure import WorkflowFailure
from waypost.history.records import Effect
from waypost.runtime.jobs.wire import Returned, read_metadata


def lost(request: WorkflowStepRequest, error: Exception, *, retryable: bool) -> WorkflowStepOutcome:
    """Nobody knows how far the step got."""
    return _failure(request, error, retryable, Returned(in_doubt=True))


def ever_smaller(
    outcome: WorkflowStepOutcome, request: WorkflowStepRequest, error: Exception
) -> Iterator[WorkflowStepOutcome]:
    """For an outcome that is too large. A retry of the run should repeat no effect, and an undo must miss none."""
    _, returned = read_metadata(outcome)
    failure = WorkflowFailure(str(error), type(error).__name__, permanent=True, in_doubt=True)
    undoable = [effect for effect in returned.effects if effect.record.has_undo]
    for asks in (returned.asks, []):
        for effects in (returned.effects, undoable, [_without_result(effect, failure) for effect in undoable]):
            yield _failure(request, error, False, Returned(returned.withdrawn, effects, asks, in_doubt=True))
    yield lost(request, error, retryable=False)


def _without_result(effect: Effect, failure: WorkflowFailure) -> Effect:
    record = effect.record
    return (
        effect
        if record.open or record.failure
        else replace(effect, record=replace(record, value=None, failure=failure))
    )


def _failure(
    request: WorkflowStepRequest, error: Exception, retryable: bool, returned: Returned
) -> WorkflowStepOutcome:
    described = {"type": type(error).__name__, "message": str(error), "retryable": retryable}
    metadata = {RESERVED: to_builtins(returned)}
    return WorkflowStepOutcome.for_request(request, status="failed", error=described, metadata=metadata)
