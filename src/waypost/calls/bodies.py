"""The body of a `@workflow` function: as the step of a run, and as a call inside another step."""

import inspect
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.frame import Frame
from waypost.calls.pending import check_awaited
from waypost.calls.retries import WorkflowRetryPolicy
from waypost.calls.returns import WRAPPERS
from waypost.calls.tasks import dump_arguments, local_types, name_of
from waypost.calls.typed_calls import TypedCall
from waypost.calls.workflow_frame import WorkflowFrame
from waypost.errors import ValidationError
from waypost.history.calls import Ask
from waypost.history.codecs import Signature
from waypost.history.paths import numbered, record_base
from waypost.history.records import Effect, Record, Wait
from waypost.history.values import JsonObject, JsonValue


class Body:
    def __init__(
        self,
        function: Callable[..., Coroutine[Any, Any, Any]],
        name: str | None,
        retry_policy: WorkflowRetryPolicy | None,
    ) -> None:
        self.name = name_of(function, name, "workflow")
        if not inspect.iscoroutinefunction(function):
            raise ValidationError(f"Workflow function {self.name!r} must be `async def`. Its tasks may be plain.")
        first = next(iter(inspect.signature(function).parameters.values()), None)
        if not (first and _is_context(first)):
            raise ValidationError(
                f"Workflow function {self.name!r} must take the context first: {self.name}(ctx: Context, ...)."
            )
        self.function, self.retry_policy = function, retry_policy
        self.signature = Signature(function, self.name, skip=1, names=local_types(function), wrappers=WRAPPERS)

    def __call__(self, context: WorkflowFunctionContext[Any, Any]) -> Coroutine[Any, Any, Any]:
        """As a step's function, for a context that a test has made."""
        call: Coroutine[Any, Any, Any] = self.call_in(context, self.signature.accept(self.own_part(context.state)))
        return call

    def own_part(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {key: state[key] for key in self.signature.parameters if key in state}

    async def run(
        self, context: WorkflowFunctionContext[Any, Any], state: Mapping[str, JsonValue], frame: WorkflowFrame
    ) -> Any:
        """Its arguments are the keys of the state that have their names."""
        frame.signature = self.signature
        args, kwargs = self.signature.load(state)
        result = await self.function(context, *args, **kwargs)
        check_awaited(result)
        return result

    def arguments(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> JsonObject:
        return dump_arguments(self.signature, args, kwargs)

    def call_in(self, context: WorkflowFunctionContext[Any, Any], arguments: JsonObject) -> Any:
        call = _BodyCall("workflow", context, self.function, self.signature, arguments, per_attempt=False)
        call.retry_policy = self.retry_policy
        return call.dispatch()


class _BodyCall(TypedCall):
    frame_type = WorkflowFrame

    def __init__(self, *parts: Any, per_attempt: bool) -> None:
        super().__init__(*parts, per_attempt=per_attempt)
        self.lasting = False  # It is only what the calls inside it are.

    def _save_start(self, effect: Effect) -> None:
        """The body does nothing by itself, so it need not wait for the disk."""
        self.journal.save(effect)
        self._launch()

    async def _clear_up(self, frame: Frame, record: Record) -> None:
        """Its own work is undone before its caller learns of the failure."""
        self.frame = None  # Its body has ended, so whoever stops the call must cancel the wait below.
        if self.journal.disown(self.name) and not self.abandoned:
            await self._pause(Ask(Wait("undo", numbered(record_base("pause", "undo", self.name), 1))))
        await super()._clear_up(frame, record)

    async def _perform(self, frame: WorkflowFrame) -> JsonValue:
        args, kwargs = self.signature.load(self.arguments)
        context = self.context._inside(frame, self.attempt if self.retry_policy else self.context.attempt)
        result = await self.function(context, *args, **kwargs)
        if isinstance(result, WRAPPERS):
            raise self.journal.refuse(
                f"Workflow function {self.label!r} returned a {type(result).__name__}, but was called, and only a "
                "step writes the state. Return the value itself."
            )
        return self.dump(result)


def _is_context(parameter: inspect.Parameter) -> bool:
    if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
        return False
    return parameter.name.lstrip("_") in ("ctx", "context", "") or "Context" in str(parameter.annotation)
