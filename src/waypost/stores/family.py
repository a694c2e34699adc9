"""What ties parents and children together in a store: a child's end wakes, and a parent's end cancels.

A child never writes to a parent that is running: its commits would keep outdating the parent's. The parent's owner
looks at its children instead. Only when a run suspends does it list, in `waypost_awaits`, the children that it waits
for, and the first of those to end wakes it. No end can slip between the two, since the run that suspends locks its
children's rows to look at them once more, and a child locks its own row before it reads that list.

Locks are taken parent first.
"""

from collections.abc import Collection

from waypost import clock
from waypost.errors import WorkflowConflictError, WorkflowStoreError
from waypost.history import transitions
from waypost.history.checkpoint import FINISHED
from waypost.history.children import CANCELLED_WITH_PARENT
from waypost.history.format import Change, encode_changes
from waypost.history.records import Header
from waypost.history.values import JsonObject
from waypost.scheduler import commands
from waypost.scheduler.ledger import Ledger
from waypost.stores.commit import Commit, checksum
from waypost.stores.database import Transaction
from waypost.stores.log import fetch_log


def may_be_awaited(*, going: str = "FALSE") -> str:
    """A condition: a run may yet ask for the result of the run `r`. `going` is true of a run `k` that is deleted too.

    That run is its parent, or a retry or a fork of it: one that is unfinished, or that has failed and can be retried.
    If the parent has not completed, its own parent's retry could revive it, and so on up.
    """
    return f"""CASE WHEN r.parent_id IS NULL THEN FALSE ELSE (
        WITH RECURSIVE kin (run_id) AS (
            SELECT r.parent_id
            UNION
            SELECT CASE WHEN n.run_id = kin.run_id THEN n.parent_id ELSE n.run_id END FROM kin CROSS JOIN waypost_runs n
            WHERE (n.namespace = $1 AND n.forked_from = kin.run_id)
            OR (n.namespace = $1 AND n.run_id = kin.run_id AND n.status || '' IN ('failed', 'cancelled')))
        SELECT 1 FROM kin CROSS JOIN waypost_runs k WHERE k.namespace = $1 AND k.run_id = kin.run_id AND (
            k.status || '' IN ('running', 'suspended')
            OR (k.status || '' = 'failed' AND k.retried_as IS NULL AND NOT ({going})))
        LIMIT 1) IS NOT NULL END"""


class ParentEnded(WorkflowConflictError):
    """A child was to be started by a run that can no longer cancel it."""


async def hold_parent(tx: Transaction, namespace: str, child: Header) -> None:
    """Keep the parent from ending until its new child is stored."""
    sql = "SELECT status FROM waypost_runs WHERE namespace = $1 AND run_id = $2 FOR SHARE"
    rows = await tx.rows(sql, namespace, child.parent_run_id)
    if not rows or rows[0][0] in FINISHED:
        message = f"Run {child.parent_run_id} has ended, and starts no more children."
        raise ParentEnded(message, run_id=child.parent_run_id)


async def await_children(tx: Transaction, namespace: str, run_id: str, child_ids: Collection[str]) -> None:
    """For a run that has just suspended. If one of them has ended or is gone, it is woken at once."""
    children = tx.array(child_ids)
    sql = "SELECT run_id, status FROM waypost_runs WHERE namespace = $1 AND run_id = ANY($2) ORDER BY run_id FOR SHARE"
    unfinished = {row[0] for row in await tx.rows(sql, namespace, children) if row[1] not in FINISHED}
    if ended := next((child_id for child_id in child_ids if child_id not in unfinished), None):
        await _wake(tx, namespace, run_id, ended)
        return
    await _stop_waiting(tx, namespace, run_id)
    sql = """INSERT INTO waypost_awaits (namespace, run_id, child_id)
             SELECT namespace, $2, run_id FROM waypost_runs WHERE namespace = $1 AND run_id = ANY($3)"""
    await tx.execute(sql, namespace, run_id, children)


async def lock_waiters(tx: Transaction, namespace: str, child_ids: Collection[str]) -> dict[str, str]:
    """The runs that wait for any of these, each with one that it waits for."""
    sql = "SELECT run_id, child_id FROM waypost_awaits WHERE namespace = $1 AND child_id = ANY($2)"
    waiters = {row[0]: row[1] for row in await tx.rows(sql, namespace, tx.array(child_ids))}
    if waiters:
        sql = "SELECT 1 FROM waypost_runs WHERE namespace = $1 AND run_id = ANY($2) ORDER BY run_id FOR UPDATE"
        await tx.rows(sql, namespace, tx.array(waiters))
    return waiters


async def wake_waiters(tx: Transaction, namespace: str, child_ids: Collection[str]) -> None:
    """For runs that this transaction has ended or deleted."""
    for run_id, child_id in (await lock_waiters(tx, namespace, child_ids)).items():
        await _wake(tx, namespace, run_id, child_id)


async def _wake(tx: Transaction, namespace: str, run_id: str, child_id: str) -> None:
    await wake(tx, namespace, run_id, transitions.CHILD_ENDED, {"run_id": child_id})


async def wake(
    tx: Transaction, namespace: str, run_id: str, kind: str, detail: JsonObject | None = None, *, first: bool = False
) -> None:
    """Have a suspended run go on. It adds to the log without reading it, so that the cost does not grow with the run.

    With `first`, the run goes before those of its lane that were queued after it began.
    """
    await _stop_waiting(tx, namespace, run_id)
    sql = f"""UPDATE waypost_runs SET sequence = sequence + 1, status = 'running', updated_at_ms = $3,
                 due_at_ms = {"created_at_ms" if first else "$3"}
             WHERE namespace = $1 AND run_id = $2 AND status = 'suspended' RETURNING sequence"""
    now_ms = clock.now_ms()
    for (sequence,) in await tx.rows(sql, namespace, run_id, now_ms):
        change = Change(kind, None, sequence, now_ms, detail, status="running")
        data = tx.sealer.seal(encode_changes([change]), "waypost_entries", run_id, sequence - 1, sequence)
        await tx.execute(
            """INSERT INTO waypost_entries (namespace, run_id, previous_sequence, sequence, checksum, data)
               VALUES ($1, $2, $3, $4, $5, $6)""",
            *(namespace, run_id, sequence - 1, sequence, checksum(data), data),
        )
        await tx.notify()


async def _stop_waiting(tx: Transaction, namespace: str, run_id: str) -> None:
    await tx.execute("DELETE FROM waypost_awaits WHERE namespace = $1 AND run_id = $2", namespace, run_id)


async def cancellations(tx: Transaction, namespace: str, run_id: str, fate: str, *, undo: bool = True) -> list[Commit]:
    """The commits that cancel a run's attached children. `fate` is what became of it, such as "failed"."""
    await _stop_waiting(tx, namespace, run_id)
    sql = """SELECT run_id FROM waypost_runs WHERE namespace = $1 AND parent_id = $2 AND tie = 'attached'
             AND status IN ('running', 'suspended') ORDER BY run_id FOR UPDATE"""
    child_ids = [row[0] for row in await tx.rows(sql, namespace, run_id)]
    return await cancelling(
        tx, namespace, child_ids, f"Its parent, run {run_id}, {fate}.", CANCELLED_WITH_PARENT, undo=undo
    )


async def cancelling(
    tx: Transaction, namespace: str, run_ids: Collection[str], reason: str, failure_type: str, *, undo: bool = True
) -> list[Commit]:
    """The commits that cancel runs whose rows are locked."""
    commits = []
    for run_id in run_ids:
        log = await fetch_log(tx, namespace, run_id)
        assert log is not None
        try:
            ledger = Ledger(log.run(), clock.now_ms())
        except WorkflowStoreError:  # A damaged run cannot move, and must not hold up the one that cancels it.
            continue
        commands.cancel(ledger, reason, failure_type, undo=undo)
        if ledger.changes:
            commits.append(Commit.of(ledger.run, ledger.changes))
    return commits
