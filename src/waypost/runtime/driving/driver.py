"""The driver owns one run: it asks the scheduler, commits what that decided, and only then does it.

While a commit is on its way, reports gather, and share the next. If someone else has written to the run
meanwhile, the commit is refused; the driver loads the run again and gives the new scheduler the same reports.
"""

import asyncio
import contextlib
import time
from typing import Any

from waypost import clock
from waypost.errors import WaypostError, WorkflowLeaseLostError
from waypost.history import children, transitions
from waypost.history.checkpoint import FINISHED
from waypost.history.format import Change
from waypost.history.limits import waits_at_limits
from waypost.history.patch import diff_member
from waypost.history.run import Run
from waypost.history.snapshot import take_snapshot
from waypost.runtime import events
from waypost.runtime.driving.bell import Bell
from waypost.runtime.driving.children import ChildWatch
from waypost.runtime.driving.parking import Parking
from waypost.runtime.driving.setup import Setup
from waypost.runtime.driving.tasks import JobTasks
from waypost.runtime.driving.tenure import Standing, Tenure
from waypost.runtime.driving.turnstile import RunTurnstile
from waypost.runtime.events import WorkflowEvent
from waypost.runtime.jobs.remote import goes_to
from waypost.runtime.jobs.runner import JobRunner
from waypost.runtime.jobs.spans import Spans
from waypost.runtime.stopped_turns import histories_after_stops
from waypost.scheduler import ownership
from waypost.scheduler.jobs import Execute, Job, Report
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.scheduler import Scheduler
from waypost.stores.journal import Outdated, lease_lost
from waypost.stores.protocols import WorkflowExecutionLease

SHORT_WAIT_MS = 60_000  # A caller sits out a sleep or a backoff up to this long.
_MANY_IN_LINE = 20
_LONGEST_NAP_SECONDS = 0.25  # The time of day can jump.
_LATE_CALL_SECONDS = 5  # How long a failing run waits for calls that are on threads.


def can_move(run: Run) -> bool:
    """A run that found its code changed can, as the old code may be back. So can one that waits for children
    or at a limit.
    """
    if run.status == "running" or (run.due_at_ms is not None and run.due_at_ms <= clock.now_ms()):
        return True
    has_changed = any(interrupt.kind == "changed" for interrupt in run.interrupts.values())
    return has_changed or bool(children.awaited(run) or waits_at_limits(run))


def opening(run: Run, kind: str, **more: Any) -> Ledger:
    """The first change of a new run, which holds all of it."""
    ledger = Ledger(run, run.header.created_at_ms or 0)
    detail = {"again": list(run.header.again)} if run.header.again else None
    ledger.add(Change(kind, detail=detail, base=take_snapshot(run), **more))
    return ledger


def _nap_seconds(due_at_ms: int | None) -> float | None:
    return None if due_at_ms is None else min((due_at_ms - clock.now_ms()) / 1000, _LONGEST_NAP_SECONDS)


class Driver:
    """Its `tenure` holds the lease and commits, and its `JobTasks` run the steps. It goes round between the two."""

    def __init__(
        self,
        setup: Setup,
        lease: WorkflowExecutionLease,
        deps: Any,
        *,
        patience_ms: int = SHORT_WAIT_MS,
        listener: events.Listener | None = None,
        parking: Parking | None = None,
        drives_children: bool = False,
    ) -> None:
        self.setup = setup
        self.runner = JobRunner(setup.adapter, deps)
        self._bell = bell = Bell()
        self.tenure = Tenure(setup, lease, bell)
        self._listener = listener or events.listener.get()
        self._parking, self._owns_parking = parking or Parking(), parking is None
        self._turnstile = RunTurnstile(setup.storage, self.tenure, bell.ring)
        self._children = ChildWatch(setup, self.tenure, deps, patience_ms if drives_children else None, bell.ring)
        self._tasks = JobTasks(
            self.tenure,
            self.runner,
            self._children,
            self._parking,
            self._turnstile,
            setup.budget,
            self._listener,
            bell.ring,
        )
        self._patience_ms = patience_ms
        self._scheduler: Scheduler | None = None  # None when the run must be loaded.
        self._has_put_off_failing = False

    @property
    def run(self) -> Run:
        return self.tenure.ledger.run

    async def drive(self, run: Run | None = None, kind: str = transitions.START) -> Run:
        """Work on the leased run until it stops. `run` is a new one to create, or the stored one if it is at hand."""
        self._tasks.serve_current_task()
        error: BaseException | None = None
        try:
            try:
                if run and run.sequence < 0:
                    await self._create(run, kind)
                    run = None
                else:
                    self.tenure.hold()
                await self._go_round(run)
                if self.run.status in FINISHED:
                    await self._children.finish()
            except asyncio.CancelledError:
                self.leave(0)
                self._scheduler = None  # A commit may have been on its way.
                with contextlib.suppress(WaypostError):
                    await self._go_round(None)
                raise
        except BaseException as raised:
            error = raised
            raise
        finally:
            if not isinstance(error, GeneratorExit):
                await self._clean_up(error)
        return self.run

    def leave(self, grace_seconds: float) -> None:
        """Start no more steps, stop the running ones after the grace period, and hand the run back."""
        self._tasks.stop_by(grace_seconds)

    # Beginning

    async def _create(self, run: Run, kind: str) -> None:
        self.setup.check_backend(run)
        self.tenure.ledger = opening(run, kind, owner=self.tenure.owner, span=self._open_spans(run))
        if run.header.thread_id is not None and not run.joined_thread:
            await self._commit()  # Whose state it starts from is known only once it has the thread.
            await self._join_thread()
        self._scheduler = Scheduler(self.setup.plan, self.tenure.ledger)

    async def _load(self, at_hand: Run | None) -> Scheduler | None:
        """None if there is nothing, or nothing more, for this owner to do."""
        tenure, self._bell.is_outdated = self.tenure, False
        self._tell_missed(await tenure.load(at_hand))
        run = self.run
        if is_new_owner := tenure.standing is Standing.LEASED:
            has_its_code = run.header.definition_digest == self.setup.plan.digest
            if not (can_move(run) and has_its_code and self._tasks.stop_at is None):
                return None
            self.setup.check_backend(run)
            ownership.take_over(tenure.ledger, tenure.owner, self._open_spans(run))
        if run.status in FINISHED or not run.owned:
            return None
        if run.header.thread_id is not None and not run.joined_thread:
            await self._join_thread()
        await self._turnstile.catch_up()
        unmet = await self._children.catch_up()
        return Scheduler(self.setup.plan, tenure.ledger, self._tasks.running, unmet if is_new_owner else ())

    async def _join_thread(self) -> None:
        journal, plan = self.setup.storage.journal, self.setup.plan
        left = await journal.thread_state(self.run.header)
        state = left.state if left else {}
        values = plan.types.defaults(state | self.run.state) if plan.types else {}
        values |= await histories_after_stops(journal, self.run, plan, left)
        patches = {key: patch for key, value in values.items() if (patch := diff_member(state, key, value))}
        previous = left.run_id if left and not left.is_worth_storing else None  # It stands for a copy of the state.
        self.tenure.ledger.add(
            Change(transitions.THREAD_JOINED, inherits=previous, inherited=state, state=dict(patches) or None)
        )

    def _open_spans(self, run: Run) -> str | None:
        if self.setup.observer is not None and self.runner.spans is None:
            self.runner.spans = Spans(self.setup.observer, run, self.runner.exceptions)
        return self.runner.spans.link if self.runner.spans else None

    # The round

    async def _go_round(self, at_hand: Run | None) -> None:
        tasks, bell = self._tasks, self._bell
        while True:
            if tasks.expects_outcome:
                await tasks.let_outcome_come()
            bell.has_rung = False
            if error := tasks.crash or self._children.crash:
                raise error
            if bell.has_lost_lease:
                raise lease_lost(self.tenure.lease.run_id)
            if self._scheduler is None or bell.is_outdated:
                self._scheduler, at_hand = await self._load(at_hand), None
            if self._children.has_news and self._scheduler and await self._children.deliver():
                self._scheduler = Scheduler(self.setup.plan, self.tenure.ledger, tasks.running)
            if (scheduler := self._scheduler) is None:
                if self.run.status in FINISHED:
                    tasks.stop(tasks.running)
                return
            if leaving := tasks.stop_at is not None:
                tasks.wind_down()
            reports = tasks.reports()
            scheduler.revisit(self._turnstile.end_waits(now_ms := clock.now_ms()))
            orders = scheduler.advance(reports, now_ms, start_steps=not leaving)
            self._turnstile.watch(self.tenure.ledger.changes)
            if self.run.status == "failed" and await self._wait_before_failing():
                self._scheduler = None
                continue
            if self.setup.adapter and not self.run.backend:
                self._note_backend(orders.start)
            self._children.notice_waits()
            if self.run.owned and (leaving or (orders.idle and not self._children.holds_run)):
                self._let_go_if_idle(scheduler, reports)
            if self.tenure.ledger.changes:
                try:
                    await self._commit()
                except Outdated:
                    self._scheduler = None
                    continue
            tasks.stop(orders.stop)
            tasks.halt(orders.halt)
            tasks.acknowledge(reports)
            if not self.run.owned:
                return
            if tasks.stop_at is None:
                tasks.start(orders.start)
            if not bell.has_rung:
                await bell.wait(_nap_seconds(scheduler.next_due()))

    def _note_backend(self, jobs: list[Job]) -> None:
        """In the commit before the first step is sent, so that no later owner runs that step somewhere else."""
        sends = any(isinstance(job, Execute) and goes_to(self.setup.adapter, job.place.vertex) for job in jobs)
        if sends and (backend := self.setup.backend):
            self.tenure.ledger.note_backend(backend)

    async def _wait_before_failing(self) -> bool:
        """A failed run takes no more records, and its retry would repeat the calls that were on threads.

        True if it has waited for some. The failure is then decided anew, after their records.
        """
        if self._has_put_off_failing or not self._tasks.has_calls_on_threads():
            return False
        self._has_put_off_failing = True
        self._tasks.stop(self._tasks.running)
        if late := self._tasks.late_calls():
            await asyncio.wait(late, timeout=_LATE_CALL_SECONDS)
        return True

    def _let_go_if_idle(self, scheduler: Scheduler, reports: list[Report]) -> None:
        """The lease goes only when nothing of this owner's can still be at work."""
        if not self._tasks.is_quiet(reports):
            self._bell.ring_in(0.01)
        elif self._tasks.stop_at is not None:
            ownership.hand_back(self.tenure.ledger)
        elif self._stays_in_line():
            pass
        elif (due_at_ms := scheduler.next_pause()) is None or (
            not clock.skip_to(scheduler.next_due()) and due_at_ms - self.tenure.ledger.now_ms > self._patience_ms
        ):
            scheduler.suspend()

    def _stays_in_line(self) -> bool:
        """A caller waits at a limit however long that takes. A worker frees its slot at once, unless the run has
        many calls in a line that is moving, since it would have to load the run again for each.
        """
        if self._patience_ms >= SHORT_WAIT_MS:
            return self._turnstile.waiting(1) > 0
        left_seconds = self._turnstile.moved_at + self._patience_ms / 1000 - time.monotonic()
        if stays := left_seconds > 0 and self._turnstile.waiting(_MANY_IN_LINE) >= _MANY_IN_LINE:
            self._bell.ring_in(left_seconds)
        return stays

    async def _commit(self) -> None:
        run, changes = self.run, await self.tenure.commit()
        if self.runner.spans:
            self.runner.spans.committed(run, changes)
        if self._listener:
            for change in changes:
                self._listener(WorkflowEvent.of(run.run_id, change))

    def _tell_missed(self, missed: int) -> None:
        """Tell the listener of the changes that others made."""
        run = self.run
        if self._listener and missed > 0:
            for back, event in reversed(list(enumerate(reversed(run.trace[-missed:])))):
                position = run.sequence - back
                self._listener(
                    WorkflowEvent("transition", run.run_id, position, event.path, None, {}, event.type, event.status)
                )

    async def _clean_up(self, error: BaseException | None) -> None:
        try:
            in_a_hurry = isinstance(error, WorkflowLeaseLostError | KeyboardInterrupt | asyncio.CancelledError)
            await self._tasks.close(outlast_threads=error is not None and not in_a_hurry)
            await self._children.close()
            if self._owns_parking or error or self.run.status != "suspended":
                await self._parking.drop(self.tenure.lease.run_id)
            await self._turnstile.close()
        finally:
            if self.runner.spans:
                self.runner.spans.close(self.run, error)
            await self.tenure.end()
