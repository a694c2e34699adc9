"""The contract for running a step somewhere else: what is sent, what comes back, and who carries it."""

from waypost.adapters.callback import (
    CallbackWorkflowAdapter,
    WorkflowAdapter,
    WorkflowAdapterCapabilities,
    create_dbos_workflow_adapter,
    create_prefect_workflow_adapter,
    create_restate_workflow_adapter,
    create_temporal_workflow_adapter,
)
from waypost.adapters.envelopes import (
    WORKFLOW_ADAPTER_SCHEMA_VERSION,
    WorkflowStepOutcome,
    WorkflowStepRequest,
)
from waypost.adapters.executors import WorkflowStepExecutor, WorkflowStepExecutorRegistry

__all__ = [
    "WORKFLOW_ADAPTER_SCHEMA_VERSION",
    "CallbackWorkflowAdapter",
    "WorkflowAdapter",
    "WorkflowAdapterCapabilities",
    "WorkflowStepExecutor",
    "WorkflowStepExecutorRegistry",
    "WorkflowStepOutcome",
    "WorkflowStepRequest",
    "create_dbos_workflow_adapter",
    "create_prefect_workflow_adapter",
    "create_restate_workflow_adapter",
    "create_temporal_workflow_adapter",
]
