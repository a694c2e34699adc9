"""The way through a cycle.

An edge that is taken to a step on a cycle makes a *visit* of that step, such as `draft[3]`, or joins the one that is
waiting to begin. The visit waits while any step that is `earlier` (see `definition/topology.py`) has a visit open,
which is how a join waits for just the sources that can still reach it. A visit that begins a lap waits for the whole
lap before it. Then it goes the way of any step, and ends with a *hop*: the one change that says where it led.

A hop touches only the open visits and the edges out of its step. So it costs the same however many steps the cycle
has, and however many visits came before.
"""

from waypost.definition.steps import WorkflowEdge
from waypost.history import transitions
from waypost.history.format import Change
from waypost.history.hops import Hop
from waypost.history.paths import indexed, split_index
from waypost.scheduler.board import Board
from waypost.scheduler.edges import Edges, applies, takes_route
from waypost.scheduler.gates import refused_to_go_on
from waypost.scheduler.jobs import Verdict
from waypost.scheduler.tree import Place, Tour
from waypost.scheduler.visits import begins_lap, last_departure, open_visit, visits_of


class Cycles:
    def __init__(self, board: Board, edges: Edges) -> None:
        self._board, self._ledger, self._run = board, board.ledger, board.run
        self._edges = edges

    def enter(self, place: Place, tour: Tour, verdict: Verdict | None) -> bool:
        """Decide the edges into the cycle, and pick it up where the run left off. False while conditions are asked."""
        run, scope = self._run, place.scope
        entries = [edge for edge in tour.cycle.entries if edge not in tour.barred_entries]
        if self._edges.into(place, entries, verdict) is None:
            return False
        if tour.cycle.head in scope.plan.entrypoints and place.path not in run.visits:
            self._ledger.add(Change(transitions.EDGE_DECISIONS, hop=Hop(targets=(indexed(place.path, 1),))))
        for edge in entries:
            source, target = scope.prefix + edge.source, scope.prefix + edge.target
            if run.edges.get(scope.prefix + edge.id) and not self._has_led(source, target):
                self._ledger.add(Change(transitions.EDGE_DECISIONS, source, hop=Hop(targets=(self._next(target),))))
        for name in tour.cycle.members:
            self._pick_up(tour, name)
        return True

    def _has_led(self, source: str, step: str) -> bool:
        return any(source in self._run.arrivals[visit] for visit in visits_of(self._run, step))

    def _pick_up(self, tour: Tour, name: str) -> None:
        run, step = self._run, tour.scope.prefix + name
        if left := last_departure(run, step):
            visit, hop = left
            tour.hops = max(tour.hops, hop.number)
            if hop.refusal:
                tour.refusals[name] = hop.refusal
            if visit in run.rechecks:
                tour.rechecks.append((name, split_index(visit)[1]))
        if waiting := open_visit(run, step):
            tour.expect(name, begins_lap=begins_lap(run, tour.scope.plan, name, waiting))

    def go_on(self, tour: Tour) -> bool:
        """Begin the visits that have nothing left to wait for. Return whether the cycle has been left."""
        if not tour.rechecks:
            for name in tour.ready():
                self._board.agenda.append(tour.begin(name, self._run.visits[tour.scope.prefix + name]))
        elif not tour.places:
            self._board.agenda.append(tour.open(*tour.rechecks[0]))
        return not tour.places

    def depart(self, place: Place, verdict: Verdict | None) -> bool:
        """Record where a visit that has ended leads. False while its conditions are asked."""
        run, vertex, name = self._run, place.vertex, place.vertex.step.name
        tour, node, before = place.scope.tour_of(name), run.nodes[place.path], run.departures.get(place.path)
        # A recheck has made its hop already. Only a refusal can add to that.
        stops = place.blocked or (before and not place.refused) or (place.refused and refused_to_go_on(run, place.path))
        edges = (
            [] if stops else [each for each in vertex.unrouted if applies(run, each, place.path, refused=place.refused)]
        )
        with_route = not stops and takes_route(run, place)
        if (taken := self._edges.out_of(place, edges, verdict, with_route=with_route)) is None:
            return False

        if place.refused:
            tour.refusals[name] = "handled" if taken else "unhandled"
        elif tour.refusals and not place.blocked and (node.status == "completed" or vertex.before or vertex.after):
            tour.refusals.pop(name, None)
        if before:
            tour.rechecks.popleft()
        else:
            tour.hops += 1
            tour.end(name)
        del tour.places[place.path]
        self._hop(place, tour, _without_plain_cycle(place, taken), before or Hop(tour.hops))
        self._board.agenda.append(place.scope.places[tour.cycle.head])
        return True

    def _hop(self, place: Place, tour: Tour, taken: list[WorkflowEdge], so_far: Hop) -> None:
        plan, prefix = place.scope.plan, place.scope.prefix
        targets = dict.fromkeys(so_far.targets)
        exits: dict[str, bool | None] = {}
        for edge in taken:
            if plan.vertices[edge.target].cycle is tour.cycle:
                targets[self._next(prefix + edge.target, after=place.path)] = None
                tour.expect(edge.target, begins_lap=edge.id in plan.topology.closing)
            else:
                targets[prefix + edge.target], exits[prefix + edge.id] = None, True
        hop = Hop(so_far.number, tuple(targets), tour.refusals.get(place.vertex.step.name))
        self._ledger.add(Change(transitions.EDGE_DECISIONS, place.path, edges=exits or None, hop=hop))

    def _next(self, step: str, after: str | None = None) -> str:
        """The visit that an edge to the step now leads to."""
        latest = next(visits_of(self._run, step), None)
        if latest and latest != after and latest not in self._run.departures:
            return latest
        return indexed(step, self._run.visits.get(step, 0) + 1)


def _without_plain_cycle(place: Place, taken: list[WorkflowEdge]) -> list[WorkflowEdge]:
    """A cycle of plain edges would go round for ever. So a step that chooses a way out of it does not go round too."""
    cycles = place.scope.plan.topology.plain_cycles
    plain = cycles.get(place.vertex.step.name)
    if plain and any(edge.is_chosen and cycles.get(edge.target) is not plain for edge in taken):
        return [edge for edge in taken if not (edge.is_plain and cycles.get(edge.target) is plain)]
    return taken
