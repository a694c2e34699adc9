"""Calling user code, which may be plain or async."""

import asyncio
import collections
import contextlib
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from waypost.errors import ValidationError
from waypost.threads import in_thread

# A thread cannot be stopped. These count, by step key, the ones that are still at work in this process.
_threads: collections.Counter[str] = collections.Counter()
_counting = threading.Lock()


class PassThrough(BaseException):
    """Carries an error that is the driver's to raise, and no failure of the step's."""

    @classmethod
    def of(cls, error: BaseException) -> "PassThrough":
        carrier = cls()
        carrier.__cause__ = error
        return carrier


@contextlib.contextmanager
def exits_carried() -> Iterator[None]:
    """For user code in a task of its own: a task that ends in `SystemExit` stops the whole event loop."""
    try:
        yield
    except SystemExit as error:
        raise PassThrough from error


def is_async(function: object) -> bool:
    if type(function) is types.FunctionType and function.__code__.co_flags & inspect.CO_COROUTINE:
        return True  # As below, in a tenth of the time.
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def call(function: Callable[..., Any], *args: object, key: str = "") -> Any:
    """A plain function gets a thread, so that it holds up nothing else."""
    if is_async(function):
        return await function(*args)
    result = await on_thread(function, *args, key=key)
    return await result if inspect.isawaitable(result) else result


def on_thread(function: Callable[..., Any], *args: object, key: str) -> "asyncio.Future[Any]":
    def counted() -> Any:
        try:
            return function(*args)
        except SystemExit as error:  # No signal handler runs on this thread, so it is the function's own doing.
            raise RuntimeError(f"The function called sys.exit({error.code!r}).") from error
        finally:
            _count(key, -1)

    _count(key, 1)
    try:
        return in_thread(counted)
    except RuntimeError:  # The system has no more threads.
        _count(key, -1)
        raise


def _count(key: str, change: int) -> None:
    with _counting:
        _threads[key] += change
        if not _threads[key]:
            del _threads[key]


def has_threads(key: str) -> bool:
    return key in _threads


async def outlast_threads(key: str) -> None:
    while key in _threads:
        await asyncio.sleep(0.005)


def check_callable(function: object, what: str) -> None:
    if function is not None and not callable(function):
        raise ValidationError(f"{what} must be a function; got {function!r}. Pass it without calling it.")
