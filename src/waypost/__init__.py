"""Durable workflows for AI agents. All that is public is listed here; the modules behind it may change."""

from waypost import integrations as integrations  # It registers the agent libraries.
from waypost.adapters import (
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
from waypost.blocking import iter_sync, run_sync
from waypost.calls.children import ChildRun
from waypost.calls.context import Context, WorkflowFunctionContext, current_step
from waypost.calls.retries import WorkflowRetryPolicy, WorkflowRetryPredicate
from waypost.calls.tasks import Task, task
from waypost.definition.agents import (
    Agent,
    AgentObserver,
    AgentRunResult,
    AgentRunState,
    AgentRunStore,
    AgentSession,
    InMemoryAgentRunStore,
)
from waypost.definition.results import (
    WorkflowRunResult,
    WorkflowStepResult,
    WorkflowTraceEvent,
    validate_workflow_expectations,
)
from waypost.definition.routes import WorkflowRoute, WorkflowRouteChooser
from waypost.definition.steps import (
    Replace,
    WorkflowContext,
    WorkflowEdge,
    WorkflowEdgeCondition,
    WorkflowErrorPolicy,
    WorkflowFunctionExecutor,
    WorkflowFunctionResult,
    WorkflowGate,
    WorkflowStep,
    WorkflowStopCondition,
    workflow_step,
)
from waypost.errors import (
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
from waypost.history.attachments import Attachment
from waypost.history.checkpoint import (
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
from waypost.history.failure import WorkflowFailure
from waypost.history.limits import Limit
from waypost.history.migration import migrate_workflow_checkpoint, migrate_workflow_checkpoint_payload
from waypost.history.usage import WorkflowBudget, WorkflowUsage
from waypost.history.values import JsonValue
from waypost.runtime.client import WorkflowClient
from waypost.runtime.events import WorkflowEvent, WorkflowStream, stream_events
from waypost.runtime.schedules.schedule import Schedule
from waypost.runtime.workers.hooks import FinishNotice, QuestionNotice
from waypost.runtime.workers.pruning import Retention
from waypost.runtime.workers.worker import Worker
from waypost.stores.conversations import WorkflowThread
from waypost.stores.listing import InboxItem, Page, RunSummary
from waypost.stores.memory import (
    InMemoryWorkflowCheckpointStore,
    InMemoryWorkflowLeaseManager,
    create_in_memory_workflow_checkpoint_store,
    create_in_memory_workflow_lease_manager,
)
from waypost.stores.postgres import (
    PostgresWorkflowCheckpointStore,
    PostgresWorkflowLeaseManager,
    create_postgres_workflow_checkpoint_store,
    create_postgres_workflow_lease_manager,
)
from waypost.stores.protocols import (
    CheckpointStorage,
    WorkflowCheckpointStore,
    WorkflowExecutionLease,
    WorkflowLeaseManager,
)
from waypost.stores.retention import Removal
from waypost.stores.sealing.keys import new_key
from waypost.stores.spending import Spending
from waypost.stores.sqlite import (
    SQLiteWorkflowCheckpointStore,
    SQLiteWorkflowLeaseManager,
    create_sqlite_workflow_checkpoint_store,
    create_sqlite_workflow_lease_manager,
)
from waypost.stores.urls import open_store
from waypost.workflows.actions import (
    cancel_workflow,
    fork_workflow,
    migrate_workflow_run_checkpoint,
    resume_workflow,
    retry_workflow,
    run_workflow,
    start_workflow,
    upgrade_workflow,
)
from waypost.workflows.base import Workflow, WorkflowAgent
from waypost.workflows.builder import WorkflowBuilder
from waypost.workflows.composites import LoopAgent, ParallelAgent, SequentialAgent
from waypost.workflows.functions import FunctionWorkflow, workflow
from waypost.workflows.graph import GraphWorkflow, WorkflowGraph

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
