"""The public checkpoint and its JSON form."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeAlias

import msgspec

from waypost.errors import ValidationError
from waypost.history.values import JsonValue, to_json

WORKFLOW_CHECKPOINT_SCHEMA_VERSION = 2
RESERVED = "waypost"  # The metadata key for all that Waypost adds to a checkpoint.

WorkflowState: TypeAlias = dict[str, JsonValue]
WorkflowRunStatus: TypeAlias = Literal["running", "completed", "failed", "suspended", "cancelled"]
WorkflowCheckpointStatus: TypeAlias = WorkflowRunStatus
WorkflowStepStatus: TypeAlias = Literal["completed", "failed", "suspended", "cancelled", "skipped"]
WorkflowNodeStatus: TypeAlias = Literal[
    "pending", "running", "completed", "failed", "suspended", "cancelled", "skipped"
]
WorkflowInterruptPhase: TypeAlias = Literal["before", "after"]
InterruptKind: TypeAlias = Literal["gate", "question", "budget", "suspension", "crashes", "visits", "changed", "undo"]

FINISHED = frozenset({"completed", "failed", "cancelled"})


@dataclass(slots=True)
class WorkflowNodeCheckpoint:
    node_name: str
    status: WorkflowNodeStatus = "pending"
    attempt: int = 0
    idempotency_key: str | None = None
    child_run_id: str | None = None
    output: JsonValue | None = None
    error: str | None = None
    started_at_ms: int | None = None
    finished_at_ms: int | None = None
    metadata: dict[str, JsonValue] = field(default_factory=dict)
    suspension: dict[str, JsonValue] | None = None


@dataclass(slots=True)
class WorkflowInterrupt:
    """Something that waits for an answer: a gate, a step's question, a spent budget."""

    interrupt_id: str
    node_name: str
    reason: str | None = None
    payload: JsonValue | None = None
    created_at_ms: int | None = None
    phase: WorkflowInterruptPhase = "before"
    metadata: dict[str, JsonValue] = field(default_factory=dict)

    @property
    def kind(self) -> InterruptKind:
        kind: InterruptKind = self.metadata.get("kind", "gate")
        return kind

    @property
    def is_approval(self) -> bool:
        """Whether it asks for permission, rather than for a value."""
        return bool(
            self.metadata.get("approval", self.kind in ("gate", "changed", "crashes", "budget", "visits", "undo"))
        )

    @property
    def schema(self) -> dict[str, JsonValue] | None:
        """The JSON Schema that an answer must fit."""
        return self.metadata.get("schema")

    @property
    def tool_arguments(self) -> dict[str, JsonValue] | None:
        """If it asks to approve a tool call: the model's arguments, which an answer may correct."""
        is_tool_call = self.is_approval and "tool_call_id" in self.metadata and isinstance(self.payload, dict)
        return (self.payload or {}).get("arguments") if is_tool_call else None

    @property
    def tool_schema(self) -> dict[str, JsonValue] | None:
        """The JSON Schema that those arguments must fit once they are corrected."""
        return self.metadata.get("tool_schema")

    @property
    def deadline_ms(self) -> int | None:
        return self.metadata.get("deadline_ms")


@dataclass(slots=True)
class WorkflowTransition:
    type: str
    at_ms: int
    node_name: str | None = None
    from_status: str | None = None
    to_status: str | None = None
    detail: dict[str, JsonValue] = field(default_factory=dict)


@dataclass(slots=True)
class WorkflowCheckpointMigration:
    migration_id: str
    from_version: int
    to_version: int
    applied_at_ms: int
    metadata: dict[str, JsonValue] = field(default_factory=dict)


@dataclass(slots=True)
class WorkflowCheckpoint:
    """A run as it stood after one transition."""

    checkpoint_id: str
    run_id: str
    workflow_name: str
    definition_version: str
    definition_digest: str
    sequence: int = 0
    schema_version: int = WORKFLOW_CHECKPOINT_SCHEMA_VERSION
    status: WorkflowCheckpointStatus = "running"
    session_id: str | None = None
    parent_run_id: str | None = None
    idempotency_key: str | None = None
    state: dict[str, JsonValue] = field(default_factory=dict)
    nodes: dict[str, WorkflowNodeCheckpoint] = field(default_factory=dict)
    edge_decisions: dict[str, bool] = field(default_factory=dict)
    ready_nodes: list[str] = field(default_factory=list)
    pending_interrupt: WorkflowInterrupt | None = None
    transition: WorkflowTransition | None = None
    forked_from_run_id: str | None = None
    forked_from_checkpoint_id: str | None = None
    resume_values: dict[str, JsonValue] = field(default_factory=dict)
    created_at_ms: int | None = None
    updated_at_ms: int | None = None
    metadata: dict[str, JsonValue] = field(default_factory=dict)
    migration_history: list[WorkflowCheckpointMigration] = field(default_factory=list)

    @property
    def pending_interrupts(self) -> list[WorkflowInterrupt]:
        """Every open interrupt, oldest first."""
        later = self.metadata.get(RESERVED, {}).get("later_interrupts", [])
        oldest = [self.pending_interrupt] if self.pending_interrupt else []
        return oldest + msgspec.convert(later, list[WorkflowInterrupt])


def serialize_workflow_checkpoint(checkpoint: WorkflowCheckpoint) -> dict[str, Any]:
    payload = stored_payload(checkpoint)
    _check_fields(payload)
    for name, node in payload["nodes"].items():
        if node["node_name"] != name:
            raise ValidationError(f"The checkpoint has node {node['node_name']!r} under the name {name!r}.")
    if (checkpoint.forked_from_run_id is None) != (checkpoint.forked_from_checkpoint_id is None):
        raise ValidationError("A fork's checkpoint needs both forked_from_run_id and forked_from_checkpoint_id.")
    return payload


def stored_payload(checkpoint: WorkflowCheckpoint) -> dict[str, Any]:
    """For a checkpoint that a store holds already, and that must stay readable even if it contradicts itself."""
    if not isinstance(checkpoint, WorkflowCheckpoint):
        raise ValidationError(f"Expected a WorkflowCheckpoint; got {type(checkpoint).__name__}.")
    payload = _whole_json(checkpoint)
    _read(payload)  # Never write what could not be read back.
    if checkpoint.schema_version == 1:
        del payload["migration_history"]
    return payload


def deserialize_workflow_checkpoint(payload: dict[str, Any]) -> WorkflowCheckpoint:
    checkpoint = _read(whole := _whole_json(payload))
    _check_fields(whole)
    return checkpoint


def stored_checkpoint(payload: dict[str, Any]) -> WorkflowCheckpoint:
    """The reverse of `stored_payload`. In format 1, that may have the extra fields of a subclass."""
    return _read(_whole_json(payload))


def workflow_checkpoint_to_json(checkpoint: WorkflowCheckpoint) -> str:
    return msgspec.json.encode(serialize_workflow_checkpoint(checkpoint)).decode()


def workflow_checkpoint_from_json(value: str) -> WorkflowCheckpoint:
    try:
        payload = msgspec.json.decode(value)
    except (msgspec.DecodeError, RecursionError, UnicodeError, TypeError) as error:
        raise ValidationError(f"The checkpoint is not JSON: {error}") from None
    return deserialize_workflow_checkpoint(payload)


def _whole_json(value: object) -> dict[str, Any]:
    # The usual limits are for one result. A checkpoint holds many, and wraps each in further levels.
    payload: dict[str, Any] = to_json(value, "checkpoint", max_bytes=2**40, depth=-80)
    return payload


def _check_fields(payload: dict[str, Any]) -> None:
    """msgspec would drop an unknown field, and a mistyped `pending_interrupt` would take a question with it."""
    interrupts = payload.get("metadata", {}).get(RESERVED, {}).get("later_interrupts", [])
    parts: dict[type, Iterable[Any]] = {
        WorkflowCheckpoint: [payload],
        WorkflowNodeCheckpoint: payload.get("nodes", {}).values(),
        WorkflowInterrupt: [payload.get("pending_interrupt"), *interrupts],
        WorkflowTransition: [payload.get("transition")],
        WorkflowCheckpointMigration: payload.get("migration_history", []),
    }
    for kind, given in parts.items():
        if unknown := set().union(*filter(None, given)) - {each.name for each in fields(kind)}:
            raise ValidationError(
                f"A {kind.__name__} has no field {min(unknown)!r}. If the checkpoint is from a newer Waypost, upgrade. "
                "Data of your own goes in its metadata."
            )


def _read(payload: Any) -> WorkflowCheckpoint:
    version = payload.get("schema_version", 2) if isinstance(payload, dict) else 2
    if version not in (1, 2):
        raise ValidationError(
            f"Checkpoint schema version {version!r} is unknown; this Waypost reads 1 and 2. Upgrade Waypost."
        )
    try:
        checkpoint = msgspec.convert(payload, WorkflowCheckpoint)
        reserved = msgspec.convert(checkpoint.metadata.get(RESERVED, {}), dict[str, Any])
        msgspec.convert(reserved.get("later_interrupts", []), list[WorkflowInterrupt])
    except msgspec.ValidationError as error:
        raise ValidationError(f"The checkpoint is malformed: {error}") from None
    if not 0 <= checkpoint.sequence < 2**53:
        raise ValidationError(f"A checkpoint's sequence counts up from 0; got {checkpoint.sequence}.")
    if version == 1 and checkpoint.migration_history:
        raise ValidationError("A version 1 checkpoint has no migration_history. Set schema_version to 2.")
    return checkpoint
