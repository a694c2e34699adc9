"""Finding the place of a path that the walk no longer reaches, since the workflow around it has ended."""

from collections import deque
from typing import Any

from waypost.definition.plan import Plan
from waypost.history.paths import segments
from waypost.scheduler.tree import Capacity, Fan, Place, Scope


class Places:
    """What it gives is in no open scope, so nothing follows from it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._scopes: dict[tuple[str, int | None], Scope] = {}

    def at(self, path: str) -> Place:
        parts: deque[Any] = deque(segments(path))
        place = self._next(self._plan, None, parts)
        while parts:
            assert place.vertex.plan is not None
            place = self._next(place.vertex.plan, place, parts)
        place.settled = True
        return place

    def _next(self, plan: Plan, holder: Place | None, parts: deque[Any]) -> Place:
        key = holder.path if holder else "", parts.popleft() if plan.loop else None
        if (scope := self._scopes.get(key)) is None:
            scope = self._scopes[key] = Scope.open(plan, holder, key[1])
        name = parts.popleft()
        place = scope.tour_of(name).open(name, parts.popleft()) if plan.vertices[name].cycle else scope.places[name]
        return Fan(place, Capacity(1)).open_item(parts.popleft()) if place.maps and parts else place
