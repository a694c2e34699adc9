"""Killing a workflow at each of its commits in turn, to see whether anything happens twice."""

import collections
import contextvars
import itertools
from collections.abc import Awaitable, Hashable, Mapping
from typing import Any, NamedTuple

from waypost import clock
from waypost.calls.context import running_step
from waypost.definition.results import WorkflowRunResult
from waypost.errors import ValidationError, WorkflowRejectedError, WorkflowStoreError, WorkflowTimeoutError
from waypost.history import children
from waypost.history.checkpoint import FINISHED, WorkflowInterrupt
from waypost.history.paths import static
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
    """
    inputs = {"idempotency_key": "crash-test", **inputs}
    unharmed = _Trial(workflow, None, answers or {}, signals or {}, inputs)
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
    expected = unharmed.effects(trust_once)
    faults: dict[object, str] = {}
    for number in itertools.count(1):
        trial = _Trial(workflow, number, answers or {}, signals or {}, inputs)
        result = await trial.finish()
        if not trial.database.crashed:
            break
        results.append(result)
        when = f"After a crash at commit {number}"
        for effect, count in trial.effects(trust_once).items():
            if count > max(1, expected[effect]):
                faults.setdefault(effect, f"{when}, {trial.describe(*effect, count)}")
        if result.status != results[0].status:
            why = f": {reason}" if (reason := result.error or _change_in(result)) else "."
            faults.setdefault(result.status, f"{when}, the run ended {result.status}, not {results[0].status}{why}")
    if faults:
        raise AssertionError("\n".join([f"Workflow {workflow.name!r} is not safe from crashes.", *faults.values()]))
    return results


def _change_in(result: WorkflowRunResult) -> str | None:
    """With the same code, only the time, chance or the like can have made a replay differ."""
    return next((each.reason for each in result.interrupts if each.kind == "changed"), None)


class _Crash(WorkflowStoreError):
    pass


class _CrashingDatabase(MemoryDatabase):
    def __init__(self, fatal_commit: int | None) -> None:
        super().__init__()
        self.crashed = False
        self._fatal_commit = fatal_commit
        self._commits = 0

    def commit(self, namespace: str, commit: Commit) -> Awaitable[None]:
        self._commits += 1
        if self._commits == self._fatal_commit:
            self.crashed = True
            raise _Crash("The test has killed the run.")
        return super().commit(namespace, commit)


class _Trial:
    """One run, on a store of its own, with at most one crash."""

    def __init__(
        self,
        workflow: Workflow,
        fatal_commit: int | None,
        answers: Mapping[str, object],
        signals: Mapping[str, object],
        inputs: Mapping[str, Any],
    ) -> None:
        self.database = _CrashingDatabase(fatal_commit)
        self.notes: list[_Note] = []
        self._client = WorkflowClient(Store(self.database))
        self._workflow = workflow.with_store(self._client.store)
        self._answers, self._signals, self._inputs = answers, signals, inputs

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
        return f"{f'step {path!r}' if path else 'a condition'} repeated {what!r} ({count} times in all). {advice}"
