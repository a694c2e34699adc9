"""Waiting for async code from synchronous code.

An async client, such as a model's, ties its connections to the event loop that first uses it. So all synchronous
callers of a process share one loop, which stays open between their calls.

A caller that finds the loop idle turns it on its own thread. A script's async steps thus run on its main thread, as
under `asyncio.run`, and can use what belongs to that thread, such as an SQLite connection. Other callers hand their
work to the loop and wait. A spare thread turns the loop when work is left and no caller can: in a notebook, whose
thread has a running loop already, or when the caller that turned it has its result and leaves.
"""

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import threading
from collections.abc import AsyncIterable, Awaitable, Iterator
from typing import Any, Generic, TypeVar

from waypost.errors import ValidationError

T = TypeVar("T")

_EXIT_SECONDS = 5  # For unfinished work to unwind when the program ends.

_forbidden = contextvars.ContextVar("waypost_blocking_forbidden", default=False)


class BlockingForbiddenError(ValidationError):
    """`run_sync` was called where it must not wait."""


def run_sync(call: Awaitable[T]) -> T:
    """Wait for any async call, such as `client.inbox()`, from any thread. Ctrl-C cancels it."""
    if not inspect.isawaitable(call):
        advice = "use iter_sync" if isinstance(call, AsyncIterable) else "write run_sync(client.inbox()), for example"
        raise ValidationError(f"run_sync takes an async call; got {type(call).__name__}: {advice}.")
    shared = _shared_loop()
    if _forbidden.get() or running_loop() is shared.loop:
        if inspect.iscoroutine(call):
            call.close()
        raise BlockingForbiddenError("run_sync cannot wait here, as it would stop the event loop. Use await instead.")
    work = _Work(shared, call)
    try:
        shared.wait_for(work.outcome)
    except BaseException:
        work.cancel()
        try:
            shared.wait_for(work.outcome)  # So that a run is handed back before the program ends.
        finally:
            work.cancel()  # For whoever presses Ctrl-C again.
        raise
    return work.outcome.result()


def iter_sync(stream: AsyncIterable[T]) -> Iterator[T]:
    """Iterate any async stream, such as `workflow.stream()` or `client.follow(run_id)`, with a plain `for`."""
    if not isinstance(stream, AsyncIterable):
        raise ValidationError(f"iter_sync takes a stream, such as client.follow(run_id); got {type(stream).__name__}.")
    iterator = aiter(stream)

    def items() -> Iterator[T]:
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield run_sync(anext(iterator))

    return items()


def keep_running(task: "asyncio.Task[Any]") -> None:
    """Call it in async code for a task that outlives the call. The shared loop would otherwise stand still."""
    if (shared := _shared_loops.get(os.getpid())) and task.get_loop() is shared.loop:
        shared.add(task)


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    token = _forbidden.set(True)
    try:
        yield
    finally:
        _forbidden.reset(token)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


_AnyFuture = asyncio.Future[Any] | concurrent.futures.Future[Any]


class _SharedLoop:
    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop = contextvars.Context().run(self._runner.get_loop)  # It must not keep its first caller's variables.
        self._lock = threading.Lock()
        self._unfinished: set[_AnyFuture] = set()
        self._turned_by: threading.Thread | None = None

    def add(self, future: _AnyFuture) -> None:
        """Keep the loop turning until the future is done."""
        with self._lock:
            self._unfinished.add(future)
        future.add_done_callback(self._finished)

    def _finished(self, future: _AnyFuture) -> None:
        with self._lock:
            self._unfinished.discard(future)

    def wait_for(self, outcome: "concurrent.futures.Future[Any]") -> None:
        me = threading.current_thread()
        try:
            with self._lock:
                if self._turned_by is None and running_loop() is None:
                    self._turned_by = me
            if self._turned_by is me:
                self._runner.run(_until_done(outcome))  # The runner keeps a first Ctrl-C from landing inside a task.
        finally:
            self._pass_on()
        outcome.exception()

    def _pass_on(self) -> None:
        """Leave the loop to a spare thread if it has work and nobody else is turning it."""
        with self._lock:
            if self._turned_by in (None, threading.current_thread()):
                self._turned_by = None
                if self._unfinished:
                    spare = threading.Thread(target=self._stand_in, name="waypost-sync", daemon=True)
                    spare.start()
                    self._turned_by = spare

    def _stand_in(self) -> None:
        while True:
            with self._lock:
                if not self._unfinished:
                    self._turned_by = None
                    return
                future = next(iter(self._unfinished))
            # A task that exits stops the loop, but whoever awaits that task is told too. `close` cancels this wait.
            with contextlib.suppress(SystemExit, KeyboardInterrupt, asyncio.CancelledError):
                self.loop.run_until_complete(_until_done(future))

    def close(self) -> None:
        """As `asyncio.run` would at its end, cancel what is left, so that runs are handed back."""
        if spare := self._turned_by:
            # Listed here: from Python 3.14 on, the loop's own thread sees only the tasks that were made on it.
            self.loop.call_soon_threadsafe(self._cancel_tasks, *asyncio.all_tasks(self.loop))
            spare.join(_EXIT_SECONDS)
        if self._turned_by is None:
            if tasks := self._cancel_tasks():
                self.loop.run_until_complete(asyncio.wait(tasks, timeout=_EXIT_SECONDS))
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())
            self.loop.close()

    def _cancel_tasks(self, *known: "asyncio.Task[Any]") -> "set[asyncio.Task[Any]]":
        return {task for task in asyncio.all_tasks(self.loop).union(known) if task.cancel()}

    def disown(self) -> None:
        """In a forked child. A client that the parent has used then fails at once, where it would wait for ever.

        `loop.close()` would do that too, but it takes the sockets out of a selector that the parent still uses.
        """
        if self._turned_by is not threading.current_thread() and isinstance(self.loop, asyncio.BaseEventLoop):
            vars(self.loop)["_closed"] = True


async def _until_done(future: _AnyFuture) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
    await done.wait()


class _Work(Generic[T]):
    """One call, as a task on the shared loop with its caller's context variables."""

    def __init__(self, shared: _SharedLoop, call: Awaitable[T]) -> None:
        self.outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._loop = shared.loop
        shared.add(self.outcome)
        self._loop.call_soon_threadsafe(self._begin, call)

    def _begin(self, call: Awaitable[T]) -> None:
        self._task = self._loop.create_task(self._carry_out(call))

    async def _carry_out(self, call: Awaitable[T]) -> None:
        try:
            self.outcome.set_result(await call)
        except BaseException as error:  # Even SystemExit is for the caller alone, and must not stop the loop.
            self.outcome.set_exception(error)

    def cancel(self) -> None:
        # One turn later, since a task that is cancelled before it has begun would never set the outcome.
        self._loop.call_soon_threadsafe(self._loop.call_soon, lambda: self._task.cancel())


_shared_loops: dict[int, _SharedLoop] = {}  # By process id. A forked child keeps its parent's, but never turns it.


def _shared_loop() -> _SharedLoop:
    if (pid := os.getpid()) not in _shared_loops:
        made = _SharedLoop()
        if _shared_loops.setdefault(pid, made) is not made:
            made.loop.close()
    return _shared_loops[pid]


@atexit.register
def _close() -> None:
    if shared := _shared_loops.get(os.getpid()):
        shared.close()
        del _shared_loops[os.getpid()]


def _disown() -> None:
    for shared in _shared_loops.values():
        shared.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
