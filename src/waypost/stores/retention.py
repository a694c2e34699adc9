"""The transactions that remove or rewrite history. `removal` strings them together."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from waypost.errors import WorkflowConflictError
from waypost.history.attachments import revive
from waypost.history.checkpoint import FINISHED
from waypost.history.format import Change, decode_changes, encode_changes
from waypost.history.replay import Replay
from waypost.history.snapshot import take_snapshot
from waypost.stores import attachments, family, leases, notices, remains
from waypost.stores.database import Row, Transaction
from waypost.stores.handover import Handover, hand_over, heirs_of
from waypost.stores.journal import (
    first_unfinished,
    lock_head,
    lock_thread,
    pass_thread_on,
    rewrite_entry,
    stand_alone,
    write_with_consequences,
)
from waypost.stores.log import Entry, fetch_log, locate

# Those with a few small rows for each run. `remains` has the others.
_TABLES = (
    "runs",
    "leases",
    "interrupts",
    "emissions",
    "awaits",
    "tickets",
    "labels",
    "spending",
    "unindexed",
    "notices",
)

_ROW_BYTES = 100  # The least that an entry takes beside its blob.

# Whether the thread's next turn will start from the run `r`: from the state of its last completed run, and from the
# messages of those that have failed or been cancelled since.
_HOLDS_THREAD = """(r.thread_id IS NOT NULL AND r.status || '' IN ('completed', 'failed', 'cancelled') AND NOT EXISTS (
    SELECT 1 FROM waypost_runs later WHERE later.namespace = r.namespace AND later.thread_id = r.thread_id
    AND later.status = 'completed' AND later.position > r.position))"""

_IS_SELECTED_TOO = (
    "k.status || '' = ANY($2) AND k.updated_at_ms <= $3 AND k.workflow_name = COALESCE($4, k.workflow_name)"
)


@dataclass(frozen=True, slots=True)
class Removal:
    """What was removed, or in a dry run would be."""

    run_ids: list[str]
    bytes: int
    dry_run: bool = False


@dataclass(frozen=True, slots=True)
class Selection:
    """Which runs to prune."""

    before_ms: int
    statuses: Sequence[str]
    workflow: str | None
    threads: bool

    def where(self, tx: Transaction, namespace: str) -> tuple[str, tuple[object, ...]]:
        sql = f"""namespace = $1 AND status = ANY($2) AND updated_at_ms <= $3
                  AND workflow_name = COALESCE($4, workflow_name) {"" if self.threads else f"AND NOT {_HOLDS_THREAD}"}
                  AND NOT {notices.IS_UNTOLD} AND NOT {family.may_be_awaited(going=_IS_SELECTED_TOO)}"""
        return sql, (namespace, tx.array(self.statuses), self.before_ms, self.workflow)


async def in_order_of_removal(tx: Transaction, namespace: str, selection: Selection) -> list[str]:
    """Newest first, and a thread's turns together, so that its state is handed over only once.

    The turns that hold a thread's state go after the others. Otherwise a new turn could start from an older state.
    """
    where, args = selection.where(tx, namespace)
    sql = f"SELECT run_id, thread_id, {_HOLDS_THREAD} FROM waypost_runs r WHERE {where} ORDER BY position + 0 DESC"
    groups: dict[tuple[str | None, str | None], list[Row]] = {}
    for row in await tx.rows(sql, *args):
        groups.setdefault((row[1], None if row[1] is not None else row[0]), []).append(row)
    return [row[0] for rows in groups.values() for row in sorted(rows, key=lambda row: bool(row[2]))]


async def lock_matching(tx: Transaction, namespace: str, selection: Selection, among: list[str]) -> list[str]:
    where, args = selection.where(tx, namespace)
    where = where.replace("status = ANY", "status || '' = ANY")  # They are to be found by their ids.
    sql = f"SELECT run_id FROM waypost_runs r WHERE {where} AND run_id = ANY($5) ORDER BY run_id FOR UPDATE"
    return [row[0] for row in await tx.rows(sql, *args, tx.array(among))]


async def lock_run(tx: Transaction, namespace: str, run_id: str, *, force: bool) -> list[str]:
    """Raise if it may not be deleted."""
    sql = f"""SELECT status, thread_id, {_HOLDS_THREAD}, {family.may_be_awaited()} FROM waypost_runs r
              WHERE namespace = $1 AND run_id = $2 FOR UPDATE"""
    rows = await tx.rows(sql, namespace, run_id)
    if not rows:
        return []
    status, thread_id, holds_thread, may_be_awaited = rows[0]
    if not force and status not in FINISHED:
        raise WorkflowConflictError(f"Run {run_id} is {status}. Cancel it first, or force the deletion.", run_id=run_id)
    if not force and holds_thread:
        message = f"Run {run_id} holds the state of thread {thread_id!r}. To delete it even so, force the deletion."
        raise WorkflowConflictError(message, run_id=run_id)
    if not force and may_be_awaited:
        message = f"Run {run_id} has a parent that may ask for its result. Delete that first, or force the deletion."
        raise WorkflowConflictError(message, run_id=run_id)
    return [run_id]


async def lock_turns(tx: Transaction, namespace: str, thread_id: str, *, force: bool) -> list[str]:
    """Raise if they may not be deleted."""
    await lock_thread(tx, namespace, thread_id)
    if not force and (busy := await first_unfinished(tx, namespace, thread_id)):
        message = f"Thread {thread_id!r} is busy with run {busy}. Cancel that first, or force the deletion."
        raise WorkflowConflictError(message, run_id=busy)
    sql = "SELECT run_id FROM waypost_runs WHERE namespace = $1 AND thread_id = $2 ORDER BY run_id FOR UPDATE"
    return [row[0] for row in await tx.rows(sql, namespace, thread_id)]


async def remove(tx: Transaction, namespace: str, run_ids: list[str], handovers: Mapping[str, Handover]) -> None:
    """For runs that are locked. Their logs and attachments are left to `remains`."""
    if not run_ids:
        return
    doomed = tx.array(run_ids)
    for heir in sorted(itertools.chain(*(await heirs_of(tx, namespace, run_ids)).values())):
        await hand_over(tx, namespace, heir, handovers.get(heir))
    await _cancel_orphans(tx, namespace, run_ids)
    sql = """SELECT DISTINCT thread_id FROM waypost_runs WHERE namespace = $1 AND run_id = ANY($2)
             AND thread_id || '' IS NOT NULL AND status || '' IN ('running', 'suspended') ORDER BY thread_id"""
    freed = await tx.rows(sql, namespace, doomed)
    sql = """INSERT INTO waypost_remains SELECT namespace, run_id FROM waypost_runs
             WHERE namespace = $1 AND run_id = ANY($2) ON CONFLICT DO NOTHING"""
    await tx.execute(sql, namespace, doomed)
    for table in _TABLES:
        await tx.execute(f"DELETE FROM waypost_{table} WHERE namespace = $1 AND run_id = ANY($2)", namespace, doomed)
    for (thread_id,) in freed:
        await pass_thread_on(tx, namespace, thread_id)
    await family.wake_waiters(tx, namespace, run_ids)


async def _cancel_orphans(tx: Transaction, namespace: str, run_ids: list[str]) -> None:
    """A run that is deleted before it has finished takes its attached children with it, as a cancelled one does."""
    sql = """SELECT run_id FROM waypost_runs r
             WHERE namespace = $1 AND run_id = ANY($2) AND status || '' IN ('running', 'suspended')
             AND (SELECT 1 FROM waypost_runs WHERE namespace = $1 AND parent_id = r.run_id LIMIT 1) IS NOT NULL"""
    for (run_id,) in await tx.rows(sql, namespace, tx.array(run_ids)):
        await write_with_consequences(tx, namespace, await family.cancellations(tx, namespace, run_id, "was deleted"))


def _attachments_in(value: object) -> set[str]:
    return {each.digest for each in revive(value)}


async def _keep_attachments(tx: Transaction, namespace: str, run_id: str, changes: list[Change], dry_run: bool) -> int:
    """For a run whose log is now these changes, which may hold what it had inherited. Return the bytes that go."""
    digests = _attachments_in(changes)
    if not dry_run:
        await attachments.add_uses(tx, namespace, run_id, await attachments.lock_stored(tx, namespace, digests))
    return await attachments.release(tx, namespace, [run_id], keep=digests, dry_run=dry_run)


async def _rewrite(
    tx: Transaction, namespace: str, run_id: str, entry: Entry, changes: list[Change], *, previous: int | None = None
) -> None:
    previous = entry.previous if previous is None else previous
    await rewrite_entry(
        tx, namespace, run_id, entry.sequence, encode_changes(changes, run_id), previous, changes[-1].sequence
    )


async def _drop_snapshot(tx: Transaction, namespace: str, run_id: str) -> None:
    await tx.execute("DELETE FROM waypost_snapshots WHERE namespace = $1 AND run_id = $2", namespace, run_id)


async def compact(tx: Transaction, namespace: str, run_id: str, *, force: bool, dry_run: bool) -> Removal:
    """Leave only the run's latest checkpoint, unless that would be larger than its whole log."""
    head = await lock_head(tx, namespace, run_id)
    log = await fetch_log(tx, namespace, run_id, whole=True)
    if head is None or log is None:
        return Removal([], 0, dry_run)
    if not force and head[1] not in FINISHED:
        raise WorkflowConflictError(f"Run {run_id} is {head[1]}. To compact it even so, force it.", run_id=run_id)
    replay = log.replay()
    forms = [replay.whole()]
    if log.ancestors and forms[0].base:  # A thread's turn may go on referring to the one before for most of its state.
        base = take_snapshot(replay.run(), log.inherited())
        forms.append(replace(forms[0], base=base, inherits=log.ancestors[-1].run_id))
    size, whole = min(
        ((len(tx.sealer.seal(encode_changes([each], run_id))), each) for each in forms), key=lambda form: form[0]
    )
    saved = await remains.log_bytes(tx, namespace, [run_id]) - size
    if saved + _ROW_BYTES * (len(log.entries) - 1) < 0:
        return Removal([], 0, dry_run)
    if not dry_run:
        sql = "DELETE FROM waypost_entries WHERE namespace = $1 AND run_id = $2 AND sequence < $3"
        await tx.execute(sql, namespace, run_id, log.head)
        await tx.execute("DELETE FROM waypost_emissions WHERE namespace = $1 AND run_id = $2", namespace, run_id)
        await _rewrite(tx, namespace, run_id, log.entries[-1], [whole], previous=-1)
        await _drop_snapshot(tx, namespace, run_id)
        if not whole.inherits:
            await stand_alone(tx, namespace, run_id)
    return Removal([run_id], max(saved, 0) + await _keep_attachments(tx, namespace, run_id, [whole], dry_run), dry_run)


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
        await remove(tx, namespace, [run_id], {})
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
    earlier = [change for change in decode_changes(log.content(entry), run_id) if change.sequence < sequence]
    later = [
        bridge,
        *(change for change in decode_changes(log.content(next_entry), run_id) if change.sequence > next_sequence),
    ]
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
