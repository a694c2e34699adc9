"""One pass through a step's function: replaying what it has on record, and noting what it must wait for."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import hashlib
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from typing import Any, Literal, NamedTuple, NoReturn, Protocol, TypeVar, get_args

import msgspec
from msgspec.structs import replace

from waypost.calls import failures
from waypost.calls.callers import Caller
from waypost.calls.user_code import exits_carried, is_async, on_thread
from waypost.errors import (
    ValidationError,
    WorkflowConflictError,
    WorkflowRejectedError,
    WorkflowTimeoutError,
)
from waypost.history.calls import Ask
from waypost.history.records import Effect, Record, Wait
from waypost.history.usage import WorkflowBudget, WorkflowUsage
from waypost.history.values import JsonObject, JsonValue, check_count, check_name, copy, fingerprint, to_json

T = TypeVar("T")
EmissionKind = Literal["data", "token"]

_EMISSION_KINDS = get_args(EmissionKind)
_QUIET_TURNS = 20  # Of the event loop without a replay, after which every task has caught up.
_LAST_STRETCH_SECONDS = 1  # For a late effect to get from its thread's end to its record.

_BUDGET_SCHEMA: JsonObject = {
    "type": ["object", "null"],
    "properties": {
        "max_tokens": {"type": ["integer", "null"], "minimum": 1},
        "max_cost_usd": {"type": ["number", "null"], "exclusiveMinimum": 0},
    },
    "additionalProperties": False,
}


class Suspended(BaseException):
    """Unwinds a step that must wait, for an answer or for its run's next owner. Catching it changes nothing."""


class Appraisal(NamedTuple):
    """What is known of an effect only once it has been performed."""

    per_attempt: bool
    usage: WorkflowUsage | None = None
    last: bool = False  # The step's result will say the same at once, so it is saved only if something else follows.


class Host(Protocol):
    """Where an execution's records and output go: the run's driver, or an engine's worker."""

    @property
    def usage(self) -> WorkflowUsage: ...

    @property
    def budget(self) -> WorkflowBudget | None: ...

    async def save(self, execution: "Execution", effect: Effect) -> None: ...

    def emit(self, execution: "Execution", kind: EmissionKind, data: JsonValue) -> None:
        """May be called from any thread."""


class _Inside(NamedTuple):
    """The effect that the current task or thread is inside."""

    execution: "Execution"
    name: str  # Its record's.
    key: str


_effect: "contextvars.ContextVar[_Inside]" = contextvars.ContextVar("waypost_effect")


class Execution:
    streamed = False  # What it emits reaches someone.
    closed = False  # It has ended, timed out or been stopped, though its thread may not know.
    withdrawn = False  # Stopped for good, as opposed to handed back.
    handing_back = False  # Its thread is waited for, and its result kept unless it makes another call.
    on_thread = False
    forgotten: str | None = None  # A call on the context that was dropped without an await.
    clash: ValidationError | None = None  # It fails the step, even if that catches it.
    unsaved: Effect | None = None  # One that was appraised as the last.
    _expired: tuple[WorkflowTimeoutError, ...] = ()
    _replays = _replays_settled = 0

    def __init__(self, host: Host, path: str, key: str, attempt: int, turn: int, records: Mapping[str, Record]) -> None:
        self.host = host
        self.path = path
        self.key = key
        self.attempt = attempt
        self.turn = turn
        self.records = records
        self.loop = asyncio.get_running_loop()
        self.task = asyncio.current_task(self.loop)  # The one that runs the step.
        self.asks: list[Ask] = []
        self.cut_short: set[str] = set()  # The effects that were denied a call; "" is the step itself.
        self.provisional: dict[str, None] = {}  # Per-attempt records that stay if a lasting effect follows them.
        self._saved: dict[str, Record] = {}  # Since it began.
        self._refusals: dict[str, Record] = {}  # Those that this pass has raised, by their records' names.
        self._counts: dict[str, int] = {}
        self._busy: set[str] = set()
        self._callers: dict[str, Caller] = {}  # Of each name, the latest.
        self._effects: dict[str, asyncio.Task[JsonValue]] = {}  # In flight, by their records' names.
        self._threads: dict[str, int] = {}  # By the effect that they work for.
        self.late: dict[str, asyncio.Task[JsonValue]] = {}  # Effects whose threads outlive it.

    @property
    def effect_key(self) -> str:
        inside = self._inside()
        return inside.key if inside else self.key

    @property
    def has_threaded_effects(self) -> bool:
        return any(self._threads.get(name) for name in self._effects)

    def on_loop(self, coroutine: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """A call of one of the methods below, fit to be awaited on whichever event loop the caller has."""

        async def from_another_loop() -> T:
            return await asyncio.wrap_future(self.submit(coroutine))

        return coroutine if asyncio.get_running_loop() is self.loop else from_another_loop()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
        if self.closed:  # Its loop may be gone.
            coroutine.close()
            self.check_open()
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    async def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Call user code. A thread cannot be stopped, so an effect that is on one is left to finish."""
        if is_async(function):
            return await function(*args)
        with self._sparing_effect():
            result = await on_thread(function, *args, key=self.key)
        if not inspect.isawaitable(result):
            return result
        if self.closed and inspect.iscoroutine(result):
            result.close()
            raise asyncio.CancelledError
        return await result

    @contextlib.contextmanager
    def _sparing_effect(self) -> Iterator[None]:
        name = self._inside_name()
        self._threads[name] = self._threads.get(name, 0) + 1
        try:
            yield
        finally:
            self._threads[name] -= 1
            if name in self.late and not self._threads[name]:
                self.loop.call_later(_LAST_STRETCH_SECONDS, self.late[name].cancel)

    async def effect(
        self,
        name: str,
        perform: Callable[[], Awaitable[object]],
        arguments: JsonValue,
        *,
        per_attempt: bool = False,
        appraise: Callable[[], Appraisal] | None = None,
        before: Callable[[], Awaitable[None]] | None = None,
    ) -> JsonValue:
        """Perform it once, and return its result once that is saved.

        `before` is awaited only if there is no record to replay.
        """

        async def as_json() -> JsonValue:
            return to_json(await perform(), f"The result of effect {name!r} in step {self.path!r}")

        with self.named("once", name) as numbered:
            digest = fingerprint(arguments)
            if record := self.records.get(numbered):
                self._replays += 1
                if record.hash != digest:
                    raise ValidationError(
                        f"Step {self.path!r} ran its effect {name!r} before with other arguments. The step runs again "
                        "from its top, so put whatever varies (time, chance, a lookup) in a ctx.once of its own."
                    )
                if record.failure:
                    raise failures.error_of(record)
                return copy(record.value)
            if self.asks and not self._inside():
                raise Suspended
            await self._catch_up()
            if before:
                await before()
            # A task of its own, so that a sibling's suspension, which cancels a TaskGroup, cannot lose it.
            blank = Record(digest, per_attempt=per_attempt)
            task = self.loop.create_task(self._perform(numbered, as_json, blank, appraise))
            self._effects[numbered] = task
            task.add_done_callback(functools.partial(self._forget, numbered))
            try:
                value = await asyncio.shield(task)
            finally:
                if self.closed:
                    self._cut_short()
            if self.closed:
                self.check_open()
            return value

    async def _perform(
        self,
        name: str,
        perform: Callable[[], Awaitable[JsonValue]],
        record: Record,
        appraise: Callable[[], Appraisal] | None,
    ) -> JsonValue:
        await self._let_siblings_replay()
        identity = f"{self.key}\0{name}\0{self.attempt if record.per_attempt else ''}"
        _effect.set(_Inside(self, name, f"wfe_{hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()}"))
        try:
            with exits_carried():
                value = await perform()
        except Exception as error:
            if not self.is_refusal(error):  # The question inside has its own record.
                self._check_undisturbed(name)
                await self._save(Effect(name, failures.record_of(error, record.hash)))
            raise
        self._check_undisturbed(name)
        appraisal = appraise() if appraise else Appraisal(record.per_attempt)
        effect = Effect(name, Record(record.hash, value, per_attempt=appraisal.per_attempt), appraisal.usage)
        if self.provisional and not appraisal.per_attempt:
            for inner in [each for each in list(self.provisional) if each.startswith(f"{name}/")]:
                self.provisional.pop(inner, None)  # Nothing inside it runs again.
            await self.keep_provisional()
        if appraisal.last:
            self.unsaved, self._saved[name] = effect, effect.record
        else:
            await self._save(effect)
        return copy(value)

    async def _let_siblings_replay(self) -> None:
        """If a task has taken another's record, the clash shows before anything is done about that."""
        while (replays := self._replays) != self._replays_settled:
            for _ in range(_QUIET_TURNS):
                await asyncio.sleep(0)
            self._replays_settled = replays
        if self.clash:
            raise self.clash

    async def _save(self, effect: Effect) -> None:
        await self._catch_up()
        await self.host.save(self, effect)
        self._saved[effect.name] = effect.record

    async def _catch_up(self) -> None:
        effect, self.unsaved = self.unsaved, None
        if effect:
            await self.host.save(self, effect)

    def latest(self, name: str) -> str | None:
        """The record that the last effect of this name made or replayed, if it got so far."""
        base = self._base("once", name)
        numbered = f"{base}#{self._counts.get(base)}"
        return numbered if numbered in self._saved or numbered in self.records else None

    def outlives_attempt(self, record_name: str) -> bool:
        return not self._record(record_name).per_attempt

    async def reappraise(self, record_name: str, *, per_attempt: bool) -> None:
        """Change whether the next attempt starts without a record."""
        if (record := self._record(record_name)).per_attempt != per_attempt:
            await self._save(Effect(record_name, replace(record, per_attempt=per_attempt)))

    async def keep_provisional(self) -> None:
        for record_name in list(self.provisional):
            await self.reappraise(record_name, per_attempt=False)
            self.provisional.pop(record_name, None)

    def _record(self, name: str) -> Record:
        return self._saved.get(name) or self.records[name]

    def _check_undisturbed(self, name: str) -> None:
        """An effect that swallowed a cancellation, a suspension or a refused call has no result worth keeping."""
        if self.closed and name not in self.late:
            raise asyncio.CancelledError
        if self.clash and any(base.startswith(f"{name}/") for base in self._counts):
            raise self.clash
        within = [ask.wait.name for ask in self.asks] + [f"{effect}/" for effect in self.cut_short.copy()]
        if any(each.startswith(f"{name}/") for each in within):
            raise Suspended

    def _forget(self, name: str, task: "asyncio.Task[JsonValue]") -> None:
        del self._effects[name]
        if not task.cancelled():
            task.exception()  # Its caller may have left; it has been recorded either way.

    async def question(
        self,
        name: str,
        payload: JsonValue,
        *,
        reason: str | None = None,
        schema: JsonObject | None = None,
        timeout_ms: int | None = None,
        metadata: JsonObject | None = None,
    ) -> JsonValue:
        with self.named("ask", name) as numbered:
            wait = Wait("question", numbered, fingerprint([payload, reason, schema]))
            more = {"name": name, **(metadata or {}), **({} if schema is None else {"schema": schema})}
            return await self._wait(f"Question {name!r}", Ask(wait, timeout_ms, reason, payload, more))

    async def sleep(self, name: str, duration_ms: int) -> None:
        with self.named("sleep", name) as numbered:
            await self._wait(name, Ask(Wait("sleep", numbered), duration_ms))

    async def signal(self, name: str, timeout_ms: int | None) -> JsonValue:
        with self.named("signal", name) as numbered:
            return await self._wait(f"Signal {name!r}", Ask(Wait("signal", numbered, signal=name), timeout_ms))

    async def check_budget(self) -> None:
        """Call it before a model request."""
        budget, usage = self.host.budget, self.host.usage
        if budget and (reason := budget.reached(usage)):
            inside = self._inside()
            wait = Wait("budget", f"{inside.name}/budget" if inside else "budget", budget.hash)
            payload = msgspec.to_builtins({"usage": usage, "budget": budget, "proposed": budget.raised(usage)})
            await self._wait(
                "A higher budget", Ask(wait, None, f"{reason} Raise it?", payload, {"schema": _BUDGET_SCHEMA})
            )

    async def _wait(self, what: str, ask: Ask) -> JsonValue:
        if ask.timeout_ms is not None:
            check_count(ask.timeout_ms, "A wait's time in milliseconds", least=0)
        record = self.records.get(ask.wait.name)
        if record is None or record.hash != ask.wait.hash:
            await self._suspend(ask)
        self._replays += 1
        if record.refusal:
            self._refusals[ask.wait.name] = record
        if record.refusal == "expired":
            self._expired += (WorkflowTimeoutError(f"{what} of step {self.path!r} passed its deadline."),)
            raise self._expired[-1]
        if record.refusal:
            by, why = f" by {record.by}" if record.by else "", f": {record.reason}" if record.reason else "."
            raise WorkflowRejectedError(
                f"{what} of step {self.path!r} was refused{by}{why}", reason=record.reason, by=record.by
            )
        return copy(record.value)

    async def note_caught_refusals(self) -> None:
        """Call it when the step ends with anything but a refusal. One that is not marked so cancels the step."""
        for name, record in list(self._refusals.items()):
            if not record.caught:
                await self._save(Effect(name, replace(record, caught=True)))

    def is_refusal(self, error: BaseException) -> bool:
        """A timeout is one only if it comes of the step's own wait, and not, say, of a client's."""
        if isinstance(error, BaseExceptionGroup):
            return any(map(self.is_refusal, error.exceptions))
        if isinstance(error, WorkflowTimeoutError):
            return error in self._expired or error.__cause__ in self._expired
        return isinstance(error, WorkflowRejectedError)

    async def _suspend(self, ask: Ask) -> NoReturn:
        try:
            await asyncio.sleep(0)  # Tasks that were started together all get to begin their effects, or to ask.
        finally:
            self.asks.append(ask)
        raise Suspended

    def emit(self, kind: EmissionKind, data: object) -> None:
        if kind not in _EMISSION_KINDS:
            raise ValidationError(f"ctx.emit takes kind='data' or kind='token'; got {kind!r}.")
        if not self.closed:
            self.host.emit(self, kind, to_json(data, "The emitted data"))

    def claim(self, kind: str, name: str) -> None:
        """Call it in the task that uses the name. Even siblings that never overlap could swap records."""
        base = self._base(kind, name)
        if caller := Caller.now(self._effects.get(self._inside_name(), self.task)):
            earlier, self._callers[base] = self._callers.get(base), caller
            if earlier and not caller.follows(earlier):
                self._refuse_clash(name)

    def _refuse_clash(self, name: str) -> NoReturn:
        self.clash = ValidationError(
            f"Step {self.path!r} uses the name {name!r} in two tasks at once, so their records could be swapped. "
            f"Give each its own, such as f'{name}-{{index}}'."
        )
        raise self.clash

    @contextlib.contextmanager
    def named(self, kind: str, name: str) -> Iterator[str]:
        """A record's name: under the effect that it happens in, and counted where a task repeats it."""
        self.check_open()
        self.check_use()
        base = self._base(kind, name)
        if base in self._busy:
            self._refuse_clash(name)
        count = self._counts[base] = self._counts.get(base, 0) + 1
        self._busy.add(base)
        try:
            yield f"{base}#{count}"
        finally:
            self._busy.discard(base)

    def _base(self, kind: str, name: str) -> str:
        inside = self._inside()
        return f"{f'{inside.name}/' if inside else ''}{kind}:{check_name(name, 'The name of an effect or a wait')}"

    def _inside(self) -> _Inside | None:
        inside = _effect.get(None)
        return inside if inside and inside.execution is self else None

    def _inside_name(self) -> str:
        return inside.name if (inside := self._inside()) else ""

    def check_open(self) -> None:
        if self.closed:
            self._cut_short()
            raise WorkflowConflictError(f"This attempt of step {self.path!r} has ended, timed out or been cancelled.")
        if self.handing_back:
            self._cut_short()
            raise Suspended

    def _cut_short(self) -> None:
        self.cut_short.add(self._inside_name())

    def check_use(self) -> None:
        if self.clash:
            raise self.clash
        if self.forgotten and not self.asks:
            raise ValidationError(f"Step {self.path!r} calls {self.forgotten} in async code, so it must await it.")

    async def finish_effects(self) -> None:
        while self._effects:
            await asyncio.wait(list(self._effects.values()))
        await self._catch_up()

    def close(self) -> None:
        if self.closed:
            return
        self.closed, self.task = True, None  # The task refers back to it, and the cycle would keep the step's state.
        for name, task in self._effects.items():
            if self._threads.get(name):
                self.late[name] = task
            else:
                task.cancel()
