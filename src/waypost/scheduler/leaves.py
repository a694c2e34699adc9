"""The work of a leaf: a step that runs a function or an agent.

pending -> waits for a slot -> running -> ended
                  ^               |
                  +-- suspended <-+
"""

from msgspec.structs import replace

from waypost.errors import ValidationError
from waypost.history import transitions
from waypost.history.calls import Entry
from waypost.history.format import Change
from waypost.history.patch import diff_member
from waypost.history.records import PENDING, Effect, Mark, Node
from waypost.history.values import JsonObject, JsonValue
from waypost.scheduler import gates, waits
from waypost.scheduler.board import Board
from waypost.scheduler.endings import Endings
from waypost.scheduler.jobs import Completed, Execute, Failed, JobKey, Outcome, Refused, Restarted, Waiting
from waypost.scheduler.queries import input_of
from waypost.scheduler.tree import Place
from waypost.scheduler.undo_book import runs_to_its_end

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
                if job := self._execute(place, node, self._run.views.get(place.path)):
                    job.again = True
            if node.waits and ("step", place.path, node.turn) in board.jobs:
                waits.serve_waits(self._ledger, place.path, node)
                self._set_timers(place, node)
        elif node.status == "pending" or waits.serve_waits(self._ledger, place.path, node):
            board.slots.ask(place)
        else:
            self._set_timers(place, node)

    def _set_timers(self, place: Place, node: Node) -> None:
        board = self._board
        board.clear_timers(place)
        board.waiting[place.path] = place
        for wait in node.waits:
            if wait.due_at_ms is not None and not waits.is_over(self._run, place.path, wait):
                (board.pauses if wait.kind == "sleep" else board.deadlines).set(place, wait.due_at_ms)

    def start(self, place: Place) -> None:
        """It has its slot."""
        run, path = self._run, place.path
        node = run.nodes.get(path, PENDING)
        place.queued = False
        change = self._board.starting(place, node)
        change.view = path not in run.views
        if runs_to_its_end(place) or place.vertex.may_hide_undoable_calls:
            self._board.book.starting(place, change)
        if node.waits:
            over = tuple(wait for wait in node.waits if waits.is_over(run, path, wait))
            change.interrupts = waits.withdrawn(run, over)
            change.node, change.waits = replace(change.node or node, waits=()), dict.fromkeys(w.name for w in over)
            self._board.agenda.append(place)  # Its other waits go on while it runs.
        if (undo := place.vertex.undoes) and undo.call:
            change.detail = {"undoes": undo.call}
        self._ledger.add(change)
        job = self._execute(place, run.nodes[path], run.views[path])
        step = place.vertex.step
        if job and node.status == "suspended":
            job.wakes = node.turn
        if job and change.view and (step.input_template or step.prompt):
            change.detail = {"input": _preview(job.input)}

    def record(self, key: JobKey, entry: Entry) -> None:
        """A call on a thread can outlive its attempt. It is still recorded if another attempt could replay it."""
        run, path, job = self._run, key[1], self._board.jobs.get(key)
        if isinstance(entry, Effect):
            lasts = not (entry.record.per_attempt or entry.record.open)
            is_done = path not in run.nodes or run.nodes[path].status == "completed"
            if job or (lasts and run.status == "running" and not is_done):
                kind = transitions.CALL_START if entry.record.open and not entry.tries_again else transitions.EFFECT
                self._ledger.add(Change(kind, path, detail={"name": entry.name}, effect=entry))
        elif isinstance(job, Execute):
            if isinstance(entry, Mark):
                self._ledger.add(waits.marking(run, path, entry))
            elif path not in self._board.strays:  # A cancelled step asks nobody.
                waits.open_waits(self._ledger, path, entry)
            agenda = self._board.agenda
            if run.nodes[path].waits and not (agenda and agenda[-1] is job.place):
                agenda.append(job.place)

    def executed(self, place: Place, outcome: Outcome) -> None:
        self._board.slots.release(place)
        if isinstance(outcome, Completed | Restarted):
            if refusal := gates.uncaught_refusal(self._run, place.path):
                self._endings.cancel(place, refusal)
            elif isinstance(outcome, Restarted):
                self._continue_as_new(place, outcome.arguments)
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

    def _continue_as_new(self, place: Place, arguments: JsonObject) -> None:
        """It gets a new key, so that its calls do too. A run's own function also has the arguments as its state.

        Its waits are withdrawn, or the answer to an old question could pass for that to a new one of the same name.
        """
        run, path = self._run, place.path
        node, key = run.nodes[path], self._ledger.mint("wfs", f"{place.identity}\0{run.sequence}")
        change = Change(
            transitions.CONTINUED, path, space=place.scope.space, interrupts=waits.withdrawn(run, node.waits)
        )
        change.waits = dict.fromkeys(wait.name for wait in node.waits)
        change.node = Node("running", 1, key, run.sequence + 1, node.started_at_ms)
        if place.scope.plan.body:
            change.state = {name: diff_member(run.state, name, value) for name, value in arguments.items()} or None
            change.view = True
        change.arguments = {} if change.view else arguments
        self._ledger.add(change)
        self._board.clear_timers(place)
        self._board.agenda.append(place)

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


def _preview(text: JsonValue) -> JsonValue:
    if not isinstance(text, str):  # A template with attachments gives a list of parts.
        return [_preview(part) if isinstance(part, str) else part for part in text]
    cut = len(text) > _INPUT_PREVIEW_CHARS
    return f"{text[:_INPUT_PREVIEW_CHARS]} [... {len(text):,} characters in all]" if cut else text
