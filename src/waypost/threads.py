"""Waypost's threads. All are daemons, so that a stuck step or an unclosed store never holds up an exit."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 10


def settle(future: "asyncio.Future[Any]", result: object, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    elif isinstance(error, StopIteration):  # A future refuses to carry it.
        wrapped = RuntimeError("The function raised StopIteration.")
        wrapped.__cause__ = error
        future.set_exception(wrapped)
    else:
        future.set_exception(error)


def call_soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: object) -> None:
    """From any thread. If the loop has closed, nobody is waiting any more."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *args)


class _Pool:
    """Has as many threads as there is work, so that the only limits on parallel steps are the user's own."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], Callable[[], None]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, work: Callable[[], Callable[[], None]]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="waypost-step", daemon=True).start()
        self._work.put(work)

    def _serve(self) -> None:
        while True:
            try:
                deliver = self._work.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
            else:
                self._idle.release()  # Before the result is out, so that the next step finds this thread.
                deliver()
                del deliver


@functools.cache
def _pool(pid: int) -> _Pool:
    """By process id, since a forked child has none of its parent's threads."""
    return _Pool()


def in_thread(function: Callable[..., T], *args: object) -> "asyncio.Future[T]":
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()
    context = contextvars.copy_context()

    def work() -> Callable[[], None]:
        try:
            return functools.partial(call_soon, loop, settle, future, context.run(function, *args), None)
        except BaseException as error:
            return functools.partial(call_soon, loop, settle, future, None, error)

    _pool(os.getpid()).submit(work)
    return future


_starting: dict[int, threading.Lock] = {}  # By process id, since a fork copies a lock that is held.


@functools.cache
def _background(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="waypost-background", daemon=True).start()
    return loop


def background_loop() -> asyncio.AbstractEventLoop:
    """An event loop that no step can block."""
    pid = os.getpid()
    with _starting.setdefault(pid, threading.Lock()):
        return _background(pid)


def in_background(coroutine: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
    return asyncio.run_coroutine_threadsafe(coroutine, background_loop())
