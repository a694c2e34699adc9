"""Running a step through an adapter: the calling side, and the `StepHost` on the other."""

import functools
import logging
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from waypost.adapters import WorkflowAdapter, WorkflowStepOutcome, WorkflowStepRequest
from waypost.adapters.envelopes import CURRENT
from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.frame import Frame
from waypost.calls.journal import Journal
from waypost.calls.user_code import PassThrough
from waypost.calls.views import AnswersView, StateView
from waypost.definition.plan import Vertex
from waypost.definition.steps import Nestable, Replace
from waypost.definition.undos import undo_vertex
from waypost.errors import (
    ValidationError,
    WorkflowDefinitionMismatchError,
    WorkflowEngineError,
    WorkflowRejectedError,
    WorkflowStepError,
)
from waypost.history.attachments import to_builtins
from waypost.history.calls import Ask
from waypost.history.checkpoint import RESERVED
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import static, undone_step
from waypost.history.records import Effect, Mark, Origin, Record, Reply, Wait
from waypost.history.run import Run
from waypost.history.snapshot import checkpoint_id
from waypost.history.undos import Undo
from waypost.history.usage import NO_USAGE, WorkflowBudget, WorkflowUsage
from waypost.history.values import JsonObject, JsonValue, copy, printable, to_json, to_json_object
from waypost.runtime.jobs.attempts import attempt, run_here
from waypost.runtime.jobs.collector import Collector
from waypost.runtime.jobs.enclosures import Courier, with_attachments
from waypost.scheduler.jobs import Completed, Execute, Failed, Outcome, Refused, Waiting

logger = logging.getLogger("waypost")

_UNSEEN_UNDO = (
    "Task {task} has an undo, but a cancel could cut off this step on its engine, and the call would be lost. "
    "Name the task in the step's own function, give the step an undo, or call the task from a workflow function."
)


class _Sent(Struct, omit_defaults=True):
    """What a Waypost step needs beyond the request's own fields."""

    records: dict[str, Record] = {}
    usage: WorkflowUsage = NO_USAGE
    budget: WorkflowBudget | None = None
    iteration: int | None = None
    item_index: int | None = None
    errors: dict[str, WorkflowFailure] = {}
    nested_in: str | None = None  # The name of the step's own workflow, if that is not the run's.
    undoes: Undo | None = None  # If it is the undo of that step, or of a call in it.


class _Returned(Struct, omit_defaults=True):
    """What a Waypost step did beyond the outcome's own fields."""

    withdrawn: list[Mark] = []
    effects: list[Effect] = []  # Each record that it has made or altered, as it is in the end.
    asks: list[Ask] = []  # The waits that are still open.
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


def goes_to(adapter: WorkflowAdapter | None, vertex: Vertex) -> bool:
    if adapter is None or vertex.body:
        return False
    return bool(vertex.step.executor_ref or getattr(adapter, "takes_every_step", False))


class Dispatch:
    """One execution of a step, on the adapter."""

    def __init__(
        self, adapter: WorkflowAdapter, run: Run, job: Execute, context: WorkflowFunctionContext, journal: Journal
    ) -> None:
        self._adapter, self._journal, self._policy = Courier(adapter), journal, job.place.vertex.step.retry_policy
        self._answered = False
        header, path, step = run.header, job.place.path, job.place.vertex.step
        host = journal.host
        sent = _Sent(
            run.records.get(path, {}),
            host.usage,
            host.budget,
            context.iteration,
            context.item_index,
            dict(context.errors),
            None if context.workflow_name == header.workflow_name else context.workflow_name,
            job.place.vertex.undoes,
        )
        here = Origin(header.definition_digest, header.run_id, path)
        origin = run.origins.get(path, here)
        self._request = WorkflowStepRequest(
            header.workflow_name,
            header.definition_version,
            origin.definition_digest,
            origin.run_id,
            origin.path,
            step.executor_ref or static(path),
            attempt=job.node.attempt,
            state_revision=job.node.turn,
            input=context.input,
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

    async def send(self, _: Frame) -> Outcome:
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
        journal, policy = self._journal, self._policy
        metadata, returned = _read_metadata(outcome)
        for mark in returned.withdrawn:
            journal.save(mark)
        for effect in returned.effects:
            journal.save(effect)
        if returned.asks and outcome.status != "suspended":  # Questions that it left open guard what follows it.
            journal.host.save(journal, returned.asks, None)
        if outcome.error is None:
            return _unpack(outcome, metadata, returned, journal)
        failure = _failure_of(outcome.error)
        told = replace(
            failure,
            dead_end=returned.dead_end,
            retry_after_ms=returned.retry_after_ms,
            rate_limited=returned.rate_limited,
            in_doubt=returned.in_doubt,
        )
        if told == failure and (not (policy and policy.retry_if) or returned.retry is None):
            raise failure.to_exception()
        # Raising would ask `retry_if` again, about a stand-in for the exception.
        logger.warning("Step %r failed on attempt %d: %s", journal.path, journal.attempt, failure)
        return Failed(told, bool(returned.retry))

    async def cancel(self) -> None:
        """Tell the engine that the step is cancelled or timed out. The adapter may wait for it to end."""
        if not self._answered:
            try:
                await self._adapter.cancel(self._request)
            except Exception:
                logger.exception("Step %r could not be cancelled on its engine.", self._request.node_id)


def _read_metadata(outcome: WorkflowStepOutcome) -> tuple[JsonObject, _Returned]:
    what = f"The outcome of step {outcome.node_id!r}"
    metadata = to_json_object(outcome.metadata, what)
    try:
        return metadata, msgspec.convert(metadata.pop(RESERVED, {}), _Returned)
    except msgspec.ValidationError as malformed:
        raise ValidationError(f"{what} is malformed: {malformed}") from None


def _failure_of(error: JsonObject) -> WorkflowFailure:
    trace = error.get("traceback")
    described = WorkflowStepError(
        error["message"],
        type=printable(str(error.get("type", "Exception"))),
        traceback=printable(trace) if isinstance(trace, str) else None,
        permanent=error.get("retryable") is False,
    )
    return WorkflowFailure.of(described)


def _unpack(outcome: WorkflowStepOutcome, metadata: JsonObject, returned: _Returned, journal: Journal) -> Outcome:
    what = f"The outcome of step {journal.path!r}"
    if outcome.status == "cancelled":
        raise WorkflowRejectedError(str(metadata.get("reason", f"Step {journal.path!r} was cancelled on its engine.")))
    if outcome.status == "suspended":
        suspension = to_json_object(outcome.suspension, what)
        reason = suspension.get("reason")
        wait = Wait("suspension", "suspension", str(journal.turn))
        return Waiting(returned.asks or [Ask(wait, None, reason if isinstance(reason, str) else None, suspension)])
    patch = to_json_object(outcome.state_patch, what)
    return Completed(
        to_json(outcome.output, what),
        {key: Replace(value) if key in returned.replaced else value for key, value in patch.items()},
        returned.replace_output,
        returned.messages,
        metadata or None,
        returned.usage,
        outcome.child_run_id,
        returned.reply,
        skipped=outcome.status == "skipped",
    )


class StepHost:
    """Runs the steps of some workflows for callers elsewhere. Its `dispatch` is a `WorkflowStepExecutor`."""

    def __init__(self, workflows: Iterable[Nestable], *, deps: Any = None) -> None:
        if isinstance(workflows, Nestable):
            raise ValidationError("A worker takes a list of workflows. Put the one that you have in brackets.")
        self._steps: dict[tuple[str, str], dict[str, Vertex]] = {}
        self._workflows: dict[tuple[str, str], Nestable] = {}
        for workflow in workflows:
            if not isinstance(workflow, Nestable):
                raise ValidationError(f"A worker takes built workflows; got {type(workflow).__name__}.")
            # Two workflows of one shape can have one digest.
            self._steps[workflow.plan.name, workflow.plan.digest] = dict(workflow.plan.steps())
            self._workflows[workflow.plan.name, workflow.plan.digest] = workflow
        self._deps = deps

    async def dispatch(self, request: WorkflowStepRequest) -> WorkflowStepOutcome:
        """A step's failure is an outcome. This call ends, even if cancelled, only after the step's threads."""
        workflow = self._workflows.get((request.workflow_name, request.current.definition_digest))
        run_step = functools.partial(self._run, request)
        return await (with_attachments(request, workflow, run_step) if workflow else run_step())

    async def _run(self, request: WorkflowStepRequest) -> WorkflowStepOutcome:
        digest, run_id, path = request.current
        step_path = undone_step(path)
        vertex = self._steps.get((request.workflow_name, digest), {}).get(static(step_path))
        if vertex is None:
            message = (
                f"This worker does not have step {path!r} of workflow {request.workflow_name!r} in "
                f"definition {digest[:12]}. Deploy the same workflow on both sides."
            )
            return _refuse(request, WorkflowDefinitionMismatchError(message))
        try:
            sent = msgspec.convert(request.metadata.get(RESERVED, {}), _Sent)
        except msgspec.ValidationError as error:
            message = f"This worker cannot read step {path!r}: {error}. Use the same Waypost on both sides."
            return _refuse(request, ValidationError(message))
        collector = Collector(sent.usage, sent.budget, sent.records)
        key = request.metadata.get("workflow_idempotency_key", request.step_idempotency_key)
        execution = collector.execution(path, key, request.attempt, request.state_revision)
        types = self._workflows[request.workflow_name, digest].plan.types_at(static(step_path))
        prefix = step_path[: step_path.rfind("/") + 1]
        context = WorkflowFunctionContext(
            run_id,
            sent.nested_in or request.workflow_name,
            vertex.step.name,
            request.attempt,
            key,
            request.input,
            types.scope.view(request.state) if types else StateView(request.state),
            AnswersView(request.metadata.get("workflow_resume_values", {}), prefix),
            self._deps,
            sent.iteration,
            sent.item_index,
            sent.errors,
            execution.frame,
        )
        if sent.undoes:
            vertex, types = undo_vertex(vertex, types, sent.undoes, key), None
        elif not (vertex.step.undo or vertex.may_hide_undoable_calls):
            execution.journal.shield.objection = _UNSEEN_UNDO
        code = functools.partial(run_here, vertex, context, request.state, types)
        outcome = await collector.run(attempt(vertex.step, execution, context, 0, code))
        return _pack(request, outcome, _Returned(collector.withdrawn, collector.effects(), collector.asks()))


def _refuse(request: WorkflowStepRequest, error: ValidationError) -> WorkflowStepOutcome:
    return _pack(request, Failed(WorkflowFailure.of(error)), _Returned())


def _pack(request: WorkflowStepRequest, outcome: Outcome, returned: _Returned) -> WorkflowStepOutcome:
    fields: dict[str, Any]
    metadata: JsonObject = {}
    if isinstance(outcome, Completed):
        writes = outcome.writes or {}
        returned.replaced = [key for key, value in writes.items() if isinstance(value, Replace)]
        returned.replace_output, returned.messages = outcome.replace_output, outcome.messages
        returned.usage, returned.reply = outcome.usage, outcome.reply
        patch = {key: value.value if isinstance(value, Replace) else value for key, value in writes.items()}
        fields = {
            "status": "completed",
            "output": outcome.output,
            "state_patch": patch,
            "child_run_id": outcome.child_run_id,
        }
        metadata = outcome.metadata or {}
    elif isinstance(outcome, Failed):
        failure, returned.retry, returned.dead_end = outcome.failure, outcome.retry, outcome.failure.dead_end
        returned.retry_after_ms, returned.rate_limited = failure.retry_after_ms, failure.rate_limited
        returned.in_doubt = failure.in_doubt
        error = {
            "message": failure.message,
            "type": failure.type,
            "traceback": failure.traceback,
            "retryable": not failure.permanent,
        }
        fields = {"status": "failed", "error": error}
    elif isinstance(outcome, Refused):
        fields, metadata = {"status": "cancelled"}, {"reason": outcome.failure.message}
    else:
        assert isinstance(outcome, Waiting)
        returned.asks = outcome.asks
        fields = {"status": "suspended", "suspension": {"waits": [ask.wait.name for ask in outcome.asks]}}
    return WorkflowStepOutcome.for_request(request, metadata={**metadata, RESERVED: to_builtins(returned)}, **fields)
