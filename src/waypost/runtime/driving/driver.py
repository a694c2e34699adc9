"""The driver owns one run: it asks the scheduler, commits what that decided, and only then does it.

While a commit is on its way, reports gather, and share the next. If someone else has written to the run
meanwhile, the commit is refused; the driver loads the run again and gives the new scheduler the same reports.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from waypost import clock
from waypost.calls.execution import EmissionKind, Execution
from waypost.calls.user_code import PassThrough, has_threads
from waypost.errors import WaypostError, WorkflowLeaseLostError, WorkflowRunNotFoundError
from waypost.history import transitions
from waypost.history.checkpoint import FINISHED
from waypost.history.format import Change
from waypost.history.patch import Put
from waypost.history.records import Effect, Owner, WorkflowFailure
from waypost.history.run import Run
from waypost.history.snapshot import take_snapshot
from waypost.history.tables import clone
from waypost.history.usage import WorkflowBudget, WorkflowUsage
from waypost.history.values import JsonValue
from waypost.runtime import events
from waypost.runtime.driving.setup import Setup
from waypost.runtime.driving.storage import Holding
from waypost.runtime.events import WorkflowEvent
from waypost.runtime.jobs.remote import goes_to
from waypost.runtime.jobs.runner import JobRunner
from waypost.runtime.jobs.spans import Spans
from waypost.scheduler import ownership
from waypost.scheduler.jobs import Completed, Execute, Failed, Job, JobKey, Report
from waypost.scheduler.ledger import Ledger
from waypost.scheduler.scheduler import Scheduler
from waypost.stores.commit import Commit
from waypost.stores.journal import Outdated, lease_lost
from waypost.stores.protocols import WorkflowExecutionLease
from waypost.threads import call_soon

SHORT_WAIT_MS = 60_000  # A caller sits out a sleep or a backoff up to this long.
_LONGEST_NAP_SECONDS = 0.25  # The time of day can jump.
_UNWIND_SECONDS = 5
_LATE_EFFECT_SECONDS = 5  # How long a failing run waits for effects that are on threads.


def can_move(run: Run) -> bool:
    return run.status == "running" or (run.due_at_ms is not None and run.due_at_ms <= clock.now_ms())


def opening(run: Run, kind: str, **more: Any) -> Ledger:
    """The first change of a new run, which holds all of it."""
    ledger = Ledger(run, run.header.created_at_ms or 0)
    ledger.add(Change(kind, base=take_snapshot(run), **more))
    return ledger


class Driver:
    def __init__(
        self, setup: Setup, lease: WorkflowExecutionLease, deps: Any, *, patience_ms: int = SHORT_WAIT_MS
    ) -> None:
        self.setup = setup
        self.runner = JobRunner(setup.adapter, deps)
        self.listener = events.listener.get()
        self.before_commit: Callable[[], Awaitable[None]] | None = None  # A worker sends what steps have emitted.
        self._lease = lease
        self._owner = Owner(lease.owner_id, lease.fencing_token)
        self._patience_ms = patience_ms
        self._loop = asyncio.get_running_loop()

        self._main: asyncio.Task[Any] | None = None
        self._ledger: Ledger
        self._scheduler: Scheduler | None = None  # None when the run must be loaded.
        self._at_hand: Run | None = None
        self._last_loaded: Run | None = None  # Kept once others write to the run, so that each load is short.
        self._holding: Holding | None = None
        self._committed = -1
        self._established = False  # The run's log names this owner.
        self._released = False
        self._changed = False

        self._tasks: dict[JobKey, tuple[asyncio.Task[None], Execution | None]] = {}
        self._reports: list[Report] = []  # Until they are committed.
        self._receipts: dict[int, asyncio.Future[None]] = {}  # By the id of an effect that waits for its commit.
        self._unwinding: list[asyncio.Task[None]] = []
        self._stragglers: set[str] = set()  # Keys of steps that may have left a thread behind.
        self._late: dict[str, list[asyncio.Task[JsonValue]]] = {}  # By step key, effects that outlive their passes.
        self._put_off_failing = False
        self._error: BaseException | None = None
        self._leave_at: float | None = None
        self._woken = False
        self._waker: asyncio.Future[None] | None = None

    @property
    def run(self) -> Run:
        return self._ledger.run

    async def drive(self, run: Run | None = None, kind: str = transitions.START) -> Run:
        """Work on the leased run until it stops. `run` is a new one to create, or the stored one if it is at hand."""
        self._main = asyncio.current_task()
        error: BaseException | None = None
        try:
            try:
                if run and run.sequence < 0:
                    await self._create(run, kind)
                else:
                    self._at_hand = run
                    self._hold()
                await self._go_on()
            except asyncio.CancelledError:
                self.leave(0)
                self._scheduler = None  # A commit may have been on its way.
                with contextlib.suppress(WaypostError):
                    await self._go_on()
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
        leave_at = self._loop.time() + grace_seconds
        self._leave_at = min(self._leave_at or leave_at, leave_at)
        self._wake()

    # Beginning

    async def _create(self, run: Run, kind: str) -> None:
        self.setup.check_backend(run)
        self._ledger = opening(run, kind, owner=self._owner, span=self._open_spans(run))
        if run.header.thread_id is not None and not run.joined_thread:
            await self._commit()  # Whose state it starts from is known only once it has the thread.
            await self._join_thread()
        self._scheduler = Scheduler(self.setup.plan, self._ledger)

    def _hold(self) -> None:
        setup = self.setup
        self._holding = Holding(
            self._lease,
            setup.lease_ttl_ms,
            setup.lease_heartbeat_ms,
            self._loop,
            lambda: self.run.sequence if self._established else 2**62,
            self._on_change,
            self._on_loss,
        )
        setup.storage.hold(self._holding)

    async def _load(self) -> Scheduler | None:
        """None if there is nothing, or nothing more, for this owner to do."""
        run_id, self._changed = self._lease.run_id, False
        at_hand, self._at_hand = self._at_hand, None
        try:
            run = at_hand or await self.setup.storage.journal.load(run_id, self._last_loaded)
        except WorkflowRunNotFoundError:
            if self._established:
                raise lease_lost(run_id) from None
            raise
        if self._established:
            self._last_loaded = clone(run)
        self._ledger = ledger = Ledger(run, clock.now_ms())
        self._tell_missed()
        self._committed = run.sequence
        if run.owner == self._owner:
            self._established = True
        elif self._established:
            raise lease_lost(run_id)
        elif can_move(run) and self._leave_at is None and run.header.definition_digest == self.setup.plan.digest:
            self.setup.check_backend(run)
            ownership.take_over(ledger, self._owner, self._open_spans(run))
        else:
            return None
        if run.status in FINISHED or not run.owned:
            return None
        if run.header.thread_id is not None and not run.joined_thread:
            await self._join_thread()
        return Scheduler(self.setup.plan, ledger, self._tasks)

    async def _join_thread(self) -> None:
        previous, state = await self.setup.storage.journal.thread_state(self.run.header)
        change = Change(transitions.THREAD_JOINED, inherits=previous, inherited=state)
        if types := self.setup.plan.types:
            change.state = {key: Put(value) for key, value in types.defaults(state | self.run.state).items()} or None
        self._ledger.add(change)

    def _open_spans(self, run: Run) -> str | None:
        if self.setup.observer is not None and self.runner.spans is None:
            self.runner.spans = Spans(self.setup.observer, run, self.runner.exceptions)
        return self.runner.spans.link if self.runner.spans else None

    # The round

    async def _go_on(self) -> None:
        while True:
            self._woken = False
            if self._error is not None:
                raise self._error
            if self._scheduler is None or self._changed:
                self._scheduler = await self._load()
            if (scheduler := self._scheduler) is None:
                if self._tasks and self.run.status in FINISHED:
                    self._stop(list(self._tasks))
                return
            if leaving := self._leave_at is not None:
                self._wind_down()
            reports = self._reports.copy()
            if self._receipts:  # Effects first, as an outcome may end the run.
                reports.sort(key=lambda report: not isinstance(report[1], Effect))
            orders = scheduler.advance(reports, clock.now_ms(), start_steps=not leaving)
            if self.run.status == "failed" and await self._wait_before_failing():
                self._scheduler = None
                continue
            if self.setup.adapter and not self.run.backend:
                self._note_backend(orders.start)
            if self.run.owned and (leaving or orders.idle):
                self._let_go_if_idle(scheduler, reports)
            if self._ledger.changes:
                try:
                    await self._commit()
                except Outdated:
                    self._scheduler = None
                    continue
            self._acknowledge(reports)
            self._stop(orders.stop)
            if not self.run.owned:
                return
            if self._leave_at is None:
                for job in orders.start:
                    if job.key not in self._tasks:
                        self._launch(job)
            if not self._woken:
                await self._nap(scheduler)

    def _note_backend(self, jobs: list[Job]) -> None:
        """In the commit before the first step is sent, so that no later owner runs that step somewhere else."""
        sends = any(isinstance(job, Execute) and goes_to(self.setup.adapter, job.place.vertex) for job in jobs)
        if sends and (backend := self.setup.backend):
            self._ledger.note_backend(backend)

    async def _wait_before_failing(self) -> bool:
        """A failed run takes no more records, and its retry would repeat the effects that were on threads.

        True if it has waited for some. The failure is then decided anew, after their records.
        """
        in_flight = any(execution and execution.has_threaded_effects for _, execution in self._tasks.values())
        if self._put_off_failing or not (in_flight or self._late_effects()):
            return False
        self._put_off_failing = True
        self._stop(list(self._tasks))
        if late := self._late_effects():
            await asyncio.wait(late, timeout=_LATE_EFFECT_SECONDS)
        return True

    def _late_effects(self) -> "list[asyncio.Task[JsonValue]]":
        return [task for tasks in self._late.values() for task in tasks if not task.done()]

    def _let_go_if_idle(self, scheduler: Scheduler, reports: list[Report]) -> None:
        """The lease goes only when nothing of this owner's can still be at work."""
        self._unwinding = [task for task in self._unwinding if not task.done()]
        self._stragglers = set(filter(has_threads, self._stragglers))
        ended = {key for key, report in reports if not isinstance(report, Effect)}
        if self._unwinding or self._stragglers or self._tasks.keys() - ended or self._late_effects():
            self._loop.call_later(0.01, self._wake)
        elif self._leave_at is not None:
            ownership.hand_back(self._ledger)
        elif (due_at_ms := scheduler.next_pause()) is None or (
            not clock.skip_to(scheduler.next_due()) and due_at_ms - self._ledger.now_ms > self._patience_ms
        ):
            scheduler.suspend()

    async def _commit(self) -> None:
        storage, run, changes = self.setup.storage, self.run, self._ledger.take()
        commit = Commit.of(run, changes)
        if commit.previous < 0:
            commit.definition = self.setup.plan.digest, self.setup.plan.shape
        if storage.fenced:
            commit.lease, commit.releases = self._lease, not run.owned
        elif not await storage.holds(self._lease):
            raise lease_lost(run.run_id)
        if self.before_commit:
            await self.before_commit()
        try:
            await storage.journal.commit(commit)
        except asyncio.CancelledError:
            if commit.previous < 0 and commit.lease:
                # It could land, and take the lease, after that was released. Once a second try is answered, it cannot.
                with contextlib.suppress(WaypostError, TimeoutError):
                    await asyncio.wait_for(storage.journal.commit(commit), _UNWIND_SECONDS)
            raise
        self._committed, self._established, self._released = commit.sequence, True, commit.releases
        if self._holding is None and run.owned:
            self._hold()
        if self.runner.spans:
            self.runner.spans.committed(run, changes)
        if self.listener:
            for change in changes:
                self.listener(WorkflowEvent.of(run.run_id, change))

    def _tell_missed(self) -> None:
        """Tell the listener of the changes that others made."""
        run = self.run
        if self.listener and self._committed >= 0 and (missed := run.sequence - self._committed) > 0:
            for back, event in reversed(list(enumerate(reversed(run.trace[-missed:])))):
                position = run.sequence - back
                self.listener(
                    WorkflowEvent("transition", run.run_id, position, event.path, None, {}, event.type, event.status)
                )

    def _acknowledge(self, reports: list[Report]) -> None:
        del self._reports[: len(reports)]
        for key, report in reports:
            if not isinstance(report, Effect):
                self._tasks.pop(key, None)
            elif not (receipt := self._receipts.pop(id(report))).done():
                receipt.set_result(None)

    async def _nap(self, scheduler: Scheduler) -> None:
        self._waker = self._loop.create_future()
        timer = None
        if (due_at_ms := scheduler.next_due()) is not None:
            timer = self._loop.call_later(min((due_at_ms - clock.now_ms()) / 1000, _LONGEST_NAP_SECONDS), self._wake)
        try:
            await self._waker
        finally:
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        self._woken = True
        if self._waker and not self._waker.done():
            self._waker.set_result(None)

    def _on_change(self) -> None:
        self._changed = True
        self._wake()

    def _on_loss(self) -> None:
        self._error = self._error or lease_lost(self._lease.run_id)
        self._wake()

    # Jobs

    def _launch(self, job: Job) -> None:
        execution = None
        if isinstance(job, Execute):
            path, node = job.place.path, job.node
            execution = Execution(self, path, node.key or "", node.attempt, node.turn, self.run.records.get(path) or {})
        task = self._loop.create_task(self._do(job, execution))
        self._tasks[job.key] = task, execution
        if execution:
            execution.task, execution.streamed = task, self.listener is not None

    async def _do(self, job: Job, execution: Execution | None) -> None:
        if self.listener:
            events.listener.set(None)  # A workflow that a step runs is not the one being streamed.
        try:
            if isinstance(job, Execute):
                assert execution is not None
                if execution.key in self._late:
                    await self._take_in_late_effects(execution)
                report: Any = await self.runner.execute(self.run, job, execution)
            else:
                report = await self.runner.consult(self.run, job)
        except asyncio.CancelledError as error:
            if self._main and self._main.cancelling():
                self.leave(0)  # The whole event loop is shutting down.
            report = Failed(WorkflowFailure.of(error))
        except BaseException as error:  # As good as a crash: the step stays in flight, for the next owner.
            self._error = error.__cause__ if isinstance(error, PassThrough) else error
            self._wake()
            return
        if not self._is_current(job.key):
            return  # It was stopped, and what it has to say comes too late.
        if execution and not isinstance(report, Completed):
            self._note_leftovers(execution)
        if self._past_grace() and not isinstance(report, Completed):
            self._drop(job.key)  # Being stopped is likely why it did not complete.
        else:
            self._reports.append((job.key, report))
        self._wake()

    def _note_leftovers(self, execution: Execution) -> None:
        self._stragglers.add(execution.key)
        if execution.late:
            self._late.setdefault(execution.key, []).extend(execution.late.values())

    async def _take_in_late_effects(self, execution: Execution) -> None:
        """An earlier pass's effects are replayed, once they have finished and been committed."""
        await asyncio.wait(self._late[execution.key])
        if self._receipts:
            await asyncio.wait(list(self._receipts.values()))
        del self._late[execution.key]
        execution.records = self.run.records.get(execution.path) or {}

    def _is_current(self, key: JobKey) -> bool:
        return key in self._tasks and self._tasks[key][0] is asyncio.current_task()

    def _past_grace(self) -> bool:
        return self._leave_at is not None and self._leave_at <= self._loop.time()

    def _wind_down(self) -> None:
        if not self._past_grace():
            return
        for key, (task, execution) in list(self._tasks.items()):
            if task.done() and not task.cancelled():
                continue
            if execution and execution.on_thread and has_threads(execution.key) and not task.done():
                execution.handing_back = True  # It must be waited for anyway, so its result may as well be kept.
            else:
                self._drop(key)

    def _stop(self, keys: list[JobKey]) -> None:
        for key in keys:
            self._drop(key, for_good=True)

    def _drop(self, key: JobKey, *, for_good: bool = False) -> None:
        if key not in self._tasks:
            return
        task, execution = self._tasks.pop(key)
        if execution:
            execution.withdrawn = for_good
            execution.close()
            self._note_leftovers(execution)
        if task is not asyncio.current_task():
            task.cancel()
            self._unwinding.append(task)
        self._wake()

    async def _clean_up(self, error: BaseException | None) -> None:
        storage = self.setup.storage
        try:
            for key in list(self._tasks):
                self._drop(key)
            for effect in self._late_effects():
                effect.cancel()
            if unwinding := [task for task in self._unwinding if not task.done()]:
                await asyncio.wait(unwinding, timeout=_UNWIND_SECONDS)
            if error and not isinstance(error, WorkflowLeaseLostError | KeyboardInterrupt | asyncio.CancelledError):
                while any(map(has_threads, self._stragglers)):
                    await asyncio.sleep(0.01)
        finally:
            if self._holding:
                storage.drop(self._holding)
            if self.runner.spans:
                self.runner.spans.close(self.run, error)
            if not self._released:
                await storage.release(self._lease)

    # The host of this run's executions

    @property
    def usage(self) -> WorkflowUsage:
        return self.run.usage

    @property
    def budget(self) -> WorkflowBudget | None:
        return self.run.budget or self.setup.budget

    async def save(self, execution: Execution, effect: Effect) -> None:
        receipt = self._receipts[id(effect)] = self._loop.create_future()
        self._reports.append((("step", execution.path, execution.turn), effect))
        self._wake()
        if not execution.closed:  # Nothing follows a late effect.
            await receipt

    def emit(self, execution: Execution, kind: EmissionKind, data: JsonValue) -> None:
        if self.listener:
            call_soon(self._loop, self._tell_emission, execution, kind, data)

    def _tell_emission(self, execution: Execution, kind: EmissionKind, data: JsonValue) -> None:
        assert self.listener is not None
        run_id, now_ms = self._lease.run_id, clock.now_ms()
        self.listener(
            WorkflowEvent(kind, run_id, self._committed, execution.path, execution.attempt, data, at_ms=now_ms)
        )
