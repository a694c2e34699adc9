"""`@task`: a function whose calls are recorded wherever a run makes them."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast, overload

from waypost.calls.context import WorkflowFunctionContext, running_step
from waypost.calls.pending import check_awaited
from waypost.calls.places import Place, estimate_tokens
from waypost.calls.retries import WorkflowRetryPolicy
from waypost.calls.step_frame import StepFrame
from waypost.calls.work import Work, preview
from waypost.errors import ValidationError
from waypost.history.codecs import Signature
from waypost.history.limits import Limit, Limits, as_limits
from waypost.history.paths import check_label
from waypost.history.values import JsonObject, JsonValue, check_count, fingerprint

P = ParamSpec("P")
R = TypeVar("R")


class TypedCall(Work):
    """A call of a task or a workflow function. It gets copies of its arguments, and its result is a copy too."""

    def __init__(
        self,
        kind: str,
        context: WorkflowFunctionContext[Any, Any],
        function: Callable[..., Any],
        signature: Signature,
        arguments: JsonObject,
        *,
        per_attempt: bool,
    ) -> None:
        super().__init__(kind, signature.name, fingerprint(arguments), self._perform, per_attempt=per_attempt)
        self.context, self.function, self.signature, self.arguments = context, function, signature, arguments
        self.preview = preview((), arguments)

    async def _perform(self, frame: Any) -> JsonValue:
        raise NotImplementedError

    def dump(self, result: object) -> JsonValue:
        check_awaited(result)
        return self.signature.result.dump(result, f"The result of {self.label}")

    def load(self, value: JsonValue) -> Any:
        try:
            return self.signature.result.load(value, f"The recorded result of {self.label}")
        except ValidationError as error:
            advice = "Let its return type take the old results too, such as by giving new fields defaults, and retry."
            raise self.journal.refuse(f"{error} {advice}") from None

    def dispatch(self) -> Any:
        site = self.context._site()
        code = getattr(inspect.unwrap(self.function), "__code__", self.function)
        if (other := site.frame.journal.functions.setdefault((self.kind, self.label), code)) != code:
            raise site.frame.journal.refuse(
                f"Two functions are both named {self.label!r}, at {_where(other)} and at {_where(code)}, so their "
                f"records could be mixed up. Give one another name: @{self.kind}(name=...)."
            )
        return site.dispatch(f"{self.label}(...)", site.make(self))


class TaskCall(TypedCall):
    limits: Sequence[Limit] = ()

    async def _perform(self, frame: StepFrame) -> JsonValue:
        if not self.limits:
            return await self._run_function(frame)
        async with Place(frame, self.limits).held(estimate_tokens(self.arguments)):
            return await self._run_function(frame)

    async def _run_function(self, frame: StepFrame) -> JsonValue:
        self.context._inside(frame, self.attempt)
        args, kwargs = self.signature.load(self.arguments)
        return self.dump(await frame.call(self.function, *args, **kwargs))


class Task(Generic[P, R]):
    """Outside a run it is an ordinary function, which `function` also is."""

    def __init__(
        self,
        function: Callable[P, Any],
        *,
        name: str | None = None,
        retry_policy: WorkflowRetryPolicy | None = None,
        timeout_ms: int | None = None,
        per_attempt: bool = False,
        limit: Limits = None,
    ) -> None:
        self.name = name_of(function, name, "task")
        if not isinstance(retry_policy, WorkflowRetryPolicy | None):
            raise ValidationError(f"Task {self.name!r}: retry_policy must be a WorkflowRetryPolicy(max_attempts=...).")
        if timeout_ms is not None:
            check_count(timeout_ms, f"The timeout_ms of task {self.name!r}")
        if not isinstance(per_attempt, bool):
            raise ValidationError(f"Task {self.name!r}: per_attempt must be True or False; got {per_attempt!r}.")
        functools.update_wrapper(self, function, updated=())
        if inspect.iscoroutinefunction(function):
            _mark_as_async(self, function)
        self.function, self.limits = function, as_limits(limit, f"task {self.name!r}")
        self.retry_policy, self.timeout_ms, self.per_attempt = retry_policy, timeout_ms, per_attempt
        self.signature = Signature(function, self.name, names=local_types(function))

    def __repr__(self) -> str:
        return f"Task({self.name!r})"

    def __get__(self, instance: object, owner: type | None = None) -> "Task[P, R]":
        if instance is not None:
            raise ValidationError(
                f"Task {self.name!r} is a method, and its `self` cannot be stored. Make it a function that reaches "
                "the object through current_step().deps."
            )
        return self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        return cast("Coroutine[Any, Any, R]", self._call(args, kwargs))

    def _call(self, args: Any, kwargs: Any) -> Any:
        if (context := running_step.get()) is None:
            return self.function(*args, **kwargs)
        arguments = dump_arguments(self.signature, args, kwargs)
        call = TaskCall("task", context, self.function, self.signature, arguments, per_attempt=self.per_attempt)
        call.retry_policy, call.timeout_ms, call.limits = self.retry_policy, self.timeout_ms, self.limits
        return call.dispatch()


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...

    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


@overload
def task(function: Callable[P, Coroutine[Any, Any, R]], /) -> Task[P, R]: ...


@overload
def task(function: Callable[P, R], /) -> Task[P, R]: ...


@overload
def task(
    *,
    name: str | None = None,
    retry_policy: WorkflowRetryPolicy | None = None,
    timeout_ms: int | None = None,
    per_attempt: bool = False,
    limit: Limits = None,
) -> _Decorator: ...


def task(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a function, plain or async, a task. In a run each call of it is recorded, and is never made twice."""
    return functools.partial(Task, **options) if function is None else Task(function, **options)


def name_of(function: object, name: str | None, kind: str) -> str:
    if not callable(function) or isinstance(function, type):
        raise ValidationError(f"@{kind} goes on a function; got {function!r}. To name one, write @{kind}(name=...).")
    name = getattr(function, "__name__", "<lambda>") if name is None else name
    if name == "<lambda>":
        raise ValidationError(f"{function!r} has no name of its own. Give it one: {kind}(name=...)(it).")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ValidationError(f"The {kind} {name!r} is a generator. Return the result, and use ctx.emit for progress.")
    return check_label(name, f"The name of a {kind}")


def dump_arguments(signature: Signature, args: tuple[object, ...], kwargs: Mapping[str, object]) -> JsonObject:
    check_awaited(*args, *kwargs.values())
    try:
        return signature.dump(args, kwargs)
    except ValidationError as error:
        if "cannot be stored" not in str(error) or "deps" in str(error):
            raise
        raise ValidationError(f"{error} Reach a client or the like through current_step().deps instead.") from None


def local_types(function: object) -> dict[str, Any]:
    """For a function that is defined inside another: the classes there, which its annotations may name."""
    if "<locals>" not in getattr(function, "__qualname__", ""):
        return {}
    frame: types.FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith("waypost."):
        frame = frame.f_back
    return {name: each for name, each in (frame.f_locals if frame else {}).items() if isinstance(each, type)}


def _mark_as_async(wrapper: object, function: Callable[..., Any]) -> None:
    """So that `inspect.iscoroutinefunction` is true of it, and an agent library awaits a task that is a tool."""
    for name in ("__code__", "__defaults__", "__kwdefaults__", "__annotations__", "__globals__"):
        setattr(wrapper, name, getattr(function, name, None))


def _where(code: object) -> str:
    return f"{code.co_filename}, line {code.co_firstlineno}" if isinstance(code, types.CodeType) else repr(code)
