"""One pass through a step's function: replaying what it has on record, and noting what it must wait for."""

import asyncio
import contextlib
import contextvars
import hashlib
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, NoReturn, Protocol, get_args

import msgspec
from msgspec.structs import replace

from waypost.errors import (
    ValidationError,
    WorkflowConflictError,
    WorkflowRejectedError,
    WorkflowStepError,
    WorkflowTimeoutError,
)
from waypost.history.records import Effect, Record, Wait, WorkflowFailure
from waypost.history.usage import WorkflowBudget, WorkflowUsage
from waypost.history.values import JsonObject, JsonValue, check_count, check_name, copy, fingerprint, to_json
from waypost.scheduler.jobs import Ask
from waypost.scheduler.waits import budget_hash

EmissionKind = Literal["data", "token"]

_EMISSION_KINDS = get_args(EmissionKind)
_MAX_ATTRIBUTE_BYTES = 4096

_BUDGET_SCHEMA: JsonObject = {
    "type": ["object", "null"],
    "properties": {
        "max_tokens": {"type": ["integer", "null"], "minimum": 1},
        "max_cost_usd": {"type": ["number", "null"], "exclusiveMinimum": 0},
    },
    "additionalProperties": False,
}


class Suspended(BaseException):
    """Unwinds a step that must wait. Catching it changes nothing: the step is suspended all the same."""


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


# The effect that the current task is inside: its execution, its record's name and its idempotency key.
_effect: "contextvars.ContextVar[tuple[Execution, str, str]]" = contextvars.ContextVar("waypost_effect")


class Execution:
    def __init__(self, host: Host, path: str, key: str, attempt: int, turn: int, records: Mapping[str, Record]) -> None:
        self.host = host
        self.path = path
        self.key = key
        self.attempt = attempt
        self.turn = turn
        self.loop = asyncio.get_running_loop()
        self.asks: list[Ask] = []
        self.closed = False  # It has ended, timed out or been stopped, though its thread may not know.
        self.withdrawn = False  # Stopped for good, as opposed to handed back.
        self.on_thread = False
        self.forgotten: str | None = None  # A call on the context that was dropped without an await.
        self.unsaved: Effect | None = None  # One that was appraised as the last.
        self._records = records
        self._saved: dict[str, Record] = {}  # Since it began.
        self._counts: dict[str, int] = {}
        self._busy: set[str] = set()
        self._effects: set[asyncio.Task[JsonValue]] = set()

    @property
    def effect_key(self) -> str:
        inside = self._inside()
        return inside[2] if inside else self.key

    @property
    def streamed(self) -> bool:
        """Whether what it emits reaches anyone."""
        return getattr(self.host, "listener", None) is not None

    async def effect(
        self,
        name: str,
        perform: Callable[[], Awaitable[object]],
        arguments: JsonValue,
        *,
        per_attempt: bool = False,
        appraise: Callable[[], Appraisal] | None = None,
        before: Callable[[], Awaitable[None]] | None = None,
        repeatable: bool = False,
    ) -> JsonValue:
        """Perform it once, and return its result once that is saved.

        `before` is awaited only if there is no record to replay.
        A `repeatable` effect's failure leaves no trace: the next one of its name takes its place.
        """

        async def as_json() -> JsonValue:
            return to_json(await perform(), f"The result of effect {name!r} in step {self.path!r}")

        with self.named("once", name) as numbered:
            digest = fingerprint(arguments)
            if record := self._records.get(numbered):
                if record.hash != digest:
                    raise ValidationError(
                        f"Step {self.path!r} ran its effect {name!r} before with other arguments. The step runs again "
                        "from its top, so put whatever varies (time, chance, a lookup) in a ctx.once of its own."
                    )
                if record.failure:
                    raise _raised_again(record.failure, record.raised, record.value)
                return copy(record.value)
            if self.asks and not self._inside():
                raise Suspended
            await self._catch_up()
            if before:
                await before()
            # A task of its own, so that a sibling's suspension, which cancels a TaskGroup, cannot lose it.
            blank = Record(digest, per_attempt=per_attempt)
            task = self.loop.create_task(self._perform(numbered, as_json, blank, appraise, repeatable))
            self._effects.add(task)
            task.add_done_callback(self._forget)
            return await asyncio.shield(task)

    async def _perform(
        self,
        name: str,
        perform: Callable[[], Awaitable[JsonValue]],
        record: Record,
        appraise: Callable[[], Appraisal] | None,
        repeatable: bool,
    ) -> JsonValue:
        identity = f"{self.key}\0{name}\0{self.attempt if record.per_attempt else ''}"
        _effect.set((self, name, f"wfe_{hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()}"))
        try:
            value = await perform()
        except (WorkflowRejectedError, WorkflowTimeoutError):
            raise  # The question inside has its own record.
        except Exception as error:
            self._check_not_waiting(name)
            if repeatable:
                self._counts[name.rpartition("#")[0]] -= 1
                raise
            raised = f"{type(error).__module__}:{type(error).__qualname__}"
            failed = Record(record.hash, _attributes(error), WorkflowFailure.of(error), raised, per_attempt=True)
            await self._save(Effect(name, failed))
            raise
        self._check_not_waiting(name)
        appraisal = appraise() if appraise else Appraisal(record.per_attempt)
        effect = Effect(name, Record(record.hash, value, per_attempt=appraisal.per_attempt), appraisal.usage)
        if appraisal.last:
            self.unsaved, self._saved[name] = effect, effect.record
        else:
            await self._save(effect)
        return copy(value)

    async def _save(self, effect: Effect) -> None:
        await self._catch_up()
        await self.host.save(self, effect)
        self._saved[effect.name] = effect.record

    async def _catch_up(self) -> None:
        effect, self.unsaved = self.unsaved, None
        if effect:
            await self.host.save(self, effect)

    def latest(self, name: str) -> str:
        """The record that the last effect of this name made or replayed."""
        base = self._base("once", name)
        return f"{base}#{self._counts[base]}"

    def outlives_attempt(self, record_name: str) -> bool:
        return not self._record(record_name).per_attempt

    async def reappraise(self, record_name: str, *, per_attempt: bool) -> None:
        """Change whether the next attempt starts without a record."""
        if (record := self._record(record_name)).per_attempt != per_attempt:
            await self._save(Effect(record_name, replace(record, per_attempt=per_attempt)))

    def _record(self, name: str) -> Record:
        return self._saved.get(name) or self._records[name]

    def _check_not_waiting(self, name: str) -> None:
        """An effect that swallowed its own question's suspension has no result worth keeping."""
        if any(ask.wait.name.startswith(f"{name}/") for ask in self.asks):
            raise Suspended

    def _forget(self, task: "asyncio.Task[JsonValue]") -> None:
        self._effects.discard(task)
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
            wait = Wait("budget", f"{inside[1]}/budget" if inside else "budget", budget_hash(budget))
            payload = msgspec.to_builtins({"usage": usage, "budget": budget, "proposed": budget.raised(usage)})
            await self._wait(
                "A higher budget", Ask(wait, None, f"{reason} Raise it?", payload, {"schema": _BUDGET_SCHEMA})
            )

    async def _wait(self, what: str, ask: Ask) -> JsonValue:
        if ask.timeout_ms is not None:
            check_count(ask.timeout_ms, "A wait's time in milliseconds", least=0)
        record = self._records.get(ask.wait.name)
        if record is None or record.hash != ask.wait.hash:
            await self._suspend(ask)
        if record.refusal == "expired":
            raise WorkflowTimeoutError(f"{what} of step {self.path!r} passed its deadline.")
        if record.refusal:
            by, why = f" by {record.by}" if record.by else "", f": {record.reason}" if record.reason else "."
            raise WorkflowRejectedError(
                f"{what} of step {self.path!r} was refused{by}{why}", reason=record.reason, by=record.by
            )
        return copy(record.value)

    async def _suspend(self, ask: Ask) -> NoReturn:
        try:
            await asyncio.sleep(0)  # Tasks that were started together all get to begin their effects, or to ask.
        finally:
            self.asks.append(ask)
        raise Suspended

    def emit(self, kind: EmissionKind, data: object) -> None:
        self.check_open()
        if kind not in _EMISSION_KINDS:
            raise ValidationError(f"ctx.emit takes kind='data' or kind='token'; got {kind!r}.")
        self.host.emit(self, kind, to_json(data, "The emitted data"))

    @contextlib.contextmanager
    def named(self, kind: str, name: str) -> Iterator[str]:
        """A record's name: under the effect that it happens in, and counted where a task repeats it."""
        self.check_open()
        self.check_awaited()
        base = self._base(kind, name)
        if base in self._busy:
            raise ValidationError(
                f"Step {self.path!r} uses the name {name!r} in two tasks at once, so their records could be swapped. "
                f"Give each its own, such as f'{name}-{{index}}'."
            )
        count = self._counts[base] = self._counts.get(base, 0) + 1
        self._busy.add(base)
        try:
            yield f"{base}#{count}"
        finally:
            self._busy.discard(base)

    def _base(self, kind: str, name: str) -> str:
        inside = self._inside()
        return f"{f'{inside[1]}/' if inside else ''}{kind}:{check_name(name, 'The name of an effect or a wait')}"

    def _inside(self) -> "tuple[Execution, str, str] | None":
        inside = _effect.get(None)
        return inside if inside and inside[0] is self else None

    def check_open(self) -> None:
        if self.closed:
            raise WorkflowConflictError(f"This attempt of step {self.path!r} has ended, timed out or been cancelled.")

    def check_awaited(self) -> None:
        if self.forgotten and not self.asks:
            raise ValidationError(f"Step {self.path!r} calls {self.forgotten} in async code, so it must await it.")

    async def finish_effects(self) -> None:
        while self._effects:
            await asyncio.wait(self._effects)
        await self._catch_up()

    def close(self) -> None:
        self.closed = True
        for task in self._effects:
            task.cancel()


def _attributes(error: Exception) -> JsonObject | None:
    """What an `except` clause may branch on, such as a status code. Richer values can hold secrets, and become None."""
    found = vars(error) | ({"errno": error.errno} if isinstance(error, OSError) else {})
    kept: JsonObject = {name: None for name in found if name.isidentifier() and not name.startswith("_")}
    for name in kept:
        if isinstance(found[name], str | int | float):
            with contextlib.suppress(ValidationError):
                kept[name] = to_json(found[name], max_bytes=_MAX_ATTRIBUTE_BYTES)
    return kept or None


def _raised_again(failure: WorkflowFailure, raised: str | None, attributes: JsonObject | None) -> Exception:
    """An error that the step's `except` clauses catch as they did the first time. It imports nothing."""
    module, _, name = (raised or "").partition(":")
    original: object = sys.modules.get(module)
    for part in name.split("."):
        original = getattr(original, "__dict__", {}).get(part)
    if isinstance(original, type) and issubclass(original, Exception):
        with contextlib.suppress(TypeError):  # A class that cannot be extended.
            members = {"__str__": lambda _: failure.message, "__repr__": Exception.__repr__}
            replayed: Any = type(original.__name__, (WorkflowStepError, original), members)
            error: Exception = replayed.__new__(replayed)
            error.args = (failure.message,)
            vars(error).update(vars(failure.to_exception()) | (attributes or {}))
            if isinstance(error, OSError):
                error.errno = vars(error).pop("errno", None)
            return error
    return failure.to_exception()
