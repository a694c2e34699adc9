"""What a step is given."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable, Coroutine, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any

from waypost.calls import schemas
from waypost.calls.execution import EmissionKind, Execution
from waypost.errors import ValidationError
from waypost.history.failure import WorkflowFailure
from waypost.history.values import JsonValue, check_count, check_name, to_json

running_step: "contextvars.ContextVar[WorkflowFunctionContext | None]" = contextvars.ContextVar(
    "waypost_step", default=None
)


def current_step() -> "WorkflowFunctionContext":
    """The context of the step that the caller runs in, for a tool or a helper that is not handed it."""
    if context := running_step.get():
        return context
    raise ValidationError("current_step() was called outside a workflow step.")


@dataclass(slots=True)
class WorkflowFunctionContext:
    """`once`, `interrupt`, `sleep` and `wait_for_signal` are awaited in async code, and block in a plain function.

    A step that has waited runs again from its top, with all that it has recorded replayed.
    """

    run_id: str
    workflow_name: str
    step_name: str
    attempt: int
    idempotency_key: str
    input: JsonValue
    state: Mapping[str, JsonValue]
    resume_values: Mapping[str, JsonValue] = field(default_factory=dict)
    deps: Any = field(default=None, repr=False)
    iteration: int | None = None  # The lap of the nearest loop, from 1.
    item_index: int | None = None  # Of the nearest for_each, from 0.
    errors: Mapping[str, WorkflowFailure] = field(default_factory=dict)  # Of the failed steps that lead here.
    _execution: Execution | None = field(default=None, repr=False, compare=False)

    @property
    def execution(self) -> Execution:
        """The machinery behind the methods below, for integrations."""
        if self._execution is None:
            raise ValidationError(
                "This context belongs to no run. To call a step alone, use waypost.testing.step_context."
            )
        return self._execution

    @property
    def effect_key(self) -> str:
        """Inside `once`, an idempotency key for that effect alone; elsewhere, the step's."""
        return self.execution.effect_key

    def once(self, name: str, function: Callable[..., Any], *args: object, per_attempt: bool = False) -> Any:
        """Call `function(*args)` and record its result, so that no crash, wait or retry calls it again."""
        execution = self.execution
        if not callable(function):
            raise ValidationError(
                f"ctx.once({name!r}, ...) takes a function and its arguments, not the result of a call."
            )
        if not isinstance(per_attempt, bool):
            raise ValidationError(f"per_attempt must be True or False; got {per_attempt!r}.")
        try:
            arguments = to_json(args, f"ctx.once({name!r}) argument")
        except ValidationError as error:
            raise ValidationError(f"{error} Reach a client or the like through a closure instead.") from None
        execution.claim("once", name)
        perform = functools.partial(execution.call, function, *args)
        return self._dispatch(
            f"ctx.once({name!r})", execution.effect(name, perform, arguments, per_attempt=per_attempt)
        )

    def interrupt(
        self,
        name: str,
        payload: object = None,
        *,
        reason: str | None = None,
        schema: Any = None,
        timeout_ms: int | None = None,
    ) -> Any:
        """Ask a person, and return the answer. `schema` is a Python type or a JSON Schema that it must fit."""
        name = check_name(name, "The name of a question")
        shown = to_json(payload, f"The payload of question {name!r}")
        reason = to_json(reason, "The reason")
        if not isinstance(reason, str | None):
            raise ValidationError(f"The reason of question {name!r} must be a string.")
        described = None if schema is None else schemas.json_schema(schema)
        self.execution.claim("ask", name)

        async def ask() -> Any:
            asked_for = reason
            while True:
                answer = await self.execution.question(
                    name, shown, reason=asked_for, schema=described, timeout_ms=timeout_ms
                )
                try:
                    return answer if schema is None else schemas.typed(answer, schema)
                except ValueError as error:  # A type can be stricter than its JSON Schema.
                    asked_for = f"{reason or ''} The last answer did not fit: {error}".strip()

        return self._dispatch(f"ctx.interrupt({name!r})", ask())

    def sleep(self, name: str, duration_ms: int) -> Any:
        """Wait, for minutes or for months, without holding a process."""
        check_count(duration_ms, "duration_ms", least=0)
        self.execution.claim("sleep", name)
        return self._dispatch(f"ctx.sleep({name!r})", self.execution.sleep(name, duration_ms))

    def wait_for_signal(self, name: str, *, timeout_ms: int | None = None) -> Any:
        """Return the value of the oldest unconsumed signal of this name, waiting for one if need be."""
        name = check_name(name, "The name of a signal")
        self.execution.claim("signal", name)
        return self._dispatch(f"ctx.wait_for_signal({name!r})", self.execution.signal(name, timeout_ms))

    def emit(self, data: object, *, kind: EmissionKind = "data") -> None:
        """Send progress or a token to whoever is streaming the run. It is no part of the run's history."""
        self.execution.emit(kind, data)

    def _dispatch(self, what: str, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Async code gets something to await, and a plain function waits for the result."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            return _MustAwait(self.execution, what, self.execution.on_loop(coroutine))
        return self.execution.submit(coroutine).result()


class _MustAwait(Coroutine[Any, Any, Any]):
    """A bare coroutine is true, and only warns when it is dropped: a forgotten `await` would pass for an approval."""

    def __init__(self, execution: Execution, what: str, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._execution, self._what, self._coroutine = execution, what, coroutine

    def __await__(self) -> Generator[Any, Any, Any]:
        return (yield from self._coroutine.__await__())

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __bool__(self) -> bool:
        self.close()
        raise ValidationError(f"{self._what} has no value until it is awaited. Put await before it.")

    def __del__(self) -> None:
        if inspect.getcoroutinestate(self._coroutine) == inspect.CORO_CREATED:
            self._execution.forgotten = self._what
            self.close()
