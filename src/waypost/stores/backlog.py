"""Counting the unfinished runs. It reads the head of each, and no log."""

from dataclasses import dataclass

from waypost.stores import leases, presence
from waypost.stores.database import Transaction


@dataclass(frozen=True, slots=True)
class Backlog:
    """The unfinished runs of one workflow and tenant. Each is running, ready or waiting."""

    workflow_name: str
    tenant: str | None
    running: int  # A live process has it.
    ready: int  # It needs only a worker.
    waiting: int  # For an answer, a time, a signal, a child, a limit or its thread.
    stranded: int  # Of the last two kinds, those whose definition no live worker has.
    oldest_wait_ms: int  # Of those that are ready.


async def backlogs(tx: Transaction, namespace: str, now_ms: int) -> list[Backlog]:
    sql = f"""SELECT workflow_name, tenant, digest, kind, COUNT(*), MIN(since_ms) FROM (
                  SELECT workflow_name, tenant, digest, CASE
                      WHEN status = 'running' AND (
                          SELECT 1 FROM waypost_leases l
                          WHERE l.namespace = r.namespace AND l.run_id = r.run_id AND NOT {leases.IS_FREE}) = 1
                      THEN 'running'
                      WHEN due_at_ms IS NOT NULL AND (status = 'running' OR due_at_ms <= $2) THEN 'ready'
                      ELSE 'waiting' END AS kind,
                      CASE WHEN status = 'running' THEN updated_at_ms ELSE due_at_ms END AS since_ms
                  FROM waypost_runs r WHERE namespace = $1 AND status IN ('running', 'suspended')) AS unfinished
              GROUP BY workflow_name, tenant, digest, kind"""
    served = {each.digest for worker in await presence.live_workers(tx, namespace) for each in worker.workflows}
    groups: dict[tuple[str, str], dict[str, int]] = {}
    for name, tenant, digest, kind, count, since_ms in await tx.rows(sql, namespace, now_ms):
        sums = groups.setdefault((name, tenant), dict.fromkeys(Backlog.__slots__[2:], 0))
        sums[kind] += count
        if kind != "running" and digest not in served:
            sums["stranded"] += count
        if kind == "ready":
            sums["oldest_wait_ms"] = max(sums["oldest_wait_ms"], now_ms - since_ms)
    return [Backlog(name, tenant or None, **sums) for (name, tenant), sums in sorted(groups.items())]
