"""A function's place at its limits: taking it, lending it out while the function only waits, and giving it back.

Nothing of a place is recorded, so a replay uses none. Only a wait for one is: it is a pause like any other, which the
run's driver ends when the call's ticket is called. The call then asks again.

Inside a function that has been given a place, a wait is sat out in memory instead, at the front of the line. If it
suspended the step, that function would have to run again, and would use up the very room that its call was woken for.
So is a wait inside work with an undo, and that of such work which a crash cut off. It may have taken effect, so no
cancel may find it at rest.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from typing import Any

import msgspec

from waypost.calls.call import Call, Progress
from waypost.calls.failures import with_pushback
from waypost.calls.frame import Stage
from waypost.calls.journal import Journal, Turnstile
from waypost.calls.step_frame import StepFrame, call_guard
from waypost.calls.waits import Pause
from waypost.history.calls import Ask
from waypost.history.failure import WorkflowFailure
from waypost.history.limits import Limit
from waypost.history.paths import made_in, numbered, record_base, record_kind
from waypost.history.records import Effect, Record, Wait
from waypost.history.usage import WorkflowUsage

_BYTES_A_TOKEN = 3  # Prose has about four, and code and JSON fewer.
_USUAL_REPLY_TOKENS = 1000
_FILE_TOKENS = 1500
_PAUSE_MS = 1000  # After a 429 that names no time.
_LONGEST_PAUSE_MS = 3_600_000  # One bad header must not stop all who share a limit for good.


def estimate_tokens(sent: object, *, max_tokens: int | None = None, files: int = 0) -> int:
    """For a request that sends this JSON."""
    size = len(msgspec.json.encode(sent))
    return -(-size // _BYTES_A_TOKEN) + files * _FILE_TOKENS + (max_tokens or _USUAL_REPLY_TOKENS)


def counts_tokens(limits: Iterable[Limit]) -> bool:
    return any(limit.tokens_per_minute for limit in limits)


def is_in_place(journal: Journal) -> bool:
    """Whether the caller is inside a limited function of this step. Its model requests are that function's work."""
    return isinstance(place := call_guard.get(), Place) and place._journal is journal


def report_usage(usage: WorkflowUsage | None) -> None:
    """Have it settle the estimate of the place that the caller is in, if any."""
    if usage and usage.total_tokens and isinstance(place := call_guard.get(), Place):
        place.used_tokens = (place.used_tokens or 0) + usage.total_tokens


def _wait_name(frame: StepFrame) -> str:
    """All of a function's waits at its limits have one name."""
    return numbered(record_base("pause", "limit", frame.name or None), 1)


def _last_wait(frame: StepFrame) -> Record | None:
    return frame.journal.records.get(_wait_name(frame))


class _InLine(Pause):
    def __init__(self, frame: StepFrame, limits: Sequence[Limit]) -> None:
        last = _last_wait(frame)  # The hash counts the waits, since one ends with its record.
        names = tuple(limit.name for limit in limits)
        wait = Wait("limit", "", str(int(last.hash) + (not last.open) if last else 1), limits=names)
        super().__init__("limit", "A limit", Ask(wait))

    def give_up(self, *, questions: bool) -> bool:
        _turnstile(self.journal).release(self.journal.path, made_in(self.name))
        return super().give_up(questions=questions)


def _turnstile(journal: Journal) -> Turnstile:
    """It is looked up each time, since a parked function gets another host when it wakes."""
    return journal.host.turnstile


def _is_in_work_under_way(frame: StepFrame) -> bool:
    """Whether a function around this one must not come to rest: it has a place, or has begun work with an undo."""
    journal, name = frame.journal, frame.name
    if is_in_place(journal) or (name and journal.shield.covers_step and not _is_before_first_reply(journal)):
        return True
    while journal.shield.calls and (name := made_in(name)):
        if name in journal.shield.calls and journal.records[name].has_undo:
            return True
    return False


def _is_before_first_reply(journal: Journal) -> bool:
    """Until then an agent's step has done nothing."""
    return bool(journal.model_limits) and all(record_kind(name) == "pause" for name in journal.records)


class Place:
    def __init__(self, frame: StepFrame, limits: Sequence[Limit]) -> None:
        self.used_tokens: int | None = None
        self.failure: WorkflowFailure | None = None
        self.has_waited = False
        self._frame, self._journal, self._limits = frame, frame.journal, limits
        self._lendable = [limit for limit in limits if limit.concurrency]
        self._borrowers = 0  # The calls that the function awaits.
        self._is_held = False
        self._taking_back = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def held(self, estimate: int, *, must_finish: bool = False) -> AsyncIterator["Place"]:
        """Use it in the frame's own task, before the function begins.

        `must_finish` is for work with an undo that an earlier owner had begun.
        """
        frame = self._frame
        only_stood_in_line = (last := _last_wait(frame)) and last.open
        if _is_in_work_under_way(frame) or (must_finish and not only_stood_in_line):
            with frame.in_line():
                receipt = await _turnstile(self._journal).wait(self._journal.path, frame.name, self._limits, estimate)
        else:
            receipt = await self._stand_in_line(estimate)
        self._is_held = bool(self._lendable)
        outer = call_guard.set(self)
        try:
            if (last := _last_wait(frame)) and last.open:  # It would tell a later owner that nothing has begun.
                await self._journal.saved(Effect(_wait_name(frame), Record(last.hash)))
            yield self
        except Exception as error:
            self.failure = with_pushback(WorkflowFailure(""), error)
            raise
        finally:
            with contextlib.suppress(ValueError):  # A coroutine that is collected is closed in another context.
                call_guard.reset(outer)
            self._lendable = []
            if frame.threads:  # It has timed out or is cancelled, but its thread is still at work.
                ended = asyncio.gather(*frame.threads, return_exceptions=True)
                ended.add_done_callback(lambda _: self._settle(receipt))
            else:
                self._settle(receipt)

    def _settle(self, receipt: object) -> None:
        pause_ms = (self.failure.retry_after_ms or _PAUSE_MS) if self.failure and self.failure.rate_limited else 0
        turnstile, path = _turnstile(self._journal), self._journal.path
        turnstile.settle(receipt, self.used_tokens, min(pause_ms, _LONGEST_PAUSE_MS))
        if self._is_held:
            turnstile.release(path, self._frame.name)

    async def _stand_in_line(self, estimate: int) -> object:
        frame, journal = self._frame, self._journal
        frame.can_park = True  # No code of the user's is in the way yet.
        while True:
            with frame.in_line():
                receipt = await _turnstile(journal).take(journal.path, frame.name, self._limits, estimate)
            if receipt is not None:
                frame.can_park = False
                return receipt
            self.has_waited = True
            await frame.make(_InLine(frame, self._limits))

    async def around(self, frame: StepFrame, call: Call, making: Awaitable[Any]) -> Any:
        """Say it kept its place while it awaited a task that needs the same limit. With all places taken so, none
        would ever go on. An effect or a model request is the very work that is limited, and keeps the place.
        """
        if not self._lendable or frame.journal is not self._journal or call.kind == "once":
            return await making
        self._borrowers += 1
        lending = frame.loop.call_soon(self._lend_for, call)  # By then it has begun.
        try:
            return await making
        finally:
            lending.cancel()
            self._borrowers -= 1
            if frame.stage is Stage.OPEN and not frame.journal.host.is_stopping:
                await self._take_back(frame)

    def _lend_for(self, call: Call) -> None:
        """A call that is replayed takes no time."""
        if call.progress in (Progress.HELD, Progress.RUNNING, Progress.WAITING):
            self._lend()

    def _lend(self) -> None:
        if self._is_held:
            self._is_held = False
            _turnstile(self._journal).release(self._journal.path, self._frame.name)

    async def _take_back(self, frame: StepFrame) -> None:
        with frame.in_line():
            async with self._taking_back:
                if self._lendable and not (self._is_held or self._borrowers):
                    await _turnstile(self._journal).wait(self._journal.path, self._frame.name, self._lendable, None)
                    self._is_held = True
                    if self._borrowers or not self._lendable:  # Another of its tasks has moved on meanwhile.
                        self._lend()
