"""What workers' hooks have yet to be told.

A worker with a hook subscribes to its workflows by name. From then on, the commit that opens a question or ends a run
adds a notice, whichever process makes it. A worker holds a notice while it calls the hook, and then marks it as told.
The row stays until its run is deleted, so that nothing is added twice.
"""

from collections.abc import Collection
from typing import Literal, NamedTuple

from waypost.history.checkpoint import FINISHED
from waypost.stores.commit import Commit
from waypost.stores.database import Transaction

Kind = Literal["question", "finish"]

# It outlasts any outage of the workers, and yet a hook that is gone for good does not collect notices for ever.
SUBSCRIPTION_MS = 30 * 24 * 3_600_000

_INSERT = "INSERT INTO waypost_notices (namespace, run_id, interrupt_id, workflow_name, kind, due_at_ms)"
_IS_FREE = "(owner_id IS NULL OR held_until_ms <= now_ms() OR owner_is_gone(owner_id))"
_DUE = f"""FROM waypost_notices WHERE namespace = $1 AND workflow_name = ANY($2) AND kind = ANY($3)
           AND due_at_ms IS NOT NULL AND due_at_ms <= $4 AND {_IS_FREE}"""
_ONE = "namespace = $1 AND run_id = $2 AND interrupt_id = $3"

# Whether a hook still waits to hear of the run `r`.
IS_UNTOLD = """EXISTS (
    SELECT 1 FROM waypost_notices n JOIN waypost_hooks h
    ON h.namespace = n.namespace AND h.workflow_name = n.workflow_name AND h.kind = n.kind
    WHERE n.namespace = r.namespace AND n.run_id = r.run_id AND n.due_at_ms IS NOT NULL AND h.until_ms > now_ms())"""


class Untold(NamedTuple):
    run_id: str
    interrupt_id: str  # Empty for a run's end.
    workflow_name: str
    kind: Kind
    attempt: int


async def subscribe(tx: Transaction, namespace: str, workflows: Collection[str], kinds: Collection[str]) -> None:
    """Begin or renew. The questions that are open already count too."""
    sql = """INSERT INTO waypost_hooks VALUES ($1, $2, $3, now_ms() + $4)
             ON CONFLICT (namespace, workflow_name, kind) DO UPDATE SET until_ms = excluded.until_ms"""
    for workflow in sorted(workflows):
        for kind in sorted(kinds):
            await tx.execute(sql, namespace, workflow, kind, SUBSCRIPTION_MS)
    if "question" in kinds:
        sql = f"""{_INSERT} SELECT r.namespace, r.run_id, i.interrupt_id, r.workflow_name, 'question', r.updated_at_ms
                  FROM waypost_interrupts i JOIN waypost_runs r ON r.namespace = i.namespace AND r.run_id = i.run_id
                  WHERE i.namespace = $1 AND r.workflow_name = ANY($2) AND NOT EXISTS (
                      SELECT 1 FROM waypost_notices n
                      WHERE n.namespace = $1 AND n.run_id = i.run_id AND n.interrupt_id = i.interrupt_id)
                  ON CONFLICT DO NOTHING"""
        await tx.execute(sql, namespace, tx.array(workflows))


async def add(tx: Transaction, namespace: str, commit: Commit) -> None:
    """For a commit that ends its run or opens questions. The fast paths have the same statement for an end."""
    ends = commit.status in FINISHED
    opened = [""] if ends else [key for key, interrupt in (commit.interrupts or {}).items() if interrupt]
    sql = f"""{_INSERT} SELECT namespace, $2, $3, workflow_name, kind, $6 FROM waypost_hooks
              WHERE namespace = $1 AND workflow_name = $4 AND kind = $5 AND until_ms > now_ms()
              ON CONFLICT DO NOTHING"""
    about = commit.header.workflow_name, "finish" if ends else "question", commit.updated_at_ms
    for interrupt_id in opened:
        if await tx.execute(sql, namespace, commit.run_id, interrupt_id, *about):
            await tx.notify()
        elif not commit.rebased:  # Nobody has subscribed.
            return


async def any_due(
    tx: Transaction, namespace: str, workflows: Collection[str], kinds: Collection[str], now_ms: int
) -> bool:
    return bool(await tx.rows(f"SELECT 1 {_DUE} LIMIT 1", namespace, tx.array(workflows), tx.array(kinds), now_ms))


async def claim(
    tx: Transaction,
    namespace: str,
    workflows: Collection[str],
    kinds: Collection[str],
    now_ms: int,
    *,
    owner_id: str,
    hold_ms: int,
    limit: int,
) -> list[Untold]:
    """Hold those that have been due the longest."""
    sql = f"""SELECT run_id, interrupt_id, workflow_name, kind, attempts + 1 {_DUE}
              ORDER BY due_at_ms LIMIT $5 FOR UPDATE SKIP LOCKED"""
    found = [Untold(*row) for row in await tx.rows(sql, namespace, tx.array(workflows), tx.array(kinds), now_ms, limit)]
    sql = f"UPDATE waypost_notices SET attempts = $4, owner_id = $5, held_until_ms = now_ms() + $6 WHERE {_ONE}"
    for each in found:
        await tx.execute(sql, namespace, each.run_id, each.interrupt_id, each.attempt, owner_id, hold_ms)
    return found


async def keep_holding(tx: Transaction, namespace: str, untold: Untold, hold_ms: int) -> None:
    sql = f"UPDATE waypost_notices SET held_until_ms = now_ms() + $5 WHERE {_ONE} AND attempts = $4"
    await tx.execute(sql, namespace, untold.run_id, untold.interrupt_id, untold.attempt, hold_ms)


async def put_off(tx: Transaction, namespace: str, untold: Untold, due_at_ms: int) -> None:
    """Unless another worker has taken it over, or has told it."""
    sql = f"""UPDATE waypost_notices SET due_at_ms = $5, owner_id = NULL
              WHERE {_ONE} AND attempts = $4 AND due_at_ms IS NOT NULL"""
    await tx.execute(sql, namespace, untold.run_id, untold.interrupt_id, untold.attempt, due_at_ms)


async def mark_told(tx: Transaction, namespace: str, untold: Untold) -> None:
    sql = f"UPDATE waypost_notices SET due_at_ms = NULL, owner_id = NULL WHERE {_ONE}"
    await tx.execute(sql, namespace, untold.run_id, untold.interrupt_id)
