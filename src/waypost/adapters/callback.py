"""What an adapter is, and the one that hands each request to the user's own callback."""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from waypost.adapters.envelopes import WorkflowStepOutcome, WorkflowStepRequest
from waypost.adapters.executors import WorkflowStepExecutor, check_executor, execute
from waypost.history.values import check_name


@dataclass(frozen=True)
class WorkflowAdapterCapabilities:
    """What the engine behind an adapter offers. It describes; Waypost decides nothing by it."""

    durable_steps: bool = False
    native_step_retries: bool = False
    signals: bool = False
    explicit_resume: bool = False
    fork: bool = False
    cancellation: bool = False
    durable_timers: bool = False


@runtime_checkable
class WorkflowAdapter(Protocol):
    """Carries the steps that have an `executor_ref` to where they run.

    An adapter may also set `takes_every_step = True`, to get the other steps too, and have
    `async cancel(request)`, which is called for a step that was cancelled or timed out.
    """

    @property
    def backend(self) -> str: ...

    @property
    def capabilities(self) -> WorkflowAdapterCapabilities: ...

    async def dispatch(self, request: WorkflowStepRequest) -> WorkflowStepOutcome: ...


@dataclass(frozen=True)
class CallbackWorkflowAdapter:
    """An adapter made of one plain or async function."""

    backend: str
    callback: WorkflowStepExecutor
    capabilities: WorkflowAdapterCapabilities = field(default_factory=WorkflowAdapterCapabilities)

    def __post_init__(self) -> None:
        check_name(self.backend, "An adapter's backend")
        check_executor(self.callback, f"The callback of the {self.backend} adapter")

    async def dispatch(self, request: WorkflowStepRequest) -> WorkflowStepOutcome:
        return await execute(self.callback, request)


def create_dbos_workflow_adapter(callback: WorkflowStepExecutor) -> CallbackWorkflowAdapter:
    """Label your own call to DBOS. `waypost.engines.dbos` has a ready one."""
    capabilities = WorkflowAdapterCapabilities(
        durable_steps=True,
        native_step_retries=True,
        explicit_resume=True,
        fork=True,
        cancellation=True,
        durable_timers=True,
    )
    return CallbackWorkflowAdapter("dbos", callback, capabilities)


def create_prefect_workflow_adapter(callback: WorkflowStepExecutor) -> CallbackWorkflowAdapter:
    """Label your own call to Prefect. `waypost.engines.prefect` has a ready one."""
    return CallbackWorkflowAdapter("prefect", callback, WorkflowAdapterCapabilities(native_step_retries=True))


def create_restate_workflow_adapter(callback: WorkflowStepExecutor) -> CallbackWorkflowAdapter:
    """Label your own call to Restate. `waypost.engines.restate` has a ready one."""
    capabilities = WorkflowAdapterCapabilities(
        durable_steps=True, native_step_retries=True, signals=True, durable_timers=True
    )
    return CallbackWorkflowAdapter("restate", callback, capabilities)


def create_temporal_workflow_adapter(callback: WorkflowStepExecutor) -> CallbackWorkflowAdapter:
    """Label your own call to Temporal. `waypost.engines.temporal` has a ready one."""
    capabilities = WorkflowAdapterCapabilities(
        durable_steps=True, native_step_retries=True, signals=True, cancellation=True, durable_timers=True
    )
    return CallbackWorkflowAdapter("temporal", callback, capabilities)
