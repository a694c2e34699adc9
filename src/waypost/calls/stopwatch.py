"""A timeout that can stand still."""

import asyncio
from collections.abc import Callable


class Stopwatch:
    def __init__(self, loop: asyncio.AbstractEventLoop, limit_ms: int, expire: Callable[[], None]) -> None:
        self._loop, self._expire = loop, expire
        self._limit_seconds = self._left_seconds = limit_ms / 1000
        self._timer: asyncio.TimerHandle | None = None
        self._is_started = self._is_held = False
        self.start()

    @property
    def is_running(self) -> bool:
        return self._timer is not None

    def start(self) -> None:
        self._is_started = True
        self._adjust()

    def stop(self) -> None:
        self._is_started = False
        self._adjust()

    def hold(self, held: bool) -> None:
        """While it is held it stands still, whoever starts it."""
        self._is_held = held
        self._adjust()

    def _adjust(self) -> None:
        if self._is_started and not self._is_held:
            self._timer = self._timer or self._loop.call_later(self._left_seconds, self._expire)
        elif self._timer is not None:
            self._left_seconds = self._timer.when() - self._loop.time()
            self._timer.cancel()
            self._timer = None

    def take_spent_ms(self) -> int:
        """Since this was last called. It must be stopped."""
        spent, self._limit_seconds = self._limit_seconds - self._left_seconds, self._left_seconds
        return int(spent * 1000)
