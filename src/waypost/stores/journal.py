"""Writing a run's log: the SQL that guards and stores any commit. Each database has a faster path for common ones."""

import contextlib
import dataclasses

import msgspec

from waypost.definition.shape import Shape
from waypost.errors import WorkflowConflictError, WorkflowLeaseLostError
from waypost.history import transitions
from waypost.history.attachments import revive
from waypost.history.checkpoint import FINISHED, WorkflowInterrupt, WorkflowRunStatus
from waypost.history.records import Header
from waypost.history.usage import WorkflowUsage
from waypost.stores import attachments, family, notices
from waypost.stores.commit import RUN_COLUMNS, Commit, CommitRow, checksum, retry_key, sealed_shape
from waypost.stores.database import Transaction
from waypost.stores.limits import tickets


class Outdated(WorkflowConflictError):
    """The run has changed since the commit's changes were decided."""


class KeyTaken(WorkflowConflictError):
    """The idempotency key belongs to the run in `run_id`."""


class RetryDeleted(WorkflowConflictError):
    """The failed run has had its one retry, the run in `run_id`, which is no longer stored."""


_ADVANCE = """
    UPDATE waypost_runs SET sequence = $4, updated_at_ms = $5{more}
    WHERE namespace = $1 AND run_id = $2 AND sequence = $3 AND (CAST($6 AS TEXT) IS NULL OR EXISTS (
        SELECT 1 FROM waypost_leases WHERE namespace = $1 AND run_id = $2 AND token = $6 FOR SHARE))
"""
_ADVANCE_ONLY = _ADVANCE.format(more="")  # It touches no index.
_ADVANCE_AND_MOVE = _ADVANCE.format(more=", status = $7, due_at_ms = $8, digest = $9")
_INSERT_RUN = f"""INSERT INTO waypost_runs ({", ".join(RUN_COLUMNS)})
    VALUES ({", ".join(f"${number}" for number, _ in enumerate(RUN_COLUMNS, 1))}) ON CONFLICT DO NOTHING"""


async def write_commit(tx: Transaction, namespace: str, commit: Commit) -> None:
    """A conflict is raised before anything is written, so other commits in the same transaction can go ahead."""
    if commit.status in FINISHED and commit.header.tie:
        await family.lock_waiters(tx, namespace, [commit.run_id])
    await write_with_consequences(tx, namespace, [commit])


async def write_with_consequences(tx: Transaction, namespace: str, commits: list[Commit]) -> None:
    """One run's end can end its children, and theirs in turn, at any depth."""
    while commits:
        commit = commits.pop()
        if not await _write(tx, namespace, commit) or commit.copied:
            continue
        if commit.awaits:
            await family.await_children(tx, namespace, commit.run_id, commit.awaits)
        if commit.rebased and commit.previous >= 0:  # Nobody would come for the ticket of a step that was renamed.
            await tickets.remove_waiting_of(tx, namespace, commit.run_id, keep=commit.tickets)
        awaited = commit.tickets if commit.status == "suspended" else ()
        if awaited and len(await tickets.still_waiting(tx, namespace, awaited)) < len(awaited):
            await family.wake(tx, namespace, commit.run_id, transitions.LIMIT_READY, first=True)
        if commit.supersedes:
            commits += await _superseded(tx, namespace, commit.header)
        if commit.cancels_children:
            await tickets.remove_waiting_of(tx, namespace, commit.run_id)
            fate = "failed" if (commit.stops_as or commit.status) == "failed" else "was cancelled"
            commits += await family.cancellations(tx, namespace, commit.run_id, fate, undo=commit.undoes_children)
        if commit.status in FINISHED:
            await family.wake_waiters(tx, namespace, [commit.run_id])


async def _write(tx: Transaction, namespace: str, commit: Commit) -> bool:
    """False if an earlier try has stored it."""
    run_id, row = commit.run_id, commit.as_row(namespace, tx.sealer)
    freed = commit.header.thread_id if commit.status in FINISHED else None
    if freed is not None:
        await lock_thread(tx, namespace, freed)
    if tx.repeated and await has_landed(tx, namespace, commit):
        return False
    if commit.inherits:
        await _hold_predecessor(tx, namespace, commit)
    held = await _hold_attachments(tx, namespace, commit) if commit.attachments else set()
    if commit.previous < 0:
        await _create(tx, commit, row)
    else:
        guard = (namespace, run_id, row.previous, row.sequence, row.updated_at_ms, row.token)
        if row.status:
            advanced = await tx.execute(_ADVANCE_AND_MOVE, *guard, row.status, row.due_at_ms, row.digest)
        else:
            advanced = await tx.execute(_ADVANCE_ONLY, *guard)
        if not advanced:
            raise await _refusal(tx, namespace, commit)
    await tx.execute(
        """INSERT INTO waypost_entries
               (namespace, run_id, previous_sequence, sequence, checkpoint_id, checksum, data)
           VALUES ($1, $2, $3, $4, $5, $6, $7)""",
        *(namespace, run_id, row.previous, row.sequence, commit.checkpoint_id, row.checksum, row.data),
    )
    if row.labels:
        await write_labels(tx, namespace, run_id, row.labels)
    if commit.usage:
        await write_spending(tx, namespace, run_id, row.updated_at_ms, commit.usage)
    if commit.attachments:
        await attachments.link(tx, namespace, run_id, commit.attachments, held)
    if row.releases:
        await tx.execute(
            "UPDATE waypost_leases SET token = NULL WHERE namespace = $1 AND run_id = $2", namespace, run_id
        )
    if commit.interrupts or (commit.rebased and commit.previous >= 0):
        await _index_interrupts(tx, namespace, commit)
    if (commit.interrupts or row.status in FINISHED) and not commit.copied:
        await notices.add(tx, namespace, commit)
    if commit.inherits:
        await tx.execute(
            "UPDATE waypost_runs SET inherits = $3 WHERE namespace = $1 AND run_id = $2",
            namespace,
            run_id,
            commit.inherits,
        )
    if commit.snapshot:
        snapshot = tx.sealer.seal(commit.snapshot, "waypost_snapshots", run_id, commit.sequence)
        await tx.execute(
            """INSERT INTO waypost_snapshots VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (namespace, run_id)
               DO UPDATE SET sequence = excluded.sequence, checksum = excluded.checksum, changes = excluded.changes,
                   has_shed = excluded.has_shed""",
            *(namespace, run_id, commit.sequence, checksum(snapshot), snapshot, int(commit.has_shed)),
        )
    elif commit.rebased and commit.previous >= 0:  # A checkpoint from outside is stored against the whole run.
        sql = "DELETE FROM waypost_snapshots WHERE namespace = $1 AND run_id = $2 AND has_shed = 1"
        await tx.execute(sql, namespace, run_id)
    if commit.definition:
        await write_definition(tx, namespace, *commit.definition)
    if freed is not None:
        await pass_thread_on(tx, namespace, freed)
    if commit.wakes:
        await tx.notify()
    return True


async def rewrite_entry(
    tx: Transaction, namespace: str, run_id: str, was: int, content: bytes, previous: int, sequence: int
) -> None:
    """Replace the entry that ends at the sequence `was`. Only a removal does this."""
    data = tx.sealer.seal(content, "waypost_entries", run_id, previous, sequence)
    await tx.execute(
        """UPDATE waypost_entries SET previous_sequence = $4, sequence = $5, checksum = $6, data = $7
           WHERE namespace = $1 AND run_id = $2 AND sequence = $3""",
        *(namespace, run_id, was, previous, sequence, checksum(data), data),
    )


async def stand_alone(tx: Transaction, namespace: str, run_id: str) -> None:
    await tx.execute("UPDATE waypost_runs SET inherits = NULL WHERE namespace = $1 AND run_id = $2", namespace, run_id)


async def write_labels(tx: Transaction, namespace: str, run_id: str, encoded: str) -> None:
    sql = "INSERT INTO waypost_labels SELECT $1, $2, CAST(value AS BIGINT) FROM json_array_elements_text($3)"
    await tx.execute(sql, namespace, run_id, encoded)


async def write_spending(tx: Transaction, namespace: str, run_id: str, at_ms: int, usage: WorkflowUsage) -> None:
    sql = "INSERT INTO waypost_spending VALUES ($1, $2, $3, $4, $5, $6, $7)"
    await tx.execute(sql, namespace, run_id, at_ms, *dataclasses.astuple(usage))


async def write_definition(tx: Transaction, namespace: str, digest: str, shape: Shape) -> None:
    sql = "INSERT INTO waypost_definitions VALUES ($1, $2, $3) ON CONFLICT DO NOTHING"
    await tx.execute(sql, namespace, digest, sealed_shape(tx.sealer, digest, shape))


async def has_landed(tx: Transaction, namespace: str, commit: Commit) -> bool:
    """Whether an earlier try, whose reply was lost, stored this commit. The lock waits for that try to end."""
    await lock_head(tx, namespace, commit.run_id)
    sql = "SELECT data FROM waypost_entries WHERE namespace = $1 AND run_id = $2 AND sequence = $3"
    for (data,) in await tx.rows(sql, namespace, commit.run_id, commit.sequence):
        with contextlib.suppress(ValueError):
            return commit.data == tx.sealer.open(
                data, "waypost_entries", commit.run_id, commit.previous, commit.sequence
            )
    return False


async def lock_head(tx: Transaction, namespace: str, run_id: str) -> tuple[int, WorkflowRunStatus] | None:
    """Keep other writers off a run until the transaction ends. Return its sequence and status."""
    sql = "SELECT sequence, status FROM waypost_runs WHERE namespace = $1 AND run_id = $2 FOR UPDATE"
    return next(((row[0], row[1]) for row in await tx.rows(sql, namespace, run_id)), None)


async def run_with_key(tx: Transaction, namespace: str, key: str) -> str | None:
    sql = "SELECT run_id FROM waypost_runs WHERE namespace = $1 AND idempotency_key = $2"
    return next((row[0] for row in await tx.rows(sql, namespace, key)), None)


async def _create(tx: Transaction, commit: Commit, row: CommitRow) -> None:
    namespace, header = row.namespace, commit.header
    if header.tie == "attached" and not commit.copied:
        await family.hold_parent(tx, namespace, header)
    if header.thread_id is not None and commit.status not in FINISHED:
        await lock_thread(tx, namespace, header.thread_id)
        busy = await first_unfinished(tx, namespace, header.thread_id)
        if busy and not commit.queues:
            await _require_free_key(tx, namespace, header)
            raise thread_is_busy(header, busy)
        if busy and commit.status == "running":
            row = row._replace(due_at_ms=None)  # Workers need not look at it until `pass_thread_on` makes it due.
    if commit.retries and not commit.copied:
        await _require_no_retry(tx, namespace, header, commit.retries)
    created = await tx.execute(_INSERT_RUN, *(getattr(row, column) for column in RUN_COLUMNS))
    if not created:
        await _require_free_key(tx, namespace, header)
        raise Outdated(f"Run {header.run_id} already exists.", run_id=header.run_id)
    if commit.retries:
        await remember_retry(tx, namespace, commit.retries, row.run_id)
    if row.token:
        await tx.execute(
            "INSERT INTO waypost_leases VALUES ($1, $2, $3, $4, 1, now_ms(), now_ms(), now_ms() + $5)",
            *(namespace, row.run_id, row.owner_id, row.token, row.ttl_ms),
        )


async def _require_free_key(tx: Transaction, namespace: str, header: Header) -> None:
    key = header.idempotency_key
    if key is not None and (holder := await run_with_key(tx, namespace, key)):
        raise KeyTaken(f"The idempotency key {key!r} belongs to run {holder}.", run_id=holder)


async def _require_no_retry(tx: Transaction, namespace: str, header: Header, source: str) -> None:
    """The retry's key would be free again once the retry is deleted, so the failed run itself remembers it."""
    sql = "SELECT retried_as FROM waypost_runs WHERE namespace = $1 AND run_id = $2 FOR UPDATE"
    rows = await tx.rows(sql, namespace, source)
    if not rows:
        raise WorkflowConflictError(f"Run {source} was deleted just now, and cannot be retried.", run_id=source)
    if retry := rows[0][0]:
        await _require_free_key(tx, namespace, header)
        raise RetryDeleted(
            f"Run {source} is not retried again: it was retried as {retry}, which has since been deleted. "
            "To do its work anew, fork it.",
            run_id=retry,
        )


async def retry_of(tx: Transaction, namespace: str, run_id: str) -> str | None:
    """The id of a run's retry, deleted or not. An unmigrated store knows only the retries that it still has."""
    sql = "SELECT retried_as FROM waypost_runs WHERE namespace = $1 AND run_id = $2 AND retried_as IS NOT NULL"
    rows = await tx.rows(sql, namespace, run_id)
    return rows[0][0] if rows else await run_with_key(tx, namespace, retry_key(run_id))


async def remember_retry(tx: Transaction, namespace: str, source: str, retry: str) -> None:
    sql = "UPDATE waypost_runs SET retried_as = $3 WHERE namespace = $1 AND run_id = $2 AND retried_as IS NULL"
    await tx.execute(sql, namespace, source, retry)


async def lock_thread(tx: Transaction, namespace: str, thread_id: str) -> None:
    """Take this before locking the row of one of the thread's runs, or two transactions can deadlock."""
    await tx.lock(f"thread {namespace} {thread_id}")


async def pass_thread_on(tx: Transaction, namespace: str, thread_id: str) -> None:
    """One of a thread's runs has finished or gone. Make the next one due."""
    await lock_thread(tx, namespace, thread_id)
    if run_id := await first_unfinished(tx, namespace, thread_id):
        sql = """UPDATE waypost_runs SET due_at_ms = updated_at_ms
                 WHERE namespace = $1 AND run_id = $2 AND status = 'running' AND due_at_ms IS NULL"""
        await tx.execute(sql, namespace, run_id)


async def _superseded(tx: Transaction, namespace: str, header: Header) -> list[Commit]:
    """The commits that cancel the other unfinished runs of a new run's thread."""
    sql = """SELECT run_id FROM waypost_runs WHERE namespace = $1 AND thread_id = $2 AND run_id <> $3
             AND status IN ('running', 'suspended') ORDER BY run_id FOR UPDATE"""
    run_ids = [row[0] for row in await tx.rows(sql, namespace, header.thread_id, header.run_id)]
    return await family.cancelling(tx, namespace, run_ids, f"It was superseded by run {header.run_id}.", "Superseded")


def thread_is_busy(header: Header, busy: str) -> WorkflowConflictError:
    return WorkflowConflictError(
        f"Thread {header.thread_id!r} is busy with run {busy}. Finish or cancel that run, "
        "or use start_workflow with if_busy='queue' or 'supersede'.",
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


async def _hold_attachments(tx: Transaction, namespace: str, commit: Commit) -> set[str]:
    """A caller cannot start a run with a file that is gone.

    Anywhere else, a reference to nothing is stored as it is, and reading it raises. It may be a model's invention, and
    refusing it would stop its run, and every later turn of its thread, for good.
    """
    held = await attachments.hold(tx, namespace, commit.attachments)
    if commit.previous < 0 and not commit.copied:
        source, first = commit.header.forked_from_run_id, revive(commit.changes[0])
        lacking = [each for each in first if each.digest not in held and each.content is None]
        if lacking and not (source and await lock_head(tx, namespace, source)):
            raise WorkflowConflictError(str(attachments.gone(lacking[0])), run_id=commit.run_id)
    return held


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
            await add_to_inbox(tx, namespace, run_id, key, interrupt)


async def add_to_inbox(tx: Transaction, namespace: str, run_id: str, key: str, interrupt: WorkflowInterrupt) -> None:
    data = tx.sealer.seal(msgspec.json.encode(interrupt), "waypost_interrupts", run_id)
    sql = "INSERT INTO waypost_interrupts (namespace, run_id, interrupt_id, kind, data) VALUES ($1, $2, $3, $4, $5)"
    await tx.execute(sql, namespace, run_id, key, interrupt.kind, data)
