"""Killing a workflow at each of its commits in turn, to see whether anything happens twice."""

import collections
import contextvars
import functools
import itertools
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, NamedTuple

from waypost import clock
from waypost.calls.context import running_step
from waypost.definition.results import WorkflowRunResult
from waypost.errors import ValidationError, WorkflowRejectedError, WorkflowStoreError, WorkflowTimeoutError
from waypost.history import children
from waypost.history.checkpoint import FINISHED, WorkflowInterrupt
from waypost.history.paths import is_undo, record_label, static, undone_step
from waypost.history.undos import each_undo
from waypost.runtime.client import WorkflowClient
from waypost.stores.commit import Commit
from waypost.stores.memory import MemoryDatabase
from waypost.stores.store import Store
from waypost.testing.clock import SkippingClock
from waypost.testing.replies import reply
from waypost.workflows.base import Workflow

_MAX_STOPS = 1000


class _Note(NamedTuple):
    path: str
    what: str
    key: Hashable
    in_once: bool


_notes: contextvars.ContextVar[list[_Note] | None] = contextvars.ContextVar("waypost_notes", default=None)


def note_effect(what: str, *, key: Hashable = None) -> None:
    """Call it in a fake, where the real service would act. Outside `crash_at_every_commit` it does nothing.

    `key` is the idempotency key by which the real service would ignore a repeat.
    """
    if (notes := _notes.get()) is not None:
        step = running_step.get()
        in_once = step is not None and step.effect_key != step.idempotency_key
        notes.append(_Note(step.path if step else "", what, key, in_once))


async def crash_at_every_commit(
    workflow: Workflow,
    *,
    answers: Mapping[str, object] | None = None,
    signals: Mapping[str, object] | None = None,
    trust_once: bool = False,
    may_fail: bool = False,
    **inputs: Any,
) -> list[WorkflowRunResult]:
    """Run it unharmed; then, for each commit, run it anew, crash just before that is saved, and recover.

    Raise `AssertionError` if an effect that `note_effect` reports happens more often than it did unharmed, or if
    the run ends with another status. Else return every result, the unharmed one first.

    `inputs` are those of `run`. Gates are approved, and questions and signals served from `answers` and `signals`.
    `trust_once` accepts the one repeat that `ctx.once` cannot prevent: a crash between the call and its record.
    `may_fail` is for testing a run that is meant to fail.

    A run with undos is also cancelled at each commit. Each undo must then succeed, and act once through any crash.
    """
    new_trial = functools.partial(
        _Trial, workflow, answers or {}, signals or {}, {"idempotency_key": "crash-test", **inputs}
    )
    unharmed = new_trial()
    results = [await unharmed.finish()]
    if results[0].status == "failed" and not may_fail:
        raise ValidationError(
            f"Workflow {workflow.name!r} fails without any crash, so its later steps cannot be checked. "
            f"If it is meant to, pass may_fail=True. Its error: {results[0].error}"
        ) from results[0].error
    if not unharmed.notes:
        raise ValidationError(
            f"Workflow {workflow.name!r} ended {results[0].status} without a call of note_effect, so no repeat could "
            "be seen. Call waypost.testing.note_effect in the fakes that stand for its services."
        )
    faults: dict[object, str] = {}
    results += await _crash_everywhere(new_trial, unharmed, trust_once, faults)
    if unharmed.has_undos:
        await _cancel_everywhere(new_trial, trust_once, faults)
    if faults:
        raise AssertionError("\n".join([f"Workflow {workflow.name!r} is not safe from crashes.", *faults.values()]))
    return results


async def _crash_everywhere(
    new_trial: "Callable[..., _Trial]", unharmed: "_Trial", trust_once: bool, faults: dict[object, str]
) -> list[WorkflowRunResult]:
    """Each trial goes as `unharmed` did, with its cancel if it had one, until it crashes."""
    expected, status, cancel_at = unharmed.effects(trust_once), unharmed.status, unharmed.database.cancel_at
    results = []
    for number in itertools.count((cancel_at or 0) + 1):
        trial = new_trial(crash_at=number, cancel_at=cancel_at)
        result = await trial.finish()
        if not trial.database.crashed:
            break
        results.append(result)
        when = f"After {f'a cancel at commit {cancel_at} and ' if cancel_at else ''}a crash at commit {number}"
        for (path, what), count in trial.effects(trust_once).items():
            if count > max(1, expected[path, what]):
                kind = static(path) if is_undo(path) else path
                faults.setdefault((kind, what), f"{when}, {trial.describe(path, what, count)}")
        if result.status != status:
            why = f": {reason}" if (reason := result.error or _change_in(result)) else "."
            faults.setdefault(result.status, f"{when}, the run ended {result.status}, not {status}{why}")
    return results


async def _cancel_everywhere(new_trial: "Callable[..., _Trial]", trust_once: bool, faults: dict[object, str]) -> None:
    """Crashes are added to the first cancel that brings each undo about."""
    tested: set[tuple[str, str | None]] = set()
    for number in itertools.count(1):
        trial = new_trial(cancel_at=number)
        await trial.finish()
        if trial.database.commits <= number:
            break
        if not trial.undone <= tested:
            tested |= trial.undone
            await _crash_everywhere(new_trial, trial, trust_once, faults)


def _change_in(result: WorkflowRunResult) -> str | None:
    """With the same code, only the time, chance or the like can have made a replay differ."""
    return next((each.reason for each in result.interrupts if each.kind == "changed"), None)


class _Crash(WorkflowStoreError):
    pass


class _CrashingDatabase(MemoryDatabase):
    """It crashes just before one commit, and has the first run cancelled just after another."""

    def __init__(self, crash_at: int | None, cancel_at: int | None, cancel: Callable[[str], Awaitable[object]]) -> None:
        super().__init__()
        self.crashed, self.commits, self.cancel_at = False, 0, cancel_at
        self._crash_at, self._cancel = crash_at, cancel
        self._run_id = ""

    def commit(self, namespace: str, commit: Commit) -> Awaitable[None]:
        self.commits, self._run_id = self.commits + 1, self._run_id or commit.run_id
        if self.commits == self._crash_at:
            self.crashed = True
            raise _Crash("The test has killed the run.")
        committing = super().commit(namespace, commit)
        return self._then_cancel(committing) if self.commits == self.cancel_at else committing

    async def _then_cancel(self, committing: Awaitable[None]) -> None:
        await committing
        await self._cancel(self._run_id)


class _Trial:
    """One run, on a store of its own, with at most one crash and one cancel."""

    def __init__(
        self,
        workflow: Workflow,
        answers: Mapping[str, object],
        signals: Mapping[str, object],
        inputs: Mapping[str, Any],
        crash_at: int | None = None,
        cancel_at: int | None = None,
    ) -> None:
        self.database = _CrashingDatabase(crash_at, cancel_at, lambda run_id: self._client.cancel(run_id))
        self.notes: list[_Note] = []
        self.status, self.has_undos = "running", False
        self.undone: set[tuple[str, str | None]] = set()  # The steps, and the tasks in them, whose undos have run.
        self._client: WorkflowClient = WorkflowClient(Store(self.database))
        self._workflow = workflow.with_store(self._client.store)
        self._answers, self._signals, self._inputs = answers, signals, inputs

    async def _take_stock(self, result: WorkflowRunResult) -> None:
        run = await self._client.store.journal.load(result.run_id)
        self.status, self.has_undos = result.status, bool(run.undos)
        undone = ((path, undo) for path, _, undo in each_undo(run.undos) if undo.state == "undone")
        self.undone = {(static(path), record_label(undo.call) or None) for path, undo in undone}

    async def finish(self) -> WorkflowRunResult:
        token = _notes.set(self.notes)
        try:
            with SkippingClock():
                for _ in range(_MAX_STOPS):
                    try:
                        result = await self._workflow.run(**self._inputs)
                    except _Crash:
                        continue
                    if result.status in FINISHED or _change_in(result):
                        await self._take_stock(result)
                        return result
                    await self._serve(result.run_id)
        finally:
            _notes.reset(token)
        raise ValidationError(f"The run has stopped {_MAX_STOPS} times without ending. Do its answers fit?")

    async def _serve(self, run_id: str) -> None:
        """Give a suspended run, or a child that it awaits, its first answer or signal. The clock skips all else."""
        run = await self._client.store.journal.load(run_id)
        wanted = [wait.signal for node in run.nodes.values() for wait in node.waits if wait.signal]
        try:
            if run.interrupts:
                await self._answer(run_id, next(iter(run.interrupts.values())))
            elif wanted:
                await self._client.signal(run_id, wanted[0], reply(self._signals, "signals", wanted[0]))
            else:
                for child_id in children.awaited(run):
                    await self._serve(child_id)
        except WorkflowTimeoutError:
            if not clock.skip_to(run.due_at_ms):
                raise ValidationError("A reply is a WorkflowTimeoutError, but its wait has no timeout_ms.") from None

    async def _answer(self, run_id: str, interrupt: WorkflowInterrupt) -> None:
        if interrupt.metadata.get("failed"):
            raise AssertionError(f"Workflow {self._workflow.name!r} cannot be undone. {interrupt.reason}")
        name = interrupt.metadata.get("name") or interrupt.node_name
        if interrupt.kind == "gate" and name not in self._answers:
            name = static(name)  # A step's own name stands for all its visits, laps and items.
        answers = self._answers if interrupt.kind == "question" else {name: None, **self._answers}
        try:
            value = reply(answers, "answers", name, interrupt.payload)
        except WorkflowRejectedError as refusal:
            await self._client.answer(run_id, interrupt.interrupt_id, approved=False, reason=str(refusal) or None)
        else:
            await self._client.answer(run_id, interrupt.interrupt_id, value)

    def effects(self, trust_once: bool) -> collections.Counter[tuple[str, str]]:
        """How often the services would have acted, by step and effect."""
        acted: dict[object, _Note] = {}
        for index, note in enumerate(self.notes):
            if not (trust_once and note.in_once):
                acted.setdefault(index if note.key is None else (note.what, note.key), note)
        return collections.Counter((note.path, note.what) for note in acted.values())

    def describe(self, path: str, what: str, count: int) -> str:
        note = min((note for note in self.notes if note[:2] == (path, what)), key=lambda note: note.key is not None)
        if note.key is not None:
            advice = "Its key changes when the step runs again. Use ctx.effect_key."
        elif note.in_once:
            advice = (
                "The crash came between the call and its record in ctx.once. Give the service ctx.effect_key; "
                "if it takes no key and you accept that risk, pass trust_once=True."
            )
        else:
            advice = "Put it in ctx.once, and give the service ctx.effect_key as its idempotency key."
        who = f"an undo in step {undone_step(path)!r}" if is_undo(path) else f"step {path!r}" if path else "a condition"
        return f"{who} repeated {what!r} ({count} times in all). {advice}"
