"""The asyncio tasks that do a run's jobs, and the reports that they make until those are committed."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from waypost import clock
from waypost.calls.children import Children
from waypost.calls.context import running_step
from waypost.calls.execution import Execution, State
from waypost.calls.journal import EmissionKind, Journal, Turnstile
from waypost.calls.user_code import PassThrough, has_threads
from waypost.history.calls import ENTRY_TYPES, Entry
from waypost.history.failure import WorkflowFailure
from waypost.history.usage import WorkflowBudget, WorkflowUsage
from waypost.history.values import JsonValue
from waypost.runtime import events
from waypost.runtime.driving.parking import Parking
from waypost.runtime.driving.tenure import Tenure
from waypost.runtime.events import WorkflowEvent
from waypost.runtime.jobs.runner import JobRunner
from waypost.scheduler.jobs import Completed, Execute, Failed, Job, JobKey, Outcome, Report, Verdict
from waypost.threads import call_soon, settle

_UNWIND_SECONDS = 5
_OUTCOME_TURNS = 4  # Of the event loop, from the end of a workflow function's body to its report.
_NO_SPAN = contextlib.nullcontext()


class _Running(NamedTuple):
    task: "asyncio.Task[None]"
    execution: Execution | None  # A condition has none.


class JobTasks:
    """It is also the `Host` of the run's steps."""

    def __init__(
        self,
        tenure: Tenure,
        runner: JobRunner,
        children: Children,
        parking: Parking,
        turnstile: Turnstile,
        budget: WorkflowBudget | None,
        listener: events.Listener | None,
        wake: Callable[[], None],
    ) -> None:
        self.running: dict[JobKey, _Running] = {}  # Until their outcomes are committed.
        self.crash: BaseException | None = None  # From a step. It stays in flight, for the next owner.
        self.stop_at: float | None = None  # When the grace period ends, once the run is being handed back.
        self.children, self.turnstile = children, turnstile
        self._tenure, self._runner, self._parking = tenure, runner, parking
        self._budget, self._listener, self._wake = budget, listener, wake
        self._loop = asyncio.get_running_loop()
        self._driver: asyncio.Task[Any] | None = None
        self._cancelling = 0

        self._entries: list[Report] = []
        self._outcomes: list[Report] = []
        self._receipts: list[Callable[[], None] | None] = []  # One for each entry.
        self._with_waits: set[JobKey] = set()  # Running steps that have waits open.

        # What may still be at work, though its job is over.
        self._unwinding: list[asyncio.Task[None]] = []
        self._stragglers: set[str] = set()  # The keys of steps that may have left a thread behind.
        self._late: dict[str, set[asyncio.Task[None]]] = {}  # By step key, calls on such threads.

    def serve_current_task(self) -> None:
        """Once that task is cancelled, any cancellation that a step sees is part of the shutdown."""
        self._driver = asyncio.current_task()
        self._cancelling = self._driver.cancelling() if self._driver else 0

    # Reports

    def reports(self) -> list[Report]:
        """Entries come first, since an outcome may end the run."""
        return self._entries + self._outcomes

    @property
    def expects_outcome(self) -> bool:
        """Whether the last entry is of a workflow function that has ended since, and has yet to report that."""
        job = self.running.get(self._entries[-1][0]) if self._entries else None
        return bool(job and job.execution and job.execution.has_body_ended and not job.task.done())

    async def let_outcome_come(self) -> None:
        """So that a function's last call and its own result share a commit."""
        for _ in range(_OUTCOME_TURNS):
            if self.expects_outcome:
                await asyncio.sleep(0)

    def acknowledge(self, reports: list[Report]) -> None:
        """They are committed, and with them whatever the scheduler did about the steps' waits."""
        entries = sum(isinstance(report, ENTRY_TYPES) for _, report in reports) if self._entries else 0
        for key, _ in reports[entries:]:
            self.running.pop(key, None)
        receipts = self._receipts[:entries]
        del self._entries[:entries], self._receipts[:entries], self._outcomes[: len(reports) - entries]
        for receipt in filter(None, receipts):
            receipt()
        for key in list(self._with_waits):
            execution = self.running[key].execution if key in self.running else None
            if execution and execution.journal.has_waits:
                execution.take_outcomes(self._tenure.ledger.run.records.get(key[1], {}))
            else:
                self._with_waits.remove(key)

    # Starting

    def start(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.key not in self.running:
                execution = self._execution_for(job) if isinstance(job, Execute) else None
                self.running[job.key] = _Running(self._loop.create_task(self._do(job, execution)), execution)

    def _execution_for(self, job: Execute) -> Execution:
        run, path, node = self._tenure.ledger.run, job.place.path, job.node
        records, orchestrates = run.records.get(path), job.place.vertex.body is not None
        if orchestrates and (parked := self._parking.take(run, job)):
            parked.resume(self, node.turn, records or {})
            self._with_waits.add(job.key)
            return parked
        return Execution(self, path, node.key or "", node.attempt, node.turn, records, orchestrates=orchestrates)

    async def _do(self, job: Job, execution: Execution | None) -> None:
        if self._listener:
            events.listener.set(None)  # A workflow that a step runs is not the one being streamed.
        report: Outcome | Verdict
        try:
            if isinstance(job, Execute):
                assert execution is not None
                if execution.journal.key in self._late:
                    await self._take_in_late_calls(execution.journal)
                report = await self._runner.execute(self._tenure.ledger.run, job, execution)
            else:
                running_step.set(None)  # Nor is a condition part of the step that runs its workflow.
                report = await self._runner.consult(self._tenure.ledger.run, job)
        except asyncio.CancelledError as error:
            if self.is_stopping:
                self.stop_by(0)  # The whole event loop is shutting down.
            report = Failed(WorkflowFailure.of(error))
        except BaseException as error:
            self.crash = error.__cause__ if isinstance(error, PassThrough) else error
            self._wake()
            return
        self._report(job, execution, report)

    def _report(self, job: Job, execution: Execution | None, report: Outcome | Verdict) -> None:
        if job.key not in self.running or self.running[job.key].task is not asyncio.current_task():
            return  # It was stopped, and what it has to say comes too late.
        completed = isinstance(report, Completed)
        if not completed and self._is_past_grace():
            self._drop(job.key)  # Being stopped is likely why it did not complete.
            return
        if execution and execution.state is State.PARKED:
            assert isinstance(job, Execute)
            self._parking.park(self._tenure.ledger.run, job, execution)
        elif execution and not completed:
            self._note_leftovers(execution)
        elif execution:  # It has cancelled the calls that it left behind, but a thread of those is not waited for.
            self._unwinding += execution.journal.performing - execution.journal.late
        self._outcomes.append((job.key, report))
        self._wake()

    async def _take_in_late_calls(self, journal: Journal) -> None:
        """An earlier pass's calls are replayed, once they have finished and been committed."""
        await asyncio.wait(self._late[journal.key])
        if self._receipts:
            committed, earlier = self._loop.create_future(), self._receipts[-1]
            self._receipts[-1] = _both(earlier, lambda: settle(committed, None, None))
            await committed
        del self._late[journal.key]
        journal.reload(self._tenure.ledger.run.records.get(journal.path))

    # Stopping

    def stop(self, keys: Iterable[JobKey]) -> None:
        for key in list(keys):
            self._drop(key, for_good=True)

    def halt(self, keys: Iterable[JobKey]) -> None:
        for key in keys:
            if key in self.running and (execution := self.running[key].execution):
                execution.halt()

    def stop_by(self, grace_seconds: float) -> None:
        stop_at = self._loop.time() + grace_seconds
        self.stop_at = min(self.stop_at or stop_at, stop_at)
        self._wake()

    def _is_past_grace(self) -> bool:
        return self.stop_at is not None and self.stop_at <= self._loop.time()

    def wind_down(self) -> None:
        if not self._is_past_grace():
            return
        for key, (task, execution) in list(self.running.items()):
            if task.done() and not task.cancelled():
                continue
            if execution and execution.is_plain and has_threads(execution.journal.key) and not task.done():
                execution.hand_back()  # It must be waited for anyway, so its result may as well be kept.
            else:
                self._drop(key)

    def _drop(self, key: JobKey, *, for_good: bool = False) -> None:
        if key not in self.running:
            return
        task, execution = self.running.pop(key)
        if execution:
            execution.close(for_good=for_good)
            self._note_leftovers(execution)
        if task is not asyncio.current_task():
            task.cancel()
            self._unwinding.append(task)
        self._wake()

    def _note_leftovers(self, execution: Execution) -> None:
        journal = execution.journal
        self._stragglers.add(journal.key)
        self._unwinding += execution.tasks - journal.late
        if journal.late:
            self._late.setdefault(journal.key, set()).update(journal.late)

    def late_calls(self) -> "list[asyncio.Task[None]]":
        return [task for tasks in self._late.values() for task in tasks if not task.done()]

    def has_calls_on_threads(self) -> bool:
        in_flight = any(execution and execution.has_calls_on_threads for _, execution in self.running.values())
        return in_flight or bool(self.late_calls())

    def is_quiet(self, reports: list[Report]) -> bool:
        """Whether nothing of this owner's can still be at work, once these reports are committed."""
        self._unwinding = [task for task in self._unwinding if not task.done()]
        self._stragglers = set(filter(has_threads, self._stragglers))
        ended = {key for key, report in reports if not isinstance(report, ENTRY_TYPES)}
        return not (self._unwinding or self._stragglers or self.running.keys() - ended or self.late_calls())

    async def close(self, *, outlast_threads: bool) -> None:
        for key in list(self.running):
            self._drop(key)
        for call in self.late_calls():
            call.cancel()
        if unwinding := [task for task in self._unwinding if not task.done()]:
            await asyncio.wait(unwinding, timeout=_UNWIND_SECONDS)
        while outlast_threads and any(map(has_threads, self._stragglers)):
            await asyncio.sleep(0.01)

    # The host of the run's steps

    @property
    def usage(self) -> WorkflowUsage:
        return self._tenure.ledger.run.usage

    @property
    def spenders(self) -> Collection[str]:
        return self._tenure.ledger.run.spenders

    @property
    def budget(self) -> WorkflowBudget | None:
        return self._tenure.ledger.run.budget or self._budget

    @property
    def is_streamed(self) -> bool:
        return self._listener is not None

    @property
    def is_stopping(self) -> bool:
        return self._driver is not None and self._driver.cancelling() > self._cancelling

    def save(self, journal: Journal, entry: Entry, then: Callable[[], None] | None) -> None:
        key: JobKey = "step", journal.path, journal.turn
        self._entries.append((key, entry))
        self._receipts.append(then)
        if isinstance(entry, list):
            self._with_waits.add(key)
        self._wake()

    def emit(self, journal: Journal, kind: EmissionKind, data: JsonValue) -> None:
        if self._listener:
            call_soon(self._loop, self._tell_emission, self._listener, journal, kind, data)

    def _tell_emission(self, tell: events.Listener, journal: Journal, kind: EmissionKind, data: JsonValue) -> None:
        run_id, position = self._tenure.lease.run_id, self._tenure.committed
        tell(WorkflowEvent(kind, run_id, position, journal.path, journal.attempt, data, at_ms=clock.now_ms()))

    def span(self, journal: Journal, call: str, attempt: int) -> contextlib.AbstractContextManager[object]:
        spans = self._runner.spans
        return spans.call(journal.path, call, attempt) if spans else _NO_SPAN


def _both(first: Callable[[], None] | None, second: Callable[[], None]) -> Callable[[], None]:
    def call_both() -> None:
        if first:
            first()
        second()

    return call_both
