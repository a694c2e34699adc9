"""How a step's attempt ends, and how the run does.

Each ending is one change, which also cancels whatever is still open inside. The step then goes back on the agenda,
where `routing.py` decides what follows it.
"""

from asyncio import CancelledError
from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from waypost.calls.retries import backoff_ms, has_attempts_left
from waypost.definition.plan import Plan
from waypost.errors import ValidationError
from waypost.history import transitions
from waypost.history.checkpoint import WorkflowRunStatus
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change
from waypost.history.paths import is_undo
from waypost.history.records import PENDING, Node
from waypost.history.run import Run
from waypost.history.undos import Ending, each_undo
from waypost.history.values import JsonObject
from waypost.scheduler import gates
from waypost.scheduler.board import Board
from waypost.scheduler.jobs import CheckRetry, Completed
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.rewind import restart_inside
from waypost.scheduler.survey import Survey
from waypost.scheduler.tree import OPEN, Place, Scope
from waypost.scheduler.undo_book import is_in_flight
from waypost.scheduler.writes import RacingWrites, Writer, shared_with_state, writes_of_failure, writes_of_result


class Endings:
    def __init__(self, board: Board, plan: Plan) -> None:
        self._board, self._ledger, self._run = board, board.ledger, board.run
        self._writer = Writer(plan, board.run)

    def complete(
        self, place: Place, result: Completed, detail: JsonObject | None = None, held_in: str | None = None
    ) -> None:
        """`held_in` is a key that may hold the output already, as when a nested workflow passes on its last step's."""
        if (route := place.vertex.route) and route.choose is None and not place.fan:
            try:
                route.chosen(result.output)
            except ValidationError as error:  # The step fails, so that a retry of the run has it choose again.
                self.fail(place, _result_lost(place, _without_traceback(error)), retry=False)
                return
        node, state = self._run.nodes[place.path], self._run.space(place.scope.space)
        writes = writes_of_result(place, node, result)
        change = Change(transitions.STEP_FINISH, place.path, detail=detail)
        if not self._write(place, writes, change):
            return
        shared = shared_with_state(result.output, writes, change.state or {}, place, state) if writes else None
        if held_in and not shared and held_in not in writes and held_in in state and state[held_in] is result.output:
            shared = held_in, "whole"
        change.usage = result.usage
        output_key, change.shares = shared or (None, None)
        change.output = None if shared else result.output
        change.node = Node(
            "completed",
            node.attempt,
            output_key=output_key,
            child_run_id=result.child_run_id,
            reply=result.reply,
            metadata=result.metadata or None,
        )
        if place.vertex.step.undo and not place.maps:
            self._board.book.finishing(place, change)
        self._end(place, change)

    def skip(self, place: Place) -> None:
        """Its engine says that it had nothing to do."""
        node = self._ended(replace(self._run.nodes[place.path], status="skipped"))
        self._end(place, Change(transitions.STEP_SKIPPED, place.path, node=node))

    def cancel(self, place: Place, why: WorkflowFailure | None = None) -> None:
        """A question in it, or one that guards it, was refused."""
        node = self._ended(_cancelled(self._run.nodes.get(place.path, PENDING), why))
        self._end(place, Change(transitions.STEP_CANCELLED, place.path, node=node))

    def fail(self, place: Place, failure: WorkflowFailure, *, retry: bool, write: bool = True) -> None:
        node = self._run.nodes.get(place.path, PENDING)
        if retry and _may_retry(place, node, failure) and not self._would_rely_on_undone_work(place):
            self._retry(place, node, failure)
            return
        if refusal := gates.uncaught_refusal(self._run, place.path):
            self.cancel(place, refusal)
            return
        node = replace(node, status="failed", attempt=node.attempt or 1, failure=failure)
        change = Change(transitions.STEP_FINISH, place.path)
        if fan := place.fan:
            fan.failures += 1
            handled = fan.failures <= place.vertex.step.max_failures
        elif self._write(place, writes_of_failure(place, node, failure) if write else {}, change, failure):
            handled = place.vertex.has_handler
        else:
            return
        change.node = self._ended(replace(node, handled=handled))
        self._end(place, change)

    def fail_invalid(self, place: Place, error: ValidationError) -> None:
        self.fail(place, _without_traceback(error), retry=False)

    def abort(self, container: Place | None, failure: WorkflowFailure) -> None:
        """Fail a nested workflow, a `for_each` or the run now, whatever is still running in it."""
        if container is None:
            self.finish("failed", failure)
        elif (body := container.body) and not body.closed:
            node, policy = self._run.nodes[container.path], container.vertex.step.retry_policy
            if gates.has_refusal_inside(self._run, container):  # No error policy may lead past it.
                self.cancel(container, failure)
            elif policy and policy.retry_if and _may_retry(container, node, failure):
                body.closed = True
                self._board.consult(CheckRetry(("retry", container.path, node.attempt), container, failure), container)
            else:
                self.fail(container, failure, retry=True)

    def finish(
        self,
        status: WorkflowRunStatus,
        failure: WorkflowFailure | None = None,
        *,
        culprit: str | None = None,
        detail: JsonObject | None = None,
    ) -> None:
        """End the run. A `culprit` is a running step that fails with it."""
        change = run_stopping(self._ledger, self._run.ending or Ending(transitions.FINISH, status, failure, detail))
        if culprit and change.nodes is not None:
            change.nodes[culprit] = replace(change.nodes.get(culprit, PENDING), status="failed", failure=failure)
        self._ledger.add(change)
        self._board.stop_walking()

    def _would_rely_on_undone_work(self, place: Place) -> bool:
        """A step whose failure seemed handled has had its work undone. It cannot go on from that work."""
        run, plan = self._run, place.vertex.plan
        if not (run.undos and plan):
            return False
        handled = (path for path in Survey(run, plan, place.path).restarts if run.nodes[path].handled)
        inside = (inner for path in handled for inner in self._board.book.within(path))
        return any(undo.due for path in inside for undo in run.undos[path].values())

    def _write(self, place: Place, writes: JsonObject, change: Change, failure: WorkflowFailure | None = None) -> bool:
        """Put the writes into the change. If they cannot be made, fail the step or the run, and return False."""
        try:
            change.space = place.scope.space
            change.state = self._writer.patches(place, writes) if writes else None
        except RacingWrites as error:
            self.finish("failed", _without_traceback(error), culprit=place.path)
        except (Exception, CancelledError) as error:  # From a reducer. The work is done, so it is not tried again.
            self.fail(place, failure or _result_lost(place, WorkflowFailure.of(error)), retry=False, write=False)
        else:
            return True
        return False

    def _retry(self, place: Place, node: Node, failure: WorkflowFailure) -> None:
        board, policy = self._board, place.vertex.step.retry_policy
        assert policy is not None
        delay_ms = backoff_ms(policy, node.key, node.attempt, failure)
        change = Change(transitions.STEP_RETRY, place.path, detail={"attempt": node.attempt, "delay_ms": delay_ms})
        change.node = Node("pending", node.attempt, node.key, node.turn, node.started_at_ms, failure=failure)
        change.node = replace(change.node, due_at_ms=self._ledger.now_ms + delay_ms, input=node.input)
        self._close(place, change)
        if place.vertex.plan:
            # Other failures of this attempt must not use up the next.
            board.failing = deque(entry for entry in board.failing if entry[0] is not place)
            restart_inside(self._run, place.vertex.plan, place.path, change)
            if board.strays and change.nodes:  # They finish first, and the next attempt keeps their results.
                change.nodes = {path: each for path, each in change.nodes.items() if path not in board.strays}
                change.drop_views = tuple(path for path in change.drop_views if path not in board.strays)
            gates.keep_through_restart(self._run, change)
        self._ledger.add(change)
        board.agenda.append(place)

    def _end(self, place: Place, change: Change) -> None:
        self._close(place, change)
        self._ledger.add(change)
        self._board.agenda.append(place)

    def _ended(self, node: Node) -> Node:
        turn = self._run.sequence + 1
        return replace(node, turn=turn, finished_at_ms=self._ledger.now_ms, waits=(), due_at_ms=None, spent_ms=0)

    def _close(self, place: Place, change: Change) -> None:
        """Have the change that ends an attempt deal with the attempt's questions, and cancel the steps inside."""
        if place.body or self._run.nodes.get(place.path, PENDING).waits or place.path in self._run.records:
            gates.hand_over(self._run, place, change)
        self._board.clear_timers(place)
        if self._run.undos and not change.undos:
            self._board.book.stopping(place, change)
        if place.body:
            self._close_body(place, change)

    def _close_body(self, place: Place, change: Change) -> None:
        run, board, body = self._run, self._board, place.body
        contents = list(place.contents())
        failure = change.node.failure if change.node else None
        why = failure and _cancelled_by(run, (inner.path for inner in contents), failure, f"step {place.path!r}")
        nodes = {}
        for inner in contents:
            node = run.nodes.get(inner.path, PENDING)
            if node.status in OPEN and node.attempt and not is_in_flight(run, inner.path):
                nodes[inner.path] = self._ended(_cancelled(node, why))
            inner.settled = True
            board.slots.release(inner)
        change.nodes = nodes or None
        for each in (place, *contents):
            board.pauses.clear(each)
            board.timeouts.forget(each)
            if each.body:
                each.body.closed, each.body = True, None
        if contents or (isinstance(body, Scope) and ("stop", place.path, body.lap) in board.jobs):
            board.withdraw_jobs(place.path)
        if place.fan:
            self._writer.reducing.forget(place.path)


def run_ending(ledger: Ledger, ending: Ending) -> Change:
    """The change that finishes a run, and with it every step and question that is still open."""
    run, failure = ledger.run, ending.failure
    change = Change(ending.transition, detail=ending.detail, status=ending.status, failure=failure, released=True)
    if ending.status != "completed":
        why = _cancelled_by(run, run.nodes, failure, "the run") if failure and ending.status == "failed" else None
        change.nodes = {
            path: replace(_cancelled(node, why), finished_at_ms=ledger.now_ms, waits=(), due_at_ms=None)
            for path, node in run.nodes.items()
            if node.status in ("running", "suspended") or (node.status == "pending" and node.attempt)
        }
    change.interrupts = dict.fromkeys(run.interrupts) or None
    return change


def run_stopping(ledger: Ledger, ending: Ending) -> Change:
    """Likewise, unless the run has work to undo. Then that, and work that it must finish first, is all that stays."""
    run, last = ledger.run, run_ending(ledger, ending)
    unsettled = (undo for _, _, undo in each_undo(run.undos) if undo.is_open)
    if not any(ending.status != "completed" or undo.due or undo.state != "owed" for undo in unsettled):
        return last
    change = Change(transitions.UNDOING, detail={**(ending.detail or {}), "status": ending.status}, ending=ending)
    change.status = "running" if run.status == "suspended" else None
    change.nodes = {
        path: replace(run.nodes[path], waits=()) if is_in_flight(run, path) else node
        for path, node in (last.nodes or {}).items()
        if not is_undo(path)
    }
    change.interrupts = {key: None for key, each in run.interrupts.items() if not is_undo(each.node_name)} or None
    return change


def _result_lost(place: Place, failure: WorkflowFailure) -> WorkflowFailure:
    return replace(failure, in_doubt=True) if place.vertex.step.undo else failure


def _may_retry(place: Place, node: Node, failure: WorkflowFailure) -> bool:
    return has_attempts_left(place.vertex.step.retry_policy, node.attempt, failure) and not place.maps


def _cancelled(node: Node, why: WorkflowFailure | None) -> Node:
    return replace(node, status="cancelled", failure=why or node.failure)


def _cancelled_by(run: Run, suspects: Iterable[str], failure: WorkflowFailure, otherwise: str) -> WorkflowFailure:
    """The error of the steps that `failure` cuts short. It names whichever of the suspects had that failure."""
    nodes = ((path, run.nodes.get(path, PENDING)) for path in suspects)
    culprits = (f"step {path!r}" for path, node in nodes if node.status == "failed" and node.failure == failure)
    return WorkflowFailure(f"Cancelled because {next(culprits, otherwise)} failed.", "Cancelled")


def _without_traceback(error: ValidationError) -> WorkflowFailure:
    """For a fault that the scheduler found. Its own traceback would tell the user nothing."""
    return WorkflowFailure(str(error), "ValidationError", permanent=True)
