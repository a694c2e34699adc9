"""Building a graph a call at a time. A builder never changes: each method returns a new one."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from waypost.adapters import WorkflowAdapter
from waypost.definition.agents import AgentObserver, AgentRunStore
from waypost.definition.plan import DEFAULT_MAX_VISITS
from waypost.definition.routes import WorkflowRoute, WorkflowRouteChooser
from waypost.definition.steps import (
    WorkflowEdge,
    WorkflowEdgeCondition,
    WorkflowGate,
    WorkflowReducer,
    WorkflowStep,
    as_step,
)
from waypost.errors import ValidationError
from waypost.history.usage import WorkflowBudget
from waypost.history.values import check_name
from waypost.stores.protocols import WorkflowLeaseManager
from waypost.workflows.base import StoreLike
from waypost.workflows.graph import StepLike, WorkflowGraph


@dataclass(slots=True, eq=False)
class _Addition:
    """What one call added. Together they form a tree, which shows any result that was thrown away."""

    call: str
    builder: Callable[[], object]  # A weak reference to the result.
    parent: "_Addition | None" = None
    steps: Sequence[WorkflowStep] = ()
    entrypoints: Sequence[str] = ()
    edges: Sequence[WorkflowEdge | WorkflowRoute] = ()
    before: Mapping[str, WorkflowGate] = field(default_factory=dict)
    after: Mapping[str, WorkflowGate] = field(default_factory=dict)
    children: "list[_Addition]" = field(default_factory=list)
    built: bool = False  # It, or one that came from it.

    def lineage(self) -> "Iterator[_Addition]":
        addition: _Addition | None = self
        while addition:
            yield addition
            addition = addition.parent

    def thrown_away(self) -> bool:
        branch = [self]
        for addition in branch:
            if addition.built or addition.builder() is not None:
                return False
            branch += addition.children
        return True


class WorkflowBuilder:
    def __init__(self, name: str, *, definition_version: str = "1", state_type: type | None = None) -> None:
        self.name = check_name(name, "A workflow's name")
        self.definition_version = check_name(definition_version, "definition_version")
        self._state_type = state_type
        self._last = _Addition("", weakref.ref(self))

    def _then(self, call: str) -> tuple[Self, _Addition]:
        builder = copy.copy(self)
        builder._last = _Addition(call, weakref.ref(builder), self._last)
        self._last.children.append(builder._last)
        return builder, builder._last

    def add_step(self, step: StepLike, *, entrypoint: bool = False, after: str | Sequence[str] = ()) -> Self:
        """A function, agent or workflow becomes a step of its own name, whose output goes to that key."""
        step = as_step(step)
        sources: Any = after if isinstance(after, list | tuple) else [after]
        edges = [WorkflowEdge(source, step.name) for source in sources]
        builder, addition = self._then(f"add_step({step.name!r})")
        addition.steps, addition.edges, addition.entrypoints = ([step], edges, [step.name] if entrypoint else [])
        return builder

    def add_edge(
        self,
        source: str,
        target: str,
        *,
        condition: WorkflowEdgeCondition | None = None,
        name: str | None = None,
        definition_revision: str | None = None,
        on_error: bool = False,
        on_reject: bool = False,
    ) -> Self:
        """An edge may close a cycle. One `on_error` is taken if its source fails, and one `on_reject` if refused."""
        edge = WorkflowEdge(source, target, condition, name, definition_revision, on_error, on_reject)
        builder, addition = self._then(f"add_edge({source!r}, {target!r})")
        addition.edges = [edge]
        return builder

    def add_route(
        self,
        source: str,
        targets: Sequence[str],
        *,
        choose: WorkflowRouteChooser | None = None,
        definition_revision: str | None = None,
    ) -> Self:
        """Go on to the target that `choose(ctx)` names, or else the step's output: one, a list, or None for none."""
        route = WorkflowRoute(source, targets, choose, definition_revision)
        builder, addition = self._then(f"add_route({source!r}, ...)")
        addition.edges = [route]
        return builder

    def interrupt_before(
        self, step_name: str, *, reason: str | None = None, show: Sequence[str] = (), timeout_ms: int | None = None
    ) -> Self:
        """Wait for approval before the step. `show` names the state keys that the approver sees."""
        gates = {check_name(step_name, "A gate's step name"): WorkflowGate(reason, show, timeout_ms)}
        builder, addition = self._then(f"interrupt_before({step_name!r})")
        addition.before = gates
        return builder

    def interrupt_after(
        self, step_name: str, *, reason: str | None = None, show: Sequence[str] = (), timeout_ms: int | None = None
    ) -> Self:
        """Wait for approval of the step's result, before anything that follows it."""
        gates = {check_name(step_name, "A gate's step name"): WorkflowGate(reason, show, timeout_ms)}
        builder, addition = self._then(f"interrupt_after({step_name!r})")
        addition.after = gates
        return builder

    def build(
        self,
        *,
        checkpoint_store: StoreLike | None = None,
        run_store: AgentRunStore | None = None,
        adapter: WorkflowAdapter | None = None,
        max_concurrency: int | None = None,
        lease_manager: WorkflowLeaseManager | None = None,
        lease_ttl_ms: int = 30_000,
        lease_heartbeat_ms: int | None = None,
        observer: AgentObserver | None = None,
        reducers: Mapping[str, WorkflowReducer] | None = None,
        budget: WorkflowBudget | None = None,
        state_type: type | None = None,
        max_visits: int = DEFAULT_MAX_VISITS,
    ) -> WorkflowGraph:
        additions = list(self._last.lineage())[::-1]
        for addition in additions:
            addition.built = True
        for child in (child for addition in additions for child in addition.children):
            if child.thrown_away():
                raise ValidationError(
                    f"The result of {child.call} on the builder of {self.name!r} was thrown away, so the workflow "
                    f"would lack it. A builder never changes; write: builder = builder.{child.call}"
                )
        return WorkflowGraph(
            name=self.name,
            steps=[step for addition in additions for step in addition.steps],
            edges=[edge for addition in additions for edge in addition.edges],
            definition_version=self.definition_version,
            entrypoints=[name for addition in additions for name in addition.entrypoints],
            checkpoint_store=checkpoint_store,
            run_store=run_store,
            adapter=adapter,
            interrupt_before={name: gate for addition in additions for name, gate in addition.before.items()},
            interrupt_after={name: gate for addition in additions for name, gate in addition.after.items()},
            max_concurrency=max_concurrency,
            lease_manager=lease_manager,
            lease_ttl_ms=lease_ttl_ms,
            lease_heartbeat_ms=lease_heartbeat_ms,
            observer=observer,
            reducers=reducers,
            budget=budget,
            state_type=state_type or self._state_type,
            max_visits=max_visits,
        )
