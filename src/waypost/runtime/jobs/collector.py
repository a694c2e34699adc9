"""The host of a step on an engine's worker. It keeps the records until the outcome takes them home."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from waypost import clock
from waypost.calls.execution import Execution
from waypost.calls.frame import Origin
from waypost.calls.journal import EmissionKind, Journal, Turnstile
from waypost.calls.user_code import outlast_threads
from waypost.history.calls import WAIT_KINDS, Ask, Entry, Records, spender_of
from waypost.history.paths import record_kind
from waypost.history.records import Effect, Mark, Record
from waypost.history.usage import NO_USAGE, WorkflowBudget, WorkflowUsage
from waypost.history.values import JsonValue

T = TypeVar("T")


class Collector:
    is_streamed = False
    children: Any = None

    def __init__(
        self,
        usage: WorkflowUsage,
        budget: WorkflowBudget | None,
        records: Records,
        spenders: Iterable[str] = (),
        timers: Iterable[Ask] = (),
    ) -> None:
        self.usage, self.budget = usage, budget
        self.spenders = set(spenders)
        self.withdrawn: list[Mark] = []
        self._given = records
        self._time_left_ms = {(ask.wait.name, ask.wait.hash): ask.timeout_ms or 0 for ask in timers}
        self._used: dict[str, WorkflowUsage] = {}
        self._asks: dict[str, Ask] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._caller = asyncio.current_task()

    def execution(self, path: str, key: str, attempt: int, turn: int, origin: Origin) -> Execution:
        self._execution = Execution(self, path, key, attempt, turn, self._given, orchestrates=False, origin=origin)
        return self._execution

    async def run(self, attempt: Coroutine[Any, Any, T]) -> T:
        """It ends, even if it is cancelled, only after the step's threads."""
        journal = self._execution.journal
        try:
            # In a task of its own, so that the engine's cancellation can be told from one that the step makes.
            outcome = await asyncio.create_task(attempt)
        finally:
            for timer in self._timers.values():
                timer.cancel()
            await outlast_threads(journal.thread_key)
        if journal.late:
            await asyncio.wait(journal.late)
        return outcome

    def effects(self) -> list[Effect]:
        records = self._execution.journal.records.items()
        return [Effect(name, each, self._used.get(name)) for name, each in records if each != self._given.get(name)]

    def asks(self) -> list[Ask]:
        """A time that began here goes on at home with what is left of it."""
        now = self._execution.journal.loop.time()
        left_ms = {name: max(0, round((timer.when() - now) * 1000)) for name, timer in self._timers.items()}
        return [replace(ask, timeout_ms=left_ms.get(name, ask.timeout_ms)) for name, ask in self._asks.items()]

    @property
    def turnstile(self) -> Turnstile:
        raise self._execution.journal.refuse(
            "A task with a limit was called in work that runs on an engine, whose worker has no store to count in. "
            "Give the limit to the step or task around it, or call it from a workflow function."
        )

    @property
    def is_stopping(self) -> bool:
        return self._caller is not None and self._caller.cancelling() > 0

    def save(self, journal: Journal, entry: Entry, then: Callable[[], None] | None) -> None:
        if isinstance(entry, list):
            for ask in entry:
                self._open(journal, ask)
        elif isinstance(entry, Mark):
            if entry.abandoned and record_kind(entry.name) in WAIT_KINDS:
                self._close(entry.name)
                self.withdrawn.append(entry)
        elif entry.usage:
            self.usage += entry.usage
            self.spenders.update(filter(None, [spender_of(entry)]))
            self._used[entry.name] = self._used.get(entry.name, NO_USAGE) + entry.usage
        if then:
            journal.loop.call_soon(then)

    def _open(self, journal: Journal, ask: Ask) -> None:
        """Answers and signals reach the step only once it has suspended. A time can pass here too."""
        wait = ask.wait
        self._asks[wait.name] = ask
        if wait.kind in ("sleep", "deadline") and ask.timeout_ms is not None:
            left_ms = self._time_left_ms.get((wait.name, wait.hash), ask.timeout_ms)
            self._timers[wait.name] = journal.loop.call_later(left_ms / 1000, self._ring, wait.name, wait.hash)

    def _ring(self, name: str, digest: str) -> None:
        self._execution.take_outcomes({name: Record(digest, at_ms=clock.now_ms())})
        if (record := self._execution.journal.records.get(name)) and not record.open:
            self._close(name)

    def _close(self, name: str) -> None:
        self._asks.pop(name, None)
        if timer := self._timers.pop(name, None):
            timer.cancel()

    def emit(self, journal: Journal, kind: EmissionKind, data: JsonValue) -> None:
        """An engine has no channel for these."""

    def span(self, journal: Journal, call: str, attempt: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()
