"""How the outcome of a store's request gets from the thread that does it back to the event loop that awaits it.

On a fast disk, waking the loop through its selector takes nearly as long as a commit. So for a run that has the store
to itself, the loop waits in place, for a millisecond at most. Runs that take turns never do: their commits must gather
to share a sync.
"""

import asyncio
import queue
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from waypost.threads import call_soon, settle

Outcome: TypeAlias = tuple[Any, BaseException | None]
Reply: TypeAlias = "asyncio.Future[Any]"

_PATIENCE_SECONDS = 0.001
_LONGEST_REST = 1000  # Commits between two tries, on a store that is too slow.


class _WatchedReply(asyncio.Future[Any]):
    def __init__(self) -> None:
        super().__init__()
        self._mailbox: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._watch = [self._mailbox]  # Whichever thread pops it decides whether the outcome goes there.

    def offer(self, outcome: Outcome) -> bool:
        """From any thread. False if the loop has stopped waiting in place."""
        if taken := self._end_watch():
            self._mailbox.put(outcome)
        return taken

    def wait_in_place(self) -> bool:
        try:
            outcome = self._mailbox.get(timeout=_PATIENCE_SECONDS)
        except queue.Empty:
            if self._end_watch():
                return False
            outcome = self._mailbox.get()
        settle(self, *outcome)
        return True

    def _end_watch(self) -> bool:
        try:
            self._watch.pop()
        except IndexError:
            return False
        return True


class CommitReplies:
    """Its counts are only hints, so threads may race on them."""

    def __init__(self) -> None:
        self._last_run_id = ""
        self._rest = self._rest_left = 0

    def await_one(self, run_id: str, send: Callable[[Reply], None]) -> Reply:
        is_alone, self._last_run_id = run_id == self._last_run_id, run_id
        if self._rest_left > 0 or not is_alone:
            self._rest_left -= is_alone
            send(reply := asyncio.get_running_loop().create_future())
            return reply
        send(watched := _WatchedReply())
        self._rest = self._rest_left = 0 if watched.wait_in_place() else min(2 * self._rest + 1, _LONGEST_REST)
        return watched


def deliver(outcomes: Iterable[tuple[Reply, Outcome]]) -> None:
    """From any thread. Each loop is woken once."""
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Reply, Outcome]]] = {}
    for reply, outcome in outcomes:
        if not (isinstance(reply, _WatchedReply) and reply.offer(outcome)):
            by_loop.setdefault(reply.get_loop(), []).append((reply, outcome))
    for loop, its_own in by_loop.items():
        call_soon(loop, _settle_all, its_own)


def _settle_all(outcomes: list[tuple[Reply, Outcome]]) -> None:
    for reply, outcome in outcomes:
        settle(reply, *outcome)
