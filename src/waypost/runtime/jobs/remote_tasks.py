"""Running the tasks of a workflow function through an adapter, while its body stays with the caller.

One attempt of one call travels as a step does. Its retries, its timeout and its limits are the caller's to keep, and
the calls inside it are made on the worker. If it must wait, it comes home, and is sent again once a wait has ended.
"""

import asyncio
import dataclasses
from typing import NoReturn

from waypost.adapters import WorkflowAdapter, WorkflowStepRequest
from waypost.adapters.envelopes import CURRENT
from waypost.calls import registry
from waypost.calls.call import Suspended
from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.dead_ends import source_of, trace_to
from waypost.calls.execution import Execution, State
from waypost.calls.journal import Journal
from waypost.calls.places import report_usage
from waypost.calls.step_frame import StepFrame, call_guard
from waypost.calls.typed_calls import TaskCall
from waypost.calls.undos import storing_result
from waypost.calls.work import error_from, record_of_error
from waypost.definition.plan import Vertex
from waypost.errors import WorkflowDefinitionMismatchError, WorkflowEngineError
from waypost.history.calls import Records
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import record_kind, record_label
from waypost.history.run import Run
from waypost.history.values import JsonObject, JsonValue, fingerprint, to_json
from waypost.runtime.jobs.wire import Exchange, Returned, SentCall, failure_of, request_for, sent_for
from waypost.scheduler.jobs import Completed, Execute, Failed, Outcome, Waiting

_MOST_RESENDS = 5
_UNSEEN_UNDO = (
    "Task {task} has an undo, but a cancel could cut off the task around it on its engine, and the call would be lost. "
    "Call it from the workflow function, or give the task around it an undo."
)


class TaskSender:
    """For one execution of a workflow function."""

    def __init__(
        self, adapter: WorkflowAdapter, run: Run, job: Execute, context: WorkflowFunctionContext, execution: Execution
    ) -> None:
        self._adapter, self._run, self._job, self._context, self._execution = adapter, run, job, context, execution

    async def __call__(self, call: TaskCall, frame: StepFrame) -> JsonValue:
        journal, resends = frame.journal, 0
        while True:
            exchange = Exchange(self._adapter, self._request(call, frame, resends))
            try:
                outcome, _, returned = await exchange.complete(journal)
            except asyncio.CancelledError:
                if self._is_unwanted(call, frame):
                    await exchange.cancel()
                raise
            if outcome.status == "completed":
                call.usage = returned.usage
                report_usage(call.usage)
                return to_json(outcome.output, f"The result of {call.label}")
            if outcome.error and _was_dropped_earlier(call, outcome.error, returned) and resends < _MOST_RESENDS:
                resends += 1
                continue
            if outcome.error:
                _raise(journal, failure_of(outcome.error), returned)
            if not returned.asks:
                raise journal.refuse(f"The adapter's outcome for task {call.label!r} is {outcome.status}.")
            guard, waiting = call_guard.get(), frame.stand_by(returned.asks)
            await (guard.around(frame, call, waiting) if guard else waiting)

    def _is_unwanted(self, call: TaskCall, frame: StepFrame) -> bool:
        """Otherwise the run is only changing hands: the task goes on, and the next owner attaches to it."""
        journal = frame.journal
        is_halted = journal.shield.is_halted and not journal.records[call.name].has_undo
        return frame.is_given_up or is_halted or self._execution.state is State.CANCELLED

    def _request(self, call: TaskCall, frame: StepFrame, resends: int) -> WorkflowStepRequest:
        run, journal = self._run, frame.journal
        sent = sent_for(run, self._job, self._context, journal, call.name)
        follows, defined_at = () if call.lasting else call.follows, registry.place_of(call.function)
        sent.call = SentCall(call.name, call.key, frame.depth, follows, defined_at, journal.attempt)
        step = request_for(run, self._job, call.arguments, sent)
        turn = _turn(call, journal, sent.records) + resends
        return dataclasses.replace(
            step,
            node_id=f"{step.node_id}/{call.name}",
            executor_ref=call.label,
            activation_index=run.generations.get(journal.path, 0),
            attempt=call.attempt,
            metadata=step.metadata | {CURRENT: list(step.current), "workflow_turn": turn},
        )


def _was_dropped_earlier(call: TaskCall, error: JsonObject, returned: Returned) -> bool:
    """An earlier pass may have cancelled it on the engine, and then died before that decision was on disk."""
    is_lost = error.get("type") == WorkflowEngineError.__name__ and error.get("retryable") and not returned.raised
    return bool(is_lost and call.record and not call.record.is_redo)


def _turn(call: TaskCall, journal: Journal, records: Records) -> int:
    """An engine runs each turn once. So it must stay through the caller's crash, and change once the task can go on."""
    pauses = {name: record_label(name) for name in records if record_kind(name) == "pause"}
    progress = sorted([name, each.hash, each.open] for name, each in records.items() if pauses.get(name) != "limit")
    has_changed = any(label == "changed" and records[name].open for name, label in pauses.items())
    deploy = journal.turn if has_changed else None  # The worker may have other code on each pass.
    budget = journal.host.budget if "budget" in pauses.values() else None
    return int(fingerprint([journal.attempt, call.attempt, progress, budget and budget.hash, deploy])[:12], 16)


def _raise(journal: Journal, failure: WorkflowFailure, returned: Returned) -> NoReturn:
    if returned.is_misuse or failure.type == WorkflowDefinitionMismatchError.__name__:
        raise journal.refuse(failure.message)  # No `except` in the body may take it for the task's own failure.
    record = returned.raised
    error = error_from(journal, record) if record else failure.to_exception()
    if returned.raised_by:
        trace_to(error, journal, returned.raised_by)
    # A failure that the engine reports does not say whether the task has taken effect.
    if returned.in_doubt or record is None:
        with storing_result():
            raise error
    raise error


async def run_task(
    request: WorkflowStepRequest,
    sent: SentCall,
    vertex: Vertex,
    execution: Execution,
    context: WorkflowFunctionContext,
    returned: Returned,
) -> Outcome:
    """The worker's side. It notes in `returned` what an outcome cannot say."""
    journal = execution.journal
    try:
        found = registry.TASKS.find(request.executor_ref, sent.defined_at, vertex.body and vertex.body.function)
        if len(found) != 1:
            raise journal.refuse(
                f"This worker has {len(found) or 'no'} tasks named {request.executor_ref!r}. Define each task at the "
                "top of a module that the worker imports, under a name of its own."
            )
        if not found[0].undo_function:
            journal.shield.objection = _UNSEEN_UNDO
        call = found[0].new_call(context, request.input)
        call.attempt = request.attempt
        return Completed(await execution.run(call.run_here), usage=call.usage)
    except Suspended:
        return Waiting(execution.asks)
    except Exception as error:
        record = returned.raised = record_of_error(journal, error, sent.name, "")
        returned.raised_by, returned.is_misuse = source_of(error, journal, sent.name), error is journal.misuse
        assert record.failure is not None
        return Failed(record.failure)
