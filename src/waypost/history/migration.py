"""Moving a checkpoint from one schema version to the next."""

import dataclasses
import time
from typing import Any

from waypost.errors import ValidationError
from waypost.history.checkpoint import (
    WORKFLOW_CHECKPOINT_SCHEMA_VERSION,
    WorkflowCheckpoint,
    WorkflowCheckpointMigration,
    deserialize_workflow_checkpoint,
    serialize_workflow_checkpoint,
)


def migrate_workflow_checkpoint(
    checkpoint: WorkflowCheckpoint,
    *,
    target_version: int = WORKFLOW_CHECKPOINT_SCHEMA_VERSION,
    applied_at_ms: int | None = None,
) -> WorkflowCheckpoint:
    """A copy of `checkpoint` in the target version."""
    checkpoint = deserialize_workflow_checkpoint(serialize_workflow_checkpoint(checkpoint))
    if type(target_version) is not int or target_version not in (1, 2):
        raise ValidationError(f"Schema version {target_version!r} is unknown. Migrate to 1 or 2.")
    if target_version < checkpoint.schema_version:
        raise ValidationError(
            f"Checkpoint {checkpoint.checkpoint_id} is in version {checkpoint.schema_version}; "
            f"a downgrade to {target_version} is not possible."
        )
    if target_version == checkpoint.schema_version:
        return checkpoint
    migration = WorkflowCheckpointMigration(
        "workflow-checkpoint-v1-to-v2",
        from_version=1,
        to_version=2,
        applied_at_ms=time.time_ns() // 1_000_000 if applied_at_ms is None else applied_at_ms,
        metadata={"sdk_schema_version": 2},
    )
    return dataclasses.replace(checkpoint, schema_version=2, migration_history=[migration])


def migrate_workflow_checkpoint_payload(
    payload: dict[str, Any],
    *,
    target_version: int = WORKFLOW_CHECKPOINT_SCHEMA_VERSION,
    applied_at_ms: int | None = None,
) -> dict[str, Any]:
    checkpoint = deserialize_workflow_checkpoint(payload)
    return serialize_workflow_checkpoint(
        migrate_workflow_checkpoint(checkpoint, target_version=target_version, applied_at_ms=applied_at_ms)
    )
