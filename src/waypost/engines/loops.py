"""A worker's two event loops: the user's runs the steps, and one that no step can block talks to the engine."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from waypost.threads import call_soon

T = TypeVar("T")


async def run_on(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    """Like awaiting a task, on another thread's loop: a cancellation passes to it, and this ends when it has."""
    here, ended = asyncio.get_running_loop(), asyncio.Event()
    task: asyncio.Task[T]

    def start() -> None:
        nonlocal task
        task = loop.create_task(coroutine)
        task.add_done_callback(lambda _: call_soon(here, ended.set))

    loop.call_soon_threadsafe(start)
    while not ended.is_set():
        try:
            await ended.wait()
        except asyncio.CancelledError:
            loop.call_soon_threadsafe(lambda: task.cancel())
    return task.result()


async def run_on_a_new_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Use a loop of its own: an engine's SDK may block a loop or replace its thread pool."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()

    threading.Thread(target=run, name="waypost-engine", daemon=True).start()
    try:
        return await run_on(loop, coroutine)
    finally:
        call_soon(loop, loop.stop)
