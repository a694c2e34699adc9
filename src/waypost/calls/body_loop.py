"""The event loop that a workflow function runs on.

It has no clock and no I/O, only a queue of callbacks. So it is idle exactly when that queue is empty, it does the same
thing every time that it is given the same outcomes, and a waiting function costs nothing but memory. asyncio's tasks,
combinators and locks work on it as they are. A timer, such as that of `asyncio.wait_for`, becomes a durable wait.
"""

import asyncio
import collections
import contextvars
import inspect
import os
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

from waypost.calls.strands import Strand

_MOST_CALLBACKS = 5_000_000  # Between two outcomes. Only code that spins gets there.
_LIBRARY_FOLDERS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(os.__file__) + os.sep)


class Owner(Protocol):
    strand: Strand

    def start_timer(self, seconds: float, expire: Callable[[], None]) -> Callable[[], None]:
        """Return what cancels it."""

    def refuse(self, what: str, where: str) -> NoReturn: ...

    def report(self, problem: dict[str, Any]) -> None: ...


class _Callback:
    __slots__ = ("args", "context", "function", "on_cancel", "time")

    def __init__(self, function: Callable[..., object], args: tuple[Any, ...], context: contextvars.Context | None):
        self.function: Callable[..., object] | None = function
        self.args = args
        self.context = contextvars.copy_context() if context is None else context
        self.on_cancel: Callable[[], None] | None = None
        self.time = 0.0

    def cancel(self) -> None:
        on_cancel, self.function, self.on_cancel = self.on_cancel, None, None
        if on_cancel:
            on_cancel()

    def cancelled(self) -> bool:
        return self.function is None

    def when(self) -> float:
        return self.time


class _Task(asyncio.Task[Any]):
    """`asyncio.wait` returns sets. With a hash that does not come of an address, they iterate alike on every pass."""

    fixed_hash = 0

    def __hash__(self) -> int:
        return self.fixed_hash


class BodyLoop(asyncio.AbstractEventLoop):
    def __init__(self, owner: Owner, seed: str) -> None:
        self.started = 0  # How many tasks it has had.
        self.tasks: dict[asyncio.Task[Any], None] = {}  # Those that are not done.
        self._owner = owner
        self._seed = zlib.crc32(seed.encode())
        self._ready: collections.deque[_Callback] = collections.deque()
        self._batch: tuple[types.FrameType | None, list[str]] = None, []

    def run_until_idle(self) -> None:
        """Call it from a callback of the real loop. One task cannot run inside another."""
        ready, outer = self._ready, asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            for _ in range(_MOST_CALLBACKS):
                if not ready:
                    return
                callback = ready.popleft()
                if callback.function is not None:
                    callback.context.run(callback.function, *callback.args)
            self._owner.refuse("spins without end", self.where_it_waits())
        finally:
            self._batch = None, []
            asyncio._set_running_loop(outer)

    def where_it_waits(self) -> str:
        """The line of the user's code at which its newest task is."""
        for task in reversed(self.tasks):
            if lines := [_line(frame) for frame in _awaiting(task.get_coro()) if _is_users(frame)]:
                return lines[-1]
        return "an unknown line"

    # What asyncio calls

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        self._ready.append(handle := _Callback(callback, args, context))
        return handle

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        if sys._getframe(1).f_code is asyncio.sleep.__code__:
            self._refuse("calls asyncio.sleep")
        handle = _Callback(callback, args, context)
        handle.time, handle.on_cancel = delay, self._owner.start_timer(delay, lambda: self._fire(handle))
        return handle

    call_at = call_later  # type: ignore[assignment]  # Its time is always 0.

    def _fire(self, handle: _Callback) -> None:
        handle.on_cancel = None
        self._ready.append(handle)

    def time(self) -> float:
        return 0.0

    def create_future(self) -> "asyncio.Future[Any]":
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, *, name: Any = None, context: Any = None, **_: Any) -> "asyncio.Task[Any]":
        context = contextvars.copy_context() if context is None else context
        self.started += 1
        task = _Task.__new__(_Task)
        task.fixed_hash = self._seed + self.started
        strand = self._owner.strand if self.started == 1 else Strand(self._owner.strand.current(), self.started)
        strand.take_up(task)
        strand.enter(context)
        task.__init__(coro, loop=self, name=name, context=context)  # type: ignore[misc]
        if caller := _as_completed_above(sys._getframe(1)):
            self._start_in_order(caller, coro)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def _start_in_order(self, caller: types.FrameType, coroutine: object) -> None:
        """`as_completed` starts coroutines in the order of their addresses. Have them start by their arguments."""
        if self._batch[0] is not caller:
            self._batch = caller, []
        keys, key = self._batch[1], _sort_key(coroutine)
        later = sum(each > key for each in keys)
        keys.append(key)
        self._ready.insert(len(self._ready) - 1 - later, self._ready.pop())

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def get_task_factory(self) -> None:
        return None

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        self._owner.report(context)

    def call_soon_threadsafe(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        """Another thread has no say here. Code that awaits one is told so when it is found idle."""
        return _Callback(callback, args, context)

    def _refuse(self, what: str) -> NoReturn:
        frame: types.FrameType | None = sys._getframe()
        while frame and not _is_users(frame):
            frame = frame.f_back
        self._owner.refuse(what, _line(frame) if frame else "an unknown line")


def _forbid(what: str, names: str) -> None:
    for name in names.split():
        setattr(BodyLoop, name, lambda self, *args, **kwargs: self._refuse(what))


_forbid("starts a thread", "run_in_executor")
_forbid("starts a process", "subprocess_exec subprocess_shell")
_forbid(
    "does I/O of its own",
    """add_reader add_writer connect_accepted_socket connect_read_pipe connect_write_pipe create_connection
    create_datagram_endpoint create_server create_unix_connection create_unix_server getaddrinfo getnameinfo sendfile
    sock_accept sock_connect sock_recv sock_recv_into sock_recvfrom sock_sendall sock_sendto start_tls""",
)


def _is_users(frame: types.FrameType) -> bool:
    path = frame.f_code.co_filename
    return not path.startswith(_LIBRARY_FOLDERS) and "site-packages" not in path


def _line(frame: types.FrameType) -> str:
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def _awaiting(coroutine: Any) -> Iterator[types.FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _as_completed_above(frame: types.FrameType | None) -> types.FrameType | None:
    while frame and frame.f_globals.get("__name__") == "asyncio.tasks":
        if frame.f_code.co_qualname in ("as_completed", "_AsCompletedIterator.__init__"):
            return frame
        frame = frame.f_back
    return None


def _sort_key(value: object) -> str:
    """Of a coroutine that has not begun. It leaves out whatever might show an address."""
    if inspect.iscoroutine(value):
        return f"{value.__qualname__}({', '.join(map(_sort_key, inspect.getcoroutinelocals(value).values()))})"
    text = repr(value)
    return "" if " at 0x" in text or isinstance(value, asyncio.Future | set | frozenset) else text
