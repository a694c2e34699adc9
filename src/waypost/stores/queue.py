"""The runs that workers can claim, and the order in which they get them.

Runs that can move stand in one index, in *lanes*: by priority, then by tenant, then oldest first. A claim takes the
highest priority, and goes round its tenants from where the last claim stopped. It hops from lane to lane through that
index, so its cost depends on how many runs it takes, and not on how many wait.

A run that waits for a time stands in another index until `wake_due` moves it, or sleepers would fill the lanes.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import msgspec

from waypost.history.values import fingerprint
from waypost.stores import leases
from waypost.stores.database import Transaction
from waypost.stores.log import Entry, Log
from waypost.stores.protocols import WorkflowExecutionLease

_WOKEN_AT_ONCE = 1000
_TURNS_KEPT_MS = 86_400_000

# Word for word the conditions of the two indexes in 2.sql, or neither would be used.
READY = "due_at_ms IS NOT NULL AND (status = 'running' OR due_at_ms = woken_for_ms)"
ASLEEP = "due_at_ms IS NOT NULL AND status || '' = 'suspended' AND due_at_ms <> woken_for_ms"

# Of the run `r`: it has no live owner, and its thread no earlier unfinished run. As scalar subqueries these stay
# one look-up a run, whatever the planner believes; it could turn a join or an EXISTS into a scan.
UNHINDERED = f"""
    (SELECT 1 FROM waypost_leases l
     WHERE l.namespace = r.namespace AND l.run_id = r.run_id AND NOT {leases.IS_FREE}) IS NULL
    AND (r.thread_id IS NULL OR (
        SELECT 1 FROM waypost_runs earlier WHERE earlier.namespace = r.namespace AND earlier.thread_id = r.thread_id
        AND earlier.status IN ('running', 'suspended') AND earlier.position + 0 < r.position LIMIT 1) IS NULL)"""

# The runs of the digest $2 that can be claimed, except those in $3.
_CLAIMABLE = f"""FROM waypost_runs r
    WHERE namespace = $1 AND digest = $2 AND {READY} AND NOT (run_id = ANY($3)) AND {UNHINDERED}"""
_IN_LANES = "ORDER BY priority DESC, tenant, due_at_ms"
_FRONT = f"SELECT -priority, tenant, due_at_ms, position, run_id {_CLAIMABLE} {_IN_LANES} LIMIT $4"
_CHOSEN = "SELECT due_at_ms, position, run_id, digest, sequence = 0 AND inherits IS NULL"


class Outlook(NamedTuple):
    ready: list[str]  # The digests that have a run to claim.
    timers: dict[str, int]  # By digest, when its next sleeper is due.
    one_lane: bool  # All that can move have the same priority and tenant.


class Claim(NamedTuple):
    digest: str
    lease: WorkflowExecutionLease
    log: Log | None  # Given for a run that has not started yet, which saves loading it.


async def look(tx: Transaction, namespace: str, digests: Collection[str]) -> Outlook:
    """It takes no lock."""
    served = ", ".join(f"(CAST(${number} AS TEXT))" for number in range(2, len(digests) + 2))
    runs = "FROM waypost_runs r WHERE namespace = $1 AND r.digest = served.digest"
    lane = f"SELECT priority || ' ' || tenant {runs} AND {READY}"
    sql = f"""WITH served (digest) AS (VALUES {served})
              SELECT digest, ({lane} AND {UNHINDERED} {_IN_LANES} LIMIT 1),
                  ({lane} ORDER BY priority, tenant DESC, due_at_ms DESC LIMIT 1),
                  (SELECT due_at_ms {runs} AND {ASLEEP} ORDER BY due_at_ms LIMIT 1)
              FROM served"""
    rows = await tx.rows(sql, namespace, *digests)
    ready = [row for row in rows if row[1] is not None]
    timers = {row[0]: row[3] for row in rows if row[3] is not None}
    return Outlook([row[0] for row in ready], timers, len({lane for row in ready for lane in row[1:3]}) == 1)


async def wake_due(tx: Transaction, namespace: str, digests: Collection[str], now_ms: int) -> None:
    """Put runs whose time has come into their lanes. The mark lapses by itself when a run gets another due time."""
    sql = f"""SELECT run_id FROM waypost_runs WHERE namespace = $1 AND digest = $2 AND {ASLEEP} AND due_at_ms <= $3
              ORDER BY due_at_ms LIMIT {_WOKEN_AT_ONCE} FOR UPDATE SKIP LOCKED"""
    due = [row[0] for digest in digests for row in await tx.rows(sql, namespace, digest, now_ms)]
    sql = "UPDATE waypost_runs SET woken_for_ms = due_at_ms WHERE namespace = $1 AND run_id = ANY($2)"
    if due:  # To Postgres an empty array implies the condition of any index, and it may then read all of one.
        await tx.execute(sql, namespace, tx.array(due))


async def offer_changed(tx: Transaction, namespace: str, digests: Collection[str], now_ms: int) -> None:
    """Make the runs that ask about changed code due. A new worker may have the code that they need."""
    sql = """UPDATE waypost_runs SET due_at_ms = $3 WHERE namespace = $1 AND digest = ANY($2) AND status = 'suspended'
             AND run_id IN (SELECT run_id FROM waypost_interrupts WHERE namespace = $1 AND kind = 'changed')"""
    await tx.execute(sql, namespace, tx.array(digests), now_ms)


async def claim(
    tx: Transaction,
    namespace: str,
    ttl_ms_by_digest: Mapping[str, int],
    owner_id: str,
    limit: int,
    unwanted: Collection[str] = (),
    *,
    one_lane: bool = False,
) -> list[Claim]:
    """Lease the runs that are next, in their order. With `one_lane`, claims need not wait for each other."""
    if one_lane:
        sql = f"{_CHOSEN} {_CLAIMABLE} {_IN_LANES} LIMIT $4 FOR UPDATE OF r SKIP LOCKED"
        rows = [
            tuple(row)
            for digest in ttl_ms_by_digest
            for row in await tx.rows(sql, namespace, digest, tx.array(unwanted), limit)
        ]
        found = sorted(rows)[:limit]
    else:
        order = await _Lanes(tx, namespace, ttl_ms_by_digest, unwanted).next(limit)
        sql = f"{_CHOSEN} FROM waypost_runs WHERE namespace = $1 AND run_id = ANY($2) FOR UPDATE SKIP LOCKED"
        locked = {row[2]: tuple(row) for row in await tx.rows(sql, namespace, tx.array(order))} if order else {}
        found = [row for row in map(locked.get, order) if row and row[0] is not None and row[3] in ttl_ms_by_digest]
    chosen = {run_id: digest for _, _, run_id, digest, _ in found}
    taken: dict[str, WorkflowExecutionLease] = {}
    for ttl_ms in {ttl_ms_by_digest[digest] for digest in chosen.values()}:
        run_ids = [run_id for run_id, digest in chosen.items() if ttl_ms_by_digest[digest] == ttl_ms]
        taken |= await _lease(tx, namespace, run_ids, owner_id, ttl_ms)
    logs = await _first_entries(tx, namespace, [run_id for _, _, run_id, _, new in found if new and run_id in taken])
    return [Claim(digest, taken[run_id], logs.get(run_id)) for run_id, digest in chosen.items() if run_id in taken]


class _Lanes:
    """The lanes of some definitions, taken as one queue."""

    def __init__(self, tx: Transaction, namespace: str, digests: Collection[str], unwanted: Collection[str]) -> None:
        self._tx, self._namespace, self._digests = tx, namespace, digests
        self._unwanted = tx.array(unwanted)
        self._name = fingerprint(sorted(digests))

    async def next(self, limit: int) -> list[str]:
        """The ids of the runs to claim. They may be fewer than there are, since the next claim follows at once."""
        await self._tx.lock(f"queue {self._namespace} {self._name}")
        front = sorted(await self._rows(_FRONT, limit + 1))[: limit + 1]
        contested = front[-1][0] if len(front) > limit else None  # The priority that does not fit in whole.
        chosen: list[str] = []
        for rank, level in itertools.groupby(front, key=lambda row: row[0]):
            if rank != contested:
                lanes = itertools.groupby(level, key=lambda row: row[1])
                chosen += [run_id for _, run_id in _in_turn({name: [row[4] for row in lane] for name, lane in lanes})]
            elif len(chosen) < limit:
                chosen += await self._share(-rank, limit - len(chosen))
        return chosen

    async def _rows(self, sql: str, *args: object) -> list[tuple[Any, ...]]:
        return [
            tuple(row)
            for digest in self._digests
            for row in await self._tx.rows(sql, self._namespace, digest, self._unwanted, *args)
        ]

    async def _share(self, priority: int, count: int) -> list[str]:
        tx, key = self._tx, (self._namespace, self._name, priority)
        sql = "SELECT tenant FROM waypost_turns WHERE namespace = $1 AND queue = $2 AND priority = $3"
        last = next((row[0] for row in await tx.rows(sql, *key)), None)
        tenants = [] if last is None else await self._tenants(priority, count, ">", last)
        if len(tenants) < count:
            tenants = list(dict.fromkeys(tenants + await self._tenants(priority, count, ">=", "")))[:count]
        if not tenants:
            return []
        turns = _in_turn(await self._oldest(priority, tenants, -(-count // len(tenants))))[:count]
        if turns and turns[-1][0] != last:
            sql = """INSERT INTO waypost_turns VALUES ($1, $2, $3, $4, now_ms())
                     ON CONFLICT (namespace, queue, priority)
                     DO UPDATE SET tenant = excluded.tenant, at_ms = excluded.at_ms"""
            await tx.execute(sql, *key, turns[-1][0])
        return [run_id for _, run_id in turns]

    async def _tenants(self, priority: int, count: int, comparison: str, start: str) -> list[str]:
        """The next tenants that have a run to claim, in the database's order of names."""
        first = f"(SELECT tenant {_CLAIMABLE} AND priority = $4 AND tenant {{}} ORDER BY tenant, due_at_ms LIMIT 1)"
        sql = f"""WITH RECURSIVE hops (name, number) AS (
                      SELECT {first.format(f"{comparison} $6")}, 1
                      UNION ALL SELECT {first.format("> hops.name")}, number + 1 FROM hops
                      WHERE name IS NOT NULL AND number < $5)
                  SELECT name FROM hops WHERE name IS NOT NULL"""
        names = [name for (name,) in await self._rows(sql, priority, count, start)]
        if len(self._digests) > 1:  # Only the database knows how its locale sorts them.
            sql = "SELECT DISTINCT value FROM json_array_elements_text($1) ORDER BY value LIMIT $2"
            names = [row[0] for row in await self._tx.rows(sql, msgspec.json.encode(names).decode(), count)]
        return names

    async def _oldest(self, priority: int, tenants: list[str], each: int) -> dict[str, list[str]]:
        sql = f"""SELECT names.value, (
                      SELECT CAST(json_agg(json_build_array(due_at_ms, position, run_id)) AS TEXT) FROM (
                          SELECT due_at_ms, position, run_id {_CLAIMABLE} AND priority = $4 AND tenant = names.value
                          ORDER BY due_at_ms LIMIT $6) AS lane)
                  FROM json_array_elements_text($5) AS names"""
        lanes: dict[str, list[tuple[int, int, str]]] = {tenant: [] for tenant in tenants}
        for tenant, runs in await self._rows(sql, priority, msgspec.json.encode(tenants).decode(), each):
            lanes[tenant] += msgspec.json.decode(runs or "[]", type=list[tuple[int, int, str]])
        return {tenant: [run_id for _, _, run_id in sorted(lane)] for tenant, lane in lanes.items()}


def _in_turn(lanes: Mapping[str, list[str]]) -> list[tuple[str, str]]:
    """Each tenant's first run, then each one's second, and so on."""
    rounds = itertools.zip_longest(*lanes.values())
    return [(tenant, run_id) for each in rounds for tenant, run_id in zip(lanes, each, strict=True) if run_id]


async def forget_old_turns(tx: Transaction, namespace: str) -> None:
    sql = """DELETE FROM waypost_turns WHERE namespace = $1 AND (queue, priority) IN (
                 SELECT queue, priority FROM waypost_turns
                 WHERE namespace = $1 AND at_ms < now_ms() - $2 FOR UPDATE SKIP LOCKED)"""
    await tx.execute(sql, namespace, _TURNS_KEPT_MS)


async def _first_entries(tx: Transaction, namespace: str, run_ids: list[str]) -> dict[str, Log]:
    sql = """SELECT run_id, previous_sequence, sequence, checksum, data FROM waypost_entries
             WHERE namespace = $1 AND run_id = ANY($2) AND sequence + 0 = 0"""
    rows = await tx.rows(sql, namespace, tx.array(run_ids)) if run_ids else ()
    return {run_id: Log(tx.sealer, run_id, 0, [Entry(*entry)]) for run_id, *entry in rows}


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
