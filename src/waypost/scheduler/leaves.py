"""The work of a leaf: a step that runs a function or an agent.

pending -> waits for a slot -> running -> ended
                  ^               |
                  +-- suspended <-+
"""

from msgspec.structs import replace

from waypost.errors import ValidationError
from waypost.history import transitions
from waypost.history.format import Change
from waypost.history.records import PENDING, Effect, Node
from waypost.history.values import JsonObject
from waypost.scheduler import gates, waits
from waypost.scheduler.board import Board
from waypost.scheduler.endings import Endings
from waypost.scheduler.jobs import Completed, Execute, Failed, JobKey, Outcome, Refused, Waiting
from waypost.scheduler.queries import input_of
from waypost.scheduler.tree import Place

_INPUT_PREVIEW_CHARS = 2000


class Leaves:
    def __init__(self, board: Board, endings: Endings) -> None:
        self._board, self._ledger, self._run = board, board.ledger, board.run
        self._endings = endings

    def work(self, place: Place, node: Node) -> None:
        board = self._board
        if node.status == "running":
            if ("step", place.path, node.turn) not in board.jobs:  # It was in flight when the run was loaded.
                board.slots.occupy(place)
                self._execute(place, node, self._run.views.get(place.path))
        elif node.status == "pending" or waits.serve_waits(self._ledger, place.path, node):
            board.slots.ask(place)
        else:
            for wait in node.waits:
                if wait.due_at_ms is not None:
                    (board.pauses if wait.kind == "sleep" else board.deadlines).set(place, wait.due_at_ms)

    def start(self, place: Place) -> None:
        """It has its slot."""
        run, path = self._run, place.path
        node = run.nodes.get(path, PENDING)
        place.queued = False
        change = self._board.starting(place, node)
        change.view = path not in run.views
        if node.waits:
            over = tuple(wait for wait in node.waits if waits.is_over(run, path, wait))
            change.interrupts = waits.withdrawn(run, over)
            change.node = replace(change.node or node, waits=tuple(wait for wait in node.waits if wait not in over))
            self._board.clear_timers(place)
        self._ledger.add(change)
        job = self._execute(place, run.nodes[path], run.views[path])
        step = place.vertex.step
        if job and change.view and (step.input_template or step.prompt):
            change.detail = {"input": _preview(job.input)}

    def record(self, key: JobKey, effect: Effect) -> None:
        """An effect on a thread can outlive its attempt. It is still recorded if another attempt could replay it."""
        run, path = self._run, key[1]
        if key in self._board.jobs or (
            run.status == "running" and not effect.record.per_attempt and run.nodes[path].status != "completed"
        ):
            self._ledger.add(Change(transitions.EFFECT, path, detail={"name": effect.name}, effect=effect))

    def executed(self, place: Place, outcome: Outcome) -> None:
        self._board.slots.release(place)
        if isinstance(outcome, Completed):
            if refusal := gates.uncaught_refusal(self._run, place.path):
                self._endings.cancel(place, refusal)
            elif outcome.skipped:
                self._endings.skip(place)
            else:
                self._endings.complete(place, outcome)
        elif isinstance(outcome, Waiting):
            waits.suspend_step(self._ledger, place.path, self._run.nodes[place.path], outcome)
            self._board.agenda.append(place)
        elif isinstance(outcome, Failed):
            self._endings.fail(place, outcome.failure, retry=outcome.retry)
        elif isinstance(outcome, Refused):
            self._endings.cancel(place, outcome.failure)

    def _execute(self, place: Place, node: Node, view: JsonObject | None) -> Execute | None:
        state = self._run.lend(place.scope.space) if view is None else view
        try:
            job = Execute(("step", place.path, node.turn), place, node, state, input_of(self._run, place, state))
        except ValidationError as error:
            self._board.slots.release(place)
            self._endings.fail_invalid(place, error)
            return None
        self._board.open_job(job)
        return job


def _preview(text: str) -> str:
    cut = len(text) > _INPUT_PREVIEW_CHARS
    return f"{text[:_INPUT_PREVIEW_CHARS]} [... {len(text):,} characters in all]" if cut else text
