"""The scheduler: reports come in, and changes and orders go out.

Every step goes the same way, and `_visit` moves it as far along as the run allows:

    its sources settle -> its edges are decided -> its gate before -> it works -> its gate after -> it settles

| Module | Holds |
|---|---|
| `routing.py` | The way to a step and on from it: with `edges.py` what is taken, and with `gates.py` approvals |
| `cycles.py` | The way through a cycle, from visit to visit |
| `leaves.py` | The work of a function or an agent, and with `waits.py` its waits |
| `nesting.py`, `for_each.py` | The work of a step that has other steps inside |
| `endings.py` | How an attempt or the run ends: results, failures, retries, cancelling |
| `undoing.py` | Undoing finished work, of which `undo_book.py` keeps account |
| `board.py` | What those share. They pass a step to each other by putting it on its agenda |

A visit reads only the run, and repeating it does no harm. So there is no recovery code: a loaded run is walked from
its entrypoints, through all that it has done, to wherever it left off. For that to work, each single change must
leave the run in a state from which the walk is right.
"""

from collections.abc import Iterable

from waypost.definition.plan import Plan
from waypost.history import transitions
from waypost.history.calls import ENTRY_TYPES
from waypost.history.checkpoint import FINISHED
from waypost.history.format import Change
from waypost.history.records import PENDING
from waypost.scheduler import commands
from waypost.scheduler.board import Board
from waypost.scheduler.endings import Endings
from waypost.scheduler.for_each import ForEach
from waypost.scheduler.jobs import (
    CheckEdges,
    CheckRetry,
    CheckStop,
    Execute,
    Failed,
    Job,
    JobKey,
    Orders,
    Report,
    Verdict,
)
from waypost.scheduler.leaves import Leaves
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.nesting import Nesting
from waypost.scheduler.routing import Routing
from waypost.scheduler.tree import OPEN, Place
from waypost.scheduler.undoing import Undoing


class Scheduler:
    def __init__(self, plan: Plan, ledger: Ledger, running: Iterable[JobKey] = (), replays: Iterable[str] = ()) -> None:
        """`running` are the jobs that the driver still has from an earlier scheduler of this run.

        `replays` are waiting steps that are to run again although none of their waits is over.
        """
        self._replays = set(replays)
        self._ledger, self._run = ledger, ledger.run
        self._board = board = Board(ledger, running)
        self._endings = endings = Endings(board, plan)
        self._routing = Routing(board, endings)
        self._leaves = Leaves(board, endings)
        self._nesting = Nesting(board, endings)
        self._for_each = ForEach(board, endings)
        self._undoing = Undoing(board, plan, endings, self._leaves)

        self._deadline_ms = self._run.header.deadline_ms

        self._is_halted = any(interrupt.kind == "crashes" for interrupt in self._run.interrupts.values())
        if not self._is_halted and self._run.status not in FINISHED:
            self._undoing.pick_up()
            if not self._run.ending:
                self._nesting.open_scope(plan, None)

    def advance(self, reports: Iterable[Report], now_ms: int, *, start_steps: bool = True) -> Orders:
        """Take in what has happened, and add every change that follows to the ledger."""
        board = self._board
        self._ledger.now_ms = now_ms
        self._work_off_agenda()
        for report in reports:
            self._receive(report)
        if self._deadline_ms is not None and self._deadline_ms <= now_ms:
            self._time_out()
        board.agenda += board.pauses.expire(now_ms) + board.deadlines.expire(now_ms)
        while self._work_off_agenda():
            if board.failing:  # Nothing starts in a workflow that is about to fail.
                self._endings.abort(*board.failing.popleft())
            elif start_steps and (place := board.slots.next()):
                (self._leaves.start if place.queued else self._visit)(place)
            elif self._is_halted or not (self._run.undos and self._undoing.move()):
                self._stop_idle_timeouts()
                break
        return board.take_orders()

    def revisit(self, paths: Iterable[str]) -> None:
        """The driver has put the end of a wait of each of these steps into the ledger."""
        self._board.agenda += filter(None, map(self._board.waiting.get, paths))

    def next_pause(self) -> int | None:
        """When the next sleep or backoff ends. A caller may wait for that, unlike for a deadline."""
        return self._board.pauses.next()

    def next_due(self) -> int | None:
        """When the run can next move without a report."""
        times = self._board.pauses.next(), self._board.deadlines.next(), self._deadline_ms
        return min((time for time in times if time is not None), default=None)

    def suspend(self) -> None:
        """With no job left, let go of the run until an answer, a signal or its next timer."""
        timeouts = self._board.timeouts
        self._ledger.suspend(timeouts.put_to_sleep(timeouts.awake), self.next_due())

    def _time_out(self) -> None:
        self._deadline_ms = None
        if not self._run.ending:
            commands.cancel(self._ledger, f"The run timed out after {self._run.header.timeout_ms} ms.", "RunTimeout")
            self._board.stop_walking()

    def _work_off_agenda(self) -> bool:
        """Return whether the run goes on."""
        run, agenda = self._run, self._board.agenda
        while agenda and run.status == "running":
            entry = agenda.popleft()
            if isinstance(entry, Place):
                self._visit(entry)
            elif not entry.closed:
                self._nesting.end_scope(entry)
        return run.status == "running"

    def _visit(self, place: Place) -> None:
        if place.settled or place.queued or (place.fan or place.scope).closed:
            return
        if place.tour:
            self._routing.go_round(place, place.tour)
            return
        node = self._run.nodes.get(place.path, PENDING)
        if not place.admitted and not self._routing.admit(place, node):
            return
        if self._run.undos and self._undoing.holds(place, node):
            return
        if node.status not in OPEN:
            self._routing.conclude(place, node)
        elif node.status == "pending" and (node.due_at_ms or 0) > self._ledger.now_ms:
            self._board.pauses.set(place, node.due_at_ms or 0)
        elif place.maps:
            self._for_each.work(place, node)
        elif place.vertex.plan:
            self._nesting.work(place, node, place.vertex.plan)
        elif node.status == "suspended" and place.path in self._replays:
            self._replays.remove(place.path)
            self._board.slots.ask(place)
        else:
            self._leaves.work(place, node)

    def _receive(self, report: Report) -> None:
        """The report of a job that has been withdrawn comes too late, and is dropped."""
        key, result = report
        if isinstance(result, ENTRY_TYPES):
            self._leaves.record(key, result)
            if key[1] in self._run.undos:
                self._undoing.notice(key[1], result)
        elif (job := self._board.close_job(key)) is None:
            pass
        elif isinstance(result, Verdict):
            self._decided(job, result)
        elif key[1] in self._board.strays and isinstance(job, Execute):
            self._undoing.stray_executed(job.place, result)
        elif isinstance(job, Execute):
            (self._undoing if job.place.vertex.undoes else self._leaves).executed(job.place, result)
        else:
            assert isinstance(result, Failed)
            # A condition that raises fails the run. It has no node, so the change says where it was.
            self._endings.finish("failed", result.failure, detail={"condition": key[0], "path": key[1]})

    def _decided(self, job: Job, verdict: Verdict) -> None:
        if isinstance(job, CheckEdges):
            self._routing.decided(job, verdict)
        elif isinstance(job, CheckStop):
            self._nesting.end_lap(job.scope, stop=verdict.values[0])
        elif isinstance(job, CheckRetry):
            self._endings.fail(job.place, job.failure, retry=verdict.values[0])

    def _stop_idle_timeouts(self) -> None:
        timeouts = self._board.timeouts
        if timeouts.timed and (idle := timeouts.idle(self._board.jobs.values())):
            self._ledger.add(Change(transitions.STEP_SUSPENDED, nodes=timeouts.put_to_sleep(idle)))
