"""What a parent's owner reads of its children. `family.py` has what is written."""

from collections.abc import AsyncIterator, Collection
from typing import NamedTuple

from waypost.history.checkpoint import WorkflowRunStatus
from waypost.history.run import Run
from waypost.stores import leases, presence, queue
from waypost.stores.database import Transaction
from waypost.stores.log import fetch_logs
from waypost.stores.store import Store

_LOADED_AT_ONCE = 100
_IS_SERVED = f"""(SELECT 1 FROM waypost_workers
    WHERE namespace = r.namespace AND digest = r.digest AND {presence.IS_ALIVE} LIMIT 1) IS NOT NULL"""


class Head(NamedTuple):
    status: WorkflowRunStatus
    parent_id: str | None
    tie: str | None
    retried_as: str | None
    thread_id: str | None


class Prospect(NamedTuple):
    due_at_ms: int | None  # From when it can be claimed. None while it has an owner, or waits for more than a time.
    is_served: bool
    is_new: bool
    workflow_name: str


async def head(tx: Transaction, namespace: str, run_id: str) -> Head | None:
    sql = "SELECT status, parent_id, tie, retried_as, thread_id FROM waypost_runs WHERE namespace = $1 AND run_id = $2"
    return next((Head(*row) for row in await tx.rows(sql, namespace, run_id)), None)


async def is_taken(tx: Transaction, namespace: str, run_id: str) -> bool:
    """Also by a deleted run whose log has yet to be swept away."""
    sql = """SELECT 1 FROM waypost_runs WHERE namespace = $1 AND run_id = $2
             UNION ALL SELECT 1 FROM waypost_remains WHERE namespace = $1 AND run_id = $2"""
    return bool(await tx.rows(sql, namespace, run_id))


async def prospects(tx: Transaction, namespace: str, run_ids: Collection[str]) -> dict[str, Prospect]:
    """Of those that are unfinished."""
    sql = f"""SELECT run_id, CASE WHEN {queue.UNHINDERED} THEN due_at_ms END, {_IS_SERVED}, sequence = 0, workflow_name
              FROM waypost_runs r
              WHERE namespace = $1 AND run_id = ANY($2) AND status || '' IN ('running', 'suspended')"""
    return {row[0]: Prospect(*row[1:]) for row in await tx.rows(sql, namespace, tx.array(run_ids))}


async def unserved(tx: Transaction, namespace: str, parent_id: str) -> list[str]:
    """The attached children that no live worker would take, and the cancelled ones that may have such children."""
    sql = f"""SELECT run_id FROM waypost_runs r WHERE namespace = $1 AND parent_id = $2 AND tie = 'attached'
              AND CASE WHEN status = 'cancelled' THEN (
                  SELECT 1 FROM waypost_runs WHERE namespace = $1 AND parent_id = r.run_id LIMIT 1) IS NOT NULL
              ELSE status IN ('running', 'suspended') AND NOT ({_IS_SERVED}) END"""
    return [run_id for (run_id,) in await tx.rows(sql, namespace, parent_id)]


async def stopped(store: Store, parent_id: str) -> list[str]:
    """The attached children that are cancelled, or may be on their way to it, and have no retry or fork."""
    sql = """SELECT run_id FROM waypost_runs r WHERE namespace = $1 AND parent_id = $2 AND tie = 'attached'
             AND status IN ('running', 'suspended', 'cancelled') AND retried_as IS NULL
             AND (SELECT 1 FROM waypost_runs WHERE namespace = $1 AND forked_from = r.run_id LIMIT 1) IS NULL"""
    return [row[0] for row in await store.database.read(lambda tx: tx.rows(sql, store.namespace, parent_id))]


async def any_in_hand(tx: Transaction, namespace: str, run_ids: Collection[str], soon_ms: int) -> bool:
    """Whether a live process has, or will take by `soon_ms`, one of these runs or of those that they wait for.

    A run with a question open waits for a person, even if the question's deadline is near.
    """
    sql = f"""WITH RECURSIVE line (run_id) AS (
                  SELECT run_id FROM waypost_runs WHERE namespace = $1 AND run_id = ANY($2)
                  UNION
                  SELECT child_id FROM line CROSS JOIN waypost_awaits a
                  WHERE a.namespace = $1 AND a.run_id = line.run_id)
              SELECT 1 FROM line CROSS JOIN waypost_runs r
              WHERE r.namespace = $1 AND r.run_id = line.run_id AND r.due_at_ms + 0 <= $3
              AND (r.status = 'running' OR (
                  SELECT 1 FROM waypost_interrupts i WHERE i.namespace = $1 AND i.run_id = r.run_id LIMIT 1) IS NULL)
              AND ({_IS_SERVED} OR (
                  SELECT 1 FROM waypost_leases l
                  WHERE l.namespace = $1 AND l.run_id = r.run_id AND NOT {leases.IS_FREE}) IS NOT NULL)
              LIMIT 1"""
    return bool(await tx.rows(sql, namespace, tx.array(run_ids), soon_ms))


async def load_each(store: Store, run_ids: Collection[str]) -> AsyncIterator[tuple[str, Run | None]]:
    """With None for a run that is gone."""
    unread = list(run_ids)
    while batch := unread[-_LOADED_AT_ONCE:]:
        del unread[-_LOADED_AT_ONCE:]
        logs = await store.database.read(lambda tx: fetch_logs(tx, store.namespace, batch, store.journal.attachments))
        for run_id in batch:
            yield run_id, logs[run_id].run() if run_id in logs else None
