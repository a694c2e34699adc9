"""Noticing a connection that has gone silent, as after a failover or when a firewall forgets it.

A timeout alone cannot tell such a connection from a slow statement: a prune may take minutes, while a lease lasts
seconds. So when a reply is late, the server is asked over another connection whether it is still at work on that
transaction. It finds the transaction by an advisory lock, the marker, since a pooler hides which session has it.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from waypost.errors import WorkflowStoreError
from waypost.stores.postgres.server import FAILURES, discard

LATE_SECONDS = 1.0  # After so long without a reply, the server is asked.
UNKNOWN_SECONDS = 10.0  # For how long a reply is awaited if the server cannot say.
_BYTES_A_SECOND = 1_000_000  # A large statement takes time to arrive, and the server looks idle meanwhile.

WRITER, READER = int.from_bytes(b"WAYP"), int.from_bytes(b"WAYR")

# For each session that holds or awaits the marker, what it is doing. One that has long been waiting for its client is
# ended, which frees its locks. One that is sending may have a slow client or a silent one.
_PROGRESS = """
    SELECT CASE
        WHEN wait_event = 'ClientWrite' OR state_change IS NULL THEN 'unknown'
        WHEN state = 'active' AND wait_event IS DISTINCT FROM 'ClientRead' THEN 'working'
        WHEN state_change > now() - make_interval(secs => $3) THEN 'working'
        WHEN usename = current_user AND pg_terminate_backend(pid) THEN 'ended' END
    FROM pg_stat_activity WHERE datname = current_database() AND pid IN (
        SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = $1 AND objid = $2 AND objsubid = 2)"""

# A statement outside a transaction has no marker, and is known only by its text.
_PROGRESS_UNMARKED = """
    SELECT 'working' FROM pg_stat_activity WHERE datname = current_database() AND state = 'active'
    AND wait_event_type IS DISTINCT FROM 'Client' AND query_start < now() - make_interval(secs => $2)
    AND left(query, 200) = left($1, 200)"""

# Runs a query on another connection than the watched one.
Inquiry = Callable[..., Awaitable[list[Any]]]


class Marker(NamedTuple):
    kind: int
    number: int

    @classmethod
    def new(cls, kind: int) -> "Marker":
        return cls(kind, secrets.randbits(31))


class SilentConnectionError(ConnectionError):
    pass


class WatchedConnection:
    """An asyncpg connection for one try of an operation. Each further try is more patient, in case it was just slow."""

    def __init__(self, raw: Any, inquire: Inquiry, tries: int) -> None:
        self.raw = raw
        self.tries = tries
        self.marker: Marker | None = None
        self._inquire = inquire
        self._watching: asyncio.Task[None] | None = None
        self._silent = False

    def execute(self, sql: str, *args: object) -> Awaitable[Any]:
        return self._watch(self.raw.execute, sql, args)

    def fetch(self, sql: str, *args: object) -> Awaitable[Any]:
        return self._watch(self.raw.fetch, sql, args)

    async def _watch(self, method: Callable[..., Awaitable[Any]], sql: str, args: tuple[object, ...]) -> Any:
        timer = asyncio.get_running_loop().call_later(LATE_SECONDS * self.tries**2, self._when_late, sql, args)
        try:
            return await method(sql, *args)
        except FAILURES as error:
            if self._silent:
                raise SilentConnectionError("the connection went silent") from error
            raise
        finally:
            timer.cancel()
            if self._watching:
                self._watching.cancel()

    def _when_late(self, sql: str, args: tuple[object, ...]) -> None:
        self._watching = asyncio.create_task(self._cut_if_silent(sql, args))

    async def _cut_if_silent(self, sql: str, args: tuple[object, ...]) -> None:
        await asyncio.sleep(_size(args) / _BYTES_A_SECOND)
        patience = UNKNOWN_SECONDS * self.tries**2
        give_up_at = time.monotonic() + patience
        while (left := give_up_at - time.monotonic()) > 0:
            progress = await self._progress(sql, left)
            if "working" in progress:
                give_up_at = time.monotonic() + patience
            elif "unknown" not in progress:
                break
            await asyncio.sleep(LATE_SECONDS)
        self._silent = True
        discard(self.raw)

    async def _progress(self, sql: str, seconds: float) -> set[str]:
        query = (_PROGRESS, *self.marker) if self.marker else (_PROGRESS_UNMARKED, sql)
        with contextlib.suppress(*FAILURES, WorkflowStoreError):
            async with asyncio.timeout(seconds):
                return {row[0] for row in await self._inquire(*query, LATE_SECONDS * self.tries**2 / 2)}
        return {"unknown"}


def _size(value: object) -> int:
    if isinstance(value, tuple | list):
        return sum(map(_size, value))
    return len(value) if isinstance(value, bytes | str) else 0
