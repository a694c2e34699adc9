"""Who may execute now, under every `max_concurrency` that applies.

A leaf needs a slot in each `Capacity` around it. It takes them from the inside out, and waits in the queue of the
first that is full. An item of a `for_each` holds one slot for all the steps inside it, and gives it up while none
of them is executing.
"""

from collections import deque

from waypost.scheduler.jobs import JobKey
from waypost.scheduler.tree import Capacity, Place


class Slots:
    def __init__(self) -> None:
        self._asking: deque[Place] = deque()  # Leaves that have not yet tried for their slots.
        self._freed: dict[Capacity, None] = {}  # Those that may have a slot to give.
        self._held_for_conditions: dict[JobKey, list[tuple[Capacity, Place]]] = {}

    def ask(self, place: Place) -> None:
        place.queued = True
        self._asking.append(place)

    def next(self) -> Place | None:
        """A queued leaf that now has its slots, or else a new item that there is room for. Begun work comes first."""
        while self._asking:
            if self._claim(place := self._asking.popleft()):
                return place
        while self._freed:
            capacity = next(reversed(self._freed))
            fan = capacity.fan
            if capacity.queue and capacity.admits(capacity.queue[0][1]):
                if self._claim(place := capacity.queue.popleft()[0]):
                    return place
            elif fan and fan.unopened and not fan.closed and len(capacity.holders) < capacity.size:
                return fan.open_item(fan.unopened.popleft())
            else:
                del self._freed[capacity]
        return None

    def _claim(self, place: Place) -> bool:
        if place.settled or (place.fan or place.scope).closed:
            return False
        for capacity, holder in place.capacities[place.slots_held :]:
            if not capacity.admits(holder or place):
                capacity.queue.append((place, holder or place))
                return False
            capacity.take(holder or place)
            place.slots_held += 1
        return True

    def occupy(self, place: Place) -> None:
        """For a step that was already in flight when the run was loaded."""
        for capacity, holder in place.capacities:
            capacity.take(holder or place)
        place.slots_held = len(place.capacities)

    def release(self, place: Place) -> None:
        for capacity, holder in place.capacities[: place.slots_held]:
            capacity.give_back(holder or place)
            self.offer(capacity)
        place.slots_held = 0

    def offer(self, capacity: Capacity) -> None:
        self._freed[capacity] = None

    def hold_for_condition(self, key: JobKey, place: Place) -> None:
        """An item keeps its slot while one of its conditions is asked."""
        held = [(capacity, item) for capacity, item in place.capacities if item and capacity.admits(item)]
        for capacity, item in held:
            capacity.take(item)
        self._held_for_conditions[key] = held

    def release_for_condition(self, key: JobKey) -> None:
        for capacity, item in self._held_for_conditions.pop(key, ()):
            capacity.give_back(item)
            self.offer(capacity)
