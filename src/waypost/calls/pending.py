"""Getting a call from the user's code to its frame, whether that code is async, plain, or on a loop of its own."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeAlias, TypeVar

from waypost.calls.call import Call
from waypost.calls.frame import Frame
from waypost.calls.strands import Strand
from waypost.errors import ValidationError

T = TypeVar("T")
Make: TypeAlias = Callable[[Frame, Call], Awaitable[Any]]


class CallSite:
    """Where the code made a call. One call of the user's may take several, as when a question is asked anew."""

    __slots__ = ("_aside", "_make", "_thread", "frame")

    def __init__(self, frame: Frame, make: Make) -> None:
        self.frame, self._make = frame, make
        strand = frame.strand.current()
        self._aside = strand is not frame.strand
        self._thread: Strand | None = None if asyncio._get_running_loop() else strand

    def dispatch(self, what: str, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Async code gets something to await, and a plain function waits for the result."""
        if self._thread is None:
            return UnawaitedCall(self.frame, what, coroutine)
        return submit(self.frame, coroutine).result()

    async def make(self, call: Call) -> Any:
        frame = self.frame
        call.aside = call.aside if call.by_library else self._aside
        if self._thread is None and asyncio.get_running_loop() is frame.loop:
            return await self._make(frame, call)
        call.strand, call.from_outside = self._thread or frame.strand.current(), True
        if self._thread:
            return await self._make(frame, call)
        return await asyncio.wrap_future(submit(frame, self._make_at_home(call)))

    async def _make_at_home(self, call: Call) -> Any:
        return await self._make(self.frame, call)


def submit(frame: Frame, coroutine: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
    try:
        if frame.journal.is_closed:  # Its loop may be gone.
            frame.check_open()
        if frame.loop is not frame.journal.loop:
            raise frame.journal.refuse("A workflow function cannot make calls from a thread. Put the work in a @task.")
    except BaseException:
        coroutine.close()
        raise
    return asyncio.run_coroutine_threadsafe(coroutine, frame.loop)


class _NoValueYet(ValidationError, AttributeError):
    pass


class UnawaitedCall(Coroutine[Any, Any, Any]):
    """A bare coroutine is true, and only warns when it is dropped: a forgotten `await` would pass for an approval."""

    __slots__ = ("_coroutine", "_frame", "_what")

    def __init__(self, frame: Frame, what: str, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._frame, self._what, self._coroutine = frame, what, coroutine
        frame.unawaited[id(self)] = what, frame.upsets

    def __await__(self) -> Generator[Any, Any, Any]:
        self._frame.unawaited.pop(id(self), None)
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        self._frame.unawaited.pop(id(self), None)
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        self._frame.unawaited.pop(id(self), None)
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._frame.unawaited.pop(id(self), None)
        self._coroutine.close()

    def __repr__(self) -> str:
        return f"<call {self._what}>"

    def refusal(self) -> ValidationError:
        return _NoValueYet(f"{self._what} has no value until it is awaited. Put await before it.")

    def __bool__(self) -> bool:
        self.close()
        raise self.refusal()

    def __getattr__(self, name: str) -> Any:
        raise self.refusal()

    def __getitem__(self, key: object) -> Any:
        raise self.refusal()

    def __del__(self) -> None:
        if made := self._frame.unawaited.get(id(self)):
            if made[1] == self._frame.upsets:
                self._frame.journal.forgotten = self._what
            self.close()


def check_awaited(*values: object) -> None:
    for value in values:
        if type(value) is UnawaitedCall:
            value.close()
            raise value.refusal()
