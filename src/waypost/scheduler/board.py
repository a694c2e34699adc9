"""What the parts of the scheduler share while a run is loaded. None of it is stored."""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from waypost.history import transitions
from waypost.history.failure import WorkflowFailure
from waypost.history.format import Change
from waypost.history.paths import inside, is_undo
from waypost.history.records import Node
from waypost.scheduler.concurrency import Slots
from waypost.scheduler.jobs import Execute, Job, JobKey, Orders
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.timeouts import ContainerTimeouts
from waypost.scheduler.timers import Timers
from waypost.scheduler.tree import Place, Scope
from waypost.scheduler.undo_book import UndoBook, is_in_flight, runs_to_its_end


class Board:
    def __init__(self, ledger: Ledger, running: Iterable[JobKey]) -> None:
        self.ledger = ledger
        self.run = ledger.run

        # Places that may be able to move, and scopes in which everything has settled.
        self.agenda: deque[Place | Scope] = deque()
        # Containers that a failure must end, once the agenda is empty. None is the run itself.
        self.failing: deque[tuple[Place | None, WorkflowFailure]] = deque()

        self.pauses = Timers()  # Sleeps and backoffs.
        self.deadlines = Timers()  # Of questions, signals and nested workflows.
        self.timeouts = ContainerTimeouts(ledger, self.deadlines)
        self.slots = Slots()
        self.waiting: dict[str, Place] = {}  # By path, the steps with waits that only the driver can end.

        self.book = UndoBook(ledger.run)
        self.strays: set[str] = set()  # See `undoing.py`.
        self._halted: list[JobKey] = []  # Since the last orders.

        self.jobs: dict[JobKey, Job] = {}  # All that the driver should have going.
        self._opened: list[Job] = []  # Since the last orders.
        self._withdrawn = dict.fromkeys(running)  # Likewise.

    def starting(self, place: Place, node: Node) -> Change:
        """The change that begins a step's next attempt, or wakes it from a wait."""
        turn = self.run.sequence + 1
        if node.status == "suspended":
            node = replace(node, status="running", turn=turn)
        else:
            key = node.key or self.ledger.mint("wfs", place.identity)
            began = node.started_at_ms or self.ledger.now_ms
            node = Node("running", node.attempt + 1, key, turn, began, waits=node.waits)
        woken = self.timeouts.wake_around(place) if place.parent else None
        return Change(transitions.STEP_START, place.path, node=node, space=place.scope.space, nodes=woken)

    def clear_timers(self, place: Place) -> None:
        self.pauses.clear(place)
        self.deadlines.clear(place)
        self.waiting.pop(place.path, None)

    def open_job(self, job: Job) -> None:
        self.jobs[job.key] = job
        self._opened.append(job)
        self._withdrawn.pop(job.key, None)  # The driver may have it going, or have its report.

    def consult(self, job: Job, place: Place | None) -> None:
        """Have the driver call one of the user's conditions, unless it is doing so."""
        if job.key not in self.jobs:
            self.open_job(job)
            if place:
                self.slots.hold_for_condition(job.key, place)

    def close_job(self, key: JobKey) -> Job | None:
        self.slots.release_for_condition(key)
        return self.jobs.pop(key, None)

    def withdraw_jobs(self, path: str) -> None:
        """Have the driver stop the jobs at this path and inside it. The run itself is the empty path."""
        for key in [key for key in self.jobs if key[1] == path or inside(key[1], path)]:
            if not (self.run.undos and self._spare(self.jobs[key])):
                self.close_job(key)
                self._withdrawn[key] = None

    def _spare(self, job: Job) -> bool:
        path = job.key[1]
        if not isinstance(job, Execute):
            return False
        if self.run.nodes[path].status != "running":
            self.strays.discard(path)
            return False
        if path not in self.strays and is_in_flight(self.run, path):
            self.make_stray(job)
        return path in self.strays or is_undo(path)

    def make_stray(self, job: Execute) -> None:
        self.strays.add(job.place.path)
        job.place.settled = True
        if not runs_to_its_end(job.place):
            job.halted = True
            self._halted.append(job.key)

    def stop_walking(self) -> None:
        """The run has ended, or has only its undos left to do."""
        self.withdraw_jobs("")
        self.slots = Slots()
        for each in (self.agenda, self.failing, self.waiting, self.timeouts.awake, self.timeouts.timed):
            each.clear()
        self.pauses.clear_all()
        self.deadlines.clear_all()

    def take_orders(self) -> Orders:
        jobs = self.jobs
        start = [job for job in self._opened if job.key in jobs]
        orders = Orders(start, list(self._withdrawn), not jobs, self._halted)
        self._opened, self._withdrawn, self._halted = [], {}, []
        return orders
