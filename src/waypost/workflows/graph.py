"""A workflow as a graph of steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from waypost.adapters import WorkflowAdapter
from waypost.definition.agents import Agent, AgentObserver, AgentRunStore
from waypost.definition.plan import DEFAULT_MAX_VISITS, Loop, Plan
from waypost.definition.routes import WorkflowRoute
from waypost.definition.steps import (
    WorkflowEdge,
    WorkflowGate,
    WorkflowReducer,
    WorkflowStep,
    as_list,
    as_names,
    as_step,
)
from waypost.history.usage import WorkflowBudget
from waypost.stores.protocols import WorkflowLeaseManager
from waypost.workflows.base import Options, StoreLike, Workflow, as_store

StepLike: TypeAlias = WorkflowStep | Callable[..., Any] | Agent | Workflow
Gates: TypeAlias = Mapping[str, str | WorkflowGate | None] | Sequence[str]


class WorkflowGraph(Workflow):
    _loop: Loop | None = None

    def __init__(
        self,
        *,
        name: str,
        steps: Sequence[StepLike],
        edges: Sequence[WorkflowEdge | WorkflowRoute],
        definition_version: str = "1",
        entrypoints: Sequence[str] | None = None,
        checkpoint_store: StoreLike | None = None,
        run_store: AgentRunStore | None = None,
        adapter: WorkflowAdapter | None = None,
        interrupt_before: Gates = (),
        interrupt_after: Gates = (),
        max_concurrency: int | None = None,
        lease_manager: WorkflowLeaseManager | None = None,
        lease_ttl_ms: int = 30_000,
        lease_heartbeat_ms: int | None = None,
        observer: AgentObserver | None = None,
        reducers: Mapping[str, WorkflowReducer] | None = None,
        budget: WorkflowBudget | None = None,
        state_type: type | None = None,
        max_visits: int = DEFAULT_MAX_VISITS,
    ) -> None:
        plan = Plan(
            name,
            [as_step(step) for step in as_list(steps, "steps")],
            edges,
            version=definition_version,
            entrypoints=entrypoints,
            before=_gates(interrupt_before, "interrupt_before"),
            after=_gates(interrupt_after, "interrupt_after"),
            max_concurrency=max_concurrency,
            reducers=reducers or {},
            loop=self._loop,
            state_type=state_type,
            max_visits=max_visits,
        )
        store = as_store(checkpoint_store)
        super().__init__(
            plan, Options(store, run_store, adapter, lease_manager, lease_ttl_ms, lease_heartbeat_ms, observer, budget)
        )


GraphWorkflow = WorkflowGraph


def _gates(given: Gates, what: str) -> dict[str, WorkflowGate]:
    reasons = given if isinstance(given, Mapping) else dict.fromkeys(as_names(given, what))
    return {name: gate if isinstance(gate, WorkflowGate) else WorkflowGate(gate) for name, gate in reasons.items()}
