"""The form of a graph: its cycles, what must wait for what, and what a gate guards.

A walk from the entrypoints finds the edges that *close* a cycle: those that lead back to a step which the walk has not
yet left. That step is the cycle's *head*, and its *body* is all that lies on a way from the head back to it. Two
bodies are either apart or one inside the other:

    plan -> act -> check -> finish      act   heads {act, check}
      ^      ^------'|                  plan  heads {plan, act, check}
      '--------------'

Without the closing edges the graph is acyclic, and that gives its steps their order. A set of steps is an integer
here, with one bit for each.
"""

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from waypost.definition.steps import WorkflowEdge


@dataclass(frozen=True, slots=True, eq=False)
class Cycle:
    """An outermost cycle, with all the cycles inside it. To the steps around it, it is like one step."""

    head: str
    members: tuple[str, ...]  # In the graph's order.
    entries: tuple[WorkflowEdge, ...]
    exits: tuple[WorkflowEdge, ...]


class Topology:
    def __init__(self, names: Iterable[str], edges: Sequence[WorkflowEdge], entrypoints: Iterable[str]) -> None:
        self._edges = edges
        self._outgoing: dict[str, list[WorkflowEdge]] = {name: [] for name in names}
        self._incoming: dict[str, list[WorkflowEdge]] = {name: [] for name in self._outgoing}
        # Handlers come last, so that where the choice is open it is they that close a cycle.
        for edge in sorted(edges, key=lambda edge: edge.on_error or edge.on_reject):
            self._outgoing[edge.source].append(edge)
        for edge in edges:
            self._incoming[edge.target].append(edge)

        self.closing: set[str] = set()  # Edge ids.
        self.reached: dict[str, range] = {}  # By step: the numbers of itself and of all that the walk found from it.
        for name in entrypoints:
            self._walk(name)

        self.bodies: dict[str, int] = {}  # By head.
        self.heads: dict[str, tuple[str, ...]] = {}  # By step on a cycle: of the bodies around it, outermost first.
        heads = {edge.target for edge in edges if edge.id in self.closing}
        for head in sorted(heads, key=lambda name: self.reached[name].start):
            body = self._body(head)
            self.bodies[head] = sum(self.bits[name] for name in body)
            self.heads |= {name: (*self.heads.get(name, ()), head) for name in body}

    def _walk(self, start: str) -> None:
        """Depth first, and without recursion, since a chain may be thousands of steps long."""
        if start in self.reached:
            return
        count = len(self.reached)
        numbers, stack = {start: count}, [(start, iter(self._outgoing[start]))]
        while stack:
            name, edges = stack[-1]
            if (edge := next(edges, None)) is None:
                self.reached[name] = range(numbers.pop(name), count + 1)
                stack.pop()
            elif edge.target in numbers:
                self.closing.add(edge.id)
            elif edge.target not in self.reached:
                count += 1
                numbers[edge.target] = count
                stack.append((edge.target, iter(self._outgoing[edge.target])))

    def _body(self, head: str) -> list[str]:
        body, known, found_from_head = [head], {head}, self.reached[head]
        for name in body:
            for edge in self._incoming[name]:
                source = self.reached.get(edge.source)
                if source and source.start in found_from_head and edge.source not in known:
                    known.add(edge.source)
                    body.append(edge.source)
        return body

    @cached_property
    def bits(self) -> dict[str, int]:
        return {name: 1 << number for number, name in enumerate(self._outgoing)}

    @cached_property
    def order(self) -> tuple[str, ...]:
        """Each step comes after all that are `earlier` than it."""
        if self.closing:
            return tuple(sorted(self._outgoing, key=lambda name: self.earlier[name].bit_count()))
        sources = {name: [edge.source for edge in edges] for name, edges in self._incoming.items()}
        return tuple(graphlib.TopologicalSorter(sources).static_order())

    @cached_property
    def earlier(self) -> dict[str, int]:
        """By step: those that it waits for, since they can lead to it before any cycle around it begins another lap.

        An edge that enters or leaves a body counts as entering or leaving all of it.
        """
        sources: dict[str, dict[str, int]] = {name: {} for name in self._outgoing}
        for edge in self._forward_edges():
            left, entered = self._outermost(edge.source, edge.target), self._outermost(edge.target, edge.source)
            waited_for, source = sources[entered or edge.target], left or edge.source
            waited_for[source] = waited_for.get(source, 0) | (self.bodies[left] if left else self.bits[source])
        earlier = dict.fromkeys(self._outgoing, 0)
        for name in graphlib.TopologicalSorter(sources).static_order():
            for source, steps in sources[name].items():
                earlier[name] |= steps | earlier[source]
        return earlier

    def _forward_edges(self) -> Iterator[WorkflowEdge]:
        return (edge for edge in self._edges if edge.id not in self.closing)

    def _outermost(self, around: str, but_not: str) -> str | None:
        """The head of the largest body that has the one step and not the other."""
        return next((head for head in self.heads.get(around, ()) if not self.bodies[head] & self.bits[but_not]), None)

    @cached_property
    def guarded(self) -> dict[str, int]:
        """By step: itself, and what it reaches without `on_reject` edges or closing ones. Its gates guard those."""
        guarded = dict(self.bits)
        for name in reversed(self.order):
            for edge in self._outgoing[name]:
                if not edge.on_reject and edge.id not in self.closing:
                    guarded[name] |= guarded[edge.target]
        return guarded

    @cached_property
    def cycles(self) -> Mapping[str, Cycle]:
        """By each of its members."""
        members: dict[str, list[str]] = {}
        for name in self.order if self.closing else ():
            if name in self.heads:
                members.setdefault(self.heads[name][0], []).append(name)
        cycles: dict[str, Cycle] = {}
        for head, names in members.items():
            body = set(names)
            entries = tuple(edge for name in names for edge in self._incoming[name] if edge.source not in body)
            exits = tuple(edge for name in names for edge in self._outgoing[name] if edge.target not in body)
            cycles |= dict.fromkeys(names, Cycle(head, tuple(names), entries, exits))
        return cycles

    def ordered(self, one: str, other: str) -> bool:
        """Whether either step waits for the other."""
        return bool(self.earlier[one] & self.bits[other] or self.earlier[other] & self.bits[one])

    @cached_property
    def plain_cycles(self) -> Mapping[str, Cycle]:
        """The cycles of edges that are always taken. Only taking a chosen edge out of one ends it."""
        plain = [edge for edge in self._edges if edge.is_plain]
        return Topology(self._outgoing, plain, self._outgoing).cycles if self.closing else {}

    def endless_cycle(self) -> list[str] | None:
        """A way round on which no step has a way out."""

        def is_way_out(edge: WorkflowEdge) -> bool:
            leaves = self.plain_cycles.get(edge.target) is not self.plain_cycles[edge.source]
            return edge.on_error or edge.on_reject or (leaves and not edge.is_plain)

        stuck = [name for name in self.plain_cycles if not any(map(is_way_out, self._outgoing[name]))]
        sources = {name: [edge.source for edge in self._incoming[name] if edge.is_plain] for name in stuck}
        try:
            graphlib.TopologicalSorter(sources).prepare()
        except graphlib.CycleError as error:
            way_round: list[str] = error.args[1]
            return way_round
        return None
