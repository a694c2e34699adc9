"""The way to a step and on from it.

A step has *settled* when it has ended, every question about it is answered, and its route is decided. Once all of a
step's sources have settled, its edges are decided, and it is either skipped or *admitted* to its work. A cycle has one
place among the steps, which settles once the cycle has been left.
"""

from collections.abc import Iterable

from waypost.definition.steps import WorkflowEdge
from waypost.history import transitions
from waypost.history.format import Change
from waypost.history.records import Node
from waypost.scheduler.board import Board
from waypost.scheduler.cycles import Cycles
from waypost.scheduler.edges import Edges, takes_route
from waypost.scheduler.endings import Endings
from waypost.scheduler.gates import Approval, Gates
from waypost.scheduler.jobs import CheckEdges, Verdict
from waypost.scheduler.tree import OPEN, Place, Scope, Tour


class Routing:
    def __init__(self, board: Board, endings: Endings) -> None:
        self._board, self._ledger, self._run = board, board.ledger, board.run
        self._endings = endings
        self._gates = Gates(board.ledger, board.deadlines)
        self._edges = Edges(board)
        self._cycles = Cycles(board, self._edges)

    def admit(self, place: Place, node: Node) -> bool:
        """Take a step whose sources have settled through its edges and its gate. Return whether it is through."""
        if place.blocked:
            self._turn_away(place, node)
        elif node.status == "skipped" and not node.attempt:
            self._settle(place)
        elif node.status == "pending" and not node.attempt and not place.visit and not self._is_led_to(place):
            pass
        elif (approval := self._gates.before(place)) is Approval.REFUSED:
            place.refused = True
            self._turn_away(place, node)
        else:
            place.admitted = approval is Approval.GIVEN
        return place.admitted

    def conclude(self, place: Place, node: Node) -> None:
        """Go on from a step that has ended."""
        # A visit that a refusal kept from running may be rechecked for the sake of the one before it.
        if node.status == "cancelled" and (node.attempt or place.path not in self._run.rechecks):
            place.refused = True
            self._go_on(place)
        elif node.failure and not node.handled and (place.fan or place.vertex.step.error_policy == "fail_fast"):
            self._board.failing.append((place.parent, node.failure))
        else:
            if node.waits and node.handled:
                self._release_handlers(place)
            if (approval := self._gates.after(place, node)) is not Approval.AWAITED:
                place.refused = approval is Approval.REFUSED
                self._go_on(place)

    def go_round(self, place: Place, tour: Tour, verdict: Verdict | None = None) -> None:
        """Move a cycle along whose sources have settled."""
        place.admitted = place.admitted or self._cycles.enter(place, tour, verdict)
        if place.admitted and self._cycles.go_on(tour):
            scope, barred, bits = place.scope, tour.barred(), place.scope.plan.topology.bits
            scope.refused |= tour.refused
            scope.rejected += tour.refusals
            for edge in tour.cycle.exits:
                self._release(scope, [edge], blocked=bool(barred & bits[edge.source]))
            self._count_settled(place)

    def decided(self, job: CheckEdges, verdict: Verdict) -> None:
        place = job.place
        if job.key[0] == "onward":
            self._go_on(place, verdict)
        elif place.tour:
            self.go_round(place, place.tour, verdict)
        elif self._is_led_to(place, verdict):
            self._board.agenda.append(place)

    def _is_led_to(self, place: Place, verdict: Verdict | None = None) -> bool:
        """If no edge leads to the step, it has been skipped, or its conditions are being asked."""
        taken = not place.vertex.incoming or self._edges.into(place, place.vertex.incoming, verdict)
        if taken is False:
            node = Node("skipped", finished_at_ms=self._ledger.now_ms)
            self._ledger.add(Change(transitions.STEP_SKIPPED, place.path, node=node))
            self._settle(place)
        return bool(taken)

    def _turn_away(self, place: Place, node: Node) -> None:
        if node.status in OPEN:
            self._endings.cancel(place)
        self._go_on(place)

    def _go_on(self, place: Place, verdict: Verdict | None = None) -> None:
        """The step has ended, and its questions are answered."""
        if place.fan:
            self._settle(place)
        elif place.visit:
            place.settled = self._cycles.depart(place, verdict)
        elif not (place.vertex.route and takes_route(self._run, place)) or self._edges.route(place, verdict):
            self._settle(place)

    def _settle(self, place: Place) -> None:
        if fan := place.fan:
            place.settled = True
            fan.refused |= place.refused
            del fan.places[place.index or 0]
            if not fan.places and not fan.unopened:
                self._board.agenda.append(fan.place)
            return
        scope = place.scope
        if place.refused and place.vertex.on_reject:
            scope.rejected.append(place.vertex.step.name)
        elif place.refused:
            scope.refused = True
        edges = place.vertex.outgoing
        if place.handlers_released:
            edges = [edge for edge in edges if not edge.on_error]
        self._release(scope, edges, blocked=place.blocked or place.refused)
        self._count_settled(place)

    def _release_handlers(self, place: Place) -> None:
        """They need not wait for the questions that a failed step has left open. A visit makes only one hop."""
        if not (place.handlers_released or place.fan or place.visit or self._gates.gate_after(place)):
            self._release(place.scope, (edge for edge in place.vertex.outgoing if edge.on_error), blocked=False)
            place.handlers_released = True

    def _release(self, scope: Scope, edges: Iterable[WorkflowEdge], *, blocked: bool) -> None:
        """Tell these edges' targets that their sources have settled. If `blocked`, a refusal guards those."""
        for edge in edges:
            target = scope.place_of(edge.target)
            if blocked and not edge.on_reject:
                if target.tour:
                    target.tour.barred_entries.append(edge)
                else:
                    target.blocked = True
            target.unsettled_sources -= 1
            if not target.unsettled_sources:
                self._board.agenda.append(target)

    def _count_settled(self, place: Place) -> None:
        place.settled = True
        place.scope.unsettled -= 1
        if not place.scope.unsettled:
            self._board.agenda.append(place.scope)
