"""The public interface: changing anything here breaks someone's program."""

import ast
import dataclasses
import functools
import inspect
import re
import subprocess
import sys
from typing import get_args

import pytest

import waypost

# Parameters may only be added after these. A default of `...` is made by a factory.
SIGNATURES = """
WorkflowStep(name, agent=None, prompt=None, input_template=None, output_key=None, metadata_key=None, max_retries=None,
    timeout_ms=None, error_policy='fail_fast', retry_policy=None, idempotency_key=None, executor_ref=None, metadata=...,
    executor=None, definition_revision=None)
workflow_step(name, agent=None, *, prompt=None, input_template=None, output_key=None, metadata_key=None,
    max_retries=None, timeout_ms=None, error_policy='fail_fast', retry_policy=None, idempotency_key=None,
    executor_ref=None, metadata=None, executor=None)
WorkflowRetryPolicy(max_attempts=1, backoff_ms=250, max_backoff_ms=5000, retry_if=None)
WorkflowEdge(source, target, condition=None, name=None, definition_revision=None)
WorkflowBuilder(name, *, definition_version='1')
WorkflowGraph(*, name, steps, edges, definition_version='1', entrypoints=None, checkpoint_store=None, run_store=None,
    adapter=None, interrupt_before=(), interrupt_after=(), max_concurrency=None, lease_manager=None, lease_ttl_ms=30000,
    lease_heartbeat_ms=None, observer=None)
SequentialAgent(*, name, steps, run_store=None)
ParallelAgent(*, name, steps, run_store=None)
LoopAgent(*, name, steps, max_iterations, stop_condition=None, run_store=None)
WorkflowFunctionContext(run_id, workflow_name, step_name, attempt, idempotency_key, input, state, resume_values=...,
    deps=None)
WorkflowFunctionResult(output=None, state_patch=..., metadata=...)
WorkflowContext(run_id, workflow_name, source, target, state, source_status, source_output=None, resume_values=...)
run_workflow(workflow, *, session=None, prompt=None, parent_run_id=None)
resume_workflow(workflow, run_id, *, interrupt_id=None, resume_value=None, state_updates=None, approval_id=None,
    approved=True, reason=None, node_name=None, deps=None, session=None)
fork_workflow(workflow, run_id, *, checkpoint_id=None, state_updates=None, idempotency_key=None, deps=None,
    session=None)
cancel_workflow(workflow, run_id, *, reason=None, session=None)
validate_workflow_expectations(result, expectations)
WorkflowRunResult(run_id, name, session, state, step_results, text='', status='completed', trace=...,
    state_snapshot=None, checkpoint=None, forked_from_run_id=None)
WorkflowStepResult(name, status, output=None, error=None, iteration=None, output_text='', agent_run_id=None, attempts=1)
WorkflowTraceEvent(type, workflow_name, step_name=None, status=None, iteration=None, run_id=None, error=None)
WorkflowCheckpoint(checkpoint_id, run_id, workflow_name, definition_version, definition_digest, sequence=0,
    schema_version=2, status='running', session_id=None, parent_run_id=None, idempotency_key=None, state=..., nodes=...,
    edge_decisions=..., ready_nodes=..., pending_interrupt=None, transition=None, forked_from_run_id=None,
    forked_from_checkpoint_id=None, resume_values=..., created_at_ms=None, updated_at_ms=None, metadata=...,
    migration_history=...)
WorkflowNodeCheckpoint(node_name, status='pending', attempt=0, idempotency_key=None, child_run_id=None, output=None,
    error=None, started_at_ms=None, finished_at_ms=None, metadata=..., suspension=None)
WorkflowInterrupt(interrupt_id, node_name, reason=None, payload=None, created_at_ms=None, phase='before', metadata=...)
WorkflowTransition(type, at_ms, node_name=None, from_status=None, to_status=None, detail=...)
WorkflowCheckpointMigration(migration_id, from_version, to_version, applied_at_ms, metadata=...)
serialize_workflow_checkpoint(checkpoint)
deserialize_workflow_checkpoint(payload)
workflow_checkpoint_to_json(checkpoint)
workflow_checkpoint_from_json(value)
migrate_workflow_checkpoint(checkpoint, *, target_version=2, applied_at_ms=None)
migrate_workflow_checkpoint_payload(payload, *, target_version=2, applied_at_ms=None)
migrate_workflow_run_checkpoint(store, run_id, *, target_version=2, applied_at_ms=None)
InMemoryWorkflowCheckpointStore()
SQLiteWorkflowCheckpointStore(path, *, namespace='default')
PostgresWorkflowCheckpointStore(dsn=None, *, table_prefix='waypost', namespace='default', pool=None, pool_min_size=1,
    pool_max_size=5)
InMemoryWorkflowLeaseManager()
SQLiteWorkflowLeaseManager(path, *, namespace='default')
PostgresWorkflowLeaseManager(dsn=None, *, table_prefix='waypost', namespace='default', pool=None, pool_min_size=1,
    pool_max_size=5)
WorkflowExecutionLease(run_id, owner_id, token, fencing_token, acquired_at_ms, renewed_at_ms, expires_at_ms)
WorkflowStepRequest(workflow_name, definition_version, definition_digest, workflow_run_id, node_id, executor_ref,
    activation_index=0, attempt=1, state_revision=0, input=None, state=..., metadata=..., checkpoint_id=None,
    correlation_ids=..., schema_version=1)
WorkflowStepOutcome(workflow_run_id, node_id, activation_index, step_idempotency_key, status, output=None,
    state_patch=..., metadata=..., error=None, suspension=None, child_run_id=None, schema_version=1)
WorkflowAdapterCapabilities(durable_steps=False, native_step_retries=False, signals=False, explicit_resume=False,
    fork=False, cancellation=False, durable_timers=False)
CallbackWorkflowAdapter(backend, callback, capabilities=...)
WorkflowStepExecutorRegistry()
create_dbos_workflow_adapter(callback)
create_prefect_workflow_adapter(callback)
create_restate_workflow_adapter(callback)
create_temporal_workflow_adapter(callback)
AgentRunResult(text, output=None, run_id=None, agent_name=None, usage=None)
AgentSession(id=..., state=..., metadata=...)
WorkflowGraph.run(self, *, session=None, prompt=None, parent_run_id=None, deps=None, idempotency_key=None,
    metadata=None, recover_running=True)
WorkflowBuilder.add_step(self, step, *, entrypoint=False)
WorkflowBuilder.add_edge(self, source, target, *, condition=None, name=None, definition_revision=None)
WorkflowBuilder.interrupt_before(self, step_name, *, reason=None)
WorkflowBuilder.interrupt_after(self, step_name, *, reason=None)
WorkflowBuilder.build(self, *, checkpoint_store=None, run_store=None, adapter=None, max_concurrency=None,
    lease_manager=None, lease_ttl_ms=30000, lease_heartbeat_ms=None, observer=None)
WorkflowExecutionLease.is_expired(self, *, now_ms=None)
WorkflowStepOutcome.for_request(request, *, status, output=None, state_patch=None, metadata=None, error=None,
    suspension=None, child_run_id=None)
WorkflowStepExecutorRegistry.register(self, *, executor_ref, definition_digest, executor)
WorkflowCheckpointStore.append(self, checkpoint, *, expected_sequence=None)
WorkflowCheckpointStore.load_latest(self, run_id)
WorkflowCheckpointStore.load_checkpoint(self, checkpoint_id)
WorkflowCheckpointStore.find_by_idempotency_key(self, idempotency_key)
WorkflowCheckpointStore.list_checkpoints(self, run_id)
WorkflowLeaseManager.acquire(self, run_id, *, owner_id, ttl_ms, now_ms=None)
WorkflowLeaseManager.renew(self, run_id, *, token, ttl_ms, now_ms=None)
WorkflowLeaseManager.release(self, run_id, *, token)
WorkflowLeaseManager.get(self, run_id)
WorkflowLeaseManager.validate(self, run_id, *, token, fencing_token, now_ms=None)
CheckpointStorage.save(self, checkpoint)
CheckpointStorage.load(self, checkpoint_id)
CheckpointStorage.list(self, workflow_id=None)
CheckpointStorage.delete(self, checkpoint_id)
"""
OTHER_EXPORTS = """
Context FunctionWorkflow Task task workflow WorkflowRoute WorkflowRouteChooser
Agent AgentObserver AgentRunState AgentRunStore GraphWorkflow InMemoryAgentRunStore InboxItem JsonValue Removal Replace
Attachment FinishNotice QuestionNotice WorkflowThread Page Limit Retention RunSummary Schedule Spending new_key
ValidationError WORKFLOW_ADAPTER_SCHEMA_VERSION WORKFLOW_CHECKPOINT_SCHEMA_VERSION WaypostError Worker
Workflow WorkflowAdapter WorkflowAgent WorkflowBudget WorkflowCheckpointStatus WorkflowClient WorkflowConflictError
WorkflowDefinitionMismatchError WorkflowEdgeCondition WorkflowEngineError WorkflowErrorPolicy WorkflowEvent
WorkflowFailure WorkflowFunctionExecutor WorkflowGate WorkflowInterruptError WorkflowInterruptPhase
WorkflowLeaseLostError WorkflowNodeStatus WorkflowRejectedError WorkflowRetryPredicate WorkflowRunError
WorkflowRunNotFoundError WorkflowRunStatus WorkflowState WorkflowStepError WorkflowStepExecutor WorkflowStepStatus
WorkflowStopCondition WorkflowStoreError WorkflowStream WorkflowTimeoutError WorkflowUsage current_step open_store
ChildRun iter_sync run_sync retry_workflow start_workflow stream_events upgrade_workflow
"""
PROMISED = {
    name: ast.parse(f"def f({parameters}): ...").body[0].args
    for name, parameters in re.findall(r"([\w.]+)\((.*?)\)$", SIGNATURES, re.DOTALL | re.MULTILINE)
}
FACTORIES = {
    f"create_{kind}_workflow_{role}": f"{prefix}Workflow{role.title().replace('_', '')}"
    for kind, prefix in [("in_memory", "InMemory"), ("sqlite", "SQLite"), ("postgres", "Postgres")]
    for role in ("checkpoint_store", "lease_manager")
}


def exported(name):
    return functools.reduce(getattr, name.split("."), waypost)


def promised_parameters(arguments):
    required = [None] * (len(arguments.args) - len(arguments.defaults))
    for kind, names, defaults in (
        (inspect.Parameter.POSITIONAL_OR_KEYWORD, arguments.args, required + arguments.defaults),
        (inspect.Parameter.KEYWORD_ONLY, arguments.kwonlyargs, arguments.kw_defaults),
    ):
        for name, default in zip(names, defaults, strict=True):
            yield name.arg, kind, inspect.Parameter.empty if default is None else ast.literal_eval(default)


def test_the_export_list_is_pinned():
    expected = {name.partition(".")[0] for name in PROMISED} | {*FACTORIES, *OTHER_EXPORTS.split()}
    assert sorted(waypost.__all__) == sorted(expected)
    assert [name for name in waypost.__all__ if not hasattr(waypost, name)] == []


@pytest.mark.parametrize("name", [*PROMISED, *FACTORIES])
def test_parameters_keep_their_names_order_and_defaults(name):
    promised = list(promised_parameters(PROMISED[FACTORIES.get(name, name)]))
    actual = [
        (each.name, each.kind, ... if repr(each.default) == "<factory>" else each.default)
        for each in inspect.signature(exported(name)).parameters.values()
    ]
    assert actual[: len(promised)] == promised
    for _, kind, default in actual[len(promised) :]:
        assert default is not inspect.Parameter.empty or kind is inspect.Parameter.VAR_KEYWORD


@pytest.mark.parametrize("name", [*PROMISED, *FACTORIES])
def test_only_what_runs_a_workflow_or_touches_a_store_is_async(name):
    runs = re.fullmatch(r"[a-z]+_workflow|WorkflowGraph\.run|migrate_workflow_run_checkpoint", name)
    stores = re.match(r"(WorkflowCheckpointStore|WorkflowLeaseManager|CheckpointStorage)\.", name)
    assert inspect.iscoroutinefunction(exported(name)) == bool(runs or stores)


@pytest.mark.parametrize(
    ("alias", "values"),
    [
        ("WorkflowErrorPolicy", "fail_fast continue capture"),
        ("WorkflowRunStatus", "running completed failed suspended cancelled"),
        ("WorkflowCheckpointStatus", "running completed failed suspended cancelled"),
        ("WorkflowStepStatus", "completed failed suspended cancelled skipped"),
        ("WorkflowNodeStatus", "completed failed suspended cancelled skipped pending running"),
        ("WorkflowInterruptPhase", "before after"),
    ],
)
def test_aliases_have_their_values(alias, values):
    assert set(get_args(exported(alias))) == set(values.split())


@pytest.mark.parametrize(
    ("error", "base"),
    [
        ("WorkflowConflictError", "ValidationError"),
        ("WorkflowDefinitionMismatchError", "ValidationError"),
        ("WorkflowInterruptError", "ValidationError"),
        ("WorkflowRunNotFoundError", "ValidationError"),
        ("WorkflowLeaseLostError", "WorkflowConflictError"),
        *((name, "WaypostError") for name in waypost.__all__ if name.endswith("Error")),
    ],
)
def test_errors_derive_from_their_bases(error, base):
    assert issubclass(exported(error), exported(base))


def test_constants_and_synonyms():
    assert (waypost.WORKFLOW_CHECKPOINT_SCHEMA_VERSION, waypost.WORKFLOW_ADAPTER_SCHEMA_VERSION) == (2, 1)
    assert waypost.GraphWorkflow is waypost.WorkflowGraph


def test_a_run_summary_has_its_fields():
    fields = {field.name for field in dataclasses.fields(waypost.AgentRunState)}
    assert fields >= {"run_id", "status", "steps", "child_runs", "output_text", "error", "metadata"}


def test_importing_loads_no_extra_and_nothing_of_the_command_line(tmp_path):
    program = "import sys; from waypost import *; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, cwd=tmp_path)
    loaded = {name.partition(".")[0] for name in done.stdout.split()}
    unwanted = "typer rich asyncpg pydantic pydantic_ai opentelemetry fastapi uvicorn temporalio dbos restate prefect"
    assert "waypost" in loaded
    assert not loaded & {*unwanted.split(), "agent_framework", "httpx", "jsonschema", "pytest"}
    assert not list(tmp_path.iterdir())
