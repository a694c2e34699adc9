"""A store and a lease manager as a user might write them, with nothing but the protocols' methods."""

import dataclasses
import secrets
import time

from waypost import (
    WorkflowConflictError,
    WorkflowExecutionLease,
    workflow_checkpoint_from_json,
    workflow_checkpoint_to_json,
)


class OwnStore:
    def __init__(self):
        self._runs, self._by_id, self._keys = {}, {}, {}

    async def append(self, checkpoint, *, expected_sequence=None):
        history, key = self._runs.get(checkpoint.run_id, []), checkpoint.idempotency_key
        if (
            (checkpoint.sequence, expected_sequence) != (len(history), len(history) - 1 if history else None)
            or checkpoint.checkpoint_id in self._by_id
            or self._keys.get(key, checkpoint.run_id) != checkpoint.run_id
            or (history and workflow_checkpoint_from_json(history[-1]).status not in ("running", "suspended"))
        ):
            raise WorkflowConflictError(f"{checkpoint.checkpoint_id} does not fit.")
        text = self._by_id[checkpoint.checkpoint_id] = workflow_checkpoint_to_json(checkpoint)
        self._runs[checkpoint.run_id] = [*history, text]
        if key is not None:
            self._keys[key] = checkpoint.run_id
        return checkpoint

    async def load_latest(self, run_id):
        return workflow_checkpoint_from_json(self._runs[run_id][-1]) if run_id in self._runs else None

    async def load_checkpoint(self, checkpoint_id):
        return workflow_checkpoint_from_json(self._by_id[checkpoint_id]) if checkpoint_id in self._by_id else None

    async def find_by_idempotency_key(self, idempotency_key):
        return await self.load_latest(self._keys.get(idempotency_key))

    async def list_checkpoints(self, run_id):
        return [workflow_checkpoint_from_json(text) for text in self._runs.get(run_id, [])]


class OwnLeases:
    def __init__(self):
        self.leases, self._counts = {}, {}

    async def acquire(self, run_id, *, owner_id, ttl_ms, now_ms=None):
        now_ms = now_ms or time.time_ns() // 1_000_000
        if run_id in self.leases and not self.leases[run_id].is_expired(now_ms=now_ms):
            return None
        count = self._counts[run_id] = self._counts.get(run_id, 0) + 1
        lease = WorkflowExecutionLease(run_id, owner_id, secrets.token_hex(), count, now_ms, now_ms, now_ms + ttl_ms)
        self.leases[run_id] = lease
        return lease

    async def renew(self, run_id, *, token, ttl_ms, now_ms=None):
        now_ms = now_ms or time.time_ns() // 1_000_000
        if (lease := self._held(run_id, token)) is None or lease.is_expired(now_ms=now_ms):
            return None
        self.leases[run_id] = dataclasses.replace(lease, renewed_at_ms=now_ms, expires_at_ms=now_ms + ttl_ms)
        return self.leases[run_id]

    async def release(self, run_id, *, token):
        return bool(self._held(run_id, token) and self.leases.pop(run_id))

    async def get(self, run_id):
        return self.leases.get(run_id)

    async def validate(self, run_id, *, token, fencing_token, now_ms=None):
        lease = self._held(run_id, token)
        return bool(lease and lease.fencing_token == fencing_token and not lease.is_expired(now_ms=now_ms))

    def _held(self, run_id, token):
        lease = self.leases.get(run_id)
        return lease if lease and lease.token == token else None
