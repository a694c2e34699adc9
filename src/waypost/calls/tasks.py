"""`@task`: a function whose calls are recorded wherever a run makes them."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast, overload

from waypost.calls import registry, undo_functions
from waypost.calls.context import WorkflowFunctionContext, running_step
from waypost.calls.pending import check_awaited
from waypost.calls.retries import WorkflowRetryPolicy
from waypost.calls.typed_calls import TaskCall
from waypost.calls.undoable import UndoableCall
from waypost.errors import ValidationError
from waypost.history.codecs import Signature
from waypost.history.limits import Limits, as_limits
from waypost.history.paths import check_label
from waypost.history.records import Undoable
from waypost.history.values import JsonObject, check_count

P = ParamSpec("P")
R = TypeVar("R")
U = TypeVar("U")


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
        self.undo_function: Callable[..., Any] | None = None
        registry.TASKS.add(self)

    def undo(self, function: Callable[Concatenate[R, P], U]) -> Callable[Concatenate[R, P], U]:
        """Decorate the function that takes a finished call back. It gets the result, then the call's arguments."""
        if self.undo_function is not None:
            raise ValidationError(f"Task {self.name!r} has an undo already. Make the two one function.")
        if self.per_attempt:
            raise ValidationError(f"Task {self.name!r} is per_attempt, so it does nothing lasting to undo.")
        undo_functions.check_task_undo(function, self.signature)
        self.undo_function = function
        registry.WITH_UNDO.add(self)
        return function

    def __repr__(self) -> str:
        return f"Task({self.name!r})"

    def __get__(self, instance: object, owner: type | None = None) -> "Task[P, R]":
        if instance is not None:
            raise ValidationError(
                f"Task {self.name!r} is a method, and its `self` cannot be stored. Make it a function that reaches "
                "the object through current_step().deps."
            )
        return self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[object, None, R]:
        # With Any in this type, mypy would give up on a `gather` of different tasks.
        return cast("Coroutine[object, None, R]", self._call(args, kwargs))

    def _call(self, args: Any, kwargs: Any) -> Any:
        if (context := running_step.get()) is None:
            return self.function(*args, **kwargs)
        return self.new_call(context, dump_arguments(self.signature, args, kwargs)).dispatch()

    def new_call(self, context: WorkflowFunctionContext[Any, Any], arguments: JsonObject) -> TaskCall:
        kind = UndoableCall if self.undo_function else TaskCall
        call = kind("task", context, self.function, self.signature, arguments, per_attempt=self.per_attempt)
        call.retry_policy, call.timeout_ms, call.limits = self.retry_policy, self.timeout_ms, self.limits
        if isinstance(call, UndoableCall):
            call.task, call.undoable = self, Undoable(self.name, registry.place_of(self.function), arguments)
        return call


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
