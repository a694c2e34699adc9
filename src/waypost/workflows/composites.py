"""Graphs of a fixed form: a chain, a fan, and a chain that repeats."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict, Unpack

from waypost.adapters import WorkflowAdapter
from waypost.definition.agents import AgentObserver, AgentRunStore
from waypost.definition.plan import Loop
from waypost.definition.steps import WorkflowEdge, WorkflowReducer, WorkflowStopCondition, as_list, as_step
from waypost.errors import ValidationError
from waypost.history.usage import WorkflowBudget
from waypost.stores.protocols import WorkflowLeaseManager
from waypost.workflows.base import StoreLike
from waypost.workflows.graph import Gates, StepLike, WorkflowGraph


class GraphOptions(TypedDict, total=False):
    checkpoint_store: StoreLike | None
    definition_version: str
    adapter: WorkflowAdapter | None
    interrupt_before: Gates
    interrupt_after: Gates
    max_concurrency: int | None
    lease_manager: WorkflowLeaseManager | None
    lease_ttl_ms: int
    lease_heartbeat_ms: int | None
    observer: AgentObserver | None
    reducers: Mapping[str, WorkflowReducer] | None
    budget: WorkflowBudget | None
    state_type: type | None


class SequentialAgent(WorkflowGraph):
    """Runs its steps one after another."""

    def __init__(
        self,
        *,
        name: str,
        steps: Sequence[StepLike],
        run_store: AgentRunStore | None = None,
        **options: Unpack[GraphOptions],
    ) -> None:
        chain = [as_step(step) for step in as_list(steps, "steps")]
        edges = [WorkflowEdge(first.name, second.name) for first, second in itertools.pairwise(chain)]
        super().__init__(name=name, steps=chain, edges=edges, run_store=run_store, **options)


class ParallelAgent(WorkflowGraph):
    """Runs its steps at the same time."""

    def __init__(
        self,
        *,
        name: str,
        steps: Sequence[StepLike],
        run_store: AgentRunStore | None = None,
        **options: Unpack[GraphOptions],
    ) -> None:
        super().__init__(name=name, steps=steps, edges=(), run_store=run_store, **options)
        writers: dict[str, str] = {}
        for step in self.plan.names:
            for key in self.plan.keys_of(step):
                if key not in self.plan.reducers and writers.setdefault(key, step) != step:
                    raise ValidationError(
                        f"Steps {writers[key]!r} and {step!r} of {name!r} run in parallel, and both write {key!r}. "
                        f"Use two keys, or add reducers={{{key!r}: ...}}."
                    )


class LoopAgent(SequentialAgent):
    """Runs its steps in order, lap after lap, until `stop_condition` holds or `max_iterations` have run."""

    def __init__(
        self,
        *,
        name: str,
        steps: Sequence[StepLike],
        max_iterations: int,
        stop_condition: WorkflowStopCondition | None = None,
        run_store: AgentRunStore | None = None,
        on_exhausted: Literal["complete", "fail"] = "complete",
        **options: Unpack[GraphOptions],
    ) -> None:
        self._loop = Loop(max_iterations, stop_condition, on_exhausted)
        self.max_iterations, self.stop_condition = max_iterations, stop_condition
        super().__init__(name=name, steps=steps, run_store=run_store, **options)
