"""How far each schedule has got, and what became of its ticks."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from waypost.stores import journal
from waypost.stores.commit import Commit
from waypost.stores.database import Transaction

_TICKS_KEPT = 1000
_ONE = "namespace = $1 AND name = $2"


@dataclass(frozen=True, slots=True)
class Tick:
    at_ms: int
    outcome: Literal["started", "triggered", "overlapped", "missed"]
    run_id: str | None = None
    count: int = 1  # Ticks that were missed in a row share a record. They are counted up to 10,000.


class Standing(NamedTuple):
    name: str
    workflow_name: str
    cron: str
    timezone: str
    paused: bool
    reached_ms: int  # Every tick up to this time has been dealt with.
    triggered_at_ms: int | None
    revision: int
    busy_since_ms: int | None  # When its last run was started, if that is unfinished.


async def register(
    tx: Transaction, namespace: str, name: str, workflow_name: str, cron: str, timezone: str, now_ms: int
) -> None:
    """New times count from now, so that changing them starts no run for a tick that never was."""
    sql = """INSERT INTO waypost_schedules AS s (namespace, name, workflow_name, cron, timezone, reached_ms)
             VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (namespace, name) DO UPDATE SET
                 workflow_name = $3, cron = $4, timezone = $5, revision = s.revision + 1,
                 reached_ms = CASE WHEN (s.cron = $4 AND s.timezone = $5) OR s.reached_ms > $6
                     THEN s.reached_ms ELSE $6 END"""
    await tx.execute(sql, namespace, name, workflow_name, cron, timezone, now_ms)


async def standings(tx: Transaction, namespace: str) -> list[Standing]:
    sql = """SELECT name, workflow_name, cron, timezone, paused, reached_ms, triggered_at_ms, revision, (
                 SELECT CASE WHEN status IN ('running', 'suspended') THEN created_at_ms END FROM waypost_runs r
                 WHERE r.namespace = s.namespace AND r.run_id = s.last_run)
             FROM waypost_schedules s WHERE namespace = $1 ORDER BY name"""
    return [Standing(*row)._replace(paused=bool(row[4])) for row in await tx.rows(sql, namespace)]


async def advance(
    tx: Transaction, namespace: str, seen: Standing, reached_ms: int, ticks: list[Tick], commit: Commit | None
) -> bool:
    """`commit` creates the last tick's run. Return False, with nothing done, if the schedule has changed meanwhile."""
    run_id = commit.run_id if commit else None
    # A run that is triggered beside an unfinished one must not hide that from the next tick.
    last_run = None if ticks[-1].outcome == "triggered" and seen.busy_since_ms is not None else run_id
    sql = f"""UPDATE waypost_schedules SET revision = revision + 1, reached_ms = $4, triggered_at_ms = NULL,
                  last_run = COALESCE($5, last_run), recorded = recorded + $6
              WHERE {_ONE} AND revision = $3 RETURNING recorded"""
    rows = await tx.rows(sql, namespace, seen.name, seen.revision, reached_ms, last_run, len(ticks))
    if not rows:
        return False
    recorded = rows[0][0]
    for number, tick in enumerate(ticks, recorded - len(ticks) + 1):
        values = number, tick.at_ms, tick.outcome, run_id if number == recorded else None, tick.count
        await tx.execute("INSERT INTO waypost_ticks VALUES ($1, $2, $3, $4, $5, $6, $7)", namespace, seen.name, *values)
    sql = f"DELETE FROM waypost_ticks WHERE {_ONE} AND number <= $3"
    await tx.execute(sql, namespace, seen.name, recorded - _TICKS_KEPT)
    if commit:
        await journal.write_commit(tx, namespace, commit)
    return True


async def ticks(tx: Transaction, namespace: str, name: str, limit: int) -> list[Tick]:
    sql = f"SELECT at_ms, outcome, run, count FROM waypost_ticks WHERE {_ONE} ORDER BY number DESC LIMIT $3"
    return [Tick(*row) for row in await tx.rows(sql, namespace, name, limit)]


async def pause(tx: Transaction, namespace: str, name: str) -> None:
    await tx.execute(f"UPDATE waypost_schedules SET revision = revision + 1, paused = 1 WHERE {_ONE}", namespace, name)


async def resume(tx: Transaction, namespace: str, name: str, now_ms: int) -> None:
    sql = f"""UPDATE waypost_schedules SET revision = revision + 1, paused = 0,
              reached_ms = CASE WHEN reached_ms > $3 THEN reached_ms ELSE $3 END WHERE {_ONE} AND paused = 1"""
    await tx.execute(sql, namespace, name, now_ms)


async def trigger(tx: Transaction, namespace: str, name: str, now_ms: int) -> None:
    """After a lost reply, a worker may already have acted on the first try."""
    if not (tx.repeated and any(each.at_ms == now_ms for each in await ticks(tx, namespace, name, 10))):
        sql = f"UPDATE waypost_schedules SET revision = revision + 1, triggered_at_ms = $3 WHERE {_ONE}"
        await tx.execute(sql, namespace, name, now_ms)


async def delete(tx: Transaction, namespace: str, name: str) -> None:
    for table in "schedules", "ticks":
        await tx.execute(f"DELETE FROM waypost_{table} WHERE {_ONE}", namespace, name)
