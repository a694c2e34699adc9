"""Replaying a run's workflow functions without calling a task: to try new code on it, or to learn its children's."""

import dataclasses
import functools
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from waypost import clock
from waypost.calls.call import Call, Progress
from waypost.calls.children import Lineage, Request, Startable, StartOptions
from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.execution import Execution
from waypost.calls.frame import Frame
from waypost.calls.journal import Journal
from waypost.calls.work import Work
from waypost.calls.workflow_frame import WorkflowFrame
from waypost.definition.plan import Plan
from waypost.errors import ValidationError
from waypost.history import calls
from waypost.history.paths import is_undo, static
from waypost.history.records import Header
from waypost.history.run import Run
from waypost.runtime.jobs import attempts
from waypost.runtime.jobs.collector import Collector
from waypost.runtime.jobs.runner import JobRunner
from waypost.scheduler.jobs import Execute, Failed, Waiting
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.places import Places
from waypost.scheduler.queries import input_of
from waypost.scheduler.scheduler import Scheduler
from waypost.stores.store import Store


class Finding(NamedTuple):
    verdict: Literal["stranded", "changed", "fails"]
    reason: str


class DryChildren:
    """It starts no child, and notes those that the code asks for."""

    def __init__(self, store: Store, parent: Header) -> None:
        self.by_id: dict[str, Any] = {}
        self.inherited: dict[str, Any] = {}  # By name, since these may have gone on under other ids.
        self._parent = store, parent

    def request(self, workflow: Startable[Any], detached: bool, options: StartOptions) -> Request[Any]:
        return workflow._as_child(self._parent, detached, options)

    def generation(self, path: str) -> int:
        return 0

    def meet(self, run_id: str, request: Request[Any]) -> None:
        self.by_id[run_id] = request

    def inherit(self, lineage: Lineage, request: Request[Any]) -> None:
        self.by_id[lineage.run_id] = self.inherited[request.name] = request

    async def successor(self, lineage: Lineage, request: Request[Any]) -> str:
        return lineage.run_id


async def replay_dry(run: Run, plan: Plan, children: DryChildren, deps: Any = None) -> Finding | None:
    """What the run would meet with this code. `run` is a copy for it to alter, and has the plan's digest."""
    bodies = {path for path, vertex in plan.leaves() if vertex.body}
    if not bodies or (run.header.thread_id is not None and not run.joined_thread):
        return None
    for path, node in list(run.nodes.items()):
        if static(path) in bodies and path in run.views and node.status in ("suspended", "pending"):
            if node.status == "pending":  # It is between two attempts.
                run.records[path] = calls.for_next_attempt(run.records.get(path, {}))
            run.nodes[path] = replace(node, status="running", due_at_ms=None)
    run.status, run.header = "running", replace(run.header, deadline_ms=None)
    now_ms = clock.now_ms()
    runner = _DryRunner(None, deps)
    for job in Scheduler(plan, Ledger(run, now_ms)).advance([], now_ms).start:
        if isinstance(job, Execute) and job.place.vertex.body and (finding := await runner.replay(run, job, children)):
            return finding
    return None


async def children_met(store: Store, run: Run, plan: Plan, deps: Any) -> DryChildren:
    """The children that the run's workflow functions have started, but for those functions that have completed."""
    bodies = {path for path, vertex in plan.leaves() if vertex.body}
    children, places = DryChildren(store, run.header), Places(plan)
    for path, view in run.views.items():
        if path in run.records and static(path) in bodies and not is_undo(path):
            place, node = places.at(path), run.nodes[path]
            job = Execute(("step", path, node.turn), place, node, view, input_of(run, place, view))
            await _DryRunner(None, deps).replay(run, job, children)
    return children


class _DryRunner(JobRunner):
    async def replay(self, run: Run, job: Execute, children: DryChildren) -> Finding | None:
        place, node = job.place, job.node
        nowhere, records = _Nowhere(run.usage, None, {}), run.records.get(place.path)
        nowhere.children = children
        execution = Execution(nowhere, place.path, node.key or "", node.attempt, node.turn, records, orchestrates=True)
        real = self._context(run, job, execution)
        context = _DryContext(*(getattr(real, field.name) for field in dataclasses.fields(real)))
        code = functools.partial(attempts.run_here, place.vertex, context, attempts.arguments_of(run, job), place.types)
        step = dataclasses.replace(place.vertex.step, retry_policy=None, timeout_ms=None)
        try:
            outcome, error = await attempts.attempt(step, execution, context, 0, code)
        finally:
            execution.close()
        if isinstance(outcome, Waiting):
            changed = (Finding("changed", ask.reason or "") for ask in outcome.asks if ask.wait.kind == "changed")
            return next(changed, None)
        # Only a failure on the way there is the deploy's doing. Code that has caught up may have reasons of its own.
        is_behind = execution.frame.sequencer.playback.unreached or isinstance(error, ValidationError)
        if isinstance(outcome, Failed) and is_behind:
            return Finding("fails", f"Step {place.path!r} would fail with {outcome.failure.type}: {outcome.failure}")
        return None


class _DryContext(WorkflowFunctionContext[Any, Any]):
    def _make(self, frame: Frame, call: Call) -> Awaitable[Any]:
        """A call that is not on record waits for ever. Only a called workflow is entered."""
        if isinstance(call, Work) and call.frame_type is not WorkflowFrame:
            call.start = lambda: call.caller.move(call, Progress.WAITING)  # type: ignore[method-assign]
        return frame.make(call)


class _Nowhere(Collector):
    def save(self, journal: Journal, entry: calls.Entry, then: Callable[[], None] | None) -> None:
        """Nothing is kept, and no timer is set."""
