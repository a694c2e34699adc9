"""The frame of a workflow function. Its body only orchestrates, on a loop of its own, so all is known exactly."""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Self, TypeVar

from waypost.calls.body_loop import BodyLoop
from waypost.calls.call import Call, Suspended
from waypost.calls.frame import Frame, Origin, Stage, current_frame
from waypost.calls.journal import Journal
from waypost.calls.user_code import exits_carried
from waypost.calls.waits import Timer
from waypost.errors import ValidationError, WaypostError
from waypost.history.codecs import Signature
from waypost.history.paths import record_label
from waypost.history.records import Record
from waypost.history.values import JsonObject
from waypost.threads import settle

T = TypeVar("T")

_UNWIND_ROUNDS = 10  # Code may catch its cancellation and wait again, but not for ever.


class Restart(BaseException):
    """Ends a body that has called `continue_as_new`, with the arguments of that call."""

    def __init__(self, arguments: JsonObject) -> None:
        super().__init__()
        self.arguments = arguments


class WorkflowFrame(Frame):
    has_effects = False
    loop: BodyLoop
    signature: Signature | None = None  # Of a step's own function, which alone can start over.

    def __init__(self, journal: Journal, on_blocked: Callable[[bool], None], origin: Origin) -> None:
        super().__init__(journal, on_blocked, origin)
        self.loop = BodyLoop(self, self.key)  # type: ignore[abstract]  # It leaves out all I/O.
        self._body: asyncio.Task[Any] | None = None
        self._result: asyncio.Future[Any] = journal.loop.create_future()

    async def _run_code(self, code: Callable[[Self], Awaitable[T]]) -> T:
        async def body() -> T:
            current_frame.set(self)
            with exits_carried():
                return await code(self)

        self._body = self.loop.create_task(body(), context=contextvars.copy_context())
        self.stir()
        try:
            result: T = await self._result
        except RuntimeError as error:
            if "a different loop" in str(error) or "a different event loop" in str(error):
                raise self._misuse("awaits something that belongs outside it", "the line in the traceback") from error
            raise
        return result

    async def continue_as_new(self, arguments: JsonObject) -> NoReturn:
        """The body ends here, whichever of its tasks calls this, and no `except` of it can hold that up."""
        self.check_open()
        settle(self._result, None, Restart(arguments))
        await self.loop.create_future()
        raise AssertionError

    @property
    def has_ended(self) -> bool:
        return self._result.done()

    def _is_idle(self) -> bool:
        assert self._body is not None
        if self._result.done():
            return False
        try:
            self.loop.run_until_idle()
        except Exception as error:  # From a callback. A task keeps its own.
            settle(self._result, None, error)
            return False
        if self.journal.misuse:
            settle(self._result, None, self.journal.misuse)
        elif self._body.cancelled():
            settle(self._result, None, RuntimeError("The function let a CancelledError out, as from a cancelled task."))
        elif self._body.done():
            error_or_none = self._body.exception()
            settle(self._result, None if error_or_none else self._body.result(), error_or_none)
        return not self._result.done()

    def _is_stuck(self) -> bool:
        if self.sequencer.calls:
            return True
        settle(self._result, None, self._misuse("waits for something that is no call", self.loop.where_it_waits()))
        return False

    def _newest_serial(self) -> float:
        return self.loop.started

    def has_caught_up(self, stalled: list[Call], awaited: list[Record]) -> bool:
        return True

    def has_surely_changed(self, new: list[Call], passed_over: list[Record]) -> bool:
        return True

    def has_outwaited(self, withheld: Call) -> bool:
        return True

    @property
    def can_park(self) -> bool:
        return not self.sequencer.asks_about_change and all(call.can_park for call in self.calls)

    # What its loop needs

    def start_timer(self, seconds: float, expire: Callable[[], None]) -> Callable[[], None]:
        if seconds == math.inf:
            return lambda: None
        timer = Timer("asyncio", max(0, math.ceil(seconds * 1000)), expire)
        self.begin(timer)
        return lambda: self.abandon(timer)

    def refuse(self, what: str, where: str) -> NoReturn:
        raise self._misuse(what, where)

    def _misuse(self, what: str, where: str) -> ValidationError:
        name = record_label(self.name) if self.name else self.journal.path
        return self.journal.refuse(
            f"Workflow function {name!r} {what}, at {where}. Its body is replayed, so it may await only Waypost's "
            "calls, and asyncio's combinators and locks. Put the work in a @task, and wait with ctx.sleep."
        )

    def report(self, problem: dict[str, Any]) -> None:
        """A failed call is on record whether or not the code looked at it. Anything else is asyncio's to log."""
        error = problem.get("exception")
        if isinstance(error, Exception) and not isinstance(error, WaypostError) and self.stage is Stage.OPEN:
            self.journal.loop.call_exception_handler(problem)

    # Being stopped

    def _denial(self) -> BaseException:
        return Suspended()  # No `except Exception` may keep the body going.

    def _interrupt(self, calls: list[Call], error: BaseException) -> None:
        settle(self._result, None, error)
        self._result.add_done_callback(lambda result: result.cancelled() or result.exception())

    def _shut(self, calls: list[Call]) -> None:
        super()._shut(calls)
        if self.loop.tasks and not self.journal.loop.is_closed():
            self.journal.loop.call_soon(self._unwind_tasks)

    def _unwind_tasks(self) -> None:
        """Their `finally` blocks run now, and not whenever they happen to be collected."""
        for _ in range(_UNWIND_ROUNDS):
            for task in list(self.loop.tasks):
                task.cancel()
            self.loop.run_until_idle()
