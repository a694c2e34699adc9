"""Which edges are taken.

Off the cycles, the edges into a step are decided together once all their sources have settled, so that a condition
sees all their writes. A route is decided when its own source settles, and so is every edge out of a visit.
"""

from collections.abc import Sequence

from waypost.definition.steps import WorkflowEdge
from waypost.errors import ValidationError
from waypost.history import transitions
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change
from waypost.history.run import Run
from waypost.scheduler.board import Board
from waypost.scheduler.gates import was_refused_budget
from waypost.scheduler.jobs import CheckEdges, Verdict
from waypost.scheduler.tree import Place


def applies(run: Run, edge: WorkflowEdge, path: str, *, refused: bool) -> bool:
    """Whether the edge is of the kind that follows the way in which its source, at `path`, ended."""
    if refused or edge.on_reject:
        return refused and edge.on_reject and not was_refused_budget(run, path)
    source = run.nodes[path]
    return source.status != "skipped" and edge.on_error == source.handled


def takes_route(run: Run, place: Place) -> bool:
    node = run.nodes[place.path]
    return not (place.blocked or place.refused or node.handled or node.status == "skipped")


class Edges:
    """A method that needs the user's code opens a job and returns None. It is called again with the job's verdict."""

    def __init__(self, board: Board) -> None:
        self._board, self._ledger, self._run = board, board.ledger, board.run

    def into(self, place: Place, edges: Sequence[WorkflowEdge], verdict: Verdict | None) -> bool | None:
        """Decide and record these edges into a step or a cycle, and return whether any is taken."""
        run, scope = self._run, place.scope
        verdicts = iter(verdict.values) if verdict else None
        decisions: dict[str, bool | None] = {}
        unasked = []
        taken = False
        for edge in edges:
            decision = run.edges.get(edge_id := scope.prefix + edge.id)
            source = scope.places.get(edge.source)
            # An edge out of a cycle is recorded when a visit takes it, and else never.
            if decision is None and source and not source.tour:
                refused = source.refused and not (edge.on_error and source.handlers_released)
                decision = not edge.routed and applies(run, edge, source.path, refused=refused)
                if decision and edge.condition:
                    if verdicts:
                        decision = next(verdicts)
                    else:
                        unasked.append((edge, source))
                decisions[edge_id] = decision
            taken = taken or bool(decision)
        if unasked:
            self._board.consult(CheckEdges(("edges", place.path, 0), place, run.lend(scope.space), unasked), place)
            return None
        if decisions:
            ready = (place.path,) if taken and not place.tour else ()
            self._ledger.add(Change(transitions.EDGE_DECISIONS, place.path, edges=decisions, ready=ready))
        return taken

    def out_of(
        self, place: Place, edges: Sequence[WorkflowEdge], verdict: Verdict | None, *, with_route: bool
    ) -> list[WorkflowEdge] | None:
        """Those of these edges, and of the arms of its route, that a step takes."""
        run, route = self._run, place.vertex.route if with_route else None
        conditions = [(edge, place) for edge in edges if edge.condition]
        chooses = route is not None and route.choose is not None
        if verdict is None and (conditions or chooses):
            state = run.lend(place.scope.space)
            self._board.consult(CheckEdges(("onward", place.path, 0), place, state, conditions, chooses), place)
            return None
        verdicts = iter(verdict.values if verdict else ())
        taken = [edge for edge in edges if not edge.condition or next(verdicts)]
        if route:
            try:
                taken += route.chosen(verdict.choice if verdict and chooses else run.outputs.get(place.path))
            except ValidationError as error:  # It fails the run, like a condition that raises.
                self._board.failing.append((None, WorkflowFailure(str(error), "ValidationError", permanent=True)))
                return None
        return taken

    def route(self, place: Place, verdict: Verdict | None) -> bool:
        """Decide and record the route of a step that is on no cycle, unless that is done. Return whether it is."""
        run, prefix = self._run, place.scope.prefix
        arms = [edge for edge in place.vertex.outgoing if edge.routed]
        if not (undecided := [arm for arm in arms if prefix + arm.id not in run.edges]):
            return True
        if (taken := self.out_of(place, (), verdict, with_route=True)) is None:
            return False
        chosen = {arm.target for arm in taken}
        # A restart keeps an arm that has finished work. A choice that now leaves it out is not added to it.
        stands = all(arm.target in chosen for arm in arms if run.edges.get(prefix + arm.id))
        decisions: dict[str, bool | None] = {prefix + arm.id: stands and arm.target in chosen for arm in undecided}
        self._ledger.add(Change(transitions.EDGE_DECISIONS, place.path, edges=decisions))
        return True
