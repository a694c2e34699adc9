"""A cache that is bounded by its entries' sizes."""

from typing import Generic, TypeVar

T = TypeVar("T")

SMALLEST_BYTES = 4 * 1024  # Less is as quickly read again.
_ROOM_BYTES = 32 * 1024 * 1024
_MOST_ENTRIES = 1000


class Shelf(Generic[T]):
    """What was put longest ago goes first, and the latest stays whatever its size.

    Threads may share it. It takes no lock, which a fork could leave held: a race costs only a miss.
    """

    def __init__(self) -> None:
        self._entries: dict[str, tuple[T, int]] = {}

    def get(self, key: str) -> T | None:
        entry = self._entries.get(key)
        return entry[0] if entry else None

    def take(self, key: str) -> T | None:
        """Nobody else can take it until it is put back."""
        entry = self._entries.pop(key, None)
        return entry[0] if entry else None

    def put(self, key: str, value: T, size: int) -> None:
        self._entries.pop(key, None)
        if size < SMALLEST_BYTES:
            return
        older = self._entries.copy()
        self._entries[key] = value, size
        excess = size + sum(each for _, each in older.values()) - _ROOM_BYTES
        for count, (oldest, (_, freed)) in enumerate(older.items()):
            if excess <= 0 and len(older) - count < _MOST_ENTRIES:
                break
            self._entries.pop(oldest, None)
            excess -= freed
