"""One run's way through limits, while one driver has it."""

import asyncio
import functools
import time
from collections.abc import Callable, Iterable, Sequence

from waypost.calls.user_code import PassThrough
from waypost.errors import WorkflowStoreError
from waypost.history import transitions
from waypost.history.format import Change
from waypost.history.limits import Limit, is_in_line, ticket_id, waits_at_limits
from waypost.history.paths import made_in
from waypost.history.records import Effect, Record, Wait
from waypost.runtime.driving.storage import Storage
from waypost.runtime.driving.tenure import Tenure
from waypost.runtime.limiter import Limiter
from waypost.stores.limits.desk import Release, Settle, Take
from waypost.stores.limits.meter import Share
from waypost.stores.limits.tickets import UNDER_WAY, Ticket

_FAREWELL_SECONDS = 5  # In an outage, places come free with the run's lease.


class RunTurnstile:
    """Steps take their places here, and the driver learns which of their waits have ended."""

    def __init__(self, storage: Storage, tenure: Tenure, wake: Callable[[], None]) -> None:
        self.moved_at = time.monotonic()  # When a wait last began or ended.
        self._storage, self._tenure, self._wake = storage, tenure, wake
        self._loop = asyncio.get_running_loop()
        self._in_line: dict[str, tuple[str, Wait]] = {}
        self._called: dict[str, tuple[str, Wait]] = {}  # Their waits have yet to be ended.
        self._unredeemed: set[str] = set()  # Their waits have ended, and they have yet to ask again.
        self._last_errand: asyncio.Future[Ticket | None] | None = None

    @property
    def _limiter(self) -> Limiter:
        return self._storage.limiter(self._loop)

    # For the steps

    async def take(self, path: str, holder: str, limits: Sequence[Limit], estimate: int) -> Ticket | None:
        key = ticket_id(self._tenure.lease.run_id, path, holder)
        # If it is in line already, its step runs again for another reason.
        return None if key in self._in_line else await self._ask(key, limits, estimate, 0)

    async def wait(self, path: str, holder: str, limits: Sequence[Limit], estimate: int | None) -> Ticket:
        key = ticket_id(self._tenure.lease.run_id, path, holder)
        while (ticket := await self._ask(key, limits, estimate, UNDER_WAY)) is None:
            self._limiter.watch(key, (called := asyncio.Event()).set)
            try:
                await called.wait()
            except asyncio.CancelledError:
                self._release(key)
                raise
        return ticket

    async def _ask(self, key: str, limits: Sequence[Limit], estimate: int | None, precedence: int) -> Ticket | None:
        header = self._tenure.ledger.run.header
        tenant = header.tenant or ""
        shares = [
            Share(
                limit.name, tenant * limit.per_tenant, *((0, 0) if estimate is None else (1, limit.reserve(estimate)))
            )
            for limit in limits
        ]
        self._unredeemed.discard(key)
        ticket = Ticket(key, header.run_id, header.priority + precedence, tenant, shares)
        try:
            return await self._limiter.submit(Take(ticket, limits, self._tenure.lease))
        except WorkflowStoreError as error:  # It is no failure of the step's, and uses no attempt.
            raise PassThrough from error
        except asyncio.CancelledError:
            self._release(key)
            raise

    def release(self, path: str, holder: str) -> None:
        self._release(ticket_id(self._tenure.lease.run_id, path, holder))

    def _release(self, key: str) -> None:
        self._in_line.pop(key, None)
        self._limiter.unwatch(key)
        self._last_errand = self._limiter.submit(Release(key, self._tenure.lease))

    def settle(self, receipt: object, used_tokens: int | None, pause_ms: int) -> None:
        assert isinstance(receipt, Ticket)
        if pause_ms or (used_tokens is not None and any(share.tokens for share in receipt.shares)):
            self._last_errand = self._limiter.submit(Settle(receipt, used_tokens, pause_ms))

    # For the driver

    async def catch_up(self) -> None:
        """Call it when the run has been loaded."""
        waits = waits_at_limits(self._tenure.ledger.run)
        if unknown := waits.keys() - self._in_line.keys():
            waiting = await self._limiter.still_waiting(unknown)
            self._called |= {key: waits[key] for key in unknown - waiting}
            for key in waiting:
                self._watch(key, *waits[key])

    def watch(self, changes: Iterable[Change]) -> None:
        """Call it with the changes that the scheduler has just made."""
        for change in changes:
            for wait in change.waits.values() if change.waits else ():
                if wait and wait.limits:
                    path, self.moved_at = change.path or "", time.monotonic()
                    self._watch(ticket_id(self._tenure.lease.run_id, path, made_in(wait.name)), path, wait)

    def _watch(self, key: str, path: str, wait: Wait) -> None:
        self._in_line[key] = path, wait
        self._limiter.watch(key, functools.partial(self._on_turn, key))

    def _on_turn(self, key: str) -> None:
        self._called[key], self.moved_at = self._in_line.pop(key), time.monotonic()
        self._wake()

    def end_waits(self, now_ms: int) -> list[str]:
        """Of the tickets that were called. Return the paths of their steps."""
        if not self._called:
            return []
        ledger, called, self._called, paths = self._tenure.ledger, self._called, {}, []
        ledger.now_ms = now_ms
        for key, (path, wait) in called.items():
            self._unredeemed.add(key)
            if is_in_line(ledger.run, path, wait):
                effect = Effect(wait.name, Record(wait.hash, at_ms=now_ms))
                ledger.add(Change(transitions.LIMIT_READY, path, detail={"limits": list(wait.limits)}, effect=effect))
                paths.append(path)
            elif not ledger.run.nodes[path].waits and ledger.run.nodes[path].status not in ("running", "suspended"):
                self._release(key)
        return paths

    def waiting(self, most: int) -> int:
        """How many calls stand in line, counted up to `most`."""
        run, count = self._tenure.ledger.run, len(self._called)
        for path, wait in self._in_line.values():
            if count >= most:
                break
            count += is_in_line(run, path, wait)
        return count

    async def close(self) -> None:
        """The tickets of waits that go on stay in line, for the desk to wake the run."""
        for key, (path, wait) in [*self._in_line.items(), *self._called.items()]:
            self._limiter.unwatch(key)
            if not is_in_line(self._tenure.ledger.run, path, wait):
                self._release(key)
        self._in_line, self._called = {}, {}
        for key in self._unredeemed:
            self._release(key)
        if self._last_errand and not self._last_errand.done():
            await asyncio.wait([self._last_errand], timeout=_FAREWELL_SECONDS)
