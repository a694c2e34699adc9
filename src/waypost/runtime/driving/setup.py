"""A plan, with everything that running it takes."""

from dataclasses import dataclass
from typing import Protocol

from waypost.adapters import WorkflowAdapter
from waypost.definition.agents import AgentObserver, AgentRunStore
from waypost.definition.plan import Plan
from waypost.errors import WorkflowDefinitionMismatchError
from waypost.history.run import Run
from waypost.history.usage import WorkflowBudget
from waypost.history.values import JsonObject, check_name
from waypost.runtime.driving.storage import Storage


class OtherBackendError(WorkflowDefinitionMismatchError):
    """The run's steps are on an engine that this process does not send steps to."""


@dataclass(frozen=True, slots=True)
class Setup:
    plan: Plan
    storage: Storage
    run_store: AgentRunStore | None
    adapter: WorkflowAdapter | None
    observer: AgentObserver | None
    budget: WorkflowBudget | None
    lease_ttl_ms: int
    lease_heartbeat_ms: int
    arguments: JsonObject | None = None  # From `with_args`, for the first state of its runs.

    @property
    def backend(self) -> str | None:
        if self.adapter is None:
            return None
        return check_name(getattr(self.adapter, "backend", None), "An adapter's backend")

    def check_backend(self, run: Run) -> None:
        """A step may still be running on the engine, which also has the steps' deps."""
        if run.backend not in (self.backend, None):
            run_id = run.run_id if run.sequence >= 0 else run.header.forked_from_run_id  # A retry is not stored yet.
            here = f"go to {self.backend}" if self.backend else "run locally"
            raise OtherBackendError(
                f"Run {run_id} sends its steps to {run.backend}, and here they would {here}. "
                f"Give the workflow its {run.backend} adapter, or fork the run to take it elsewhere."
            )


class Runnable(Protocol):
    @property
    def setup(self) -> Setup: ...
