"""What workers ask of a store: runs to claim, and a place to say that they are alive."""

from collections.abc import Collection, Mapping

from waypost.stores import leases
from waypost.stores.database import Transaction
from waypost.stores.protocols import WorkflowExecutionLease

_EMISSIONS_KEPT_MS = 60_000

_CLAIMABLE = f"""
    SELECT r.due_at_ms, r.run_id FROM waypost_runs r
    LEFT JOIN waypost_leases l ON l.namespace = r.namespace AND l.run_id = r.run_id
    WHERE r.namespace = $1 AND r.digest = $2 AND r.due_at_ms <= $3 AND {leases.IS_FREE}
    AND (r.thread_id IS NULL OR NOT EXISTS (
        SELECT 1 FROM waypost_runs earlier WHERE earlier.namespace = r.namespace AND earlier.thread_id = r.thread_id
        AND earlier.status IN ('running', 'suspended') AND earlier.position < r.position))
    ORDER BY r.due_at_ms LIMIT $4
"""


async def next_due(tx: Transaction, namespace: str, digests: Collection[str], now_ms: int) -> int | None:
    """When there will next be a run to claim; in the past if there is one now. It takes no lock."""
    dues = [row[0] for digest in digests for row in await tx.rows(_CLAIMABLE, namespace, digest, now_ms, 1)]
    if not dues:
        sql = """SELECT due_at_ms FROM waypost_runs WHERE namespace = $1 AND digest = $2 AND due_at_ms > $3
                 ORDER BY due_at_ms LIMIT 1"""
        dues = [row[0] for digest in digests for row in await tx.rows(sql, namespace, digest, now_ms)]
    return min(dues, default=None)


async def claim(
    tx: Transaction, namespace: str, ttl_ms_by_digest: Mapping[str, int], owner_id: str, now_ms: int, limit: int
) -> list[tuple[str, WorkflowExecutionLease]]:
    """Lease the runs that have been due the longest. Return each with its digest."""
    found = [
        (row[0], row[1], digest)
        for digest in ttl_ms_by_digest
        for row in await tx.rows(f"{_CLAIMABLE} FOR UPDATE OF r SKIP LOCKED", namespace, digest, now_ms, limit)
    ]
    claimed = []
    for _, run_id, digest in sorted(sorted(found)[:limit], key=lambda each: each[1]):
        if lease := await leases.acquire(tx, namespace, run_id, owner_id, leases.new_token(), ttl_ms_by_digest[digest]):
            claimed.append((digest, lease))
    return claimed


async def announce(
    tx: Transaction, namespace: str, worker_id: str, owner_id: str, digests: Collection[str], ttl_ms: int
) -> None:
    """Replace what a worker is known to serve, and clear out what has expired."""
    await tx.lock(f"workers {namespace}")
    sql = "DELETE FROM waypost_workers WHERE namespace = $1 AND (worker_id = $2 OR expires_at_ms < now_ms())"
    await tx.execute(sql, namespace, worker_id)
    for digest in digests:
        sql = "INSERT INTO waypost_workers VALUES ($1, $2, $3, $4, now_ms() + $5)"
        await tx.execute(sql, namespace, digest, worker_id, owner_id, ttl_ms)
    sql = "DELETE FROM waypost_emissions WHERE namespace = $1 AND at_ms < now_ms() - $2"
    await tx.execute(sql, namespace, _EMISSIONS_KEPT_MS)


async def is_served(tx: Transaction, namespace: str, digest: str) -> bool:
    sql = """SELECT 1 FROM waypost_workers WHERE namespace = $1 AND digest = $2
             AND expires_at_ms > now_ms() AND NOT owner_is_gone(owner_id) LIMIT 1"""
    return bool(await tx.rows(sql, namespace, digest))


async def publish(tx: Transaction, namespace: str, data_by_run: Mapping[str, bytes]) -> None:
    for run_id, data in data_by_run.items():
        sql = """INSERT INTO waypost_emissions (namespace, run_id, at_ms, data)
                 SELECT namespace, run_id, now_ms(), $3 FROM waypost_runs WHERE namespace = $1 AND run_id = $2"""
        await tx.execute(sql, namespace, run_id, data)


async def emissions(tx: Transaction, namespace: str, run_id: str, after: int) -> list[tuple[int, bytes]]:
    sql = """SELECT position, data FROM waypost_emissions
             WHERE namespace = $1 AND run_id = $2 AND position > $3 ORDER BY position"""
    return [(row[0], row[1]) for row in await tx.rows(sql, namespace, run_id, after)]
