"""The work of a workflow: the run's own, or one that is a step. Each pass through its graph is a `Scope`."""

from msgspec.structs import replace

from waypost.definition.plan import Plan
from waypost.errors import ValidationError
from waypost.history import transitions
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change
from waypost.history.records import Node
from waypost.scheduler.board import Board
from waypost.scheduler.endings import Endings
from waypost.scheduler.gates import has_unhandled_rejection
from waypost.scheduler.jobs import CheckStop, Completed
from waypost.scheduler.queries import first_failure, input_of, last_completed, next_lap, timed_out
from waypost.scheduler.tree import Place, Scope


class Nesting:
    def __init__(self, board: Board, endings: Endings) -> None:
        self._board, self._ledger, self._run = board, board.ledger, board.run
        self._endings = endings

    def work(self, place: Place, node: Node, plan: Plan) -> None:
        if node.status == "pending":
            if not self._start(place, node, plan):
                return
        elif node.status == "running":
            self._board.timeouts.track(place, node)
            if node.due_at_ms is not None and node.due_at_ms <= self._ledger.now_ms:
                self._board.failing.append((place, timed_out(place.path, place.vertex.step.timeout_ms)))
        if place.body is None:
            self.open_scope(plan, place)

    def _start(self, place: Place, node: Node, plan: Plan) -> bool:
        """Return False if it has failed instead."""
        run, given = self._run, node.input
        # An item without a template is its own input, and the run has it already.
        if not node.attempt and given is None and not (place.fan and place.vertex.step.input_template is None):
            try:
                given = input_of(run, place, run.space(place.scope.space), own=True)
            except ValidationError as error:
                self._endings.fail_invalid(place, error)
                return False
        change = self._board.starting(place, node)
        if place.fan and place.path not in run.private:
            change.item = place.fan.place.path, place.index or 0
        if plan.loop and place.path not in run.laps:
            change.laps = {place.path: 1}
        change.node = self._board.timeouts.wake(place, replace(change.node or node, input=given))
        self._ledger.add(change)
        return True

    def open_scope(self, plan: Plan, holder: Place | None, after_lap: int = 0) -> None:
        lap = next_lap(self._run, plan, holder.path if holder else "", after_lap) if plan.loop else None
        scope = Scope.open(plan, holder, lap)
        if holder:
            holder.body = scope
        self._board.agenda += [scope.places[name] for name in plan.entrypoints]

    def end_scope(self, scope: Scope) -> None:
        """Everything in it has settled."""
        loop, lap = scope.plan.loop, scope.lap or 0
        if scope.rejected:
            scope.refused |= has_unhandled_rejection(self._run, scope)
        if loop is None or scope.refused:
            self._leave(scope)
        elif lap < self._run.laps[scope.path]:  # A restart has mended an earlier lap.
            self.open_scope(scope.plan, scope.holder, lap)
        elif loop.stop_condition:
            self._board.consult(CheckStop(("stop", scope.path, lap), scope, self._run.lend(scope.space)), scope.holder)
        else:
            self.end_lap(scope, stop=False)

    def end_lap(self, scope: Scope, *, stop: bool) -> None:
        loop, lap = scope.plan.loop, scope.lap or 0
        assert loop is not None
        if scope.closed:
            return
        if stop:
            self._leave(scope, "stop_condition")
        elif lap < loop.max_iterations:
            self._ledger.add(Change(transitions.LOOP_LAP, scope.path or None, laps={scope.path: lap + 1}))
            self.open_scope(scope.plan, scope.holder, lap)
        elif loop.on_exhausted == "fail":
            message = f"Loop {scope.plan.name!r} ran all {lap} laps, and its stop condition never held."
            self._leave(scope, "max_iterations", WorkflowFailure(message, "LoopExhausted", permanent=True))
        else:
            self._leave(scope, "max_iterations")

    def _leave(self, scope: Scope, stop_reason: str | None = None, failure: WorkflowFailure | None = None) -> None:
        """End the run, or the step that holds the scope."""
        run, holder = self._run, scope.holder
        failure = first_failure(run, scope.plan, scope.path) or failure
        detail = {"stop_reason": stop_reason} if stop_reason else None
        if holder is None:
            self._endings.finish(
                "failed" if failure else "cancelled" if scope.refused else "completed", failure, detail=detail
            )
        elif failure:
            self._endings.abort(holder, failure)
        elif scope.refused:
            self._endings.cancel(holder)
        else:
            last = last_completed(run, scope.plan, scope.prefix)
            result = Completed(run.outputs.get(last or ""), metadata=detail)
            self._endings.complete(holder, result, detail, run.nodes[last].output_key if last else None)
