"""One attempt of a step, from its start until it ends or suspends. This is all of it that a driver deals with."""

import asyncio
import enum
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from waypost.calls.call import Suspended
from waypost.calls.frame import Frame, Origin, Timeout
from waypost.calls.journal import Host, Journal
from waypost.calls.step_frame import StepFrame
from waypost.calls.workflow_frame import Restart, WorkflowFrame
from waypost.history.calls import Ask, Records
from waypost.threads import settle

T = TypeVar("T")

_UNWIND_SECONDS = 5
_STEP = Origin()


class State(enum.Enum):
    RUNNING = enum.auto()
    HANDING_BACK = enum.auto()  # Its thread is waited for, and its result kept unless it makes another call.
    SUSPENDING = enum.auto()  # It can only wait, and is unwinding. It will run again from its top.
    PARKED = enum.auto()  # It can only wait, and is a workflow function, which may go on from where it is.
    ENDED = enum.auto()  # Though a thread of it may not know yet.
    CANCELLED = enum.auto()  # Ended for good, and not just in this process.


class Execution:
    def __init__(
        self,
        host: Host,
        path: str,
        key: str,
        attempt: int,
        turn: int,
        records: Records | None,
        *,
        orchestrates: bool,
        origin: Origin = _STEP,
    ) -> None:
        self.journal = Journal(host, path, key, attempt, turn, records)
        self.journal.thread_key = origin.key or key
        self.frame: Frame = (WorkflowFrame if orchestrates else StepFrame)(self.journal, self._on_blocked, origin)
        self.state = State.RUNNING
        self.asks: list[Ask] = []  # What it waits for, once it has suspended.
        self._body: asyncio.Task[Any] | None = None  # A workflow function's, which can outlive `run`.
        self._stored: Records = {}
        self._stopped: asyncio.Future[None] | None = None

    async def run(self, code: Callable[[Any], Awaitable[T]], timeout: Timeout | None = None) -> T:
        """It raises `Suspended` if the step must wait. If the step is then parked, this can be called again."""
        shield = self.journal.shield
        try:
            if shield.orphans:
                await shield.finish_orphans()
            if shield.is_halted:
                raise Suspended
            result = await (self.frame.run if isinstance(self.frame, StepFrame) else self._run_body)(code, timeout)
            if shield.calls:
                await shield.outlast()
            return result
        except (Exception, Suspended, Restart):
            self.journal.send_deferred()
            await shield.outlast()
            await shield.finish_orphans()
            if self.state is State.SUSPENDING and self.journal.performing:
                await asyncio.wait(self.journal.performing, timeout=_UNWIND_SECONDS)
            raise
        finally:
            if self.state is not State.PARKED:
                self.close()

    async def _run_body(self, code: Callable[[Any], Awaitable[T]], timeout: Timeout | None) -> T:
        stopped = self._stopped = self.journal.loop.create_future()
        if self._body is None:
            self._body = self.journal.loop.create_task(self.frame.run(code, timeout))
            self._body.add_done_callback(self._body_ended)
        else:
            self.state = State.RUNNING
            self.journal.take_outcomes(self._stored)
            if self.frame.is_blocked:
                self._on_blocked(True)
        await stopped
        if self.state is State.PARKED:
            raise Suspended
        result: T = self._body.result()
        return result

    def _body_ended(self, body: "asyncio.Task[Any]") -> None:
        assert self._stopped is not None
        if not body.cancelled():
            body.exception()  # If it was parked or stopped, nobody will ask for that.
        if self.state is State.PARKED:
            self.close()
        settle(self._stopped, None, None)

    def _on_blocked(self, blocked: bool) -> None:
        if not blocked or self.state not in (State.RUNNING, State.HANDING_BACK):
            return
        if self.journal.shield.has_left_calls:  # It cannot suspend before those are over.
            self.journal.send_waits()
            self.journal.shield.on_over = lambda: self._on_blocked(self.frame.is_blocked)
            return
        self.asks = self.journal.take_waits()
        if self._stopped and self.frame.can_park:
            self.state = State.PARKED
            settle(self._stopped, None, None)
        else:
            self.state = State.SUSPENDING
            self.frame.unwind()

    def take_spent_ms(self) -> int:
        """Of its timeout, since it began or was last resumed."""
        return self.frame.stopwatch.take_spent_ms() if self.frame.stopwatch else 0

    def resume(self, host: Host, turn: int, stored: Records) -> None:
        """Prepare a parked one for its next `run`. `stored` has the run's records."""
        self.journal.host, self.journal.turn, self._stored = host, turn, stored

    def take_outcomes(self, stored: Records) -> None:
        """Give it the answers, signals and timers that the run now has."""
        if self.state in (State.RUNNING, State.HANDING_BACK):
            self.journal.take_outcomes(stored)

    @property
    def tasks(self) -> "set[asyncio.Task[Any]]":
        """Those that work for it, beside the one that awaits `run`."""
        return self.journal.performing | ({self._body} if self._body else set())

    @property
    def is_plain(self) -> bool:
        """Whether the step's own code is on a thread."""
        return isinstance(self.frame, StepFrame) and self.frame.is_plain

    @property
    def has_body_ended(self) -> bool:
        return isinstance(self.frame, WorkflowFrame) and self.frame.has_ended

    @property
    def has_calls_on_threads(self) -> bool:
        return any(call.is_on_thread for call in self.frame.calls)

    def hand_back(self) -> None:
        if self.state is State.RUNNING:
            self.state = State.HANDING_BACK
            self.frame.deny()

    def halt(self) -> None:
        """Cancel the step, but for its calls that have an undo. Once those are over, it ends as if it had to wait."""
        shield = self.journal.shield
        if not (shield.is_halted or shield.is_remote) and self.state in (State.RUNNING, State.HANDING_BACK):
            shield.is_halted, self.state = True, State.SUSPENDING
            self.frame.unwind()

    def close(self, *, for_good: bool = False) -> None:
        if for_good or self.state is not State.CANCELLED:
            self.state = State.CANCELLED if for_good else State.ENDED
        self.journal.is_closed = True
        self.journal.shield.cut_off()
        self.frame.close()
        if self._body:
            self._body.cancel()
