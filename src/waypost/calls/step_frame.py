"""The frame of a function that may do anything: a graph's step, a task, or what `ctx.once` calls.

Such code can await I/O that nobody records, so a task of it that is slow looks like one that is gone. While the
function's own task makes all the calls, there is no doubt. With several tasks, the frame waits a bounded time for the
slow ones, and then goes on without them.
"""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, Self, TypeVar

from waypost.calls.call import Call
from waypost.calls.frame import Frame, Origin, Stage, current_frame
from waypost.calls.journal import Journal
from waypost.calls.strands import newest_serial
from waypost.calls.user_code import is_async, on_thread
from waypost.history.calls import Ask
from waypost.history.records import Record
from waypost.threads import settle

T = TypeVar("T")

_QUIET_TURNS = 50  # Of the event loop, after which an outcome has surely got as far as it will.
HOLD_SECONDS = 1.0  # For a slow task to reach its record.
_GRACE_SECONDS = 0.1  # For other tasks to make their calls before the step suspends.


class StrayCancellation(RuntimeError):
    """A `CancelledError` that Waypost did not cause, as the ordinary failure that it is."""


class CallGuard(Protocol):
    def around(self, frame: "StepFrame", call: Call, making: Awaitable[Any]) -> Awaitable[Any]: ...


# What has a say in the calls of the code that is running, at any depth: its place at a limit.
call_guard: contextvars.ContextVar[CallGuard | None] = contextvars.ContextVar("waypost_guard", default=None)


class StepFrame(Frame):
    has_effects = True
    can_park = False

    def __init__(self, journal: Journal, on_blocked: Callable[[bool], None], origin: Origin) -> None:
        super().__init__(journal, on_blocked, origin)
        self.loop = journal.loop
        self.threads: set[asyncio.Future[Any]] = set()  # A thread cannot be stopped, so these may outlive it.
        self.is_plain = False  # Its own code is on a thread.
        self._task: asyncio.Task[Any] | None = None
        self._turns_left = 0
        self._last_move = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        self._is_patient = True

    async def _run_code(self, code: Callable[[Self], Awaitable[T]]) -> T:
        self._task = task = asyncio.current_task()
        self.strand.take_up(task)
        current_frame.set(self)
        try:
            return await code(self)
        except asyncio.CancelledError as error:
            if self._interruption or self.stage is Stage.CLOSED or self.journal.host.is_stopping:
                raise
            if task and task.cancelling():
                task.uncancel()
            raise StrayCancellation("It was cancelled, though not by Waypost: see the CancelledError above.") from error
        finally:
            self._task = None

    async def call(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Call the frame's own function, which may be plain or async."""
        if is_async(function):
            return await function(*args, **kwargs)

        def as_own_strand() -> Any:
            self.strand.take_up()
            return function(*args, **kwargs)

        self.is_plain = True
        result = await self.on_thread(as_own_strand)
        self.is_plain = False
        self.strand.take_up()
        if not inspect.isawaitable(result):
            return result
        if self.journal.is_closed and inspect.iscoroutine(result):
            result.close()
            raise asyncio.CancelledError
        return await result

    async def on_thread(self, function: Callable[[], T]) -> T:
        thread = on_thread(function, key=self.journal.thread_key)
        self.threads.add(thread)
        try:
            result: T = await asyncio.shield(thread)
            return result
        finally:
            if thread.done():
                self.threads.discard(thread)
            else:
                thread.add_done_callback(self._forget_thread)

    def _forget_thread(self, thread: "asyncio.Future[Any]") -> None:
        self.threads.discard(thread)
        thread.exception()  # Nobody is there to raise it to.

    async def make(self, call: Call) -> Any:
        guard, making = call_guard.get(), super().make(call)
        return await (guard.around(self, call, making) if guard else making)

    async def stand_by(self, asks: list[Ask]) -> None:
        """For a function that runs elsewhere, and has come to these waits. Return when the first of them has ended."""
        over = self.loop.create_future()

        def go_on(_: Record) -> None:
            self._set_blocked(False)
            settle(over, None, None)

        for ask in asks:
            self.journal.open_wait(ask, go_on)
        self.can_park = all(ask.wait.kind != "changed" for ask in asks)
        self._set_blocked(True)
        try:
            await over
        finally:
            for ask in asks:
                self.journal.close_wait(ask.wait.name)

    def begin(self, call: Call) -> None:
        call.began_at = self.loop.time()
        super().begin(call)
        call.holds_code |= call.strand is self.strand and not call.in_background
        self._moved()
        if call.strand is self.strand and self._is_alone(call):
            self._turns_left = 0
            self._serve()

    def _is_alone(self, call: Call) -> bool:
        """Whether no other task can have a call to make before this one's outcome is due."""
        sequencer = self.sequencer
        return call.holds_code and len(sequencer.calls) == 1 and not self.unawaited and sequencer.playback.is_sequential

    def abandon(self, call: Call, waited_ms: int | None = None) -> None:
        super().abandon(call, round((self.loop.time() - call.began_at) * 1000))

    def _hand_over(self, call: Call) -> None:
        super()._hand_over(call)
        self._moved()

    def _moved(self) -> None:
        self._turns_left, self._last_move = _QUIET_TURNS, self.loop.time()
        if self.stopwatch and not self._blocked and self.stage is Stage.OPEN:
            self.stopwatch.start()

    def _newest_serial(self) -> float:
        return newest_serial()

    def _is_idle(self) -> bool:
        if not self.sequencer.calls:
            self.sequencer.confirm_if_sure()
            return False
        # asyncio's own loop shows when nothing at all is ready. On any other, the turns are counted out.
        if self._turns_left and getattr(self.loop, "_ready", True):
            self._turns_left -= 1
            self.stir()
            return False
        self._turns_left = 0
        return True

    def _has_waited(self, seconds: float, since: float) -> bool:
        """If not yet, the frame is stirred when it has."""
        if self.loop.time() >= since + seconds:
            return True
        if self._alarm is None or self._alarm.when() > since + seconds:
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self.loop.call_at(since + seconds, self._ring)
        return False

    def _ring(self) -> None:
        self._alarm = None
        self.stir()

    def _is_own(self, calls: list[Call], records: list[Record]) -> bool:
        """Whether the function's own task has made one of these calls, and had made one of those."""
        own_records = any(record.start and not (record.start.aside or record.abandoned) for record in records)
        return own_records and not self.unawaited and not all(call.aside or call.among_others for call in calls)

    def has_caught_up(self, stalled: list[Call], awaited: list[Record]) -> bool:
        awaited = [record for record in awaited if not record.abandoned]
        if self._is_patient and not all(self._is_own(stalled, [record]) for record in awaited):
            self._is_patient = not self._has_waited(HOLD_SECONDS, self._last_move)
            return not self._is_patient
        return True

    def has_surely_changed(self, new: list[Call], passed_over: list[Record]) -> bool:
        return self._is_own(new, passed_over)

    def has_outwaited(self, withheld: Call) -> bool:
        waited_ms = withheld.record.waited_ms if withheld.record else 0
        return self._has_waited(HOLD_SECONDS + waited_ms / 500, withheld.began_at)

    def _is_stuck(self) -> bool:
        sequencer = self.sequencer
        if not sequencer.asks_about_change and (not sequencer.awaited or (self._alarm and sequencer.stalled)):
            return False
        if any(call.holds_code for call in sequencer.calls.values()):
            return True
        if self.stopwatch:
            self.stopwatch.stop()
        return self._has_waited(_GRACE_SECONDS, self._last_move)

    def unwind(self) -> None:
        """Code that awaits its waits through other tasks is cancelled, so that it cannot take them to be over."""
        if self._task and not self.is_plain and not any(call.holds_code for call in self.calls):
            self._task.cancel()
        super().unwind()

    def _interrupt(self, calls: list[Call], error: BaseException) -> None:
        for call in calls:
            if call.holds_code or call.from_outside or (self._interruption is error and self._task_awaits(call)):
                settle(call.future, None, error)
            else:
                call.future.cancel()

    def _task_awaits(self, call: Call) -> bool:
        """Whether the error must travel through this call to reach the function, which has not been cancelled."""
        return self._task is not None and not self._task.cancelling() and not call.in_background

    def _shut(self, calls: list[Call]) -> None:
        if self._alarm:
            self._alarm.cancel()
        super()._shut(calls)
