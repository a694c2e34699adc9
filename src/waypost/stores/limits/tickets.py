"""The requests at a limit. A ticket waits, is called when there is room for it, and then holds its place.

Tickets for the same limits stand in one *line*, by priority and then by *turn*. A tenant's tickets get rising turns,
and its first gets the turn after the one that is being served. So tenants alternate, and the next of a line is always
the first entry of an index, however long the line is.
"""

import functools
from collections.abc import Collection
from typing import Literal

import msgspec
from msgspec import Struct

from waypost.history.values import fingerprint
from waypost.stores import leases, presence
from waypost.stores.database import Transaction
from waypost.stores.limits.meter import Share

UNDER_WAY = 2**54  # Above any priority. Such a call fills a slot, which those behind it may be waiting for.


class Ticket(Struct, omit_defaults=True, forbid_unknown_fields=True, dict=True):
    id: str
    run_id: str
    priority: int
    tenant: str
    shares: list[Share]
    asked_at_ms: int = 0
    turn: int = 0
    state: Literal["waiting", "called", "held"] = "waiting"
    charged_at_ms: int = 0
    insists_on: list[str] = []  # See `Desk._hold_up`.

    @functools.cached_property
    def line(self) -> str:
        return fingerprint(sorted(share.key for share in self.shares))[:32]

    @property
    def rank(self) -> tuple[int, int, int]:
        """Within a turn the newest goes first, so that a tenant's first request need not sit out two rounds."""
        return -self.priority, self.turn, -self.asked_at_ms


_decode = msgspec.json.Decoder(Ticket).decode

_ROWS_A_STATEMENT = 20
_WAITING = "FROM waypost_tickets t WHERE t.namespace = $1 AND t.state = 'waiting'"
_IN_ORDER = "ORDER BY priority DESC, turn, asked_at_ms DESC LIMIT 1"
_ITS_LEASE = f"FROM waypost_leases l WHERE l.namespace = t.namespace AND l.run_id = t.run_id AND NOT {leases.IS_FREE}"

# The ticket after a + if some process would come for it when it is called, and else after a -.
_MARKED = f"""(
    SELECT CASE WHEN status IN ('running', 'suspended') AND ((SELECT 1 {_ITS_LEASE}) IS NOT NULL OR (
        SELECT 1 FROM waypost_workers w WHERE w.namespace = r.namespace AND w.digest = r.digest
        AND {presence.IS_ALIVE} LIMIT 1) IS NOT NULL) THEN '+' END
    FROM waypost_runs r WHERE r.namespace = t.namespace AND r.run_id = t.run_id)"""
_MARKED = f"COALESCE({_MARKED}, '-') || data"


async def heads(tx: Transaction, namespace: str) -> list[tuple[Ticket, bool]]:
    """The first of every line, each with whether anyone would come for it."""
    sql = f"""WITH RECURSIVE lines (name) AS (
                  SELECT (SELECT line {_WAITING} AND line > '' ORDER BY line LIMIT 1)
                  UNION ALL SELECT (SELECT line {_WAITING} AND line > lines.name ORDER BY line LIMIT 1)
                  FROM lines WHERE name IS NOT NULL)
              SELECT (SELECT {_MARKED} {_WAITING} AND line = lines.name {_IN_ORDER})
              FROM lines WHERE name IS NOT NULL"""
    return [(_decode(text[1:]), text[0] == "+") for (text,) in await tx.rows(sql, namespace) if text]


async def head_of(tx: Transaction, namespace: str, line: str) -> list[tuple[Ticket, bool]]:
    rows = await tx.rows(f"SELECT {_MARKED} {_WAITING} AND line = $2 {_IN_ORDER}", namespace, line)
    return [(_decode(text[1:]), text[0] == "+") for (text,) in rows]


async def admitted(tx: Transaction, namespace: str) -> list[tuple[Ticket, bool]]:
    """Those that are called or held, each with whether its run has a live owner: if held, the one that took it."""
    sql = f"""SELECT data, (SELECT 1 {_ITS_LEASE} AND l.token = COALESCE(t.lease_token, l.token))
              FROM waypost_tickets t WHERE namespace = $1 AND state <> 'waiting'"""
    return [(_decode(data), bool(alive)) for data, alive in await tx.rows(sql, namespace)]


async def called(tx: Transaction, namespace: str) -> set[str]:
    sql = "SELECT id FROM waypost_tickets WHERE namespace = $1 AND state <> 'waiting' AND state || '' = 'called'"
    return {row[0] for row in await tx.rows(sql, namespace)}


async def still_waiting(tx: Transaction, namespace: str, ids: Collection[str]) -> set[str]:
    sql = """SELECT value FROM json_array_elements_text($2)
             WHERE (SELECT state FROM waypost_tickets t WHERE t.namespace = $1 AND t.id = value) = 'waiting'"""
    return {row[0] for row in await tx.rows(sql, namespace, msgspec.json.encode(list(ids)).decode())} if ids else set()


async def next_turn(tx: Transaction, namespace: str, ticket: Ticket, serving: int) -> int:
    """`serving` is the turn that other lines for the same limits have reached."""
    level = f"{_WAITING} AND line = $2 AND priority = $3"
    sql = f"""SELECT (SELECT turn {level} ORDER BY turn LIMIT 1),
                  (SELECT turn {level} AND tenant = $4 AND tenant IS NOT NULL ORDER BY turn DESC LIMIT 1)"""
    [(first, own_last)] = await tx.rows(sql, namespace, ticket.line, ticket.priority, ticket.tenant)
    return int(max(serving, first or 0, own_last or 0)) + 1


async def save(tx: Transaction, namespace: str, *saved: Ticket, lease_token: str | None = None) -> None:
    for start in range(0, len(saved), _ROWS_A_STATEMENT):
        values: list[object] = []
        for ticket in (batch := saved[start : start + _ROWS_A_STATEMENT]):
            place = ticket.line, ticket.priority, ticket.tenant, ticket.turn, ticket.asked_at_ms
            data = msgspec.json.encode(ticket).decode()
            values += namespace, ticket.id, ticket.run_id, *place, ticket.state, lease_token, data
        await tx.execute(_upsert(len(batch), len(values) // len(batch)), *values)


@functools.cache
def _upsert(count: int, width: int) -> str:
    rows = (", ".join(f"${row * width + column + 1}" for column in range(width)) for row in range(count))
    return f"""INSERT INTO waypost_tickets VALUES ({"), (".join(rows)}) ON CONFLICT (namespace, id)
               DO UPDATE SET state = excluded.state, lease_token = excluded.lease_token, data = excluded.data"""


async def remove(tx: Transaction, namespace: str, ticket_id: str) -> None:
    await tx.execute("DELETE FROM waypost_tickets WHERE namespace = $1 AND id = $2", namespace, ticket_id)


async def remove_waiting_of(tx: Transaction, namespace: str, run_id: str, keep: Collection[str] = ()) -> None:
    """For a run that has ended or was upgraded. It skips any that the desk has in hand, which then lapse there."""
    sql = """SELECT id FROM waypost_tickets WHERE namespace = $1 AND run_id = $2 AND state || '' = 'waiting'
             FOR UPDATE SKIP LOCKED"""
    for (ticket_id,) in await tx.rows(sql, namespace, run_id):
        if ticket_id not in keep:
            await remove(tx, namespace, ticket_id)


async def waiting_by_line(tx: Transaction, namespace: str) -> list[tuple[Ticket, int]]:
    """One ticket of each line, and the line's length."""
    counts = dict(map(tuple, await tx.rows(f"SELECT line, COUNT(*) {_WAITING} AND line > '' GROUP BY line", namespace)))
    return [(ticket, counts.get(ticket.line, 0)) for ticket, _ in await heads(tx, namespace)]
