"""One pass through one function: a step's, or that of a call inside it.

    the code awaits a call -> `make` gives it to the sequencer, which replays, starts or holds it
    the code goes idle     -> `_serve` hands it the next outcome
    nothing can move       -> `on_blocked` tells whoever called the function, and in the end the step suspends

What "idle" means is left to the subclasses: a `WorkflowFrame` knows exactly, and a `StepFrame` must estimate.
"""

import abc
import asyncio
import contextlib
import contextvars
import enum
import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

from waypost.calls.call import Call, Progress, Suspended
from waypost.calls.callers import Clashes
from waypost.calls.dead_ends import trace_to
from waypost.calls.journal import Journal
from waypost.calls.sequencer import Sequencer
from waypost.calls.stopwatch import Stopwatch
from waypost.calls.strands import Setbacks, Strand
from waypost.calls.user_code import PassThrough
from waypost.errors import WorkflowConflictError
from waypost.history.calls import WAIT_KINDS, is_setback
from waypost.history.paths import numbered, record_base
from waypost.history.records import Effect, Mark, Record, Start
from waypost.threads import settle

T = TypeVar("T")

current_frame: "contextvars.ContextVar[Frame | None]" = contextvars.ContextVar("waypost_frame", default=None)


class DeadlineMessage(str):
    """What `ctx.timeout` cancels its task with."""


class Stage(enum.Enum):
    OPEN = enum.auto()
    DENYING = enum.auto()  # The step suspends or is handed back, so a call raises `Suspended`.
    ENDING = enum.auto()  # The code has ended, and some of its calls are waited for.
    CLOSED = enum.auto()


class Origin(NamedTuple):
    """The call that a frame runs the function of. The default is the step itself."""

    name: str = ""
    key: str = ""
    depth: int = 0
    follows: tuple[str, ...] = ()  # The setbacks outside it that any lasting call inside it follows.


class Timeout(NamedTuple):
    ms: int
    message: str


class Frame(abc.ABC):
    has_effects: bool
    loop: asyncio.AbstractEventLoop  # The one that its code runs on.

    def __init__(self, journal: Journal, on_blocked: Callable[[bool], None], origin: Origin) -> None:
        self.journal = journal
        self.name, self.key, self.depth = origin.name, origin.key or journal.key, origin.depth
        self.stage = Stage.OPEN
        self.is_given_up = False
        self.strand = Strand()
        self.stopwatch: Stopwatch | None = None
        # The calls that the code has made and has yet to await, each with the count of `upsets` at the time. A failure
        # or a cancellation in between may be why it never does.
        self.unawaited: dict[int, tuple[str, int]] = {}
        self.upsets = 0
        self.on_in_line: Callable[[bool], None] = _ignore
        self._waits_in_line = 0
        self._on_blocked = on_blocked
        self._follows = origin.follows
        self._sequencer: Sequencer | None = None  # Most functions make no call.
        self._interruption: BaseException | None = None  # What cut the code short. It has no result worth keeping.
        self._blocked = self._scheduled = False

    @property
    def sequencer(self) -> Sequencer:
        if self._sequencer is None:
            self._sequencer = Sequencer(self.journal, self)
            self._setbacks = Setbacks(self._follows, self.journal.followed)
            self._refusals: list[str] = []  # Those that the code has been given.
            self._ending: asyncio.Future[None] | None = None
        return self._sequencer

    @functools.cached_property
    def clashes(self) -> Clashes:
        return Clashes(self.journal, self.strand)

    @property
    def is_blocked(self) -> bool:
        return self._blocked

    @property
    def calls(self) -> list[Call]:
        return list(self._sequencer.calls.values()) if self._sequencer else []

    # What the subclasses decide

    @abc.abstractmethod
    async def _run_code(self, code: Callable[[Self], Awaitable[T]]) -> T: ...

    @abc.abstractmethod
    def _newest_serial(self) -> float:
        """See `strands`."""

    @abc.abstractmethod
    def _is_idle(self) -> bool:
        """If it is not, the frame stirs itself again later."""

    @abc.abstractmethod
    def _is_stuck(self) -> bool:
        """No call is at work. Tell whether the code can do nothing until a wait ends."""

    @abc.abstractmethod
    def _interrupt(self, calls: list[Call], error: BaseException) -> None:
        """These calls will have no outcome. Get the code to unwind."""

    @abc.abstractmethod
    def has_caught_up(self, stalled: list[Call], awaited: list[Record]) -> bool: ...

    @abc.abstractmethod
    def has_surely_changed(self, new: list[Call], passed_over: list[Record]) -> bool: ...

    @abc.abstractmethod
    def has_outwaited(self, withheld: Call) -> bool: ...

    @property
    @abc.abstractmethod
    def can_park(self) -> bool: ...

    # Running the code

    async def run(self, code: Callable[[Self], Awaitable[T]], timeout: Timeout | None = None) -> T:
        """The timeout stands still while the code only waits."""
        if timeout:
            task = asyncio.current_task()
            self.stopwatch = Stopwatch(self.journal.loop, timeout.ms, lambda: self._time_out(task, timeout))
        try:
            try:
                result = await self._run_code(code)
            except (KeyboardInterrupt, GeneratorExit, SystemExit, PassThrough):
                raise
            except BaseException as error:
                await self._conclude(error)
                raise
            await self._conclude(None)
            return result
        finally:
            self.close()

    def _time_out(self, task: "asyncio.Task[Any] | None", timeout: Timeout) -> None:
        assert task is not None
        self._interruption = TimeoutError(timeout.message)
        if self.stage is not Stage.ENDING:
            task.cancel()
        self.give_up(questions=False)

    async def _conclude(self, error: BaseException | None) -> None:
        """Whatever the code has made of an interruption or a misuse, that is how it ends."""
        journal = self.journal
        if self._interruption is None and self.stage is not Stage.CLOSED:
            if isinstance(error, asyncio.CancelledError):
                return
            if self._sequencer:
                await self._end_calls(error)
            if error is None and self._interruption is None:
                for what, upsets in self.unawaited.values():
                    journal.forgotten = journal.forgotten or (what if upsets == self.upsets else None)
                journal.check_use()
        if journal.misuse and not isinstance(self._interruption, TimeoutError):
            raise journal.misuse
        if self._interruption:
            if task := asyncio.current_task():
                task.uncancel()
            raise self._interruption from None

    async def _end_calls(self, error: BaseException | None) -> None:
        """A failing function's calls in flight are recorded first, so that its retry need not repeat them."""
        sequencer, failing = self.sequencer, isinstance(error, Exception)
        for call in self.calls:
            if call.future.cancelled():
                self.abandon(call)
        self.stage, sequencer.is_heard = Stage.ENDING, False
        for call in sorted(self.calls, key=lambda call: call.must_finish(failing=failing)):
            while call.must_finish(failing=failing) and self.stage is Stage.ENDING:
                self._ending = self.journal.loop.create_future()
                await self._ending
            if self.stage is not Stage.ENDING:
                return
            if call.progress is not Progress.OVER:
                if not failing:
                    sequencer.disown(call)
                sequencer.leave(call, questions=False)
            self._interrupt([call], self._denial())
        if failing:
            sequencer.confirm_if_sure()
        else:
            sequencer.confirm()
            sequencer.withdraw_passed_waits()
        if error is None or not self.journal.is_refusal(error):
            for name in self._refusals:
                self.journal.save(Mark(name, caught=True))
        self.journal.send_waits()

    # Taking calls

    def check_open(self) -> None:
        if self.stage is not Stage.OPEN:
            if self.stage is not Stage.ENDING:
                self._interruption = self._interruption or Suspended()
            raise self._denial()
        self.journal.check_use()

    def _denial(self) -> BaseException:
        if self.stage is Stage.DENYING:
            return Suspended()
        path = self.journal.path
        return WorkflowConflictError(f"This attempt of step {path!r} has ended, timed out or been cancelled.")

    async def make(self, call: Call) -> Any:
        self.begin(call)
        try:
            return await call.future
        except asyncio.CancelledError as error:
            if not self.has_effects or any(isinstance(each, DeadlineMessage) for each in error.args):
                call.outlives_interest = False
            self.abandon(call)
            raise

    def begin(self, call: Call) -> None:
        self.check_open()
        sequencer = self.sequencer
        call.future, call.strand = self.loop.create_future(), call.strand or self.strand.current()
        sequencer.begin(call)
        if call.lasting or (call.kind not in WAIT_KINDS and call.progress is not Progress.REPLAYING):
            call.follows = self._setbacks.followed_by(call.strand, (call.base, call.digest), lasting=call.lasting)
        sequencer.start_if_free(call)

    def abandon(self, call: Call, waited_ms: int | None = None) -> None:
        """The code has cancelled it. Being cancelled from outside is no decision of the code's, and leaves no trace."""
        if self.stage is Stage.OPEN and not (call.abandoned or self.journal.host.is_stopping):
            call.abandoned = True
            self.upsets += not call.in_background
            self.sequencer.abandon(call, waited_ms)
            if call.kind not in WAIT_KINDS:
                self._note_setback(call)

    def _note_setback(self, call: Call) -> None:
        assert call.strand is not None
        self._setbacks.add(call.name, (call.base, call.digest), call.strand, self._newest_serial())

    async def patched(self, label: str) -> bool:
        """It gives the code no turn of the loop where it need not, so that the old way replays as it ran."""
        self.check_open()
        name = numbered(record_base("patch", label, self.name or None), 1)
        if record := self.journal.records.get(name):
            return bool(record.value)
        taken = not self.sequencer.playback.is_behind
        effect = Effect(name, Record(value=taken, start=Start(), optional=True))
        if self.has_effects:
            await self.journal.saved(effect)
        else:
            self.journal.save(effect)
        return taken

    # Handing over outcomes

    def stir(self) -> None:
        if self._blocked and self.sequencer.at_work:
            self._set_blocked(False)
        if not self._scheduled:
            self._scheduled = True
            self.journal.loop.call_soon(self._serve_when_due)

    def _serve_when_due(self) -> None:
        self._scheduled = False
        if self.stage is Stage.ENDING and self._sequencer and self._ending:
            settle(self._ending, None, None)
        self._serve()

    def _serve(self) -> None:
        while self.stage in (Stage.OPEN, Stage.DENYING) and self._is_idle():
            if call := self.sequencer.next():
                self._hand_over(call)
            elif self.sequencer.at_work or not self._is_stuck():
                self.journal.send_waits()
                return
            else:
                self.sequencer.withdraw_passed_waits()
                self._set_blocked(True)
                return

    def _hand_over(self, call: Call) -> None:
        record = call.record
        assert record is not None
        if call.future.done():
            self.abandon(call)
            return
        if record.refusal and not record.caught:
            self._refusals.append(call.name)
        elif is_setback(call.name, record) and not record.abandoned:
            self._note_setback(call)
        try:
            if self.journal.misuse:
                raise self.journal.misuse
            call.future.set_result(call.result(record))
        except Exception as error:
            self.upsets += 1
            trace_to(error, self.journal, call.name)
            settle(call.future, None, error)

    def _set_blocked(self, blocked: bool) -> None:
        if blocked != self._blocked:
            self._blocked = blocked
            if self.stopwatch:
                (self.stopwatch.stop if blocked else self.stopwatch.start)()
            self._on_blocked(blocked)

    # Waiting at limits

    @contextlib.contextmanager
    def in_line(self) -> Iterator[None]:
        """The function itself waits at a limit meanwhile, in memory."""
        self._waits_in_line += 1
        self.check_line()
        try:
            yield
        finally:
            self._waits_in_line -= 1
            self.check_line()

    def check_line(self) -> None:
        """The timeout stands still only while no call is at work, or one that hangs in its place would never end."""
        in_line = self._waits_in_line > 0 or (self._sequencer is not None and self._sequencer.is_in_line)
        if self.stopwatch:
            self.stopwatch.hold(in_line)
        self.on_in_line(in_line)

    # Being stopped

    def abort(self, call: Call, error: BaseException) -> None:
        """A call was cut short by something that is no failure of its own, and that ends this function too."""
        if self.stage is not Stage.CLOSED:
            self._interruption = self._interruption or error
            self.stage = Stage.DENYING if self.stage is Stage.OPEN else self.stage
            self._interrupt([call], error)

    def deny(self) -> None:
        """The step is being handed back. Calls in flight go on, but no other begins."""
        if self.stage is Stage.OPEN:
            self.stage = Stage.DENYING
        for call in self.calls:
            call.deny()

    def unwind(self) -> None:
        """The step suspends. This records nothing and withdraws nothing, whatever the code does on its way out."""
        self._interruption = self._interruption or Suspended()
        calls, self.stage = self.calls, Stage.DENYING
        for call in calls:
            call.unwind()
            self.sequencer.move(call, Progress.OVER)
        self._interrupt(calls, self._interruption)

    def give_up(self, *, questions: bool) -> None:
        """Nobody wants its result any more, so its waits are withdrawn."""
        self.is_given_up = True
        calls, self.stage = self.calls, Stage.CLOSED
        for call in calls:
            self.sequencer.leave(call, questions=questions)
        if self._sequencer:
            self._sequencer.confirm_if_sure()
        self._shut(calls)

    def close(self) -> None:
        calls, self.stage = self.calls, Stage.CLOSED
        for call in calls:
            call.close()
        self._shut(calls)

    def _shut(self, calls: list[Call]) -> None:
        self.on_in_line(False)
        self._on_blocked = self.on_in_line = _ignore  # They refer back, which would keep the step's state in memory.
        if self.stopwatch:
            self.stopwatch.stop()
        if self._sequencer:
            self._sequencer.is_heard = False
            if self._ending:
                settle(self._ending, None, None)
        if calls:
            self._interruption = self._interruption or Suspended()
            self._interrupt(calls, self._denial())


def _ignore(_: bool) -> None:
    pass
