"""The way to a step and on from it.

A step has *settled* when it has ended and every question about it is answered. Once all of a step's sources have
settled, its edges are decided, and it is either skipped or *admitted* to its work.
"""

from waypost.definition.steps import WorkflowEdge
from waypost.history import transitions
from waypost.history.format import Change
from waypost.history.records import Node
from waypost.scheduler.board import Board
from waypost.scheduler.endings import Endings
from waypost.scheduler.gates import Approval, Gates
from waypost.scheduler.jobs import CheckEdges
from waypost.scheduler.tree import OPEN, Place


class Routing:
    def __init__(self, board: Board, endings: Endings) -> None:
        self._board, self._ledger, self._run = board, board.ledger, board.run
        self._endings = endings
        self._gates = Gates(board.ledger, board.deadlines)

    def admit(self, place: Place, node: Node) -> bool:
        """Take a step whose sources have settled through its edges and its gate. Return whether it is through."""
        if place.blocked:
            self._turn_away(place, node)
        elif node.status == "skipped" and not node.attempt:
            self._settle(place)
        elif node.status == "pending" and not node.attempt and not self._decide_edges(place):
            pass
        elif (approval := self._gates.before(place)) is Approval.REFUSED:
            self._turn_away(place, node)
        else:
            place.admitted = approval is Approval.GIVEN
        return place.admitted

    def decided(self, job: CheckEdges, verdicts: list[bool]) -> None:
        if self._decide_edges(job.place, dict(zip((edge.id for edge, _ in job.edges), verdicts, strict=True))):
            self._board.agenda.append(job.place)

    def conclude(self, place: Place, node: Node) -> None:
        """Go on from a step that has ended."""
        if node.status == "cancelled":
            self._settle(place, refused=True)
        elif node.failure and not node.handled and (place.fan or place.vertex.step.error_policy == "fail_fast"):
            self._board.failing.append((place.parent, node.failure))
        else:
            if node.waits and node.handled and not (place.fan or self._gates.gate_after(place)):
                self._release(place, [edge for edge in place.vertex.outgoing if edge.on_error], refused=False)
                place.handlers_released = True
            if (approval := self._gates.after(place, node)) is not Approval.AWAITED:
                self._settle(place, refused=approval is Approval.REFUSED)

    def _decide_edges(self, place: Place, verdicts: dict[str, bool] | None = None) -> bool:
        """Return whether an edge leads to the step. If not, it has been skipped, or its conditions are being asked."""
        run, prefix = self._run, place.scope.prefix
        decisions: dict[str, bool | None] = {}
        unasked = []
        taken = not place.vertex.incoming
        for edge in place.vertex.incoming:
            decision = run.edges.get(edge_id := prefix + edge.id)
            if decision is None:
                source = run.nodes[prefix + edge.source]
                decision = source.status != "skipped" and edge.on_error == source.handled
                if decision and edge.condition:
                    if verdicts:
                        decision = verdicts[edge.id]
                    else:
                        unasked.append((edge, prefix + edge.source))
                decisions[edge_id] = decision
            taken = taken or bool(decision)
        if unasked:
            self._board.consult(
                CheckEdges(("edges", place.path, 0), place, run.lend(place.scope.space), unasked), place
            )
            return False
        if decisions:
            ready = (place.path,) if taken else ()
            self._ledger.add(Change(transitions.EDGE_DECISIONS, place.path, edges=decisions, ready=ready))
        if not taken:
            node = Node("skipped", finished_at_ms=self._ledger.now_ms)
            self._ledger.add(Change(transitions.STEP_SKIPPED, place.path, node=node))
            self._settle(place)
        return taken

    def _turn_away(self, place: Place, node: Node) -> None:
        if node.status in OPEN:
            self._endings.cancel(place)
        self._settle(place, refused=True)

    def _settle(self, place: Place, *, refused: bool = False) -> None:
        place.settled = True
        if fan := place.fan:
            fan.refused |= refused
            del fan.places[place.index or 0]
            if not fan.places and not fan.unopened:
                self._board.agenda.append(fan.place)
            return
        scope = place.scope
        scope.refused |= refused
        self._release(place, place.vertex.outgoing, refused=refused)
        scope.unsettled -= 1
        if not scope.unsettled:
            self._board.agenda.append(scope)

    def _release(self, place: Place, edges: list[WorkflowEdge], *, refused: bool) -> None:
        for edge in edges:
            if not (edge.on_error and place.handlers_released):
                target = place.scope.places[edge.target]
                target.blocked |= refused
                target.unsettled_sources -= 1
                if not target.unsettled_sources:
                    self._board.agenda.append(target)
