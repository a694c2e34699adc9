"""Steps, edges and gates, as users write them."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeAlias, TypeVar, get_args

from waypost.calls.bodies import Body
from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.retries import WorkflowRetryPolicy
from waypost.calls.undo_functions import check_step_undo
from waypost.calls.user_code import check_callable
from waypost.definition import template
from waypost.definition.agents import library_of
from waypost.definition.results import WorkflowRunResult
from waypost.errors import ValidationError
from waypost.history.limits import Limit, Limits, as_limits
from waypost.history.paths import RESERVED_CHARACTERS, edge_name
from waypost.history.values import JsonValue, check_count, check_name, to_json, to_json_object

WorkflowErrorPolicy: TypeAlias = Literal["fail_fast", "continue", "capture"]
WorkflowFunctionExecutor: TypeAlias = Callable[[WorkflowFunctionContext[Any, Any]], Any]
WorkflowUndo: TypeAlias = Callable[[WorkflowFunctionContext[Any, Any], Any], object]
WorkflowEdgeCondition: TypeAlias = Callable[["WorkflowContext[Any]"], bool | Awaitable[bool]]
WorkflowStopCondition: TypeAlias = Callable[[WorkflowRunResult], bool | Awaitable[bool]]
WorkflowReducer: TypeAlias = Callable[[Any, Any], Any]

T = TypeVar("T")
if TYPE_CHECKING:  # Python's own TypeVar takes a default only from 3.13.
    import typing_extensions

    State = typing_extensions.TypeVar("State", covariant=True, default=Mapping[str, JsonValue])
else:
    State = TypeVar("State", covariant=True)


@dataclass(frozen=True, slots=True)
class WorkflowContext(Generic[State]):
    """What an edge's condition is given, and a route's `choose`. `State` is the workflow's `state_type`."""

    run_id: str
    workflow_name: str
    source: str
    target: str  # Empty for a route.
    state: State
    source_status: str
    source_output: JsonValue | None = None
    resume_values: Mapping[str, JsonValue] = field(default_factory=dict)
    iteration: int | None = None  # What the source had as its own.


@dataclass(frozen=True, slots=True)
class WorkflowStep:
    """One unit of work. `agent` may be an agent, another workflow, or a function."""

    name: str
    agent: Any = None
    prompt: str | None = None
    input_template: str | None = None
    output_key: str | None = None
    metadata_key: str | None = None
    max_retries: int | None = None
    timeout_ms: int | None = None
    error_policy: WorkflowErrorPolicy = "fail_fast"
    retry_policy: WorkflowRetryPolicy | None = None
    idempotency_key: str | None = None
    executor_ref: str | None = None
    metadata: dict[str, JsonValue] = field(default_factory=dict)
    executor: WorkflowFunctionExecutor | None = None
    definition_revision: str | None = None
    for_each: str | None = None
    max_concurrency: int = 16
    max_failures: int = 0
    history_key: str | None = None
    limit: Limits = None
    undo: WorkflowUndo | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "A step's name")
        if any(character in self.name for character in RESERVED_CHARACTERS):
            raise ValidationError(f"Step name {self.name!r} contains /, [ or ], which paths use. Rename it.")
        try:
            self._check_work()
            self._check_settings()
        except ValidationError as error:
            raise ValidationError(f"Step {self.name!r}: {error}") from None

    def _check_work(self) -> None:
        check_callable(self.executor, "executor")
        if self.undo is not None:
            check_step_undo(self.undo)
        if self.agent is not None and self.executor is not None:
            raise ValidationError("it has both an agent and an executor. Keep one.")
        if self.agent is None and self.executor is None and self.executor_ref is None:
            raise ValidationError("it has nothing to run. Give it an agent, executor= or executor_ref=.")
        if isinstance(self.agent, type):
            raise ValidationError(f"{self.agent.__name__} is a class. Pass an instance of it.")
        if self.agent is not None and not (is_agent(self.agent) or self.nested or callable(self.agent)):
            raise ValidationError(
                f"a {type(self.agent).__name__} is not a function, a workflow, or an agent with "
                "`async def respond(self, context)`. Was the function called, or the builder not built?"
            )
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise ValidationError("its function is a generator. Return the result, and use ctx.emit for progress.")
        if isinstance(self.function, Body) and self.executor_ref:
            raise ValidationError("only a workflow function's tasks go to an engine. Drop its executor_ref.")
        if self.limits and (self.nested or isinstance(self.function, Body)):
            raise ValidationError("a workflow takes no limit. Give it to the steps or the tasks inside.")
        if self.nested and (self.executor_ref or self.history_key):
            raise ValidationError("executor_ref and history_key belong on the nested workflow's own steps.")

    def _check_settings(self) -> None:
        keys = ("output_key", "metadata_key", "history_key")
        for name in (*keys, "for_each", "idempotency_key", "executor_ref", "definition_revision"):
            if (value := getattr(self, name)) is not None:
                check_name(value, name)
        if len(set(self.keys)) < len(self.keys):
            raise ValidationError(f"{', '.join(keys)} must differ from each other.")
        for name in ("prompt", "input_template"):
            if not isinstance(to_json(getattr(self, name), name), str | None):
                raise ValidationError(f"{name} must be a string.")
        if self.input_template is not None:
            template.parse(self.input_template)
        for name, least in ("max_retries", 0), ("timeout_ms", 1):
            if (value := getattr(self, name)) is not None:
                check_count(value, name, least=least)
        check_count(self.max_concurrency, "max_concurrency")
        check_count(self.max_failures, "max_failures", least=0)
        if self.error_policy not in get_args(WorkflowErrorPolicy):
            raise ValidationError(f"error_policy is fail_fast, continue or capture; got {self.error_policy!r}.")
        if not isinstance(self.retry_policy, WorkflowRetryPolicy | None):
            raise ValidationError("retry_policy must be a WorkflowRetryPolicy(max_attempts=...).")
        if self.retry_policy is None and isinstance(self.agent, Nestable) and self.agent.body:
            object.__setattr__(self, "retry_policy", self.agent.body.retry_policy)
        if self.for_each and self.prompt is not None:
            raise ValidationError("a prompt would hide each item. Use an input_template with {item}.")
        if self.for_each and self.history_key:
            raise ValidationError("items run in parallel, so they cannot continue one history_key.")
        object.__setattr__(self, "metadata", to_json_object(self.metadata, "metadata"))

    @property
    def limits(self) -> tuple[Limit, ...]:
        return as_limits(self.limit, "the step")

    @property
    def nested(self) -> bool:
        return isinstance(self.agent, Nestable) and self.agent.body is None

    @property
    def function(self) -> WorkflowFunctionExecutor | None:
        if isinstance(self.agent, Nestable):
            return self.agent.body
        if self.executor is not None or is_agent(self.agent):
            return self.executor
        function: WorkflowFunctionExecutor | None = self.agent
        return function

    @property
    def keys(self) -> list[str]:
        """The state keys that it is known to write."""
        return [key for key in (self.output_key, self.metadata_key, self.history_key) if key]


class Nestable:
    """A workflow, as far as a definition needs to know it."""

    plan: Any
    body: Body | None = None  # A workflow function's. As a step it is that function, with no graph around it.


def is_agent(candidate: object) -> bool:
    return hasattr(candidate, "respond") or library_of(candidate) is not None


def workflow_step(
    name: str,
    agent: Any = None,
    *,
    prompt: str | None = None,
    input_template: str | None = None,
    output_key: str | None = None,
    metadata_key: str | None = None,
    max_retries: int | None = None,
    timeout_ms: int | None = None,
    error_policy: WorkflowErrorPolicy = "fail_fast",
    retry_policy: WorkflowRetryPolicy | None = None,
    idempotency_key: str | None = None,
    executor_ref: str | None = None,
    metadata: dict[str, JsonValue] | None = None,
    executor: WorkflowFunctionExecutor | None = None,
    definition_revision: str | None = None,
    for_each: str | None = None,
    max_concurrency: int = 16,
    max_failures: int = 0,
    history_key: str | None = None,
    limit: Limits = None,
    undo: WorkflowUndo | None = None,
) -> WorkflowStep:
    """A `WorkflowStep` whose settings must be named."""
    metadata = metadata or {}
    return WorkflowStep(**locals())


def as_step(work: Any) -> WorkflowStep:
    """A function, agent or workflow becomes a step of its own name, whose output goes to that key."""
    if isinstance(work, WorkflowStep):
        return work
    name = getattr(work, "name", None) or getattr(work, "__name__", None)
    if not isinstance(name, str) or name == "<lambda>":
        raise ValidationError(f"{work!r} has no name to give its step. Use WorkflowStep('name', it, output_key=...).")
    if is_agent(work) or isinstance(work, Nestable | type) or not callable(work):
        return WorkflowStep(name, work, output_key=name)
    return WorkflowStep(name, executor=work, output_key=name)


@dataclass(frozen=True, slots=True)
class WorkflowEdge:
    source: str
    target: str
    condition: WorkflowEdgeCondition | None = None
    name: str | None = None
    definition_revision: str | None = None
    on_error: bool = False
    on_reject: bool = False
    routed: ClassVar[bool] = False  # It is an arm of its source's route.

    def __post_init__(self) -> None:
        check_name(self.source, "An edge's source")
        check_name(self.target, "An edge's target")
        for name in (self.name, self.definition_revision):
            if name is not None:
                check_name(name, "An edge's name or revision")
        for name in ("on_error", "on_reject"):
            if not isinstance(getattr(self, name), bool):
                raise ValidationError(f"{name} must be True or False; got {getattr(self, name)!r}.")
        if self.on_error and self.on_reject:
            raise ValidationError(f"Edge {self.id!r} is both on_error and on_reject. Add one edge for each.")
        if self.name and "/" in self.name:
            raise ValidationError(f"Edge name {self.name!r} contains /, which paths use. Rename it.")
        check_callable(self.condition, f"The condition of edge {self.id!r}")

    @property
    def id(self) -> str:
        return self.name or edge_name(self.source, self.target, on_reject=self.on_reject)

    @property
    def is_chosen(self) -> bool:
        """Whether a condition or a route has a say in it."""
        return self.routed or self.condition is not None

    @property
    def is_plain(self) -> bool:
        """Whether it is taken whenever its source completes."""
        return not (self.is_chosen or self.on_error or self.on_reject)


@dataclass(frozen=True, slots=True)
class WorkflowGate:
    """A stop for approval. `show` names the state keys that the approver sees."""

    reason: str | None = None
    show: Sequence[str] = ()
    timeout_ms: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(to_json(self.reason, "A gate's reason"), str | None):
            raise ValidationError(f"A gate's reason must be a string; got {self.reason!r}.")
        object.__setattr__(self, "show", as_names(self.show, "show"))
        if self.timeout_ms is not None:
            check_count(self.timeout_ms, "A gate's timeout_ms")


def as_list(given: Iterable[T], what: str) -> list[T]:
    if not isinstance(given, Iterable):
        raise ValidationError(f"{what} must be a list; got {type(given).__name__}.")
    return list(given)


def as_names(given: Iterable[str], what: str) -> tuple[str, ...]:
    """One name can stand for a list of it."""
    names = [given] if isinstance(given, str) else as_list(given, what)
    return tuple(check_name(name, f"A name in {what}") for name in names)
