"""A run's result, each part of which is made from the run when it is first asked for."""

from collections import UserList
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar, cast

from msgspec.structs import replace

from waypost.definition.agents import AgentRunResult, AgentRunState, AgentSession
from waypost.definition.plan import Plan
from waypost.definition.results import WorkflowRunResult, WorkflowStepResult, WorkflowTraceEvent
from waypost.history.checkpoint import (
    WorkflowCheckpoint,
    WorkflowInterrupt,
    WorkflowState,
)
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import indexed, inside, prefix_of, split_index, split_lap
from waypost.history.records import PENDING
from waypost.history.run import Run
from waypost.history.snapshot import copy_interrupt, to_checkpoint
from waypost.history.usage import NO_USAGE, WorkflowUsage
from waypost.history.values import JsonObject, copy
from waypost.scheduler.queries import last_completed, text_of
from waypost.scheduler.tree import Scope

_MOST_WITH_FRAMES = 40


class Exceptions:
    """The exceptions that this process saw, so that its caller gets them and not their records."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str | None, WorkflowFailure], Exception] = {}

    def add(self, path: str, failure: WorkflowFailure, error: Exception) -> None:
        if len(self._seen) > _MOST_WITH_FRAMES:  # Each failed item would else keep its copy of the state.
            _drop_frames(error)
        self._seen[path, failure] = error
        self._seen.setdefault((None, failure), error)  # For whatever contains the step, and fails with it.

    def get(self, path: str | None, failure: WorkflowFailure) -> Exception:
        seen = self._seen.get((path, failure), self._seen.get((None, failure)))
        return failure.to_exception() if seen is None else seen


def _drop_frames(error: BaseException | None) -> None:
    """The traceback has been logged, and is stored as text."""
    while error is not None and error.__traceback__:
        error.__traceback__, error = None, error.__cause__ or error.__context__


class _Lazy:
    """Stands for a dataclass, whose fields it works out on demand. A copy of it is that plain dataclass."""

    _plain: ClassVar[Any]

    def __new__(cls, *parts: Any, **fields: Any) -> Any:
        return super().__new__(cls) if parts else cls._plain(**fields)  # `dataclasses.replace` gives only fields.

    def __reduce__(self) -> tuple[Any, ...]:
        return self._plain, tuple(getattr(self, name) for name in self._plain.__dataclass_fields__)


class _StepResult(_Lazy, WorkflowStepResult):
    _plain = WorkflowStepResult

    def __init__(self, run: Run, path: str, name: str, iteration: int | None, exceptions: Exceptions) -> None:
        node = self._node = run.nodes[path]
        self._outputs, self._used, self._path = run.outputs, run.step_usage, path
        self.name, self.iteration, self.attempts, self.agent_run_id = (name, iteration, node.attempt, node.child_run_id)
        self.status = "suspended" if node.status == "pending" or node.status == "running" else node.status
        self.error = exceptions.get(path, node.failure) if node.failure else None

    @cached_property
    def output_text(self) -> str:  # type: ignore[override]
        return text_of(self._outputs.get(self._path), self._node.reply)

    @cached_property
    def output(self) -> AgentRunResult | None:  # type: ignore[override]
        if self.status != "completed":
            return None
        name = self._node.reply.agent_name if self._node.reply else None
        return AgentRunResult(self.output_text, copy(self._outputs[self._path]), self.agent_run_id, name, self.usage)

    @cached_property
    def usage(self) -> WorkflowUsage:  # type: ignore[override]
        used = self._used
        if self._path in used:
            return used[self._path]
        return sum((usage for path, usage in used.copy().items() if inside(path, self._path)), NO_USAGE)


def _step_results(
    run: Run, names: tuple[str, ...], path: str, lap: int | None, exceptions: Exceptions
) -> Iterator[WorkflowStepResult]:
    prefix = prefix_of(indexed(path, lap) if lap else path)
    for name in names:
        if run.nodes.get(prefix + name, PENDING).status not in ("pending", "running"):
            yield _StepResult(run, prefix + name, name, lap, exceptions)


def _results_with_visits(run: Run, exceptions: Exceptions) -> Iterator[WorkflowStepResult]:
    """Of a graph with a cycle, in the order in which its steps began."""
    names = set(run.header.steps)
    for path, node in run.nodes.copy().items():
        name, visit = split_index(path) if path in run.arrivals else (path, None)
        if name in names and node.status not in ("pending", "running"):
            yield _StepResult(run, path, name, visit, exceptions)


class LazyResult(_Lazy, WorkflowRunResult):
    """Of a run that nothing changes any more. What that has shed is read from the store when it is asked for."""

    _plain = WorkflowRunResult

    def __init__(
        self,
        run: Run,
        exceptions: Exceptions | None = None,
        session: AgentSession | None = None,
        plan: Plan | None = None,
    ) -> None:
        header = run.header
        self._body = plan.body if plan else None  # Without its code, the value is JSON.
        self.run, self._state = run, run.state
        self._exceptions = exceptions or Exceptions()
        self._given_session = session
        self.run_id, self.name = header.run_id, header.workflow_name
        self.forked_from_run_id = header.forked_from_run_id
        self.status, self.usage = run.status, run.usage
        self.due_at_ms, self.stop_reason = run.due_at_ms, run.stop_reason
        self.error = self._exceptions.get(None, run.failure) if run.failure else None

    def __repr__(self) -> str:
        return f"WorkflowRunResult(run_id={self.run_id!r}, name={self.name!r}, status={self.status!r})"

    @cached_property
    def _whole(self) -> Run:
        run = self.run
        return run.recall(run.run_id, run.sequence) if run.shed and run.recall else run

    def _value(self) -> Any:
        output = self.run.outputs.get(next(reversed(self.run.outputs), ""))
        return self._body.signature.result.load(output, f"The result of {self.name}") if self._body else copy(output)

    @cached_property
    def state(self) -> WorkflowState:  # type: ignore[override]
        return copy(self._state)

    @cached_property
    def session(self) -> AgentSession:  # type: ignore[override]
        given = self._given_session or AgentSession(self.run.header.session_id or self.run_id)
        return AgentSession(given.id, copy(self._state), copy(dict(given.metadata)))

    @cached_property
    def step_results(self) -> list[WorkflowStepResult]:  # type: ignore[override]
        run = self._whole
        if not run.visits.keys().isdisjoint(run.header.steps):
            return list(_results_with_visits(run, self._exceptions))
        laps = range(1, run.laps[""] + 1) if "" in run.laps else [None]
        return [each for lap in laps for each in _step_results(run, run.header.steps, "", lap, self._exceptions)]

    @cached_property
    def text(self) -> str:  # type: ignore[override]
        path = next(reversed(self.run.outputs), None)
        return "" if path is None else text_of(self.run.outputs[path])

    @cached_property
    def trace(self) -> list[WorkflowTraceEvent]:  # type: ignore[override]
        events = []
        for event in self._whole.trace.copy():
            lap, name = split_lap(event.path) if event.path else (None, event.path)
            if name and name in self._whole.arrivals:
                name, lap = split_index(name)
            events.append(WorkflowTraceEvent(event.type, self.name, name, event.status, lap, self.run_id, event.error))
        return events

    @cached_property
    def checkpoint(self) -> WorkflowCheckpoint | None:  # type: ignore[override]
        return to_checkpoint(self._whole)

    @cached_property
    def interrupts(self) -> list[WorkflowInterrupt]:  # type: ignore[override]
        return [copy_interrupt(interrupt) for interrupt in self.run.interrupts.copy().values()]

    @cached_property
    def state_snapshot(self) -> AgentRunState | None:  # type: ignore[override]
        run = self._whole
        steps: list[JsonObject] = [
            {"name": step.name, "status": step.status, "iteration": step.iteration, "attempts": step.attempts}
            for step in self.step_results
        ]
        children = [node.child_run_id for node in run.nodes.copy().values() if node.child_run_id]
        about = {"workflow_name": self.name, "parent_run_id": run.header.parent_run_id}
        error = run.failure.message if run.failure else None
        metadata, reason = about | copy(run.header.metadata), error if self.status == "cancelled" else None
        return AgentRunState(self.run_id, self.status, steps, children, self.text, error, metadata, reason)


class _Tail(UserList[WorkflowStepResult]):
    """A list whose end is at hand. Most stop conditions read no more, and the rest costs a read of the whole log."""

    def __init__(self, end: list[WorkflowStepResult], load: Callable[[], list[WorkflowStepResult]] | None = None):
        self._end, self._load = end, load

    @cached_property
    def data(self) -> list[WorkflowStepResult]:  # type: ignore[override]
        return self._load() if self._load else self._end

    def __bool__(self) -> bool:
        return bool(self._end or self.data)

    def __getitem__(self, index: Any) -> Any:
        bounds = (index.start, index.stop or -1) if isinstance(index, slice) else (index,)
        near = all(type(bound) is int and -len(self._end) <= bound < 0 for bound in bounds)
        return (self._end if near and getattr(index, "step", None) is None else self.data)[index]

    def copy(self) -> Any:
        return self.data.copy()


class ResultSoFar(LazyResult):
    """What a loop's stop condition is given: that loop's steps, and its state as a read-only view."""

    def __init__(
        self, run: Run, scope: Scope, state: JsonObject, earlier: list[WorkflowStepResult], exceptions: Exceptions
    ) -> None:
        super().__init__(replace(run), exceptions)  # The run may shed while a condition reads this.
        self._scope, self._state = scope, state
        self._earlier = earlier  # Shared from lap to lap, so that reading the results does not make them all anew.
        self.name = scope.plan.name
        self.state = scope.view(state)
        self.checkpoint = None

    @cached_property
    def step_results(self) -> list[WorkflowStepResult]:  # type: ignore[override]
        scope, shed = self._scope, self.run.shed.get(self._scope.path)
        if shed is None or shed.through <= self._laps_read():
            return self._all_laps(self.run)
        latest = self._of_laps(self.run, range(shed.through + 1, (scope.lap or 0) + 1))
        return cast("list[WorkflowStepResult]", _Tail(latest, lambda: self._all_laps(self._whole)))

    def _laps_read(self) -> int:
        return (self._earlier[-1].iteration or 0) if self._earlier else 0

    def _all_laps(self, run: Run) -> list[WorkflowStepResult]:
        self._earlier += self._of_laps(run, range(self._laps_read() + 1, (self._scope.lap or 0) + 1))
        return self._earlier.copy()

    def _of_laps(self, run: Run, laps: range) -> list[WorkflowStepResult]:
        names, path = self._scope.plan.names, self._scope.path
        return [each for lap in laps for each in _step_results(run, names, path, lap, self._exceptions)]

    @cached_property
    def text(self) -> str:  # type: ignore[override]
        path = last_completed(self.run, self._scope.plan, self._scope.prefix)
        return "" if path is None else text_of(self.run.outputs[path])
