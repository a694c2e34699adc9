"""Who may execute now, under every `max_concurrency` that applies."""

from collections import deque

from waypost.scheduler.jobs import JobKey
from waypost.scheduler.tree import Limit, Place


class Rooms:
    def __init__(self) -> None:
        self._asking: deque[Place] = deque()
        self._freed: dict[Limit, None] = {}
        self._lent: dict[JobKey, list[tuple[Limit, Place]]] = {}

    def ask(self, place: Place) -> None:
        place.queued = True
        self._asking.append(place)

    def next(self) -> Place | None:
        """A queued leaf that now has its room, or else a new item that there is room for. Begun work comes first."""
        while self._asking:
            if self._claim(place := self._asking.popleft()):
                return place
        while self._freed:
            limit = next(reversed(self._freed))
            fan = limit.fan
            if limit.queue and limit.admits(limit.queue[0][1]):
                if self._claim(place := limit.queue.popleft()[0]):
                    return place
            elif fan and fan.unopened and not fan.closed and len(limit.holders) < limit.size:
                return fan.open_item(fan.unopened.popleft())
            else:
                del self._freed[limit]
        return None

    def _claim(self, place: Place) -> bool:
        if place.settled or (place.fan or place.scope).closed:
            return False
        for limit, holder in place.limits[place.held :]:
            if not limit.admits(holder or place):
                limit.queue.append((place, holder or place))
                return False
            limit.take(holder or place)
            place.held += 1
        return True

    def occupy(self, place: Place) -> None:
        """For a step that was already in flight when the run was loaded."""
        for limit, holder in place.limits:
            limit.take(holder or place)
        place.held = len(place.limits)

    def release(self, place: Place) -> None:
        for limit, holder in place.limits[: place.held]:
            limit.give_back(holder or place)
            self.offer(limit)
        place.held = 0

    def offer(self, limit: Limit) -> None:
        self._freed[limit] = None

    def lend(self, key: JobKey, place: Place) -> None:
        """An item keeps its room while one of its conditions is asked."""
        self._lent[key] = [(limit, item) for limit, item in place.limits if item and limit.admits(item)]
        for limit, item in self._lent[key]:
            limit.take(item)

    def take_back(self, key: JobKey) -> None:
        for limit, item in self._lent.pop(key, ()):
            limit.give_back(item)
            self.offer(limit)
