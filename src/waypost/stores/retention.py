"""The only code that removes or rewrites history."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from waypost.errors import WorkflowConflictError, WorkflowStoreError
from waypost.history.attachments import revive
from waypost.history.checkpoint import FINISHED
from waypost.history.format import Change, UnknownFormat, decode_changes, encode_changes
from waypost.history.replay import Replay
from waypost.stores import attachments, family, leases, notices
from waypost.stores.commit import checksum
from waypost.stores.database import Transaction
from waypost.stores.journal import first_unfinished, lock_head, lock_thread, pass_thread_on, write_with_consequences
from waypost.stores.log import Entry, fetch_log, locate

_TABLES = (
    "runs",
    "entries",
    "snapshots",
    "leases",
    "interrupts",
    "emissions",
    "awaits",
    "labels",
    "spending",
    "unindexed",
    "notices",
)

# Whether the run `r` is its thread's last completed one, from which the next will start.
_HOLDS_THREAD = """(r.thread_id IS NOT NULL AND r.status = 'completed' AND NOT EXISTS (
    SELECT 1 FROM waypost_runs later WHERE later.namespace = r.namespace AND later.thread_id = r.thread_id
    AND later.status = 'completed' AND later.position > r.position))"""


@dataclass(frozen=True, slots=True)
class Removal:
    """What was removed, or in a dry run would be."""

    run_ids: list[str]
    bytes: int
    dry_run: bool = False


async def delete_run(tx: Transaction, namespace: str, run_id: str, *, force: bool, dry_run: bool) -> Removal:
    sql = f"""SELECT status, thread_id, {_HOLDS_THREAD} FROM waypost_runs r
              WHERE namespace = $1 AND run_id = $2 FOR UPDATE"""
    rows = await tx.rows(sql, namespace, run_id)
    if not rows:
        return Removal([], 0, dry_run)
    status, thread_id, holds_thread = rows[0]
    if not force and status not in FINISHED:
        raise WorkflowConflictError(f"Run {run_id} is {status}. Cancel it first, or force the deletion.", run_id=run_id)
    if not force and holds_thread:
        message = f"Run {run_id} holds the state of thread {thread_id!r}. To delete it even so, force the deletion."
        raise WorkflowConflictError(message, run_id=run_id)
    return await _remove(tx, namespace, [run_id], dry_run)


async def delete_thread(tx: Transaction, namespace: str, thread_id: str, *, force: bool, dry_run: bool) -> Removal:
    await lock_thread(tx, namespace, thread_id)
    if not force and (busy := await first_unfinished(tx, namespace, thread_id)):
        message = f"Thread {thread_id!r} is busy with run {busy}. Cancel that first, or force the deletion."
        raise WorkflowConflictError(message, run_id=busy)
    sql = "SELECT run_id FROM waypost_runs WHERE namespace = $1 AND thread_id = $2 ORDER BY run_id FOR UPDATE"
    return await _remove(tx, namespace, [row[0] for row in await tx.rows(sql, namespace, thread_id)], dry_run)


async def prune(
    tx: Transaction,
    namespace: str,
    *,
    before_ms: int,
    statuses: Sequence[str],
    workflow: str | None,
    threads: bool,
    dry_run: bool,
) -> Removal:
    rows = await tx.rows(
        f"""SELECT run_id FROM waypost_runs r
            WHERE namespace = $1 AND status = ANY($2) AND updated_at_ms <= $3
            AND workflow_name = COALESCE($4, workflow_name) {"" if threads else f"AND NOT {_HOLDS_THREAD}"}
            AND NOT {notices.IS_UNTOLD} ORDER BY run_id FOR UPDATE""",
        *(namespace, tx.array(statuses), before_ms, workflow),
    )
    return await _remove(tx, namespace, [row[0] for row in rows], dry_run)


async def _remove(tx: Transaction, namespace: str, run_ids: list[str], dry_run: bool) -> Removal:
    doomed = tx.array(run_ids)
    size, handed_over = await _size(tx, namespace, doomed), set()
    sql = "SELECT run_id FROM waypost_runs WHERE namespace = $1 AND inherits = ANY($2) FOR UPDATE"
    for heir in sorted({row[0] for row in await tx.rows(sql, namespace, doomed)}.difference(run_ids)):
        handed_over |= await _hand_over_state(tx, namespace, heir, dry_run)
    size += await attachments.release(tx, namespace, run_ids, keep=handed_over if dry_run else (), dry_run=dry_run)
    if not dry_run:
        await _cancel_orphans(tx, namespace, run_ids)
        sql = """SELECT DISTINCT thread_id FROM waypost_runs WHERE namespace = $1 AND run_id = ANY($2)
                 AND thread_id IS NOT NULL AND status IN ('running', 'suspended') ORDER BY thread_id"""
        freed = await tx.rows(sql, namespace, doomed)
        for table in _TABLES:
            await tx.execute(
                f"DELETE FROM waypost_{table} WHERE namespace = $1 AND run_id = ANY($2)", namespace, doomed
            )
        for (thread_id,) in freed:
            await pass_thread_on(tx, namespace, thread_id)
        await family.wake_waiters(tx, namespace, run_ids)
    return Removal(run_ids, size, dry_run)


async def _cancel_orphans(tx: Transaction, namespace: str, run_ids: list[str]) -> None:
    """A run that is deleted before it has finished takes its attached children with it, as a cancelled one does."""
    sql = """SELECT run_id FROM waypost_runs r
             WHERE namespace = $1 AND run_id = ANY($2) AND status || '' IN ('running', 'suspended')
             AND (SELECT 1 FROM waypost_runs WHERE namespace = $1 AND parent_id = r.run_id LIMIT 1) IS NOT NULL"""
    for (run_id,) in await tx.rows(sql, namespace, tx.array(run_ids)):
        await write_with_consequences(tx, namespace, await family.cancellations(tx, namespace, run_id, "was deleted"))


async def _size(tx: Transaction, namespace: str, run_ids: object) -> int:
    size = 0
    for table, column in (("entries", "data"), ("snapshots", "changes")):
        sql = f"SELECT SUM(LENGTH({column})) FROM waypost_{table} WHERE namespace = $1 AND run_id = ANY($2)"
        size += int((await tx.rows(sql, namespace, run_ids))[0][0] or 0)
    return size


async def _hand_over_state(tx: Transaction, namespace: str, run_id: str, dry_run: bool) -> set[str]:
    """Write into a run the state that it has so far read from its thread's previous one. Return its attachments.

    If damage, to it or to an earlier run, makes that impossible, it is left as it is and goes on reading as damaged.
    """
    log = await fetch_log(tx, namespace, run_id, whole=True)
    assert log is not None
    try:
        with log.reading():
            joins = [(entry, changes) for entry, changes in log.changes() if any(c.inherits for c in changes)]
            state = log.inherited()
    except WorkflowStoreError as error:
        if isinstance(error.__cause__, UnknownFormat):  # It is sound, and a newer Waypost can keep it so.
            raise
        return set()
    digests = _attachments_in(state)
    if state is None or dry_run:  # None: the previous run is gone.
        return digests
    await attachments.add_uses(tx, namespace, run_id, digests)
    for entry, changes in joins:
        await _rewrite(
            tx,
            namespace,
            run_id,
            entry,
            [replace(c, inherits=None, inherited=state) if c.inherits else c for c in changes],
        )
    await _stand_alone(tx, namespace, run_id)
    return digests


def _attachments_in(value: object) -> set[str]:
    return {each.digest for each in revive(value)}


async def _keep_attachments(tx: Transaction, namespace: str, run_id: str, changes: list[Change], dry_run: bool) -> int:
    """For a run whose log is now these changes, which may hold what it had inherited. Return the bytes that go."""
    digests = _attachments_in(changes)
    if not dry_run:
        await attachments.add_uses(tx, namespace, run_id, await attachments.lock_stored(tx, namespace, digests))
    return await attachments.release(tx, namespace, [run_id], keep=digests, dry_run=dry_run)


async def _stand_alone(tx: Transaction, namespace: str, run_id: str) -> None:
    await tx.execute("UPDATE waypost_runs SET inherits = NULL WHERE namespace = $1 AND run_id = $2", namespace, run_id)


async def _rewrite(
    tx: Transaction, namespace: str, run_id: str, entry: Entry, changes: list[Change], *, previous: int | None = None
) -> None:
    span = entry.previous if previous is None else previous, changes[-1].sequence
    data = tx.sealer.seal(encode_changes(changes), "waypost_entries", run_id, *span)
    await tx.execute(
        """UPDATE waypost_entries SET previous_sequence = $4, sequence = $5, checksum = $6, data = $7
           WHERE namespace = $1 AND run_id = $2 AND sequence = $3""",
        *(namespace, run_id, entry.sequence, *span, checksum(data), data),
    )


async def _drop_snapshot(tx: Transaction, namespace: str, run_id: str) -> None:
    await tx.execute("DELETE FROM waypost_snapshots WHERE namespace = $1 AND run_id = $2", namespace, run_id)


async def compact(tx: Transaction, namespace: str, run_id: str, *, force: bool, dry_run: bool) -> Removal:
    """Leave only the run's latest checkpoint."""
    head = await lock_head(tx, namespace, run_id)
    log = await fetch_log(tx, namespace, run_id, whole=True)
    if head is None or log is None:
        return Removal([], 0, dry_run)
    if not force and head[1] not in FINISHED:
        raise WorkflowConflictError(f"Run {run_id} is {head[1]}. To compact it even so, force it.", run_id=run_id)
    whole = [log.replay().whole()]
    saved = await _size(tx, namespace, tx.array([run_id])) - len(tx.sealer.seal(encode_changes(whole)))
    if not dry_run:
        sql = "DELETE FROM waypost_entries WHERE namespace = $1 AND run_id = $2 AND sequence < $3"
        await tx.execute(sql, namespace, run_id, log.head)
        await tx.execute("DELETE FROM waypost_emissions WHERE namespace = $1 AND run_id = $2", namespace, run_id)
        await _rewrite(tx, namespace, run_id, log.entries[-1], whole, previous=-1)
        await _drop_snapshot(tx, namespace, run_id)
        await _stand_alone(tx, namespace, run_id)
    return Removal([run_id], max(saved, 0) + await _keep_attachments(tx, namespace, run_id, whole, dry_run), dry_run)


async def delete_checkpoint(tx: Transaction, namespace: str, checkpoint_id: str) -> bool:
    found = await locate(tx, namespace, checkpoint_id)
    if not found:
        return False
    run_id, sequence = found
    await lock_head(tx, namespace, run_id)
    log = await fetch_log(tx, namespace, run_id, whole=True)
    if log is None:
        return False
    with log.reading():
        history = [(entry, change.sequence) for entry, changes in log.changes() for change in changes]
    index = next((index for index, (_, each) in enumerate(history) if each == sequence), None)
    if index is None:
        return False
    if sequence == log.head:
        if index or await leases.is_owned(tx, namespace, run_id):
            obstacle = "older checkpoints remain" if index else "the run has a live owner"
            message = f"Checkpoint {checkpoint_id} is its run's newest, and {obstacle}: it cannot be deleted."
            raise WorkflowConflictError(message, run_id=run_id)
        await _remove(tx, namespace, [run_id], dry_run=False)
        return True

    # Each checkpoint is stored as its difference from the one before, so the next one's is worked out again.
    (entry, _), (next_entry, next_sequence) = history[index : index + 2]
    before = Replay()
    for _, change, replay in log.steps():
        if index and change.sequence == history[index - 1][1]:
            before.apply(replay.whole())
        elif change.sequence == next_sequence:
            bridge = before.change_to(replay.document())
            break
    earlier = [change for change in decode_changes(log.content(entry)) if change.sequence < sequence]
    later = [bridge, *(change for change in decode_changes(log.content(next_entry)) if change.sequence > next_sequence)]
    if entry is next_entry:
        await _rewrite(tx, namespace, run_id, entry, earlier + later)
    else:
        if earlier:
            await _rewrite(tx, namespace, run_id, entry, earlier)
        else:
            sql = "DELETE FROM waypost_entries WHERE namespace = $1 AND run_id = $2 AND sequence = $3"
            await tx.execute(sql, namespace, run_id, entry.sequence)
        await _rewrite(tx, namespace, run_id, next_entry, later, previous=before.sequence)
    await _drop_snapshot(tx, namespace, run_id)
    untouched = (each for other, changes in log.changes() if other not in (entry, next_entry) for each in changes)
    await _keep_attachments(tx, namespace, run_id, [*untouched, *earlier, *later], dry_run=False)
    return True
