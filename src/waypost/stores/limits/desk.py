"""The one transaction that changes limits: it takes in what a process has to say, and calls whoever now has room.

Any process may hold it, and one at a time does. A request gets all of its limits here or none, so that nobody holds one
while waiting for another. A ticket that is called has its room reserved, and its run is woken to come for it.
"""

import collections
import functools
import heapq
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from waypost import clock
from waypost.history import transitions
from waypost.history.limits import Limit
from waypost.stores import family
from waypost.stores.database import Transaction
from waypost.stores.limits import tickets
from waypost.stores.limits.meter import Meter, Rate, Share
from waypost.stores.limits.tickets import UNDER_WAY, Ticket
from waypost.stores.protocols import WorkflowExecutionLease

logger = logging.getLogger("waypost")

_COME_WITHIN_MS = 10_000  # Then a called ticket's room goes to the next, and its run must ask again.
_REACH_WITHIN_MS = 55_000  # For a step that runs again from its top. Its charge must stay in the window meanwhile.
LOOK_AGAIN_MS = 500  # Nobody tells the desk when a lease expires.
_MOST_AT_ONCE = 200
_SHOWN_FOR_MS = 86_400_000

Key: TypeAlias = tuple[str, str]


class Take(NamedTuple):
    """Asking again with the same id keeps the ticket's place in its line."""

    ticket: Ticket
    limits: Sequence[Limit]  # One for each of its shares.
    lease: WorkflowExecutionLease


class Release(NamedTuple):
    """Give up a ticket, whatever its state."""

    ticket_id: str
    lease: WorkflowExecutionLease


class Settle(NamedTuple):
    """How a request went."""

    ticket: Ticket
    used_tokens: int | None  # Without it, the estimate stands.
    pause_ms: int


Errand: TypeAlias = Take | Release | Settle


class Receipt(NamedTuple):
    held: dict[str, Ticket]  # Those of the tickets asked for that may go ahead.
    called: set[str]  # Those that have stopped waiting.
    again_in_ms: int | None  # When the desk should next be held, if anyone waits.


async def _now_ms(tx: Transaction) -> int:
    """The store's clock, on which all machines agree."""
    return int((await tx.rows("SELECT now_ms()"))[0][0]) + clock.skipped_ms


async def again_in_ms(tx: Transaction, namespace: str) -> int | None:
    rows = await tx.rows("SELECT again_at_ms - now_ms() FROM waypost_desks WHERE namespace = $1", namespace)
    # A test's clock may have been put back since.
    return None if not rows or rows[0][0] is None else min(rows[0][0] - clock.skipped_ms, _COME_WITHIN_MS)


async def hold(tx: Transaction, namespace: str, errands: Sequence[Errand]) -> Receipt:
    await tx.lock(f"limits {namespace}")
    return await _Desk(tx, namespace, await _now_ms(tx)).serve(await _of_latest_owners(tx, namespace, errands))


async def _of_latest_owners(tx: Transaction, namespace: str, errands: Sequence[Errand]) -> Sequence[Errand]:
    """A run's next owner has tickets with the same ids. If an earlier one took those away, nothing would wake the run.

    What the earlier one holds comes free with its lease.
    """
    if not (run_ids := {each.lease.run_id for each in errands if not isinstance(each, Settle)}):
        return errands
    sql = "SELECT run_id, fencing_token FROM waypost_leases WHERE namespace = $1 AND run_id = ANY($2)"
    latest = {row[0]: row[1] for row in await tx.rows(sql, namespace, tx.array(run_ids))}
    return [
        each
        for each in errands
        if isinstance(each, Settle) or each.lease.fencing_token >= latest.get(each.lease.run_id, 0)
    ]


class _Desk:
    def __init__(self, tx: Transaction, namespace: str, now_ms: int) -> None:
        self._tx, self._namespace, self._now_ms = tx, namespace, now_ms
        self._admitted: dict[str, Ticket] = {}
        self._places: collections.Counter[Key] = collections.Counter()
        self._meters: dict[Key, Meter] = {}
        self._as_stored: dict[Key, str] = {}
        self._heads: dict[str, tuple[Ticket, bool]] = {}  # By line, as `tickets.heads` gives them.
        self._in_line: set[str] = set()  # Of the tickets that are asked for.
        self._unsaved: list[Ticket] = []
        self._last_turns: dict[tuple[str, int, str], int] = {}
        self._called: dict[str, str] = {}  # From a ticket to its run.
        self._again_at_ms: int | None = None

    async def serve(self, errands: Sequence[Errand]) -> Receipt:
        admitted = await tickets.admitted(self._tx, self._namespace)
        heads = await tickets.heads(self._tx, self._namespace)
        self._heads = {head.line: (head, is_attended) for head, is_attended in heads}
        asked = [each.ticket.id for each in errands if isinstance(each, Take)]
        self._in_line = await tickets.still_waiting(self._tx, self._namespace, asked if heads else ())
        given = [each.ticket for each in errands if not isinstance(each, Release)]
        await self._load_meters([*given, *(ticket for ticket, _ in admitted + heads)])
        for ticket, is_alive in admitted:
            self._admit(ticket)
            comes_until_ms = ticket.charged_at_ms + (_REACH_WITHIN_MS if is_alive else _COME_WITHIN_MS)
            if not (is_alive if ticket.state == "held" else self._now_ms < comes_until_ms):
                await self._remove(ticket.id)

        takes: dict[str, Take] = {}
        held: dict[str, Ticket] = {}
        for errand in errands:
            if isinstance(errand, Release):
                takes.pop(errand.ticket_id, None)
                await self._release(errand.ticket_id)
            elif isinstance(errand, Settle):
                self._settle(*errand)
            elif granted := await self._take(errand):
                held[granted.id] = granted
            else:
                takes[errand.ticket.id] = errand
        await self._save_joined()
        await self._call_those_with_room()
        for ticket_id in takes.keys() & self._admitted.keys():
            held[ticket_id] = await self._hold(self._admitted[ticket_id], takes[ticket_id].lease.token)
            self._called.pop(ticket_id, None)
        await _wake(self._tx, self._namespace, set(self._called.values()))
        await self._save()
        return Receipt(held, set(self._called), self._again_at_ms and self._again_at_ms - self._now_ms)

    # Errands

    async def _take(self, take: Take) -> Ticket | None:
        """Return it if it may go ahead. Otherwise it now stands in line."""
        asked = replace(take.ticket, asked_at_ms=self._now_ms)
        for share, limit in zip(asked.shares, take.limits, strict=True):
            self._define(share.key, limit)
        if mine := self._admitted.get(asked.id):
            if mine.state == "held" or (_covers(mine, asked) and not any(map(self._is_paused, mine.shares))):
                return await self._hold(mine, take.lease.token)
            await self._remove(mine.id)
            asked.turn, asked.asked_at_ms = mine.turn, mine.asked_at_ms
        keys = {share.key for share in asked.shares}
        rivals = [head for head, _ in self._heads.values() if any(share.key in keys for share in head.shares)]
        if not (rivals or self._lacking(asked)):
            self._charge(asked)
            return await self._hold(asked, take.lease.token)
        if asked.id not in self._in_line:
            asked.turn = asked.turn or await self._next_turn(asked, rivals)
            self._join_line(asked)
        return None

    async def _next_turn(self, ticket: Ticket, rivals: list[Ticket]) -> int:
        lane = ticket.line, ticket.priority, ticket.tenant
        if lane in self._last_turns:
            self._last_turns[lane] += 1
        else:
            serving = max((head.turn for head in rivals if head.priority == ticket.priority), default=0)
            self._last_turns[lane] = await tickets.next_turn(self._tx, self._namespace, ticket, serving)
        return self._last_turns[lane]

    def _join_line(self, ticket: Ticket) -> None:
        """A batch joins by the hundred while all others wait for the desk, so its tickets are stored together."""
        self._in_line.add(ticket.id)
        self._unsaved.append(ticket)
        if (head := self._heads.get(ticket.line)) is None or ticket.rank < head[0].rank:
            self._heads[ticket.line] = ticket, True

    async def _save_joined(self) -> None:
        joined, self._unsaved = self._unsaved, []
        await tickets.save(self._tx, self._namespace, *joined)

    def _define(self, key: Key, limit: Limit) -> None:
        meter = self._meters.setdefault(key, Meter(limit, Rate(), Rate()))
        if meter.limit != limit:
            _warn_once(meter.limit, limit)
            meter.limit = limit

    async def _hold(self, ticket: Ticket, lease_token: str) -> Ticket:
        for share in ticket.shares:
            self._meters[share.key].move_to_now(share, ticket.charged_at_ms, self._now_ms)
        was_stored, ticket.state, ticket.charged_at_ms = ticket.state != "waiting", "held", self._now_ms
        if any(self._meters[share.key].limit.concurrency for share in ticket.shares):
            await tickets.save(self._tx, self._namespace, ticket, lease_token=lease_token)
        elif was_stored:  # Nothing is left to count, so nothing is left to release.
            await self._remove(ticket.id)
        return ticket

    async def _release(self, ticket_id: str) -> None:
        await self._save_joined()
        await self._remove(ticket_id)
        self._in_line.discard(ticket_id)
        for line in [line for line, (head, _) in self._heads.items() if head.id == ticket_id]:
            del self._heads[line]
            self._heads.update((line, head) for head in await tickets.head_of(self._tx, self._namespace, line))

    def _settle(self, ticket: Ticket, used_tokens: int | None, pause_ms: int) -> None:
        for share in ticket.shares:
            meter = self._meters[share.key]
            if pause_ms:
                meter.paused_until_ms = max(meter.paused_until_ms, self._now_ms + pause_ms)
            excess = used_tokens - share.tokens if used_tokens is not None and share.tokens else 0
            if excess > 0 or not self._tx.repeated:  # In doubt, give nothing back twice.
                meter.charge(0, excess, ticket.charged_at_ms, self._now_ms)

    async def _remove(self, ticket_id: str) -> None:
        await tickets.remove(self._tx, self._namespace, ticket_id)
        if ticket := self._admitted.pop(ticket_id, None):
            self._places.subtract(share.key for share in ticket.shares)
            for share in ticket.shares if ticket.state == "called" else ():
                self._meters[share.key].charge(-share.requests, -share.tokens, ticket.charged_at_ms, self._now_ms)

    # Calling

    async def _call_those_with_room(self) -> None:
        fronts = [(head.rank, head.id, head, is_attended) for head, is_attended in self._heads.values()]
        heapq.heapify(fronts)
        held_up: set[Key] = set()
        while fronts and len(self._called) < _MOST_AT_ONCE:
            *_, ticket, is_attended = heapq.heappop(fronts)
            if not is_attended:  # Room would be wasted on it. Its run is woken, and asks again once it is served.
                await self._remove(ticket.id)
            elif any(share.key in held_up for share in ticket.shares):
                continue
            elif lacking := await self._lacking_after_all(ticket):
                held_up |= await self._hold_up(ticket, lacking)
                continue
            else:
                self._charge(ticket)
                ticket.state = "called"
                await tickets.save(self._tx, self._namespace, ticket)
            self._called[ticket.id] = ticket.run_id
            for head, is_attended in await tickets.head_of(self._tx, self._namespace, ticket.line):
                heapq.heappush(fronts, (head.rank, head.id, head, is_attended))
        if fronts:
            self._again_at_ms = self._now_ms

    async def _lacking_after_all(self, ticket: Ticket) -> dict[Key, int]:
        """Work under way takes the place of a ticket that is only called, whose run may be waiting for its very slot.

        That one goes back to where it stood in its line.
        """
        for key in self._lacking(ticket) if ticket.priority == UNDER_WAY else ():
            if self._is_full(key) and (rivals := [each for each in self._admitted.values() if _gives_way(each, key)]):
                last = max(rivals, key=lambda each: each.rank)
                await self._remove(last.id)
                await tickets.save(self._tx, self._namespace, replace(last, state="waiting"))
                self._again_at_ms = self._again_at_ms or self._now_ms + LOOK_AGAIN_MS
        return self._lacking(ticket)

    def _is_full(self, key: Key) -> bool:
        concurrency = self._meters[key].limit.concurrency
        return concurrency is not None and self._places[key] >= concurrency

    def _lacking(self, ticket: Ticket) -> dict[Key, int]:
        """The limits that have no room for it, each with when to look again."""
        lacking = {}
        for share in ticket.shares:
            meter = self._meters[share.key]
            if (at_ms := meter.room_at_ms(share)) > self._now_ms:
                lacking[share.key] = at_ms
            elif self._is_full(share.key):
                lacking[share.key] = self._now_ms + LOOK_AGAIN_MS
        return lacking

    async def _hold_up(self, ticket: Ticket, lacking: dict[Key, int]) -> set[Key]:
        """The limits at which nobody may pass a ticket that must wait.

        Those that lack room for it, or smaller requests would keep it out for ever. But say it needs A and B, and they
        are never free together, since each is given away while it waits for the other. So it insists on the one that
        it waited for, and if the other is busy when that has room, on both. It insists on nothing while its own
        tenant's limit is in its way: that must not hold up other tenants.
        """
        at_ms = min(lacking.values())
        self._again_at_ms = min(at_ms, self._again_at_ms or at_ms)
        insists_on = ticket.insists_on
        if len(ticket.shares) == 1 or any(self._meters[key].limit.per_tenant for key in lacking):
            insists_on = []
        elif not any(name in insists_on for name, _ in lacking):
            insists_on = [*insists_on, max(lacking, key=lacking.__getitem__)[0]]
        if insists_on != ticket.insists_on:
            ticket.insists_on = insists_on
            await tickets.save(self._tx, self._namespace, ticket)
        return {*lacking, *(share.key for share in ticket.shares if share.name in insists_on)}

    def _is_paused(self, share: Share) -> bool:
        return share.requests > 0 and self._meters[share.key].paused_until_ms > self._now_ms

    def _charge(self, ticket: Ticket) -> None:
        ticket.charged_at_ms = self._now_ms
        for share in ticket.shares:
            self._meters[share.key].charge(share.requests, share.tokens, self._now_ms, self._now_ms)
        self._admit(ticket)

    def _admit(self, ticket: Ticket) -> None:
        self._admitted[ticket.id] = ticket
        self._places.update(share.key for share in ticket.shares)

    # Meters

    async def _load_meters(self, of: Iterable[Ticket]) -> None:
        keys = {_column(share.key): share.key for ticket in of for share in ticket.shares}
        sql = """SELECT value, (SELECT data FROM waypost_meters m WHERE m.namespace = $1 AND m.name = value)
                 FROM json_array_elements_text($2)"""
        for name, data in await self._tx.rows(sql, self._namespace, msgspec.json.encode(list(keys)).decode()):
            if data is not None:
                self._as_stored[keys[name]], self._meters[keys[name]] = data, msgspec.json.decode(data, type=Meter)

    async def _save(self) -> None:
        tx, namespace = self._tx, self._namespace
        for key, meter in self._meters.items():
            if (data := msgspec.json.encode(meter).decode()) != self._as_stored.get(key):
                sql = """INSERT INTO waypost_meters VALUES ($1, $2, $3, $4)
                         ON CONFLICT (namespace, name) DO UPDATE SET at_ms = $3, data = $4"""
                await tx.execute(sql, namespace, _column(key), self._now_ms, data)
        if self._again_at_ms is not None and any(ticket.state == "called" for ticket in self._admitted.values()):
            self._again_at_ms = min(self._again_at_ms, self._now_ms + LOOK_AGAIN_MS)
        sql = """INSERT INTO waypost_desks AS d VALUES ($1, $2) ON CONFLICT (namespace) DO UPDATE SET again_at_ms = $2
                 WHERE COALESCE(d.again_at_ms, -1) <> COALESCE($2, -1)"""
        await tx.execute(sql, namespace, self._again_at_ms)


async def _wake(tx: Transaction, namespace: str, run_ids: set[str]) -> None:
    """A run that is about to suspend is locked too. It then waits for this transaction, and finds its ticket called."""
    sql = "SELECT run_id, status FROM waypost_runs WHERE namespace = $1 AND run_id = ANY($2) ORDER BY run_id FOR UPDATE"
    for run_id, status in await tx.rows(sql, namespace, tx.array(run_ids)) if run_ids else ():
        if status == "suspended":
            await family.wake(tx, namespace, run_id, transitions.LIMIT_READY, first=True)


def _gives_way(ticket: Ticket, key: Key) -> bool:
    return ticket.state == "called" and ticket.priority < UNDER_WAY and any(share.key == key for share in ticket.shares)


def _covers(called: Ticket, asked: Ticket) -> bool:
    """A step that runs again from its top may ask for more than it did before."""
    return called.line == asked.line and all(
        had.requests >= wants.requests and had.tokens >= wants.tokens
        for had, wants in zip(called.shares, asked.shares, strict=True)
    )


def _column(key: Key) -> str:
    return msgspec.json.encode(key).decode()


@functools.lru_cache(maxsize=64)
def _warn_once(before: Limit, now: Limit) -> None:
    logger.warning("The store had %s, and this process has %s. The latest request's numbers hold.", before, now)


@dataclass(frozen=True, slots=True)
class LimitUse:
    limit: Limit
    tenant: str | None  # Of a limit that is per tenant.
    requests: int  # In the last minute, as are the tokens.
    tokens: int
    running: int  # Counted only under a concurrency.
    waiting: int
    paused_until_ms: int | None


async def uses(tx: Transaction, namespace: str) -> list[LimitUse]:
    """Of the limits that were used in the last day, or are waited for."""
    now_ms = await _now_ms(tx)
    running: collections.Counter[Key] = collections.Counter()
    waiting: collections.Counter[Key] = collections.Counter()
    for ticket, is_alive in await tickets.admitted(tx, namespace):
        (running if ticket.state == "held" else waiting).update(
            share.key for share in ticket.shares if is_alive or ticket.state == "called"
        )
    for ticket, count in await tickets.waiting_by_line(tx, namespace):
        waiting.update({share.key: count for share in ticket.shares})
    found = []
    sql = "SELECT name, at_ms, data FROM waypost_meters WHERE namespace = $1 ORDER BY name"
    for name, at_ms, data in await tx.rows(sql, namespace):
        key, meter = msgspec.json.decode(name, type=Key), msgspec.json.decode(data, type=Meter)
        if at_ms > now_ms - _SHOWN_FOR_MS or waiting[key] or running[key]:
            used = meter.requests.used(now_ms), meter.tokens.used(now_ms)
            paused_until_ms = meter.paused_until_ms if meter.paused_until_ms > now_ms else None
            found.append(LimitUse(meter.limit, key[1] or None, *used, running[key], waiting[key], paused_until_ms))
    return found
