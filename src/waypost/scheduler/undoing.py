"""Undoing finished work, one piece at a time and the newest first.

A run that is to end with work undone gets an `ending`, and from then on the walk through its plan stands still. A step
whose failure is handled is *held* until the work inside it is undone. Calls that came to nothing are marked by the code
that made them. In each case the wanted entries of `Run.undos` come here, and each runs as a step, at its own path.

A workflow that ends cuts off the steps in it, but for those with work in flight that has an undo. Such a *stray* keeps
its job until that work is over, and no undo begins before then.
"""

import dataclasses

from msgspec.structs import replace

from waypost.calls.retries import has_attempts_left
from waypost.definition.plan import Plan
from waypost.definition.undos import undo_vertex
from waypost.history import transitions, undos
from waypost.history.calls import Entry
from waypost.history.format import Change
from waypost.history.paths import around, made_in, made_within, undo_path
from waypost.history.records import PENDING, Effect, Node, Record
from waypost.history.undos import Undo
from waypost.history.values import JsonObject
from waypost.scheduler import gates
from waypost.scheduler.board import Board
from waypost.scheduler.endings import Endings, run_ending
from waypost.scheduler.jobs import Completed, Execute, Failed, Outcome, Refused, Waiting
from waypost.scheduler.leaves import Leaves
from waypost.scheduler.places import Places
from waypost.scheduler.queries import input_of
from waypost.scheduler.tree import OPEN, Place
from waypost.scheduler.waits import withdrawn

_Id = tuple[str, str]  # An entry's path, and its id there.


class Undoing:
    def __init__(self, board: Board, plan: Plan, endings: Endings, leaves: Leaves) -> None:
        self._board, self._ledger, self._run = board, board.ledger, board.run
        self._endings, self._leaves = endings, leaves
        self._places = Places(plan)
        self._wanted: dict[_Id, None] = {}  # Unless `_is_sorted` is false, the next is the last.
        self._is_sorted = True
        self._current: tuple[_Id, Place] | None = None
        self._held: dict[str, Place] = {}
        self._ending: object = None  # As it was when the wanted entries were gathered.

    def pick_up(self) -> None:
        """For a run that has just been loaded."""
        run = self._run
        for path in run.undos:
            self._gather(path)
            node = run.nodes.get(path, PENDING)
            outer = (run.nodes[each].status for each in around(path) if each in run.nodes)
            is_stray = run.ending or any(status not in ("running", "suspended") for status in outer)
            if is_stray and node.status == "running" and path in run.views:
                place, view = self._places.at(path), run.views[path]
                job = Execute(("step", path, node.turn), place, node, view, input_of(run, place, view), again=True)
                self._board.open_job(job)
                self._board.make_stray(job)

    def _gather(self, path: str) -> None:
        ending = self._run.ending
        for key, undo in self._run.undos.get(path, {}).items():
            if undo.is_open and (undo.due or (ending and (ending.status != "completed" or undo.state != "owed"))):
                self._wanted[path, key], self._is_sorted = None, False

    def notice(self, path: str, entry: Entry) -> None:
        """A step has saved something, which may have made a call of it due, or ended one that was."""
        if not isinstance(entry, list):
            key = undos.undo_id(self._run.nodes[path].key, entry.name)
            undo = self._run.undos[path].get(key)
            if (undo and undo.due and undo.is_open) or (path, key) in self._wanted:
                self._wanted[path, key], self._is_sorted = None, False
                self._release(path)

    # Holding steps back

    def holds(self, place: Place, node: Node) -> bool:
        """Whether the step must wait before it goes on from its end, or begins another attempt."""
        run, path = self._run, place.path
        if node.status in ("running", "suspended"):
            self._serve_waits(place, node)
            return False
        is_handled = node.handled or (node.status == "cancelled" and bool(place.vertex.on_reject))
        paths = self._board.book.within(path) if is_handled or node.status == "pending" else []
        if not any(each in self._board.strays for each in paths):
            unsettled = [each for each in paths if any(undo.is_open for undo in run.undos[each].values())]
            if not (is_handled and unsettled):
                return False
            if any(undo.is_open and not undo.due for each in unsettled for undo in run.undos[each].values()):
                self._ledger.add(Change(transitions.UNDO_MARKED, path, disowned=tuple(unsettled)))
                for each in unsettled:
                    self._gather(each)
        self._held[path] = place
        return True

    def _serve_waits(self, place: Place, node: Node) -> None:
        """A called workflow that has failed waits for its own undos, before its caller learns of that."""
        run, path = self._run, place.path
        for wait in (wait for wait in node.waits if wait.kind == "undo" and wait.name not in run.records.get(path, {})):
            wanted = filter(None, (run.undos[path].get(key) for step, key in self._wanted if step == path))
            if any(undo.is_open and made_within(undo.call, made_in(wait.name)) for undo in wanted):
                self._held[path] = place
            else:
                effect = Effect(wait.name, Record(wait.hash, at_ms=self._ledger.now_ms))
                self._ledger.add(Change(transitions.EFFECT, path, detail={"name": wait.name}, effect=effect))

    def _release(self, path: str) -> None:
        if self._held and not self._run.ending:
            self._board.agenda += filter(None, (self._held.pop(each, None) for each in (*around(path), path)))

    # Taking the next

    def move(self) -> bool:
        """Call it when nothing else can move. It returns whether anything has."""
        run = self._run
        if run.ending is not self._ending:
            self._ending = run.ending
            for path in run.undos:
                self._gather(path)
            if self._current:  # The board has forgotten its timers and its turn.
                self._current[1].queued = False
                self._board.agenda.append(self._current[1])
                return True
        if self._current or self._board.strays or not (self._is_sorted or self._sort()):
            return False
        if self._wanted:
            return self._take_up(next(reversed(self._wanted)))
        if ending := run.ending:
            self._ledger.add(run_ending(self._ledger, ending))
        return ending is not None

    def _sort(self) -> bool:
        """Return False if some of the work has yet to finish."""
        run = self._run
        found = {(path, key): run.undos[path].get(key) for path, key in self._wanted}
        wanted = {at: undo for at, undo in found.items() if undo and undo.is_open}
        if any(undos.is_at_work(key, undo, run.nodes[path]) for (path, key), undo in wanted.items()):
            return False
        self._wanted = dict.fromkeys(sorted(wanted, key=lambda at: self._urgency(at[0], wanted[at])))
        self._is_sorted = True
        return True

    def _urgency(self, path: str, undo: Undo) -> tuple[object, ...]:
        """One that has begun goes on. Then a workflow or an item that failed has its own work undone first."""
        nodes = self._run.nodes
        failed = sum(nodes.get(each, PENDING).status == "failed" for each in around(path))
        if undo.call and nodes[path].status == "failed":
            place = self._places.at(path)
            failed += bool(place.fan or place.vertex.body)
        has_begun = undo.question is not None or _path_of(path, undo) in nodes
        return has_begun, undo.due, failed, undo.ended or undo.began

    def _take_up(self, at: _Id) -> bool:
        run, (path, key) = self._run, at
        undo = run.undos[path][key]
        own_path = _path_of(path, undo)
        node = run.nodes.get(own_path, PENDING)
        if undo.question in run.interrupts:
            return False
        if answer := run.answers.get(undo.question or ""):
            change = Change(transitions.UNDO_MARKED, own_path)
            if answer.approved:
                gives_result = undo.doubt is not None and answer.value not in (None, True)
                result = answer.value if gives_result else undo.result
                change.undos = {path: {key: replace(undo, state="owed", question=None, result=result)}}
                change.nodes = {own_path: Node(key=node.key)}
                self._ledger.add(change)
            else:
                self._close(at, change, undo.closed("waived"))
        elif not (undo.call or self._places.at(path).vertex.step.undo):  # Its entry only kept it from being cut off.
            self._close(at, Change(transitions.UNDO_MARKED, own_path), undo.closed("waived"))
        elif undo.state != "owed" or node.status not in OPEN:
            self._ask(at, undo, node)
        else:
            self._current = at, self._place_of(path, undo)
            self._board.agenda.append(self._current[1])
        return True

    def _place_of(self, path: str, undo: Undo) -> Place:
        work, own_path = self._places.at(path), _path_of(path, undo)
        if not (undo.call or undo.doubt):
            undo = replace(undo, result=self._run.outputs.get(path))
        vertex = undo_vertex(work.vertex, work.types, undo, self._ledger.mint("undo", own_path))
        scope = dataclasses.replace(work.scope, holder=None, lap=None, space="", capacities=(), places={})
        return Place(own_path, vertex, scope, (), admitted=True)

    def _ask(self, at: _Id, undo: Undo, node: Node) -> None:
        (path, key), what = at, undo.describe(at[0])
        if undo.state == "owed":
            error = node.failure.message if node.failure else "It was cancelled."
            reason = f"The undo of {what} failed: {error.rstrip('.')}. Try again? A refusal leaves the work as it is."
        else:
            undo = replace(undo, state="doubtful", doubt=undo.doubt or undos.CUT_OFF)
            error = (undo.doubt or undos.CUT_OFF).message
            reason = (
                f"Nobody can know whether {what} took effect: {error.rstrip('.')}. "
                "Undo it? A refusal leaves it as it is."
            )
        payload: JsonObject = {"step": path, "error": error}
        if undo.task:
            payload |= {"task": undo.task.name, "arguments": undo.task.arguments}
        about: JsonObject = {"kind": "undo", "failed": undo.state == "owed"}
        asked = self._ledger.interrupt(_path_of(path, undo), reason, payload, about)
        change = Change(transitions.INTERRUPT, asked.node_name, interrupts={asked.interrupt_id: asked})
        change.undos = {path: {key: replace(undo, question=asked.interrupt_id)}}
        self._ledger.add(change)

    def _close(self, at: _Id, change: Change, closed: Undo) -> None:
        change.undos = {at[0]: {at[1]: closed}}
        self._ledger.add(change)
        del self._wanted[at]
        self._release(at[0])

    # Outcomes

    def executed(self, place: Place, outcome: Outcome) -> None:
        """Of an undo."""
        assert self._current is not None
        run, (at, _) = self._run, self._current
        node, refusal = run.nodes[place.path], gates.uncaught_refusal(run, place.path)
        is_retried = isinstance(outcome, Failed) and outcome.retry
        if isinstance(outcome, Waiting) or (
            is_retried and has_attempts_left(place.vertex.step.retry_policy, node.attempt, outcome.failure)  # type: ignore[union-attr]
        ):
            self._leaves.executed(place, outcome)
            return
        self._current, place.settled = None, True
        self._board.clear_timers(place)
        change = Change(transitions.STEP_FINISH, place.path, interrupts=withdrawn(run, node.waits))
        failure = outcome.failure if isinstance(outcome, Failed | Refused) else refusal
        if failure:
            change.node = replace(node, status="failed", failure=failure, waits=(), finished_at_ms=self._ledger.now_ms)
            self._ledger.add(change)
        else:
            change.node = Node("completed", node.attempt)
            self._close(at, change, run.undos[at[0]][at[1]].closed("undone"))

    def stray_executed(self, place: Place, outcome: Outcome) -> None:
        """A result counts like any other. Without one the step is cancelled, or left to its workflow's next attempt."""
        run, board, path = self._run, self._board, place.path
        board.strays.remove(path)
        board.slots.release(place)
        if isinstance(outcome, Completed) and not (outcome.skipped or gates.uncaught_refusal(run, path)):
            self._endings.complete(place, outcome)
        else:
            self._stop_stray(place, outcome)
        self._gather(path)
        self._release(path)

    def _stop_stray(self, place: Place, outcome: Outcome) -> None:
        run, path, node = self._run, place.path, self._run.nodes[place.path]
        failure = outcome.failure if isinstance(outcome, Failed | Refused) else None
        change = Change(transitions.STEP_CANCELLED, path)
        change.node = replace(node, status="cancelled", failure=failure, waits=(), finished_at_ms=self._ledger.now_ms)
        self._board.book.stopping(place, change)
        if isinstance(outcome, Waiting):
            resting = undos.at_rest(run.undos[path], node, (ask.wait for ask in outcome.asks), run.sequence + 1)
            change.undos = {path: resting} if resting else None
        outer = [run.nodes[each].status for each in around(path) if each in run.nodes]
        if "pending" in outer and not (run.ending or {"failed", "cancelled"} & set(outer)):
            questions = tuple(wait for wait in node.waits if wait.interrupt_id in run.interrupts)
            change.node = Node(key=node.key, waits=questions)
        self._ledger.add(change)


def _path_of(path: str, undo: Undo) -> str:
    return undo_path(path, undo.began if undo.call else None)
