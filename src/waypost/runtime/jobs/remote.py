"""Running a step through an adapter, as the caller sees it."""

import contextlib
import logging

from msgspec.structs import replace

from waypost.adapters import WorkflowAdapter, WorkflowStepOutcome
from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.frame import Frame
from waypost.calls.journal import Journal
from waypost.calls.returns import Replace
from waypost.calls.undos import storing_result
from waypost.definition.plan import Vertex
from waypost.errors import (
    WorkflowRejectedError,
)
from waypost.history.calls import Ask
from waypost.history.records import Wait
from waypost.history.run import Run
from waypost.history.values import JsonObject, to_json, to_json_object
from waypost.runtime.jobs.wire import Exchange, Returned, failure_of, request_for, sent_for
from waypost.scheduler.jobs import Completed, Execute, Failed, Outcome, Refused, Waiting

logger = logging.getLogger("waypost")


def goes_to(adapter: WorkflowAdapter | None, vertex: Vertex) -> bool:
    """Of a workflow function, it is the tasks that go."""
    return adapter is not None and bool(vertex.step.executor_ref or getattr(adapter, "takes_every_step", False))


class Dispatch:
    """One execution of a step, on the adapter."""

    def __init__(
        self, adapter: WorkflowAdapter, run: Run, job: Execute, context: WorkflowFunctionContext, journal: Journal
    ) -> None:
        sent = sent_for(run, job, context, journal)
        sent.spent_ms = job.node.spent_ms
        # Cutting it off from here would lose its calls that have an undo.
        self.is_timed_by_worker = job.place.vertex.may_hide_undoable_calls and not job.place.vertex.step.executor_ref
        self._exchange = Exchange(adapter, request_for(run, job, context.input, sent))
        self._journal, self._policy = journal, job.place.vertex.step.retry_policy

    async def cancel(self) -> None:
        await self._exchange.cancel()

    async def send(self, _: Frame) -> Outcome:
        journal, policy = self._journal, self._policy
        outcome, metadata, returned = await self._exchange.complete(journal)
        if outcome.error is None:
            return _unpack(outcome, metadata, returned, journal)
        failure = failure_of(outcome.error)
        if returned.retry is None:  # Nobody has asked the retry policy yet.
            with storing_result() if returned.in_doubt else contextlib.nullcontext():
                raise failure.to_exception()
        told = replace(
            failure,
            dead_end=returned.dead_end,
            retry_after_ms=returned.retry_after_ms,
            rate_limited=returned.rate_limited,
            in_doubt=returned.in_doubt,
        )
        if told == failure and not (policy and policy.retry_if):
            raise failure.to_exception()
        # Raising would ask `retry_if` again, about a stand-in for the exception.
        logger.warning("Step %r failed on attempt %d: %s", journal.path, journal.attempt, failure)
        return Failed(told, returned.retry)


def _unpack(outcome: WorkflowStepOutcome, metadata: JsonObject, returned: Returned, journal: Journal) -> Outcome:
    what = f"The outcome of step {journal.path!r}"
    if returned.refusal:
        return Refused(returned.refusal)
    if outcome.status == "cancelled":
        raise WorkflowRejectedError(str(metadata.get("reason", f"Step {journal.path!r} was cancelled on its engine.")))
    if outcome.status == "suspended":
        suspension = to_json_object(outcome.suspension, what)
        reason = suspension.get("reason")
        wait = Wait("suspension", "suspension", str(journal.turn))
        asks = returned.asks or [Ask(wait, None, reason if isinstance(reason, str) else None, suspension)]
        return Waiting(asks, returned.spent_ms)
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
