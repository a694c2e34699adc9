"""Writing a run's log: what a commit is, and the SQL that guards and stores one."""

import zlib

import msgspec
from msgspec import Struct

from waypost.definition.shape import Shape
from waypost.errors import WorkflowConflictError, WorkflowLeaseLostError
from waypost.history.checkpoint import FINISHED, WorkflowInterrupt, WorkflowRunStatus
from waypost.history.records import Header
from waypost.history.replay import Replay, encode_changes
from waypost.history.run import Change, Run
from waypost.stores.database import Row, Transaction
from waypost.stores.protocols import WorkflowExecutionLease

_SNAPSHOT_FLOOR_BYTES = 64 * 1024
_SNAPSHOT_GAIN = 3
GROUP_BYTES = 4 * 1024 * 1024


class Outdated(WorkflowConflictError):
    """The run has changed since the commit's changes were decided."""


class KeyTaken(WorkflowConflictError):
    """The idempotency key belongs to the run in `run_id`."""


class Commit(Struct):
    """Changes that are stored together, and all that the store must know of the run after them."""

    header: Header
    changes: list[Change]
    data: bytes
    previous: int  # The sequence that the run must be at; -1 creates it.
    sequence: int
    status: WorkflowRunStatus
    updated_at_ms: int
    due_at_ms: int | None
    moved: bool = False  # More of the head changes than its sequence and time.
    wakes: bool = False  # A worker could now claim it, at once or later.
    interrupts: dict[str, WorkflowInterrupt | None] | None = None
    rebased: bool = False  # The run was replaced as a whole, so `interrupts` are all that it has.
    inherits: str | None = None
    snapshot: bytes | None = None
    checkpoint_id: str | None = None
    definition: tuple[str, Shape] | None = None
    queues: bool = False  # A new run waits behind its thread's others, where it would else conflict.
    lease: WorkflowExecutionLease | None = None  # It must still be held; for a new run, it is taken.
    releases: bool = False

    @classmethod
    def of(
        cls, run: Run, changes: list[Change], *, previous: int | None = None, replay: Replay | None = None
    ) -> "Commit":
        """For changes that `run` has already had applied."""
        data = encode_changes(changes)
        updated_at_ms = run.updated_at_ms or 0
        due_at_ms = updated_at_ms if run.status == "running" else run.due_at_ms
        previous = changes[0].sequence - 1 if previous is None else previous
        commit = cls(run.header, changes, data, previous, run.sequence, run.status, updated_at_ms, due_at_ms)
        for change in changes:
            if change.interrupts:
                commit.interrupts = commit.interrupts or {}
                commit.interrupts |= change.interrupts
            if change.status or change.released:
                commit.moved = True
            if change.base or change.document:
                commit.moved = commit.rebased = True
            if change.inherits:
                commit.inherits = change.inherits
        if commit.rebased:
            commit.interrupts = dict(run.interrupts)
        if commit.moved:
            frees_thread = run.status in FINISHED and run.header.thread_id is not None
            commit.wakes = frees_thread or (due_at_ms is not None and not run.owned)

        # Making a snapshot to learn its size costs as much as the run is large, so only try as the log doubles.
        before, run.log_bytes = run.log_bytes, run.log_bytes + len(data)
        doubled = before.bit_length() < run.log_bytes.bit_length()
        if doubled and run.log_bytes > max(_SNAPSHOT_FLOOR_BYTES, _SNAPSHOT_GAIN * len(data)):
            snapshot = encode_changes([(replay or Replay(run)).whole()])
            if run.log_bytes >= _SNAPSHOT_GAIN * len(snapshot):
                commit.snapshot, run.log_bytes = snapshot, 0
        return commit

    @property
    def run_id(self) -> str:
        return self.header.run_id

    @property
    def is_common(self) -> bool:
        """Whether `as_row` has all of it. A database can store many such commits with one statement."""
        header = self.header
        if self.previous < 0:
            unusual = header.thread_id is not None or header.forked_from_run_id is not None
        else:
            frees_thread = header.thread_id is not None and self.status in FINISHED
            unusual = self.rebased or self.definition is not None or frees_thread
        large = len(self.data) > GROUP_BYTES
        return not (unusual or large or self.interrupts or self.inherits or self.snapshot or self.checkpoint_id)

    def as_row(self, namespace: str) -> Row:
        """It ends after the last column that this commit needs."""
        header, lease, new = self.header, self.lease, self.previous < 0
        row: tuple[object, ...] = (namespace, header.run_id, self.previous, self.sequence)
        row += (checksum(self.data), self.data, self.updated_at_ms, lease and lease.token)
        if new or self.moved or self.releases or self.wakes:
            head = (self.status, self.due_at_ms, header.definition_digest) if new or self.moved else (None,) * 3
            row += (*head, self.releases and lease is not None, self.wakes)
        if new:
            row += (header.workflow_name, header.created_at_ms or self.updated_at_ms, header.idempotency_key)
            row += (lease.owner_id, lease.expires_at_ms - lease.acquired_at_ms) if lease else (None, None)
            row += (self.definition and msgspec.json.encode(self.definition[1]),)
        return row


def checksum(data: bytes) -> int:
    return zlib.crc32(data)


_ADVANCE = """
    UPDATE waypost_runs SET sequence = $4, updated_at_ms = $5{more}
    WHERE namespace = $1 AND run_id = $2 AND sequence = $3 AND (CAST($6 AS TEXT) IS NULL OR EXISTS (
        SELECT 1 FROM waypost_leases WHERE namespace = $1 AND run_id = $2 AND token = $6 FOR SHARE))
"""
_ADVANCE_ONLY = _ADVANCE.format(more="")  # It touches no index.
_ADVANCE_AND_MOVE = _ADVANCE.format(more=", status = $7, due_at_ms = $8, digest = $9")


async def write_commit(tx: Transaction, namespace: str, commit: Commit) -> None:
    """A conflict is raised before anything is written, so that it spoils no shared transaction."""
    run_id, lease = commit.header.run_id, commit.lease
    freed = commit.header.thread_id if commit.status in FINISHED else None
    if freed is not None:
        await lock_thread(tx, namespace, freed)
    if tx.repeated and await has_landed(tx, namespace, commit):
        return
    if commit.inherits:
        await _hold_predecessor(tx, namespace, commit)
    if commit.previous < 0:
        await _create(tx, namespace, commit)
    else:
        guard = (namespace, run_id, commit.previous, commit.sequence, commit.updated_at_ms, lease and lease.token)
        if commit.moved:
            digest = commit.header.definition_digest
            advanced = await tx.execute(_ADVANCE_AND_MOVE, *guard, commit.status, commit.due_at_ms, digest)
        else:
            advanced = await tx.execute(_ADVANCE_ONLY, *guard)
        if not advanced:
            raise await _refusal(tx, namespace, commit)
    await tx.execute(
        """INSERT INTO waypost_entries (namespace, run_id, previous, sequence, checkpoint_id, checksum, data)
           VALUES ($1, $2, $3, $4, $5, $6, $7)""",
        *(namespace, run_id, commit.previous, commit.sequence),
        *(commit.checkpoint_id, checksum(commit.data), commit.data),
    )
    if commit.releases and lease:
        await tx.execute(
            "UPDATE waypost_leases SET token = NULL WHERE namespace = $1 AND run_id = $2", namespace, run_id
        )
    if commit.interrupts or (commit.rebased and commit.previous >= 0):
        await _index_interrupts(tx, namespace, commit)
    if commit.inherits:
        await tx.execute(
            "UPDATE waypost_runs SET inherits = $3 WHERE namespace = $1 AND run_id = $2",
            namespace,
            run_id,
            commit.inherits,
        )
    if commit.snapshot:
        await tx.execute(
            """INSERT INTO waypost_snapshots VALUES ($1, $2, $3, $4, $5) ON CONFLICT (namespace, run_id)
               DO UPDATE SET sequence = excluded.sequence, checksum = excluded.checksum, data = excluded.data""",
            *(namespace, run_id, commit.sequence, checksum(commit.snapshot), commit.snapshot),
        )
    if commit.definition:
        await write_definition(tx, namespace, *commit.definition)
    if freed is not None:
        await pass_thread_on(tx, namespace, freed)
    if commit.wakes:
        await tx.notify()


async def write_definition(tx: Transaction, namespace: str, digest: str, shape: Shape) -> None:
    sql = "INSERT INTO waypost_definitions VALUES ($1, $2, $3) ON CONFLICT DO NOTHING"
    await tx.execute(sql, namespace, digest, msgspec.json.encode(shape))


async def has_landed(tx: Transaction, namespace: str, commit: Commit) -> bool:
    # The lock waits out a first try that the server is still committing.
    await lock_head(tx, namespace, commit.run_id)
    sql = "SELECT 1 FROM waypost_entries WHERE namespace = $1 AND run_id = $2 AND sequence = $3 AND data = $4"
    return bool(await tx.rows(sql, namespace, commit.run_id, commit.sequence, commit.data))


async def lock_head(tx: Transaction, namespace: str, run_id: str) -> tuple[int, WorkflowRunStatus] | None:
    """Keep other writers off a run until the transaction ends. Return its sequence and status."""
    sql = "SELECT sequence, status FROM waypost_runs WHERE namespace = $1 AND run_id = $2 FOR UPDATE"
    return next(((row[0], row[1]) for row in await tx.rows(sql, namespace, run_id)), None)


async def run_with_key(tx: Transaction, namespace: str, key: str) -> str | None:
    sql = "SELECT run_id FROM waypost_runs WHERE namespace = $1 AND idempotency_key = $2"
    return next((row[0] for row in await tx.rows(sql, namespace, key)), None)


async def _create(tx: Transaction, namespace: str, commit: Commit) -> None:
    header, due_at_ms = commit.header, commit.due_at_ms
    if header.thread_id is not None and commit.status not in FINISHED:
        await lock_thread(tx, namespace, header.thread_id)
        busy = await first_unfinished(tx, namespace, header.thread_id)
        if busy and not commit.queues:
            await _require_free_key(tx, namespace, header)
            raise thread_is_busy(header, busy)
        if busy and commit.status == "running":
            due_at_ms = None  # Until its turn, so that workers need not look at it.
    created = await tx.execute(
        """INSERT INTO waypost_runs (namespace, run_id, workflow_name, digest, status, sequence, created_at_ms,
               updated_at_ms, due_at_ms, idempotency_key, thread_id, forked_from)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) ON CONFLICT DO NOTHING""",
        *(namespace, header.run_id, header.workflow_name, header.definition_digest, commit.status, commit.sequence),
        *(header.created_at_ms or commit.updated_at_ms, commit.updated_at_ms, due_at_ms),
        *(header.idempotency_key, header.thread_id, header.forked_from_run_id),
    )
    if not created:
        await _require_free_key(tx, namespace, header)
        raise Outdated(f"Run {header.run_id} already exists.", run_id=header.run_id)
    if lease := commit.lease:
        await tx.execute(
            "INSERT INTO waypost_leases VALUES ($1, $2, $3, $4, 1, now_ms(), now_ms(), now_ms() + $5)",
            *(namespace, header.run_id, lease.owner_id, lease.token, lease.expires_at_ms - lease.acquired_at_ms),
        )


async def _require_free_key(tx: Transaction, namespace: str, header: Header) -> None:
    key = header.idempotency_key
    if key is not None and (holder := await run_with_key(tx, namespace, key)):
        raise KeyTaken(f"The idempotency key {key!r} belongs to run {holder}.", run_id=holder)


async def lock_thread(tx: Transaction, namespace: str, thread_id: str) -> None:
    """Where a run's row is locked too, this comes first."""
    await tx.lock(f"thread {namespace} {thread_id}")


async def pass_thread_on(tx: Transaction, namespace: str, thread_id: str) -> None:
    """One of a thread's runs has finished or gone. Make the next one due."""
    await lock_thread(tx, namespace, thread_id)
    if run_id := await first_unfinished(tx, namespace, thread_id):
        sql = """UPDATE waypost_runs SET due_at_ms = updated_at_ms
                 WHERE namespace = $1 AND run_id = $2 AND status = 'running' AND due_at_ms IS NULL"""
        await tx.execute(sql, namespace, run_id)


def thread_is_busy(header: Header, busy: str) -> WorkflowConflictError:
    return WorkflowConflictError(
        f"Thread {header.thread_id!r} is busy with run {busy}. Finish or cancel that run, "
        "or use start_workflow to queue behind it.",
        run_id=busy,
    )


async def first_unfinished(tx: Transaction, namespace: str, thread_id: str) -> str | None:
    first = """SELECT * FROM (SELECT run_id, position FROM waypost_runs
               WHERE namespace = $1 AND thread_id = $2 AND status = '{0}' ORDER BY position LIMIT 1) AS {0}"""
    rows = await tx.rows(f"{first.format('running')} UNION ALL {first.format('suspended')}", namespace, thread_id)
    return min(rows, key=lambda row: row[1])[0] if rows else None


async def _hold_predecessor(tx: Transaction, namespace: str, commit: Commit) -> None:
    sql = "SELECT 1 FROM waypost_runs WHERE namespace = $1 AND run_id = $2 FOR SHARE"
    if not await tx.rows(sql, namespace, commit.inherits):
        raise Outdated(f"Run {commit.inherits} was deleted.", run_id=commit.run_id)


async def _refusal(tx: Transaction, namespace: str, commit: Commit) -> WorkflowConflictError:
    run_id = commit.run_id
    sql = "SELECT 1 FROM waypost_leases WHERE namespace = $1 AND run_id = $2 AND token = $3"
    if commit.lease and not await tx.rows(sql, namespace, run_id, commit.lease.token):
        return lease_lost(run_id)
    return Outdated(f"Run {run_id} has moved on from sequence {commit.previous}. Load it again.", run_id=run_id)


def lease_lost(run_id: str) -> WorkflowLeaseLostError:
    return WorkflowLeaseLostError(
        f"Run {run_id} has been taken over by another owner, or deleted, so this process has stopped working on it.",
        run_id=run_id,
    )


async def _index_interrupts(tx: Transaction, namespace: str, commit: Commit) -> None:
    run_id, interrupts = commit.run_id, commit.interrupts or {}
    everything = "DELETE FROM waypost_interrupts WHERE namespace = $1 AND run_id = $2"
    if commit.rebased or commit.status in FINISHED:
        await tx.execute(everything, namespace, run_id)
    elif closed := [key for key, interrupt in interrupts.items() if interrupt is None]:
        await tx.execute(f"{everything} AND interrupt_id = ANY($3)", namespace, run_id, tx.array(closed))
    for key, interrupt in interrupts.items():
        if interrupt and commit.status not in FINISHED:
            sql = "INSERT INTO waypost_interrupts (namespace, run_id, interrupt_id, data) VALUES ($1, $2, $3, $4)"
            await tx.execute(sql, namespace, run_id, key, msgspec.json.encode(interrupt))
