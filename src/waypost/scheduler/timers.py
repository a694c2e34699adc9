"""When each waiting place is next due."""

import heapq
import itertools

from waypost.scheduler.tree import Place


class Timers:
    def __init__(self) -> None:
        self._due: dict[Place, int] = {}
        self._heap: list[tuple[int, int, Place]] = []  # Entries that `_due` does not confirm are dead.
        self._order = itertools.count()

    def set(self, place: Place, due_at_ms: int) -> None:
        if due_at_ms < self._due.get(place, due_at_ms + 1):
            self._due[place] = due_at_ms
            heapq.heappush(self._heap, (due_at_ms, next(self._order), place))

    def clear(self, place: Place) -> None:
        self._due.pop(place, None)

    def clear_all(self) -> None:
        self._due.clear()

    def next(self) -> int | None:
        heap = self._heap
        while heap and self._due.get(heap[0][2]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def expire(self, now_ms: int) -> list[Place]:
        places = []
        while self._heap and (due_at_ms := self.next()) is not None and due_at_ms <= now_ms:
            places.append(heapq.heappop(self._heap)[2])
            del self._due[places[-1]]
        return places
