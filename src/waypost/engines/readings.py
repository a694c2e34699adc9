"""One request for many who poll."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Readings(Generic[K, V]):
    """Whoever needs a fresh reading fetches one for all the keys that are being followed."""

    def __init__(self, fetch: Callable[[list[K]], Awaitable[Mapping[K, V]]]) -> None:
        self._fetch = fetch
        self._followed: list[K] = []
        self._latest: dict[K, V | None] = {}
        self._asked_at = 0.0
        self._fetching = asyncio.Lock()

    @contextlib.contextmanager
    def following(self, key: K) -> Iterator[None]:
        self._followed.append(key)
        try:
            yield
        finally:
            self._followed.remove(key)
            self._latest.pop(key, None)

    async def read(self, key: K, since: float) -> V | None:
        """As it was at some time after `since`, on the monotonic clock. None if there is no such thing."""
        async with self._fetching:
            if self._asked_at < since or key not in self._latest:
                asked_at, keys = time.monotonic(), list(dict.fromkeys(self._followed))
                found = await self._fetch(keys)
                self._asked_at, self._latest = asked_at, {each: found.get(each) for each in keys}
            return self._latest[key]
