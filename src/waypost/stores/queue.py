"""The runs that workers can claim."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from waypost.stores import leases
from waypost.stores.database import Transaction
from waypost.stores.log import Entry, Log
from waypost.stores.protocols import WorkflowExecutionLease

# Of the run `r`: it has no live owner, and its thread no earlier unfinished run. As scalar subqueries these stay
# one look-up a run, whatever the planner believes; it could turn a join or an EXISTS into a scan.
_UNHINDERED = f"""
    (SELECT 1 FROM waypost_leases l
     WHERE l.namespace = r.namespace AND l.run_id = r.run_id AND NOT {leases.IS_FREE}) IS NULL
    AND (r.thread_id IS NULL OR (
        SELECT 1 FROM waypost_runs earlier WHERE earlier.namespace = r.namespace AND earlier.thread_id = r.thread_id
        AND earlier.status IN ('running', 'suspended') AND earlier.position + 0 < r.position LIMIT 1) IS NULL)"""


class Claim(NamedTuple):
    digest: str
    lease: WorkflowExecutionLease
    log: Log | None  # Given for a run that has not started yet, which saves loading it.


async def next_due(tx: Transaction, namespace: str, digests: Collection[str]) -> dict[str, int]:
    """For each digest that has one, when its next run can be claimed. It takes no lock."""
    served = ", ".join(f"(CAST(${number} AS TEXT))" for number in range(2, len(digests) + 2))
    sql = f"""WITH served (digest) AS (VALUES {served})
              SELECT digest, (
                  SELECT due_at_ms FROM waypost_runs r
                  WHERE namespace = $1 AND r.digest = served.digest AND due_at_ms IS NOT NULL AND {_UNHINDERED}
                  ORDER BY due_at_ms LIMIT 1)
              FROM served"""
    return {row[0]: row[1] for row in await tx.rows(sql, namespace, *digests) if row[1] is not None}


async def claim(
    tx: Transaction,
    namespace: str,
    ttl_ms_by_digest: Mapping[str, int],
    owner_id: str,
    now_ms: int,
    limit: int,
    own: Collection[str] = (),
) -> list[Claim]:
    """Lease the runs that have been due the longest, except the worker's `own`, whose leases may have lapsed."""
    sql = f"""SELECT due_at_ms, position, run_id, digest, sequence = 0 AND inherits IS NULL FROM waypost_runs r
              WHERE namespace = $1 AND digest = $2 AND due_at_ms <= $3 AND {_UNHINDERED}
              ORDER BY due_at_ms LIMIT $4 FOR UPDATE OF r SKIP LOCKED"""
    due = [tuple(row) for digest in ttl_ms_by_digest for row in await tx.rows(sql, namespace, digest, now_ms, limit)]
    found = [row for row in due if row[2] not in own]
    chosen = {run_id: digest for _, _, run_id, digest, _ in sorted(found)[:limit]}
    taken: dict[str, WorkflowExecutionLease] = {}
    for ttl_ms in {ttl_ms_by_digest[digest] for digest in chosen.values()}:
        run_ids = [run_id for run_id, digest in chosen.items() if ttl_ms_by_digest[digest] == ttl_ms]
        taken |= await _lease(tx, namespace, run_ids, owner_id, ttl_ms)
    logs = await _first_entries(tx, namespace, [run_id for _, _, run_id, _, new in found if new and run_id in taken])
    return [Claim(digest, taken[run_id], logs.get(run_id)) for run_id, digest in chosen.items() if run_id in taken]


async def _first_entries(tx: Transaction, namespace: str, run_ids: list[str]) -> dict[str, Log]:
    sql = """SELECT run_id, previous_sequence, sequence, checksum, data FROM waypost_entries
             WHERE namespace = $1 AND run_id = ANY($2) AND sequence = 0"""
    rows = await tx.rows(sql, namespace, tx.array(run_ids)) if run_ids else ()
    return {run_id: Log(run_id, 0, [Entry(*entry)]) for run_id, *entry in rows}


async def _lease(
    tx: Transaction, namespace: str, run_ids: list[str], owner_id: str, ttl_ms: int
) -> dict[str, WorkflowExecutionLease]:
    rows = await tx.rows(
        f"""INSERT INTO waypost_leases AS l
            SELECT namespace, run_id, $3, CAST($4 AS TEXT) || position, 1, now_ms(), now_ms(), now_ms() + $5
            FROM waypost_runs WHERE namespace = $1 AND run_id = ANY($2) ORDER BY run_id
            ON CONFLICT (namespace, run_id) DO UPDATE SET
                owner_id = excluded.owner_id, token = excluded.token, fencing_token = l.fencing_token + 1,
                taken_at_ms = excluded.taken_at_ms, renewed_at_ms = excluded.renewed_at_ms,
                expires_at_ms = excluded.expires_at_ms
            WHERE {leases.IS_FREE}
            RETURNING run_id, owner_id, token, fencing_token, taken_at_ms, renewed_at_ms, expires_at_ms""",
        *(namespace, tx.array(run_ids), owner_id, leases.new_token(), ttl_ms),
    )
    return {row[0]: WorkflowExecutionLease(*row) for row in rows}
