"""The open parts of a run, as a tree. It is only an index: all of it is rebuilt from the run when that is loaded."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from waypost.calls.views import StateView
from waypost.definition.plan import Plan, Vertex
from waypost.definition.steps import WorkflowEdge, WorkflowReducer
from waypost.definition.topology import Cycle
from waypost.definition.typed_state import ScopeTypes, StepTypes
from waypost.history.paths import indexed, prefix_of
from waypost.history.values import JsonObject

OPEN = frozenset({"pending", "running", "suspended"})  # The statuses of a step that has not ended.


@dataclass(slots=True, eq=False)
class Capacity:
    """At most `size` holders at a time. A holder is a leaf step, or an item with all the steps inside it."""

    size: int
    fan: "Fan | None" = None
    holders: "dict[Place, int]" = field(default_factory=dict)
    queue: "deque[tuple[Place, Place]]" = field(default_factory=deque)  # Who waits, and as which holder.

    def admits(self, holder: "Place") -> bool:
        return len(self.holders) < self.size or holder in self.holders

    def take(self, holder: "Place") -> None:
        self.holders[holder] = self.holders.get(holder, 0) + 1

    def give_back(self, holder: "Place") -> None:
        if (count := self.holders.pop(holder) - 1) > 0:
            self.holders[holder] = count


# Each with the item that holds the slot, or None for the leaf itself. They are innermost first: taking them in one
# order rules out a deadlock.
Capacities = tuple[tuple[Capacity, "Place | None"], ...]


@dataclass(slots=True, eq=False)
class Place:
    """One step at one path.

    A step with `for_each` has a place for itself, and one for each item. A cycle has a place at its head's path, which
    does no work of its own, and one for each open visit.
    """

    path: str
    vertex: Vertex
    scope: "Scope"
    capacities: Capacities
    fan: "Fan | None" = None  # The one that it is an item of.
    index: int | None = None
    unsettled_sources: int = 0
    blocked: bool = False  # A refused question guards it.
    admitted: bool = False  # Its edges and its gate have let it through.
    queued: bool = False  # It waits for a slot.
    slots_held: int = 0  # In the first so many of its capacities.
    handlers_released: bool = False  # Its `on_error` edges have gone ahead of the others.
    settled: bool = False  # It has ended, and what follows it has been told.
    refused: bool = False  # A question of its own was refused.
    body: "Scope | Fan | Tour | None" = None  # What is open inside it.
    tour: "Tour | None" = None  # If it is a cycle's place.
    visit: int | None = None  # If it is a visit, or an item of one.

    @property
    def maps(self) -> bool:
        return self.fan is None and self.vertex.step.for_each is not None

    @property
    def identity(self) -> str:
        """What its idempotency key is derived from."""
        step = self.vertex.step
        identity = f"{self.scope.prefix}\0{step.idempotency_key or step.name}\0{self.index}"
        return f"{identity}\0{self.visit}" if self.visit else identity

    @property
    def parent(self) -> "Place | None":
        return self.fan.place if self.fan else self.scope.holder

    @property
    def types(self) -> StepTypes | None:
        return self.scope.types.of_step(self.vertex.step.name) if self.scope.types and not self.vertex.undoes else None

    def lineage(self) -> "Iterator[Place]":
        """Itself, then all that contain it."""
        place: Place | None = self
        while place:
            yield place
            place = place.parent

    def contents(self) -> "Iterator[Place]":
        """The unsettled places inside it, at any depth."""
        for place in self.body.places.values() if self.body else ():
            if not place.settled:
                yield place
                yield from place.contents()


@dataclass(slots=True, eq=False)
class Scope:
    """One pass through a graph: the run's own, a nested workflow's, or one lap of a loop."""

    plan: Plan
    holder: Place | None
    lap: int | None
    space: str
    reducers: Mapping[str, WorkflowReducer]
    capacities: Capacities
    prefix: str = ""
    places: dict[str, Place] = field(default_factory=dict)
    unsettled: int = 0
    refused: bool = False  # A refusal in it has no handler.
    rejected: list[str] = field(default_factory=list)  # The names of refused steps that may have one.
    closed: bool = False
    types: ScopeTypes | None = None  # None if the run has no `state_type` at any depth.

    @classmethod
    def open(cls, plan: Plan, holder: Place | None, lap: int | None) -> "Scope":
        capacities = holder.capacities if holder else ()
        if plan.max_concurrency:
            capacities = ((Capacity(plan.max_concurrency), None), *capacities)
        if holder is None:
            scope = cls(plan, None, lap, "", plan.reducers, capacities)
        elif holder.fan:
            scope = cls(plan, holder, lap, holder.path, {**holder.scope.reducers, **plan.reducers}, capacities)
        else:
            scope = cls(plan, holder, lap, holder.scope.space, holder.scope.reducers, capacities)
        scope.prefix = prefix_of(indexed(scope.path, lap) if lap else scope.path)
        if holder is None:
            scope.types = plan.types.scope if plan.types else None
        elif holder.types:
            scope.types = holder.types.inside
        for name, vertex in plan.vertices.items():
            cycle = vertex.cycle
            if cycle is None or name == cycle.head:
                sources = len(cycle.entries if cycle else vertex.incoming)
                place = scope.places[name] = Place(scope.prefix + name, vertex, scope, capacities, None, None, sources)
                if cycle:
                    place.body = place.tour = Tour(cycle, scope)
        scope.unsettled = len(scope.places)
        return scope

    def place_of(self, name: str) -> Place:
        """A step's own place, or that of its cycle."""
        return self.places.get(name) or self.places[self.plan.topology.cycles[name].head]

    def tour_of(self, name: str) -> "Tour":
        tour = self.place_of(name).tour
        assert tour is not None
        return tour

    @property
    def path(self) -> str:
        return self.holder.path if self.holder else ""

    def view(self, state: JsonObject) -> Any:
        """The state as its steps and conditions see it."""
        return self.types.view(state) if self.types else StateView(state)


@dataclass(slots=True, eq=False)
class Fan:
    """The items of a `for_each`. They get their places as there is room, so a long list costs little."""

    place: Place
    capacity: Capacity
    unopened: deque[int] = field(default_factory=deque)
    places: dict[int, Place] = field(default_factory=dict)
    failures: int = 0
    refused: bool = False
    closed: bool = False

    def open_item(self, index: int) -> Place:
        place = self.place
        item = self.places[index] = Place(indexed(place.path, index), place.vertex, place.scope, (), self, index)
        item.capacities = ((self.capacity, item), *place.capacities)
        item.admitted, item.visit = True, place.visit
        return item


@dataclass(slots=True, eq=False)
class Tour:
    """One pass through a cycle, from entering it to leaving it. Steps are here by name, or as the topology's bits."""

    cycle: Cycle
    scope: Scope
    places: dict[str, Place] = field(default_factory=dict)  # Of the visits that have begun, by path.
    hops: int = 0
    rechecks: deque[tuple[str, int]] = field(default_factory=deque)
    refusals: dict[str, Literal["handled", "unhandled"]] = field(default_factory=dict)  # Those that stand.
    barred_entries: list[WorkflowEdge] = field(default_factory=list)  # Those that a refusal before the cycle guards.
    closed: bool = False

    _waiting: dict[str, None] = field(default_factory=dict)  # Steps whose open visit has not begun.
    _next_laps: set[str] = field(default_factory=set)  # Those of them that are heads, about to begin another lap.
    _this_lap: int = 0  # All other steps with an open visit.

    @property
    def refused(self) -> bool:
        return "unhandled" in self.refusals.values()

    def expect(self, name: str, *, begins_lap: bool) -> None:
        """An edge has led to the step."""
        if not begins_lap:
            self._next_laps.discard(name)
            self._this_lap |= self.scope.plan.topology.bits[name]
        elif name not in self._waiting:
            self._next_laps.add(name)
        self._waiting[name] = None

    def ready(self) -> list[str]:
        return [name for name in self._waiting if not self._must_wait(name)]

    def _must_wait(self, name: str) -> bool:
        topology = self.scope.plan.topology
        awaited = topology.earlier[name] | (topology.bodies[name] if name in self._next_laps else 0)
        # The next lap of a cycle around the step comes after it. That of any other cycle may come before.
        others = (head for head in self._next_laps if not topology.bodies[head] & topology.bits[name])
        return bool(awaited & self._this_lap) or any(awaited & topology.bits[head] for head in others)

    def begin(self, name: str, visit: int) -> Place:
        del self._waiting[name]
        self._next_laps.discard(name)
        self._this_lap |= self.scope.plan.topology.bits[name]
        return self.open(name, visit)

    def open(self, name: str, visit: int) -> Place:
        scope, path = self.scope, indexed(self.scope.prefix + name, visit)
        place = self.places[path] = Place(path, scope.plan.vertices[name], scope, scope.capacities, visit=visit)
        if self.refusals or self.barred_entries:
            place.blocked = bool(self.barred(but_for=name) & scope.plan.topology.bits[name])
        return place

    def end(self, name: str) -> None:
        self._this_lap &= ~self.scope.plan.topology.bits[name]

    def barred(self, but_for: str | None = None) -> int:
        """The steps that a refusal guards. A step's own refusal does not keep it from asking again."""
        guarded, barred = self.scope.plan.topology.guarded, 0
        for name in (*(self.refusals.keys() - {but_for}), *(edge.target for edge in self.barred_entries)):
            barred |= guarded[name]
        return barred
