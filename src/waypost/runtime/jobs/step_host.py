"""The worker's side of an adapter: running one step, or one call of a task, for a caller elsewhere."""

import functools
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from waypost.adapters import WorkflowStepOutcome, WorkflowStepRequest
from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.frame import Origin
from waypost.calls.returns import Replace
from waypost.calls.views import AnswersView, StateView
from waypost.definition.plan import Vertex
from waypost.definition.steps import Nestable
from waypost.definition.undos import undo_vertex
from waypost.errors import (
    ValidationError,
    WorkflowDefinitionMismatchError,
)
from waypost.history.attachments import to_builtins
from waypost.history.checkpoint import RESERVED
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import static, undone_step
from waypost.history.values import JsonObject
from waypost.runtime.jobs.attempts import attempt, run_here
from waypost.runtime.jobs.collector import Collector
from waypost.runtime.jobs.enclosures import with_attachments
from waypost.runtime.jobs.remote_tasks import run_task
from waypost.runtime.jobs.wire import Returned, Sent
from waypost.scheduler.jobs import Completed, Failed, Outcome, Refused, Waiting

_UNSEEN_UNDO = (
    "Task {task} has an undo, but a cancel could cut off this step on its engine, and the call would be lost. "
    "Name the task in the step's own function, give the step an undo, or call the task from a workflow function."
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
            sent = msgspec.convert(request.metadata.get(RESERVED, {}), Sent)
        except msgspec.ValidationError as error:
            message = f"This worker cannot read step {path!r}: {error}. Use the same Waypost on both sides."
            return _refuse(request, ValidationError(message))
        collector = Collector(sent.usage, sent.budget, sent.records, sent.spenders, sent.timers)
        key = request.metadata.get("workflow_idempotency_key", request.step_idempotency_key)
        call = sent.call
        origin = Origin(call.name, call.key, call.depth, call.follows) if call else Origin()
        attempt_number = call.step_attempt if call else request.attempt
        execution = collector.execution(path, key, attempt_number, request.state_revision, origin)
        types = self._workflows[request.workflow_name, digest].plan.types_at(static(step_path))
        prefix = step_path[: step_path.rfind("/") + 1]
        context = WorkflowFunctionContext(
            run_id,
            sent.nested_in or request.workflow_name,
            vertex.step.name,
            attempt_number,
            key,
            None if call else request.input,
            types.scope.view(request.state) if types else StateView(request.state),
            AnswersView(request.metadata.get("workflow_resume_values", {}), prefix),
            self._deps,
            sent.iteration,
            sent.item_index,
            sent.errors,
            execution.frame,
        )
        if call:
            returned = Returned()
            outcome = await collector.run(run_task(request, call, vertex, execution, context, returned))
            return _pack(request, outcome, _with_records(returned, collector))
        if sent.undoes:
            vertex, types = undo_vertex(vertex, types, sent.undoes, key), None
        elif not (vertex.step.undo or vertex.may_hide_undoable_calls):
            execution.journal.shield.objection = _UNSEEN_UNDO
        code = functools.partial(run_here, vertex, context, request.state, types)
        outcome, _ = await collector.run(attempt(vertex.step, execution, context, sent.spent_ms, code))
        return _pack(request, outcome, _with_records(Returned(), collector))


def _with_records(returned: Returned, collector: Collector) -> Returned:
    return replace(returned, withdrawn=collector.withdrawn, effects=collector.effects(), asks=collector.asks())


def _refuse(request: WorkflowStepRequest, error: ValidationError) -> WorkflowStepOutcome:
    return _pack(request, Failed(WorkflowFailure.of(error)), Returned())


def _pack(request: WorkflowStepRequest, outcome: Outcome, returned: Returned) -> WorkflowStepOutcome:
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
        returned.refusal = outcome.failure
        fields, metadata = {"status": "cancelled"}, {"reason": outcome.failure.message}
    else:
        assert isinstance(outcome, Waiting)
        begun = {ask.wait.name: ask for ask in returned.asks}  # These have the time that is left.
        returned.asks, returned.spent_ms = [begun.get(ask.wait.name, ask) for ask in outcome.asks], outcome.spent_ms
        fields = {"status": "suspended", "suspension": {"waits": [ask.wait.name for ask in outcome.asks]}}
    return WorkflowStepOutcome.for_request(request, metadata={**metadata, RESERVED: to_builtins(returned)}, **fields)
