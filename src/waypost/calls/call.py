"""One call or wait, from the moment that the code awaits it until the code has its outcome."""

import asyncio
import enum
from typing import Any, Protocol

from waypost.calls.journal import Journal
from waypost.calls.strands import Strand
from waypost.history.records import Effect, Record, Start


class Suspended(BaseException):
    """Unwinds a step that must wait, for an answer or for its run's next owner. Catching it changes nothing."""


class Progress(enum.Enum):
    REPLAYING = enum.auto()  # Its outcome is on record, and waits for its turn.
    WITHHELD = enum.auto()  # An earlier pass gave up on it, and this one is expected to.
    HELD = enum.auto()  # It may not start until the replay shows that the code has not changed.
    RUNNING = enum.auto()
    WAITING = enum.auto()  # For a person, a signal or a time, itself or through all the calls inside it.
    SAVING = enum.auto()  # Its outcome is on its way to disk.
    ARRIVED = enum.auto()  # Its outcome waits for the code to go idle.
    OVER = enum.auto()


class Caller(Protocol):
    """The sequencer of the function that a call is made in, as the call needs it."""

    journal: Journal
    depth: int
    is_heard: bool

    def move(self, call: "Call", progress: Progress) -> None: ...

    def line_up(self, call: "Call", in_line: bool) -> None:
        """A running call does nothing but wait at limits, or no longer."""

    def arrive(self, call: "Call", record: Record) -> None:
        """A wait has ended, and the run has its record."""

    def finish(self, call: "Call", effect: Effect, *, defer: bool = False) -> None:
        """A call has ended, and this is to be saved."""

    def abort(self, call: "Call", error: BaseException) -> None: ...

    def leave(self, call: "Call", *, questions: bool) -> None: ...


class Call:
    """What a kind of call does is in the methods that it overrides. Its frame sets the second group of attributes."""

    lasting = False  # It acts on the world, and no retry makes it again.
    in_background = False  # The code does not await it, so it alone cannot keep the code waiting.
    outlives_interest = False  # It is left to finish when the code gives up on it.
    preview = ""

    caller: Caller
    future: "asyncio.Future[Any]"
    name = base = ""  # Of its record, with and without the number.
    record: Record | None = None  # None while it is new.
    error: BaseException | None = None  # As it was raised, if that was in this pass.
    progress = Progress.OVER
    strand: Strand | None = None  # That awaits it.
    aside = False  # It was made by another task than the function's own.
    anew = False  # A question, asked in place of one with another payload.
    by_library = False  # An agent library makes it, from tasks of its own, and says who started those.
    among_others = False  # The library may have earlier calls on their way.
    holds_code = False  # The function's own task does nothing but await it.
    from_outside = False  # A thread or another event loop awaits it.
    abandoned = False
    began_at = 0.0
    follows: tuple[str, ...] = ()

    def __init__(self, kind: str, label: str, digest: str = "") -> None:
        self.kind = kind
        self.label = label
        self.digest = digest

    @property
    def journal(self) -> Journal:
        return self.caller.journal

    def describe_start(self) -> Start:
        anew = self.anew or bool(self.record and self.record.start and self.record.start.anew)
        return Start(self.preview, self.follows if self.lasting else (), self.aside, anew)

    def start(self) -> None:
        raise NotImplementedError

    def result(self, record: Record) -> Any:
        """What the code gets. It raises an error that the code is to get."""
        raise NotImplementedError

    def give_up(self, *, questions: bool) -> bool:
        """Nobody wants it any more. Stop it and withdraw its waits, or return False if it is left to finish."""
        raise NotImplementedError

    def must_finish(self, *, failing: bool) -> bool:
        """Whether a function that has ended waits for it."""
        return False

    @property
    def is_on_thread(self) -> bool:
        return False

    @property
    def can_park(self) -> bool:
        """Whether it can wait for days in memory. A thread or an open connection of the user's cannot."""
        return True

    def deny(self) -> None:
        """The step is being handed back, so no call may begin inside it."""

    def unwind(self) -> None:
        """The step suspends. Nothing is recorded, and nothing withdrawn."""

    def close(self) -> None:
        """The step's attempt is over."""
