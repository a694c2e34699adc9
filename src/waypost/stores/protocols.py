"""What a store and a lease manager of your own must provide."""

import builtins
import time
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from waypost.history.checkpoint import WorkflowCheckpoint


@dataclass(frozen=True, slots=True)
class WorkflowExecutionLease:
    run_id: str
    owner_id: str
    token: str = field(repr=False)  # The secret that renews and releases it.
    fencing_token: int
    acquired_at_ms: int
    renewed_at_ms: int
    expires_at_ms: int

    def is_expired(self, *, now_ms: int | None = None) -> bool:
        return self.expires_at_ms <= (time.time_ns() // 1_000_000 if now_ms is None else now_ms)


@runtime_checkable
class WorkflowCheckpointStore(Protocol):
    async def append(
        self, checkpoint: WorkflowCheckpoint, *, expected_sequence: int | None = None
    ) -> WorkflowCheckpoint:
        """Add the run's next checkpoint, or raise `WorkflowConflictError` if `expected_sequence` is not its latest."""

    async def load_latest(self, run_id: str) -> WorkflowCheckpoint | None: ...

    async def load_checkpoint(self, checkpoint_id: str) -> WorkflowCheckpoint | None: ...

    async def find_by_idempotency_key(self, idempotency_key: str) -> WorkflowCheckpoint | None:
        """The latest checkpoint of the run with this key."""

    async def list_checkpoints(self, run_id: str) -> list[WorkflowCheckpoint]:
        """Oldest first."""


@runtime_checkable
class CheckpointStorage(Protocol):
    async def save(self, checkpoint: WorkflowCheckpoint) -> str: ...

    async def load(self, checkpoint_id: str) -> WorkflowCheckpoint | None: ...

    async def list(self, workflow_id: str | None = None) -> builtins.list[WorkflowCheckpoint]: ...

    async def delete(self, checkpoint_id: str) -> bool: ...


@runtime_checkable
class WorkflowLeaseManager(Protocol):
    async def acquire(
        self, run_id: str, *, owner_id: str, ttl_ms: int, now_ms: int | None = None
    ) -> WorkflowExecutionLease | None:
        """None while another lease is live."""

    async def renew(
        self, run_id: str, *, token: str, ttl_ms: int, now_ms: int | None = None
    ) -> WorkflowExecutionLease | None: ...

    async def release(self, run_id: str, *, token: str) -> bool: ...

    async def get(self, run_id: str) -> WorkflowExecutionLease | None: ...

    async def validate(self, run_id: str, *, token: str, fencing_token: int, now_ms: int | None = None) -> bool: ...
