"""A plan, with everything that running it takes."""

from dataclasses import dataclass

from waypost.adapters import WorkflowAdapter
from waypost.definition.agents import AgentObserver, AgentRunStore
from waypost.definition.plan import Plan
from waypost.history.usage import WorkflowBudget
from waypost.runtime.keeper import Keeper


@dataclass(frozen=True, slots=True)
class Setup:
    plan: Plan
    keeper: Keeper
    run_store: AgentRunStore | None
    adapter: WorkflowAdapter | None
    observer: AgentObserver | None
    budget: WorkflowBudget | None
    lease_ttl_ms: int
    lease_heartbeat_ms: int
