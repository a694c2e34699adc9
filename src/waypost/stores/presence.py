"""Where workers say that they are alive, and leave what their steps emit for followers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import msgspec

from waypost.stores import queue
from waypost.stores.database import Transaction

_EMISSIONS_KEPT_MS = 60_000
IS_ALIVE = "alive_until_ms > now_ms() AND NOT owner_is_gone(owner_id)"


@dataclass(frozen=True, slots=True)
class ServedWorkflow:
    name: str
    version: str
    digest: str


@dataclass(frozen=True, slots=True)
class WorkerSummary:
    """As the worker last announced it, a few seconds ago at most."""

    worker_id: str
    host: str
    pid: int
    started_at_ms: int
    running: int
    concurrency: int
    workflows: list[ServedWorkflow]
    schedules: list[str]
    key_ids: list[str]  # Of the encryption keys that it has.


async def announce(
    tx: Transaction, namespace: str, worker: WorkerSummary, owner_id: str, digests: Collection[str], ttl_ms: int
) -> None:
    """Replace what a worker is known to serve, and clear out what has expired, unless another is doing so."""
    worker_id = worker.worker_id
    await tx.execute("DELETE FROM waypost_workers WHERE namespace = $1 AND worker_id = $2", namespace, worker_id)
    rows = {**dict.fromkeys(digests), "": msgspec.json.encode(worker).decode()} if digests else {}
    for digest, about in rows.items():
        sql = "INSERT INTO waypost_workers VALUES ($1, $2, $3, $4, now_ms() + $5, $6)"
        await tx.execute(sql, namespace, digest, worker_id, owner_id, ttl_ms, about)
    sql = """DELETE FROM waypost_workers WHERE namespace = $1 AND (digest, worker_id) IN (
                 SELECT digest, worker_id FROM waypost_workers
                 WHERE namespace = $1 AND alive_until_ms < now_ms() FOR UPDATE SKIP LOCKED)"""
    await tx.execute(sql, namespace)
    sql = """DELETE FROM waypost_emissions WHERE position IN (
                 SELECT position FROM waypost_emissions
                 WHERE namespace = $1 AND at_ms < now_ms() - $2 FOR UPDATE SKIP LOCKED)"""
    await tx.execute(sql, namespace, _EMISSIONS_KEPT_MS)
    await queue.forget_old_turns(tx, namespace)


async def live_workers(tx: Transaction, namespace: str) -> list[WorkerSummary]:
    sql = f"SELECT about FROM waypost_workers WHERE namespace = $1 AND digest = '' AND {IS_ALIVE}"
    workers = [msgspec.json.decode(about, type=WorkerSummary) for (about,) in await tx.rows(sql, namespace)]
    return sorted(workers, key=lambda worker: worker.started_at_ms)


async def is_served(tx: Transaction, namespace: str, digest: str) -> bool:
    sql = f"SELECT 1 FROM waypost_workers WHERE namespace = $1 AND digest = $2 AND {IS_ALIVE} LIMIT 1"
    return bool(await tx.rows(sql, namespace, digest))


async def publish(tx: Transaction, namespace: str, data_by_run: Mapping[str, bytes]) -> None:
    """Skips a run that was deleted. After a lost reply it skips all, since tokens are better lost than doubled."""
    sql = """INSERT INTO waypost_emissions (namespace, run_id, at_ms, data)
             SELECT namespace, run_id, now_ms(), $3 FROM waypost_runs WHERE namespace = $1 AND run_id = $2"""
    for run_id, data in data_by_run.items() if not tx.repeated else ():
        await tx.execute(sql, namespace, run_id, tx.sealer.seal(data, "waypost_emissions", run_id))


async def emissions(tx: Transaction, namespace: str, run_id: str, after: int) -> list[tuple[int, bytes]]:
    """Still sealed, by position."""
    sql = """SELECT position, data FROM waypost_emissions
             WHERE namespace = $1 AND run_id = $2 AND position > $3 ORDER BY position"""
    return [(row[0], row[1]) for row in await tx.rows(sql, namespace, run_id, after)]
