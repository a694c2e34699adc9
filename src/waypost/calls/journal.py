"""A step's records during one pass, and the way from there to its run."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from typing import Any, Literal, Protocol

from waypost.calls.undos import Shield
from waypost.errors import ValidationError, WorkflowRejectedError, WorkflowTimeoutError
from waypost.history import calls
from waypost.history.calls import WAIT_KINDS, Ask, Entry, Records
from waypost.history.limits import Limit
from waypost.history.paths import made_in, record_kind
from waypost.history.records import Effect, Mark, Record
from waypost.history.usage import WorkflowBudget, WorkflowUsage
from waypost.history.values import JsonValue
from waypost.threads import settle

EmissionKind = Literal["data", "token"]

_REFUSAL = "_waypost_refusal"


class Turnstile(Protocol):
    """A run's way through limits. `holder` names a call in the step at `path`, and is empty for the step itself."""

    async def take(self, path: str, holder: str, limits: Sequence[Limit], estimate: int) -> object | None:
        """A receipt, or None if it must wait. It then stands in line, and keeps its place when it asks again."""

    async def wait(self, path: str, holder: str, limits: Sequence[Limit], estimate: int | None) -> object:
        """A receipt, before all who `take`. Without an estimate it makes no request, and only wants its place back."""

    def release(self, path: str, holder: str) -> None:
        """Give up a place, or a place in line."""

    def settle(self, receipt: object, used_tokens: int | None, pause_ms: int) -> None: ...


class Host(Protocol):
    """Where a pass's records and output go: the run's driver, an engine's worker, or a test."""

    @property
    def usage(self) -> WorkflowUsage: ...

    @property
    def budget(self) -> WorkflowBudget | None: ...

    @property
    def children(self) -> Any:
        """Its `children.Children`, or None if it has no store to start a child in."""

    @property
    def turnstile(self) -> Turnstile: ...

    @property
    def spenders(self) -> Collection[str]:
        """The names of the tasks and effects that have reported usage."""

    @property
    def is_streamed(self) -> bool:
        """Whether what a step emits reaches someone."""

    @property
    def is_stopping(self) -> bool:
        """Whether it is being cancelled. A cancellation that the step then sees is not the step's own doing."""

    def save(self, journal: "Journal", entry: Entry, then: Callable[[], None] | None) -> None:
        """Entries are stored in this order. `then` is called once this one is on disk."""

    def emit(self, journal: "Journal", kind: EmissionKind, data: JsonValue) -> None:
        """May be called from any thread."""

    def span(self, journal: "Journal", call: str, attempt: int) -> contextlib.AbstractContextManager[object]:
        """It lasts for one attempt of a call."""


class Journal:
    """It keeps its own copy of the records, which runs ahead of the store by whatever is being saved."""

    def __init__(self, host: Host, path: str, key: str, attempt: int, turn: int, records: Records | None) -> None:
        self.host = host
        self.path = path
        self.key = key
        self.thread_key = key  # What its threads go by. On an engine's worker, each task has its own.
        self.attempt = attempt
        self.turn = turn
        self.loop = asyncio.get_running_loop()
        self.is_closed = False
        self.misuse: ValidationError | None = None  # It fails the step, even if the step catches it.
        self.forgotten: str | None = None  # A call that was dropped without an await.
        self.performing: set[asyncio.Task[None]] = set()  # The calls that are at work, at any depth.
        self.late: set[asyncio.Task[None]] = set()  # Those of them whose threads have outlived their callers.
        self.functions: dict[tuple[str, str], object] = {}  # By kind and name, the code of those that were called.
        self.shield = Shield()
        self.followed: set[str] = set()  # The failures that this pass has saved a call as following.
        self.withdrawn_questions = 0
        self.model_limits: Sequence[Limit] = ()  # Of an agent's step, for each of its model requests.
        self.send_task: Callable[[Any, Any], Awaitable[JsonValue]] | None = None  # Runs a call's function elsewhere.
        self.provisional: dict[str, None] = {}  # See `recording`, as for the next two.
        self.deferred: Effect | None = None
        self.notes: dict[object, Any] = {}
        self._waits: dict[str, tuple[Ask, Callable[[Record], None]]] = {}
        self._unsent: dict[str, Ask] = {}
        self.reload(records)

    def reload(self, records: Records | None) -> None:
        self.records: Records = dict(records) if records else {}
        self._by_caller: dict[str, dict[str, None]] = {}
        for name in self.records:
            self._index(name)

    def _index(self, name: str) -> None:
        self._by_caller.setdefault(made_in(name), {})[name] = None

    def made_in(self, caller: str) -> Records:
        """The records of the calls that one call has made. The step itself is the empty name."""
        return {name: self.records[name] for name in self._by_caller.get(caller, ())}

    def made_within(self, caller: str) -> Records:
        """The same at any depth."""
        found = self.made_in(caller)
        return found | {name: record for inner in found for name, record in self.made_within(inner).items()}

    def waits_in(self, caller: str) -> Iterator[tuple[str, Record]]:
        """The records of the waits inside a call, at any depth, but for those in calls that have ended."""
        for name, record in self.made_in(caller).items():
            if record_kind(name) in WAIT_KINDS:
                yield name, record
            elif record.open:
                yield from self.waits_in(name)

    def refuse(self, problem: str) -> ValidationError:
        self.misuse = self.misuse or ValidationError(problem)
        return self.misuse

    def check_use(self) -> None:
        if self.forgotten:
            self.refuse(f"Step {self.path!r} calls {self.forgotten} in async code, so it must await it.")
        if self.misuse:
            raise self.misuse

    # Saving

    def save(self, entry: Effect | Mark, then: Callable[[], None] | None = None) -> None:
        if self._unsent or self.deferred:
            self.send_waits()
            self.send_deferred()
        self.note(entry)
        self.host.save(self, entry, then)

    async def saved(self, *entries: Effect | Mark) -> None:
        receipt = self.loop.create_future()
        for entry in entries:
            self.save(entry, (lambda: settle(receipt, None, None)) if entry is entries[-1] else None)
        await receipt

    def defer(self, effect: Effect) -> None:
        """The step's result will say the same, so it is saved only if anything else happens first."""
        self.send_deferred()
        self.note(effect)
        self.deferred = effect

    def note(self, entry: Effect | Mark) -> None:
        """Have the copy show it, without saving it."""
        if isinstance(entry, Mark):
            calls.amend(self.records, entry)
            return
        if entry.record.start:
            self.followed.update(entry.record.start.follows)
        if entry.name not in self.records:
            self._index(entry.name)
        calls.write(self.records, entry)

    def send_deferred(self) -> None:
        effect, self.deferred = self.deferred, None
        if effect:
            self.host.save(self, effect, None)

    def disowning(self, name: str) -> list[Mark]:
        return self.shield.disowning(name, self.records.get(name), self.made_in)

    def disown(self, name: str) -> bool:
        """Have the work of a call that came to nothing undone. Return whether there is any."""
        marks = self.disowning(name)
        for mark in marks:
            if not self.records[mark.name].undone:
                self.save(mark)
        return bool(marks)

    def keep_provisional(self) -> None:
        provisional, self.provisional = self.provisional, {}
        for name in provisional:
            self.save(Mark(name, per_attempt=False))

    # Waits

    def open_wait(self, ask: Ask, on_outcome: Callable[[Record], None]) -> None:
        """It is sent with whatever is saved next. If the step suspends first, one transition does both."""
        name = ask.wait.name
        self._waits[name], self._unsent[name] = (ask, on_outcome), ask
        if ask.wait.start:
            self._index(name)
        calls.open_wait(self.records, ask.wait)

    def close_wait(self, name: str) -> None:
        self._waits.pop(name, None)

    def send_waits(self) -> None:
        if self._unsent:
            unsent, self._unsent = self._unsent, {}
            self.host.save(self, list(unsent.values()), None)

    def take_waits(self) -> list[Ask]:
        """All that the step waits for, as it suspends."""
        for name in self._waits:
            self._unsent.pop(name, None)
        self.send_waits()
        return [ask for ask, _ in self._waits.values()]

    @property
    def has_waits(self) -> bool:
        return bool(self._waits)

    def take_outcomes(self, stored: Records) -> None:
        """Tell each wait that has ended, in the order in which they did. `stored` has the run's records."""
        ended, budget = [], self.host.budget
        for name, (ask, _) in self._waits.items():
            record = stored.get(name)
            if record and not record.open and record.hash == ask.wait.hash:
                ended.append((name, record))
            elif ask.wait.kind == "budget" and budget and budget.hash != ask.wait.hash:
                ended.append((name, Record()))
        for name, record in sorted(ended, key=lambda each: each[1].at_ms):
            if record.hash == self._waits[name][0].wait.hash:
                self.note(Effect(name, record))
            self._waits.pop(name)[1](record)

    # Refusals

    def as_refusal(self, error: BaseException) -> BaseException:
        """A timeout counts as a refusal only if it comes of the step's own wait, and not, say, of a client's."""
        vars(error)[_REFUSAL] = self.key
        return error

    def is_refusal(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return any(map(self.is_refusal, error.exceptions))
        if isinstance(error, WorkflowTimeoutError):
            return any(getattr(each, "__dict__", {}).get(_REFUSAL) == self.key for each in (error, error.__cause__))
        return isinstance(error, WorkflowRejectedError)
