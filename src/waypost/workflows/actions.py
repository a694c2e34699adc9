"""The functions that act on a workflow's runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from waypost import clock
from waypost.definition.agents import AgentSession
from waypost.definition.prompts import Prompt
from waypost.definition.results import Value, WorkflowRunResult
from waypost.definition.steps import as_names
from waypost.errors import ValidationError, WorkflowConflictError
from waypost.history import transitions
from waypost.history.checkpoint import (
    FINISHED,
    WORKFLOW_CHECKPOINT_SCHEMA_VERSION,
    WorkflowCheckpoint,
    WorkflowTransition,
)
from waypost.history.migration import migrate_workflow_checkpoint
from waypost.history.snapshot import checkpoint_id as own_checkpoint_id
from waypost.history.values import check_name
from waypost.runtime.answers import Response, optional_object
from waypost.runtime.children import undo_children
from waypost.runtime.operations import IfBusy, Operations, as_state, new_run
from waypost.stores.protocols import WorkflowCheckpointStore
from waypost.stores.runs import no_such_run
from waypost.workflows.base import Workflow, WorkflowAgent


def _call(workflow: Workflow, deps: Any = None, session: AgentSession | None = None) -> Operations:
    if not isinstance(workflow, Workflow):
        raise ValidationError(f"The first argument must be a built workflow; got {type(workflow).__name__}.")
    return Operations(workflow.setup, deps, session)


async def run_workflow(
    workflow: WorkflowAgent,
    *,
    session: AgentSession | None = None,
    prompt: Prompt | None = None,
    parent_run_id: str | None = None,
) -> WorkflowRunResult:
    return await workflow.run(session=session, prompt=prompt, parent_run_id=parent_run_id)


async def start_workflow(
    workflow: Workflow,
    *,
    start_at_ms: int | None = None,
    session: AgentSession | None = None,
    prompt: Prompt | None = None,
    parent_run_id: str | None = None,
    idempotency_key: str | None = None,
    metadata: Mapping[str, object] | None = None,
    state: object = None,
    thread_id: str | None = None,
    if_busy: IfBusy = "queue",
    priority: int = 0,
    tenant: str | None = None,
    timeout_ms: int | None = None,
) -> str:
    """Queue a run for a worker, and return its id."""
    call = _call(workflow)
    new = new_run(
        call.setup,
        session=session,
        prompt=prompt,
        parent_run_id=parent_run_id,
        idempotency_key=idempotency_key,
        metadata=metadata,
        state=state,
        thread_id=thread_id,
        priority=priority,
        tenant=tenant,
        timeout_ms=timeout_ms,
    )
    return (await call.enqueue(new, start_at_ms=start_at_ms, if_busy=if_busy)).run_id


async def resume_workflow(
    workflow: Workflow[Value],
    run_id: str,
    *,
    interrupt_id: str | None = None,
    resume_value: object = None,
    state_updates: Mapping[str, object] | None = None,
    approval_id: str | None = None,
    approved: bool = True,
    reason: str | None = None,
    node_name: str | None = None,
    deps: Any = None,
    session: AgentSession | None = None,
    by: str | None = None,
) -> WorkflowRunResult[Value]:
    """Answer an interrupt and run on to the next stop. Without an answer, continue a run that can move."""
    if interrupt_id is not None and approval_id not in (None, interrupt_id):
        raise ValidationError("interrupt_id and approval_id both name the interrupt. Pass one of them.")
    named = approval_id if interrupt_id is None else interrupt_id
    call = _call(workflow, deps, session)
    updates = as_state(workflow.plan, state_updates, "state_updates")
    response = Response.of(
        named, resume_value, approved=approved, reason=reason, by=by, node_name=node_name, state_updates=updates
    )
    result = await call.resume(run_id, response)
    if result.status in ("failed", "cancelled"):
        await undo_children(call.setup, run_id, deps)
    return result


async def fork_workflow(
    workflow: Workflow[Value],
    run_id: str,
    *,
    checkpoint_id: str | None = None,
    state_updates: Mapping[str, object] | None = None,
    idempotency_key: str | None = None,
    deps: Any = None,
    session: AgentSession | None = None,
    queue: bool = False,
) -> WorkflowRunResult[Value]:
    """Start a new run from one of a run's checkpoints, by default its latest. `queue` leaves it to a worker."""
    call = _call(workflow, deps, session)
    updates = as_state(workflow.plan, state_updates, "state_updates")
    return await call.begin(
        await call.fork(run_id, checkpoint_id, updates, idempotency_key), transitions.FORK, queue=queue
    )


async def cancel_workflow(
    workflow: Workflow[Value],
    run_id: str,
    *,
    reason: str | None = None,
    session: AgentSession | None = None,
    undo: bool = True,
    deps: Any = None,
) -> WorkflowRunResult[Value]:
    """Cancel a run for good, from any process. One that has finished stays as it is.

    Its work is undone here, with `deps`, unless a live owner has the run, and so is that of children that no worker
    serves. With `undo=False` it stops at once.
    """
    call = _call(workflow, deps, session)
    result = await call.cancel(check_name(run_id, "run_id"), reason, undo=undo)
    if undo and result.status != "completed":
        await undo_children(call.setup, run_id, deps)
    return result


async def retry_workflow(
    workflow: Workflow[Value], run_id: str, *, deps: Any = None, queue: bool = False, again: Sequence[str] = ()
) -> WorkflowRunResult[Value]:
    """Continue a failed run as a new one, with its step keys, recorded calls and approvals.

    `again` names failed calls to try again, though the code went on from them.
    """
    call = _call(workflow, deps)
    return await call.begin(await call.retry(run_id, as_names(again, "again")), transitions.RETRY, queue=queue)


async def upgrade_workflow(
    workflow: Workflow[Value],
    run_id: str,
    *,
    renamed: Mapping[str, str] | None = None,
    state_updates: Mapping[str, object] | None = None,
) -> WorkflowRunResult[Value]:
    """Move an unfinished run to this definition. It runs no step: a worker or `resume_workflow` continues it."""
    names = {
        check_name(old, "A name in renamed"): check_name(new, "A name in renamed")
        for old, new in optional_object(renamed, "renamed").items()
    }
    return await _call(workflow).upgrade(run_id, names, as_state(workflow.plan, state_updates, "state_updates"))


async def migrate_workflow_run_checkpoint(
    store: WorkflowCheckpointStore,
    run_id: str,
    *,
    target_version: int = WORKFLOW_CHECKPOINT_SCHEMA_VERSION,
    applied_at_ms: int | None = None,
) -> WorkflowCheckpoint:
    """Append the run's latest checkpoint in the target version. One that is in it already is returned as it is."""
    latest = await store.load_latest(run_id)
    if latest is None:
        raise no_such_run(run_id, "the store")
    at_ms = clock.now_ms() if applied_at_ms is None else applied_at_ms
    migrated = migrate_workflow_checkpoint(latest, target_version=target_version, applied_at_ms=at_ms)
    if migrated.schema_version == latest.schema_version:
        return latest
    if latest.status in FINISHED:
        raise WorkflowConflictError(
            f"Run {run_id} is {latest.status}, and a finished run is never added to.", run_id=run_id
        )
    detail = {"from_schema_version": latest.schema_version, "to_schema_version": migrated.schema_version}
    migrated = dataclasses.replace(
        migrated,
        checkpoint_id=own_checkpoint_id(run_id, latest.sequence + 1),
        sequence=latest.sequence + 1,
        updated_at_ms=at_ms,
        transition=WorkflowTransition(transitions.SCHEMA_MIGRATED, at_ms, detail=detail),
    )
    return await store.append(migrated, expected_sequence=latest.sequence)
