"""All that is public. The modules behind these names may change."""

from . import errors as errors
from .adapters import (
    WORKFLOW_ADAPTER_SCHEMA_VERSION,
    CallbackWorkflowAdapter,
    WorkflowAdapter,
    WorkflowAdapterCapabilities,
    WorkflowStepExecutor,
    WorkflowStepExecutorRegistry,
    WorkflowStepOutcome,
    WorkflowStepRequest,
    create_dbos_workflow_adapter,
    create_prefect_workflow_adapter,
    create_restate_workflow_adapter,
    create_temporal_workflow_adapter,
)
from .blocking import iter_sync, run_sync
from .calls.children import ChildRun
from .calls.context import Context, WorkflowFunctionContext, current_step
from .calls.retries import WorkflowRetryPolicy, WorkflowRetryPredicate
from .calls.returns import Replace, WorkflowFunctionResult
from .calls.tasks import Task, task
from .definition.agents import (
    Agent,
    AgentObserver,
    AgentRunResult,
    AgentRunState,
    AgentRunStore,
    AgentSession,
    InMemoryAgentRunStore,
)
from .definition.results import (
    WorkflowRunResult,
    WorkflowStepResult,
    WorkflowTraceEvent,
    validate_workflow_expectations,
)
from .definition.routes import WorkflowRoute, WorkflowRouteChooser
from .definition.steps import (
    WorkflowContext,
    WorkflowEdge,
    WorkflowEdgeCondition,
    WorkflowErrorPolicy,
    WorkflowFunctionExecutor,
    WorkflowGate,
    WorkflowStep,
    WorkflowStopCondition,
    workflow_step,
)
from .errors import (
    ValidationError,
    WaypostError,
    WorkflowConflictError,
    WorkflowDefinitionMismatchError,
    WorkflowEngineError,
    WorkflowInterruptError,
    WorkflowLeaseLostError,
    WorkflowRejectedError,
    WorkflowRunError,
    WorkflowRunNotFoundError,
    WorkflowStepError,
    WorkflowStoreError,
    WorkflowTimeoutError,
)
from .history.attachments import Attachment
from .history.checkpoint import (
    WORKFLOW_CHECKPOINT_SCHEMA_VERSION,
    WorkflowCheckpoint,
    WorkflowCheckpointMigration,
    WorkflowCheckpointStatus,
    WorkflowInterrupt,
    WorkflowInterruptPhase,
    WorkflowNodeCheckpoint,
    WorkflowNodeStatus,
    WorkflowRunStatus,
    WorkflowState,
    WorkflowStepStatus,
    WorkflowTransition,
    deserialize_workflow_checkpoint,
    serialize_workflow_checkpoint,
    workflow_checkpoint_from_json,
    workflow_checkpoint_to_json,
)
from .history.failure import WorkflowFailure
from .history.limits import Limit
from .history.migration import migrate_workflow_checkpoint, migrate_workflow_checkpoint_payload
from .history.usage import WorkflowBudget, WorkflowUsage
from .history.values import JsonValue
from .runtime.client import WorkflowClient
from .runtime.events import WorkflowEvent, WorkflowStream, stream_events
from .runtime.schedules.schedule import Schedule
from .runtime.workers.hooks import FinishNotice, QuestionNotice
from .runtime.workers.pruning import Retention
from .runtime.workers.worker import Worker
from .stores.conversations import WorkflowThread
from .stores.listing import InboxItem, Page, RunSummary
from .stores.memory import (
    InMemoryWorkflowCheckpointStore,
    InMemoryWorkflowLeaseManager,
    create_in_memory_workflow_checkpoint_store,
    create_in_memory_workflow_lease_manager,
)
from .stores.postgres import (
    PostgresWorkflowCheckpointStore,
    PostgresWorkflowLeaseManager,
    create_postgres_workflow_checkpoint_store,
    create_postgres_workflow_lease_manager,
)
from .stores.protocols import (
    CheckpointStorage,
    WorkflowCheckpointStore,
    WorkflowExecutionLease,
    WorkflowLeaseManager,
)
from .stores.retention import Removal
from .stores.sealing.keys import new_key
from .stores.spending import Spending
from .stores.sqlite import (
    SQLiteWorkflowCheckpointStore,
    SQLiteWorkflowLeaseManager,
    create_sqlite_workflow_checkpoint_store,
    create_sqlite_workflow_lease_manager,
)
from .stores.urls import open_store
from .workflows.actions import (
    cancel_workflow,
    fork_workflow,
    migrate_workflow_run_checkpoint,
    resume_workflow,
    retry_workflow,
    run_workflow,
    start_workflow,
    upgrade_workflow,
)
from .workflows.base import Workflow, WorkflowAgent
from .workflows.builder import WorkflowBuilder
from .workflows.composites import LoopAgent, ParallelAgent, SequentialAgent
from .workflows.functions import FunctionWorkflow, workflow
from .workflows.graph import GraphWorkflow, WorkflowGraph

__all__ = [
    "WORKFLOW_ADAPTER_SCHEMA_VERSION",
    "WORKFLOW_CHECKPOINT_SCHEMA_VERSION",
    "Agent",
    "AgentObserver",
    "AgentRunResult",
    "AgentRunState",
    "AgentRunStore",
    "AgentSession",
    "Attachment",
    "CallbackWorkflowAdapter",
    "CheckpointStorage",
    "ChildRun",
    "Context",
    "FinishNotice",
    "FunctionWorkflow",
    "GraphWorkflow",
    "InMemoryAgentRunStore",
    "InMemoryWorkflowCheckpointStore",
    "InMemoryWorkflowLeaseManager",
    "InboxItem",
    "JsonValue",
    "Limit",
    "LoopAgent",
    "Page",
    "ParallelAgent",
    "PostgresWorkflowCheckpointStore",
    "PostgresWorkflowLeaseManager",
    "QuestionNotice",
    "Removal",
    "Replace",
    "Retention",
    "RunSummary",
    "SQLiteWorkflowCheckpointStore",
    "SQLiteWorkflowLeaseManager",
    "Schedule",
    "SequentialAgent",
    "Spending",
    "Task",
    "ValidationError",
    "WaypostError",
    "Worker",
    "Workflow",
    "WorkflowAdapter",
    "WorkflowAdapterCapabilities",
    "WorkflowAgent",
    "WorkflowBudget",
    "WorkflowBuilder",
    "WorkflowCheckpoint",
    "WorkflowCheckpointMigration",
    "WorkflowCheckpointStatus",
    "WorkflowCheckpointStore",
    "WorkflowClient",
    "WorkflowConflictError",
    "WorkflowContext",
    "WorkflowDefinitionMismatchError",
    "WorkflowEdge",
    "WorkflowEdgeCondition",
    "WorkflowEngineError",
    "WorkflowErrorPolicy",
    "WorkflowEvent",
    "WorkflowExecutionLease",
    "WorkflowFailure",
    "WorkflowFunctionContext",
    "WorkflowFunctionExecutor",
    "WorkflowFunctionResult",
    "WorkflowGate",
    "WorkflowGraph",
    "WorkflowInterrupt",
    "WorkflowInterruptError",
    "WorkflowInterruptPhase",
    "WorkflowLeaseLostError",
    "WorkflowLeaseManager",
    "WorkflowNodeCheckpoint",
    "WorkflowNodeStatus",
    "WorkflowRejectedError",
    "WorkflowRetryPolicy",
    "WorkflowRetryPredicate",
    "WorkflowRoute",
    "WorkflowRouteChooser",
    "WorkflowRunError",
    "WorkflowRunNotFoundError",
    "WorkflowRunResult",
    "WorkflowRunStatus",
    "WorkflowState",
    "WorkflowStep",
    "WorkflowStepError",
    "WorkflowStepExecutor",
    "WorkflowStepExecutorRegistry",
    "WorkflowStepOutcome",
    "WorkflowStepRequest",
    "WorkflowStepResult",
    "WorkflowStepStatus",
    "WorkflowStopCondition",
    "WorkflowStoreError",
    "WorkflowStream",
    "WorkflowThread",
    "WorkflowTimeoutError",
    "WorkflowTraceEvent",
    "WorkflowTransition",
    "WorkflowUsage",
    "cancel_workflow",
    "create_dbos_workflow_adapter",
    "create_in_memory_workflow_checkpoint_store",
    "create_in_memory_workflow_lease_manager",
    "create_postgres_workflow_checkpoint_store",
    "create_postgres_workflow_lease_manager",
    "create_prefect_workflow_adapter",
    "create_restate_workflow_adapter",
    "create_sqlite_workflow_checkpoint_store",
    "create_sqlite_workflow_lease_manager",
    "create_temporal_workflow_adapter",
    "current_step",
    "deserialize_workflow_checkpoint",
    "fork_workflow",
    "iter_sync",
    "migrate_workflow_checkpoint",
    "migrate_workflow_checkpoint_payload",
    "migrate_workflow_run_checkpoint",
    "new_key",
    "open_store",
    "resume_workflow",
    "retry_workflow",
    "run_sync",
    "run_workflow",
    "serialize_workflow_checkpoint",
    "start_workflow",
    "stream_events",
    "task",
    "upgrade_workflow",
    "validate_workflow_expectations",
    "workflow",
    "workflow_checkpoint_from_json",
    "workflow_checkpoint_to_json",
    "workflow_step",
]
