"""A timeout that can stand still."""

import asyncio
from collections.abc import Callable


class Stopwatch:
    def __init__(self, loop: asyncio.AbstractEventLoop, limit_ms: int, expire: Callable[[], None]) -> None:
        self._loop, self._expire = loop, expire
        self._limit_seconds = self._left_seconds = limit_ms / 1000
        self._timer: asyncio.TimerHandle | None = None
        self.start()

    def start(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(self._left_seconds, self._expire)

    def stop(self) -> None:
        if self._timer is not None:
            self._left_seconds = self._timer.when() - self._loop.time()
            self._timer.cancel()
            self._timer = None

    def take_spent_ms(self) -> int:
        """Since this was last called. It must be stopped."""
        spent, self._limit_seconds = self._limit_seconds - self._left_seconds, self._left_seconds
        return int(spent * 1000)
