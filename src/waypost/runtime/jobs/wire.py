"""What passes between a caller and an engine's worker, and one exchange of it as the caller sees it."""

import logging

import msgspec
from msgspec import Struct

from waypost import clock
from waypost.adapters import WorkflowAdapter, WorkflowStepOutcome, WorkflowStepRequest
from waypost.adapters.envelopes import CURRENT
from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.journal import Journal
from waypost.calls.user_code import PassThrough
from waypost.errors import (
    ValidationError,
    WorkflowEngineError,
    WorkflowStepError,
)
from waypost.history.attachments import to_builtins
from waypost.history.calls import Ask
from waypost.history.checkpoint import RESERVED
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import made_within, static
from waypost.history.records import Effect, Mark, Origin, Record, Reply
from waypost.history.run import Run
from waypost.history.snapshot import checkpoint_id
from waypost.history.undos import Undo
from waypost.history.usage import NO_USAGE, WorkflowBudget, WorkflowUsage
from waypost.history.values import JsonObject, JsonValue, copy, printable, to_json_object
from waypost.runtime.jobs.enclosures import Courier
from waypost.scheduler.jobs import Execute

logger = logging.getLogger("waypost")


class SentCall(Struct, omit_defaults=True):
    """The call of a task that a request is for. Its name is the `executor_ref`, and its arguments the `input`."""

    name: str  # Of its record.
    key: str
    depth: int
    follows: tuple[str, ...]
    defined_at: str
    step_attempt: int


class Sent(Struct, omit_defaults=True):
    """What a Waypost step needs beyond the request's own fields."""

    records: dict[str, Record] = {}
    usage: WorkflowUsage = NO_USAGE
    budget: WorkflowBudget | None = None
    iteration: int | None = None
    item_index: int | None = None
    errors: dict[str, WorkflowFailure] = {}
    nested_in: str | None = None  # The name of the step's own workflow, if that is not the run's.
    undoes: Undo | None = None  # If it is the undo of that step, or of a call in it.
    call: SentCall | None = None
    spent_ms: int = 0  # Of the step's timeout, before its latest wait.
    spenders: list[str] = []  # The names of the calls that the budget is checked before.
    timers: list[Ask] = []  # Its waits that have begun, with the time that is left, since clocks need not agree.


class Returned(Struct, omit_defaults=True):
    """What a Waypost step did beyond the outcome's own fields."""

    withdrawn: list[Mark] = []
    effects: list[Effect] = []  # Each record that it has made or altered, as it is in the end.
    asks: list[Ask] = []  # The waits that are still open.
    spent_ms: int = 0  # Of the step's timeout, since it was sent.
    refusal: WorkflowFailure | None = None
    replaced: list[str] = []
    replace_output: bool = False
    messages: list[JsonValue] | None = None
    usage: WorkflowUsage | None = None
    reply: Reply | None = None
    retry: bool | None = None  # What the worker, which had the exception itself, made of the retry policy.
    dead_end: str | None = None
    retry_after_ms: int | None = None
    rate_limited: bool = False
    in_doubt: bool = False
    raised: Record | None = None  # A task's error, whole.
    raised_by: str | None = None  # The call inside the task that gave it that error.
    is_misuse: bool = False


def sent_for(run: Run, job: Execute, context: WorkflowFunctionContext, journal: Journal, call: str = "") -> Sent:
    """`call` is the name of the task's record, if it is a task that goes."""
    records = journal.made_within(call) if call else run.records.get(job.place.path, {})
    waits = [wait for wait in run.nodes[job.place.path].waits if not call or made_within(wait.name, call)]
    return Sent(
        records,
        journal.host.usage,
        journal.host.budget,
        context.iteration,
        context.item_index,
        dict(context.errors),
        None if context.workflow_name == run.header.workflow_name else context.workflow_name,
        job.place.vertex.undoes,
        spenders=list(journal.host.spenders) if journal.host.budget else [],
        timers=[Ask(wait, wait.due_at_ms - clock.now_ms()) for wait in waits if wait.due_at_ms is not None],
    )


def request_for(run: Run, job: Execute, given: JsonValue, sent: Sent) -> WorkflowStepRequest:
    header, path, step = run.header, job.place.path, job.place.vertex.step
    here = Origin(header.definition_digest, header.run_id, path)
    origin = run.origins.get(path, here)
    return WorkflowStepRequest(
        header.workflow_name,
        header.definition_version,
        origin.definition_digest,
        origin.run_id,
        origin.path,
        step.executor_ref or static(path),
        attempt=job.node.attempt,
        state_revision=job.node.turn,
        input=given,
        state=copy(job.state),
        metadata={
            **copy(step.metadata),
            "workflow_idempotency_key": job.node.key,
            "workflow_turn": job.node.turn,
            "workflow_resume_values": copy(run.resume_values),
            **({} if origin == here else {CURRENT: [here.definition_digest, here.run_id, path]}),
            RESERVED: to_builtins(sent),
        },
        checkpoint_id=checkpoint_id(header.run_id, job.node.turn),
    )


class Exchange:
    def __init__(self, adapter: WorkflowAdapter, request: WorkflowStepRequest) -> None:
        self._adapter, self._request = Courier(adapter), request
        self._answered = False

    async def complete(self, journal: Journal) -> tuple[WorkflowStepOutcome, JsonObject, Returned]:
        """The outcome and the two parts of its metadata. The records that it brings go into the journal."""
        try:
            outcome = await self._adapter.dispatch(self._request)
        except WorkflowEngineError as error:
            raise PassThrough from error
        except Exception:
            self._answered = True
            raise
        self._answered = True
        if not isinstance(outcome, WorkflowStepOutcome):
            raise ValidationError(
                f"The adapter returned a {type(outcome).__name__}. Use WorkflowStepOutcome.for_request."
            )
        outcome.check_answers(self._request)
        metadata, returned = read_metadata(outcome)
        for mark in returned.withdrawn:
            journal.save(mark)
        for effect in returned.effects:
            journal.save(effect)
        if returned.asks and outcome.status != "suspended":  # Questions that it left open guard what follows it.
            journal.host.save(journal, returned.asks, None)
        return outcome, metadata, returned

    async def cancel(self) -> None:
        """Tell the engine that the step is cancelled or timed out. The adapter may wait for it to end."""
        if not self._answered:
            try:
                await self._adapter.cancel(self._request)
            except Exception:
                logger.exception("Step %r could not be cancelled on its engine.", self._request.node_id)


def read_metadata(outcome: WorkflowStepOutcome) -> tuple[JsonObject, Returned]:
    what = f"The outcome of step {outcome.node_id!r}"
    metadata = to_json_object(outcome.metadata, what)
    try:
        return metadata, msgspec.convert(metadata.pop(RESERVED, {}), Returned)
    except msgspec.ValidationError as malformed:
        raise ValidationError(f"{what} is malformed: {malformed}") from None


def failure_of(error: JsonObject) -> WorkflowFailure:
    trace = error.get("traceback")
    described = WorkflowStepError(
        error["message"],
        type=printable(str(error.get("type", "Exception"))),
        traceback=printable(trace) if isinstance(trace, str) else None,
        permanent=error.get("retryable") is False,
    )
    return WorkflowFailure.of(described)
