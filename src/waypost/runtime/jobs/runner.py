"""Doing the scheduler's jobs: calling a step or a condition, and saying what came of it."""

import functools
import logging
from typing import Any

from waypost.adapters import WorkflowAdapter
from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.execution import Execution, State
from waypost.calls.user_code import call
from waypost.calls.views import AnswersView
from waypost.definition.agents import library_of
from waypost.definition.results import WorkflowStepResult
from waypost.definition.steps import WorkflowContext
from waypost.history.failure import WorkflowFailure
from waypost.history.run import Run
from waypost.history.values import JsonObject, copy, to_json
from waypost.runtime.jobs import attempts, remote
from waypost.runtime.jobs.remote_tasks import TaskSender
from waypost.runtime.jobs.spans import Spans
from waypost.runtime.jobs.undos import prepare_shield
from waypost.runtime.results import Exceptions, ResultSoFar
from waypost.scheduler.jobs import (
    CheckEdges,
    CheckRetry,
    CheckStop,
    Completed,
    Execute,
    Failed,
    Outcome,
    Refused,
    Restarted,
    Verdict,
    Waiting,
)
from waypost.scheduler.surroundings import iteration_of, surroundings
from waypost.scheduler.tree import Place

logger = logging.getLogger("waypost")

_STATUS = {Completed: "completed", Failed: "failed", Refused: "cancelled", Waiting: "suspended", Restarted: "completed"}


def _edge_context(run: Run, source: Place, target: str, state: JsonObject) -> WorkflowContext[Any]:
    scope = source.scope
    return WorkflowContext(
        run.run_id,
        scope.plan.name,
        source.vertex.step.name,
        target,
        scope.view(state),
        run.nodes[source.path].status,
        copy(run.outputs.get(source.path)),
        AnswersView(run.resume_values, scope.prefix),
        iteration_of(source),
    )


class JobRunner:
    """For one run, while one driver has it."""

    def __init__(self, adapter: WorkflowAdapter | None, deps: Any) -> None:
        self.exceptions = Exceptions()
        self.spans: Spans | None = None
        self._adapter = adapter
        self._deps = deps
        self._lap_results: dict[tuple[str, int], list[WorkflowStepResult]] = {}

    async def execute(self, run: Run, job: Execute, execution: Execution) -> Outcome:
        place, context = job.place, self._context(run, job, execution)
        dispatch = None
        if self._adapter and remote.goes_to(self._adapter, place.vertex):
            if place.vertex.body:
                execution.journal.send_task = TaskSender(self._adapter, run, job, context, execution)
            else:
                dispatch = remote.Dispatch(self._adapter, run, job, context, execution.journal)
        prepare_shield(run, job, execution, context, is_remote=dispatch is not None)
        span = self.spans.start_attempt(place.path, job.node.attempt) if self.spans else None
        outcome: Outcome | None = None
        error = None
        code: attempts.StepCode = (
            dispatch.send
            if dispatch
            else functools.partial(
                attempts.run_here, place.vertex, context, attempts.arguments_of(run, job), place.types
            )
        )
        if (step := place.vertex.step).limit:
            if library_of(step.agent) and not dispatch:
                execution.journal.model_limits = step.limits
            else:
                code = functools.partial(attempts.within_limits, job, code)
        spent_ms = None if dispatch and dispatch.is_timed_by_worker else job.node.spent_ms
        try:
            outcome, error = await attempts.attempt(step, execution, context, spent_ms, code)
        finally:
            if dispatch and (execution.state is State.CANCELLED or error):
                await dispatch.cancel()
            if self.spans:
                self.spans.end(span, _STATUS[type(outcome)] if outcome else "cancelled", error)
        if error is not None and isinstance(outcome, Failed | Refused):
            if isinstance(outcome, Failed):
                level = logging.WARNING if outcome.retry else logging.ERROR
                message = "Step %r of run %s failed on attempt %d."
                logger.log(level, message, place.path, run.run_id, job.node.attempt, exc_info=error)
            self.exceptions.add(place.path, outcome.failure, error)
        return outcome

    def _context(self, run: Run, job: Execute, execution: Execution) -> WorkflowFunctionContext:
        place, scope = job.place, job.place.scope
        context = WorkflowFunctionContext(
            run.header.run_id,
            scope.plan.name,
            place.vertex.step.name,
            job.node.attempt,
            execution.journal.key,
            copy(job.input),
            scope.view(job.state),
            AnswersView(run.resume_values, scope.prefix),
            self._deps,
            _own_frame=execution.frame,
        )
        context.iteration, context.item_index, context.errors = surroundings(run, place)
        return context

    async def consult(self, run: Run, job: CheckEdges | CheckStop | CheckRetry) -> Verdict | Failed:
        try:
            if isinstance(job, CheckEdges):
                return await self._check_edges(run, job)
            if isinstance(job, CheckStop):
                return Verdict([await self._should_stop(run, job)])
            policy = job.place.vertex.step.retry_policy
            assert policy is not None and policy.retry_if is not None
            return Verdict([bool(await call(policy.retry_if, self.exceptions.get(None, job.failure)))])
        except Exception as error:
            logger.exception("A condition at %r in run %s raised, which fails the run.", job.key[1], run.run_id)
            failure = WorkflowFailure.of(error)
            self.exceptions.add(job.key[1], failure, error)
            return Failed(failure)

    async def _check_edges(self, run: Run, job: CheckEdges) -> Verdict:
        verdict = Verdict([])
        for edge, source in job.edges:
            assert edge.condition is not None
            state = run.state_for_edge(source.scope.prefix + edge.id, job.state)
            verdict.values.append(bool(await call(edge.condition, _edge_context(run, source, edge.target, state))))
        if job.choose and (route := job.place.vertex.route) and route.choose:
            choice = await call(route.choose, _edge_context(run, job.place, "", job.state))
            verdict.choice = to_json(choice, f"The choice of the route from {route.source!r}")
        return verdict

    async def _should_stop(self, run: Run, job: CheckStop) -> bool:
        scope = job.scope
        assert scope.plan.loop is not None and scope.plan.loop.stop_condition is not None
        # A new attempt of a nested loop may have mended earlier laps.
        earlier = self._lap_results.setdefault((scope.path, run.nodes[scope.path].turn if scope.holder else 0), [])
        return bool(
            await call(scope.plan.loop.stop_condition, ResultSoFar(run, scope, job.state, earlier, self.exceptions))
        )
