"""What a commit is: changes that are stored together, and the row that a database makes of them."""

import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct

from waypost.definition.shape import Shape
from waypost.history import children
from waypost.history.attachments import MARK, Attachment, revive
from waypost.history.checkpoint import FINISHED, WorkflowInterrupt, WorkflowRunStatus
from waypost.history.format import Change, encode_changes
from waypost.history.limits import waits_at_limits
from waypost.history.records import Header
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.usage import WorkflowUsage
from waypost.stores.labels import encode_labels
from waypost.stores.protocols import WorkflowExecutionLease
from waypost.stores.sealing.sealer import Sealer

_SNAPSHOT_FLOOR_BYTES = 64 * 1024
_SNAPSHOT_GAIN = 3
GROUP_BYTES = 4 * 1024 * 1024


def retry_key(run_id: str) -> str:
    """The idempotency key of a failed run's retry."""
    return f"waypost-retry:{run_id}"


class CommitRow(NamedTuple):
    """A commit as plain values. Postgres's function and SQLite's view take their parameters from these fields."""

    namespace: str
    run_id: str
    previous: int
    sequence: int
    checksum: int
    data: bytes
    updated_at_ms: int
    token: str | None  # Of the lease that must still be held; for a new run, of the lease to take.
    key_id: str | None  # Of the key that it is encrypted with, which must be the store's.

    # Only if more of the run's head changes:
    status: str | None = None
    due_at_ms: int | None = None
    digest: str | None = None
    releases: bool | None = None
    wakes: bool | None = None

    # Only if its changes report usage:
    requests: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None

    # Only for a new run: its first lease, its definition, and the labels of its metadata.
    owner_id: str | None = None
    ttl_ms: int | None = None
    shape: bytes | None = None
    labels: str | None = None

    # Only for a new run. Each field from here on is stored in the column of `waypost_runs` that has its name.
    workflow_name: str | None = None
    created_at_ms: int | None = None
    idempotency_key: str | None = None
    thread_id: str | None = None
    forked_from: str | None = None
    parent_id: str | None = None
    tie: str | None = None
    priority: int | None = None
    tenant: str | None = None

    @property
    def width(self) -> int:
        """How many leading fields a database must be sent. The others are None, and most commits need few."""
        if self.previous < 0:
            return len(self)
        if self.requests is not None:
            return _USAGE_WIDTH
        return _HEAD_WIDTH if self.status or self.releases or self.wakes else _ENTRY_WIDTH


_ENTRY_WIDTH = CommitRow._fields.index("status")
_HEAD_WIDTH = CommitRow._fields.index("requests")
_USAGE_WIDTH = CommitRow._fields.index("owner_id")

# The fields of a `CommitRow` that make a new run's row in `waypost_runs`.
RUN_COLUMNS = (
    *("namespace", "run_id", "sequence", "updated_at_ms", "status", "due_at_ms", "digest"),
    *CommitRow._fields[CommitRow._fields.index("workflow_name") :],
)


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
    has_shed: bool = False  # Its snapshot is not of the whole run.
    checkpoint_id: str | None = None
    definition: tuple[str, Shape] | None = None
    queues: bool = False  # A new run on a busy thread waits for its turn, instead of being refused.
    supersedes: bool = False  # It cancels the unfinished runs that it would wait for.
    usage: WorkflowUsage | None = None
    lease: WorkflowExecutionLease | None = None  # It must still be held; a new run takes it.
    releases: bool = False
    stops_as: WorkflowRunStatus | None = None  # It begins to undo its work, and will then end so.
    attachments: Sequence[Attachment] = ()  # All that are in its changes.
    copied: bool = False  # It was first stored elsewhere, and is being imported or saved here.
    awaits: Sequence[str] = ()  # The children whose end is to wake the run, which this commit suspends.
    tickets: Collection[str] = ()  # Its tickets at limits, if it is suspended or rebased.

    @classmethod
    def of(
        cls, run: Run, changes: list[Change], *, previous: int | None = None, replay: Replay | None = None
    ) -> "Commit":
        """For changes that `run` has already had applied."""
        data = encode_changes(changes, run.header.run_id)
        updated_at_ms = run.updated_at_ms or 0
        due_at_ms = updated_at_ms if run.status == "running" else run.due_at_ms
        previous = changes[0].sequence - 1 if previous is None else previous
        commit = cls(run.header, changes, data, previous, run.sequence, run.status, updated_at_ms, due_at_ms)
        commit.usage = usage_in(changes)
        if MARK in data:
            commit.attachments = revive(changes)
        starts_over = False  # It has just shed its records, so a snapshot is small.
        for change in changes:
            starts_over = starts_over or change.arguments is not None
            if change.interrupts:
                commit.interrupts = commit.interrupts or {}
                commit.interrupts |= change.interrupts
            if change.status or change.released:
                commit.moved = True
            if change.base or change.document:
                commit.moved = commit.rebased = True
            if change.ending:
                commit.stops_as = change.ending.status
            if change.inherits:
                commit.inherits = change.inherits
        if commit.rebased:
            commit.interrupts = dict(run.interrupts)
        if commit.moved:
            frees_thread = run.status in FINISHED and run.header.thread_id is not None
            commit.wakes = frees_thread or (due_at_ms is not None and not run.owned)
            if run.status == "suspended":
                commit.awaits = children.awaited(run)
            if run.status == "suspended" or commit.rebased:
                commit.tickets = waits_at_limits(run).keys()

        # A snapshot's size is known only once it is made, which is slow for a large run. So try when the log doubles.
        before, run.log_bytes = run.log_bytes, run.log_bytes + len(data)
        doubled = before.bit_length() < run.log_bytes.bit_length()
        worth_a_try = doubled and run.log_bytes > max(_SNAPSHOT_FLOOR_BYTES, _SNAPSHOT_GAIN * len(data))
        if worth_a_try or (starts_over and run.log_bytes > _SNAPSHOT_FLOOR_BYTES // 8):
            snapshot = encode_changes([(replay or Replay(run)).whole()])
            if run.log_bytes >= _SNAPSHOT_GAIN * len(snapshot):
                commit.add_snapshot(run, snapshot)
        return commit

    def add_snapshot(self, run: Run, snapshot: bytes) -> None:
        self.snapshot, self.has_shed = snapshot, bool(run.shed)
        run.log_bytes, run.snapshot_bytes = 0, len(snapshot)

    @property
    def run_id(self) -> str:
        return self.header.run_id

    @property
    def retries(self) -> str | None:
        """The failed run of which this run is the retry."""
        source = self.header.forked_from_run_id
        return source if source is not None and self.header.idempotency_key == retry_key(source) else None

    @property
    def cancels_children(self) -> bool:
        """Only the store can tell whether it has any, since a child is stored before the parent's record of it."""
        return (self.stops_as or self.status) in ("failed", "cancelled") and self.previous >= 0 and not self.copied

    @property
    def undoes_children(self) -> bool:
        return all((change.detail or {}).get("undo") is not False for change in self.changes)

    @property
    def is_common(self) -> bool:
        """Whether `as_row` has all of it. A database can store many such commits with one statement."""
        header = self.header
        if self.previous < 0:
            unusual = header.thread_id is not None or header.forked_from_run_id is not None or self.usage is not None
        else:
            frees_thread = header.thread_id is not None and self.status in FINISHED
            unusual = self.rebased or self.definition is not None or frees_thread
            unusual = unusual or self.cancels_children or bool(self.awaits or self.tickets)
        large = len(self.data) > GROUP_BYTES or self.attachments
        return not (unusual or large or self.interrupts or self.inherits or self.snapshot or self.checkpoint_id)

    def as_row(self, namespace: str, sealer: Sealer) -> CommitRow:
        header, lease = self.header, self.lease
        data = sealer.seal(self.data, "waypost_entries", header.run_id, self.previous, self.sequence)
        entry = (namespace, header.run_id, self.previous, self.sequence, checksum(data), data)
        row = CommitRow(*entry, self.updated_at_ms, lease.token if lease else None, sealer.key_id)
        if self.previous < 0 or self.moved:
            row = row._replace(status=self.status, due_at_ms=self.due_at_ms, digest=header.definition_digest)
        if self.copied and self.tickets:  # This store lacks them, so a worker must ask again.
            row = row._replace(due_at_ms=self.updated_at_ms)
        if self.releases or self.wakes:
            row = row._replace(releases=self.releases and lease is not None, wakes=self.wakes)
        if usage := self.usage:
            counts = usage.requests, usage.input_tokens, usage.output_tokens
            row = row._replace(requests=counts[0], input_tokens=counts[1], output_tokens=counts[2])
            row = row._replace(cost_usd=usage.cost_usd)
        if self.previous >= 0:
            return row
        return row._replace(
            owner_id=lease.owner_id if lease else None,
            ttl_ms=lease.expires_at_ms - lease.acquired_at_ms if lease else None,
            shape=sealed_shape(sealer, *self.definition) if self.definition else None,
            workflow_name=header.workflow_name,
            created_at_ms=header.created_at_ms or self.updated_at_ms,
            idempotency_key=header.idempotency_key,
            thread_id=header.thread_id,
            forked_from=header.forked_from_run_id,
            parent_id=header.parent_run_id if header.tie else None,
            tie=header.tie,
            priority=header.priority,
            tenant=header.tenant or "",
            labels=encode_labels(header.metadata, sealer) if header.metadata else None,
        )


def usage_in(changes: list[Change]) -> WorkflowUsage | None:
    total = None
    for change in changes:
        if usage := change.effect.usage if change.effect else change.usage:
            total = total + usage if total else usage
    return total


def sealed_shape(sealer: Sealer, digest: str, shape: Shape) -> bytes:
    return sealer.seal(msgspec.json.encode(shape), "waypost_definitions", digest)


def checksum(data: bytes) -> int:
    """Of a blob as it is stored, since that of its content would tell something about an encrypted one."""
    return zlib.crc32(data)
