"""What a step is given."""

import contextvars
import copy
import types
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar, Unpack, cast, get_args, overload

from waypost.calls import children, questions, spending, waits
from waypost.calls.call import Call
from waypost.calls.deadlines import Deadline
from waypost.calls.frame import Frame, current_frame
from waypost.calls.journal import EmissionKind
from waypost.calls.once import once
from waypost.calls.pending import CallSite
from waypost.calls.workflow_frame import WorkflowFrame
from waypost.errors import ValidationError
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import check_label
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonValue, check_count, to_json

if TYPE_CHECKING:
    import typing_extensions

    State = typing_extensions.TypeVar("State", default=Mapping[str, JsonValue])
    Deps = typing_extensions.TypeVar("Deps", default=Any)
else:
    State, Deps = TypeVar("State"), TypeVar("Deps")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

running_step: "contextvars.ContextVar[WorkflowFunctionContext[Any, Any] | None]" = contextvars.ContextVar(
    "waypost_step", default=None
)


def current_step() -> "WorkflowFunctionContext[Any, Any]":
    """The context of the step or the task that the caller runs in, for a tool or a helper that is not handed it."""
    if context := running_step.get():
        return context
    raise ValidationError("current_step() was called outside a workflow step.")


class TypedAnswer(Coroutine[Any, Any, T_co]):
    """For a type checker. Async code awaits it, and a plain function gets the answer itself."""

    def __getattr__(self, name: str) -> Any: ...


@dataclass(slots=True)
class WorkflowFunctionContext(Generic[State, Deps]):
    """`once`, `interrupt`, `sleep`, `wait_for_signal` and `patched` are awaited in async code, and block in plain code.

    A step that has waited runs again from its top, with all that it has recorded replayed.
    """

    run_id: str
    workflow_name: str
    step_name: str
    attempt: int
    idempotency_key: str
    input: JsonValue
    state: State
    resume_values: Mapping[str, JsonValue] = field(default_factory=dict)
    deps: Deps = field(default=None, repr=False)  # type: ignore[assignment]
    iteration: int | None = None  # The lap of the nearest loop, from 1.
    item_index: int | None = None  # Of the nearest for_each, from 0.
    errors: Mapping[str, WorkflowFailure] = field(default_factory=dict)  # Of the failed steps that lead here.
    _own_frame: Frame | None = field(default=None, repr=False, compare=False)

    if not TYPE_CHECKING:
        __class_getitem__ = classmethod(types.GenericAlias)  # Before Python 3.13, `Generic` would insist on both.

    @property
    def path(self) -> str:
        """The step's place in the run, such as `review[2]/draft`."""
        return self._frame.journal.path

    @property
    def effect_key(self) -> str:
        """Inside a task or `once`, an idempotency key for that call alone; elsewhere, the step's."""
        return self._frame.key

    def once(
        self, name: str, function: Callable[..., Any], /, *args: object, per_attempt: bool = False, **kwargs: object
    ) -> Any:
        """Call `function(*args, **kwargs)` and record its result, so that no crash, wait or retry calls it again."""
        return once(self._site(), name, function, args, kwargs, per_attempt=per_attempt)

    @overload
    def interrupt(
        self,
        name: str,
        payload: object = None,
        *,
        reason: str | None = None,
        schema: type[T],
        timeout_ms: int | None = None,
    ) -> "TypedAnswer[T]": ...

    @overload
    def interrupt(
        self,
        name: str,
        payload: object = None,
        *,
        reason: str | None = None,
        schema: Any = None,
        timeout_ms: int | None = None,
    ) -> Any: ...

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
        return questions.ask(self._site(), name, payload, reason, schema, timeout_ms)

    def sleep(self, name: str, duration_ms: int) -> Any:
        """Wait, for minutes or for months, without holding a process."""
        check_count(duration_ms, "duration_ms", least=0)
        site, sleep = self._site(), waits.sleep(check_label(name, "The name of a sleep"), duration_ms)
        return site.dispatch(f"ctx.sleep({name!r})", site.make(sleep))

    def wait_for_signal(self, name: str, *, timeout_ms: int | None = None) -> Any:
        """Return the value of the oldest unconsumed signal of this name, waiting for one if need be."""
        site, signal = self._site(), waits.signal(check_label(name, "The name of a signal"), timeout_ms)
        return site.dispatch(f"ctx.wait_for_signal({name!r})", site.make(signal))

    def start(
        self, workflow: children.Startable[T], /, *, detached: bool = False, **options: Unpack[children.StartOptions]
    ) -> Coroutine[Any, Any, children.ChildRun[T]]:
        """Queue another run, exactly once. Unless it is `detached`, it is cancelled if this one fails or is."""
        return children.start(self._site, self.run_id, self.attempt, workflow, detached, options)

    def timeout(self, name: str, duration_ms: int) -> Deadline:
        """`async with` it, like `asyncio.timeout`. Its time also runs while the step is suspended."""
        check_count(duration_ms, "duration_ms", least=0)
        return Deadline(self._frame, check_label(name, "The name of a timeout"), duration_ms)

    def patched(self, name: str) -> Any:
        """True, unless the run had passed this point before the code had it. Put a change of a deploy behind it."""
        site, name = self._site(), check_label(name, "The name of a patch")
        return site.dispatch(f"ctx.patched({name!r})", site.frame.patched(name))

    def continue_as_new(self, *args: object, **kwargs: object) -> Coroutine[Any, Any, NoReturn]:
        """Start the workflow function over in the same run, with these arguments and nothing to replay."""
        site = self._site()
        if not isinstance(site.frame, WorkflowFrame) or site.frame.signature is None:
            raise ValidationError(
                "continue_as_new is for the body of a run's own workflow function, or of one that is a step. "
                "A step, a task or a called workflow can return instead, and be called again."
            )
        arguments = site.frame.signature.dump(args, kwargs, defaults=True)  # The old arguments must not stand in.
        restart = site.frame.continue_as_new(arguments)
        return cast(Coroutine[Any, Any, NoReturn], site.dispatch("ctx.continue_as_new(...)", restart))

    def emit(self, data: object, *, kind: EmissionKind = "data") -> None:
        """Send progress or a token to whoever is streaming the run. It is no part of the run's history."""
        if kind not in get_args(EmissionKind):
            raise ValidationError(f"ctx.emit takes kind='data' or kind='token'; got {kind!r}.")
        journal = self._frame.journal
        if not journal.is_closed:
            journal.host.emit(journal, kind, to_json(data, "The emitted data"))

    def add_usage(
        self,
        usage: WorkflowUsage | None = None,
        /,
        *,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cost_usd: float | None = None,
        model: str | None = None,
    ) -> None:
        """Count a request that Waypost does not see, once however often the code is replayed.

        Without `cost_usd`, it is priced by the name of its `model`.
        """
        spending.add_usage(self._frame, spending.reported(usage, input_tokens, output_tokens, cost_usd, model))

    # For the rest of this package

    @property
    def _frame(self) -> Frame:
        """That of the innermost call which the caller is in."""
        own, inner = self._own_frame, current_frame.get()
        if own is None:
            raise ValidationError(
                "This context belongs to no run. To call a step alone, use waypost.testing.step_context."
            )
        return inner if inner and inner.journal is own.journal else own

    def _site(self) -> CallSite:
        return CallSite(self._frame, self._make)

    def _make(self, frame: Frame, call: Call) -> Awaitable[Any]:
        return frame.make(call)

    def _inside(self, frame: Frame, attempt: int) -> Self:
        """The context of a task or a called workflow, which is also made the current one."""
        inner = copy.copy(self)
        inner._own_frame, inner.attempt = frame, attempt
        running_step.set(inner)
        return inner


Context = WorkflowFunctionContext
