"""`@workflow`: a workflow that is an ordinary async function."""

import functools
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypedDict, TypeVar, Unpack, overload

from waypost.adapters import WorkflowAdapter
from waypost.calls.bodies import Body
from waypost.calls.context import WorkflowFunctionContext, running_step
from waypost.calls.retries import WorkflowRetryPolicy
from waypost.definition.agents import AgentObserver, AgentRunStore
from waypost.definition.plan import Plan
from waypost.definition.steps import WorkflowReducer, WorkflowStep
from waypost.history.usage import WorkflowBudget
from waypost.stores.protocols import WorkflowLeaseManager
from waypost.workflows.base import Options, StoreLike, Workflow, as_store

P = ParamSpec("P")
R = TypeVar("R")


class FunctionOptions(TypedDict, total=False):
    name: str | None
    definition_version: str
    retry_policy: WorkflowRetryPolicy | None
    checkpoint_store: StoreLike | None
    run_store: AgentRunStore | None
    adapter: WorkflowAdapter | None
    lease_manager: WorkflowLeaseManager | None
    lease_ttl_ms: int
    lease_heartbeat_ms: int | None
    observer: AgentObserver | None
    reducers: Mapping[str, WorkflowReducer] | None
    budget: WorkflowBudget | None
    state_type: type | None


class FunctionWorkflow(Workflow[R], Generic[P, R]):
    """A plan of one step, whose function is the body. Its parameters are its first state, by name."""

    body: Body

    def __init__(
        self,
        function: Callable[..., Coroutine[Any, Any, R]],
        *,
        name: str | None = None,
        definition_version: str = "1",
        retry_policy: WorkflowRetryPolicy | None = None,
        checkpoint_store: StoreLike | None = None,
        run_store: AgentRunStore | None = None,
        adapter: WorkflowAdapter | None = None,
        lease_manager: WorkflowLeaseManager | None = None,
        lease_ttl_ms: int = 30_000,
        lease_heartbeat_ms: int | None = None,
        observer: AgentObserver | None = None,
        reducers: Mapping[str, WorkflowReducer] | None = None,
        budget: WorkflowBudget | None = None,
        state_type: type | None = None,
    ) -> None:
        body = self.body = Body(function, name, retry_policy)
        self.__doc__, self.__module__ = function.__doc__, function.__module__
        plan = Plan(
            body.name,
            [WorkflowStep(body.name, executor=body, retry_policy=retry_policy)],
            (),
            version=definition_version,
            before={},
            after={},
            reducers=reducers or {},
            state_type=state_type,
            body=body,
        )
        store = as_store(checkpoint_store)
        super().__init__(
            plan, Options(store, run_store, adapter, lease_manager, lease_ttl_ms, lease_heartbeat_ms, observer, budget)
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def with_args(self, *args: P.args, **kwargs: P.kwargs) -> Self:
        """The same workflow with its first state, ready for `run`, `start_workflow` or `ctx.start`."""
        return self._with_arguments(self.body.arguments(args, kwargs))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[object, None, R]:
        """Inside a run, call it in that run. Outside, start a run and return its value."""
        if context := running_step.get():
            call: Coroutine[Any, Any, R] = self.body.call_in(context, self.body.arguments(args, kwargs))
            return call
        return self.with_args(*args, **kwargs)._value()

    async def _value(self) -> R:
        return (await self.run()).value


_Function = Callable[Concatenate[WorkflowFunctionContext[Any, Any], P], Coroutine[Any, Any, R]]


class _Decorator(Protocol):
    def __call__(self, function: _Function[P, R], /) -> FunctionWorkflow[P, R]: ...


@overload
def workflow(function: _Function[P, R], /) -> FunctionWorkflow[P, R]: ...


@overload
def workflow(**options: Unpack[FunctionOptions]) -> _Decorator: ...


def workflow(function: Any = None, /, **options: Any) -> Any:
    """Make an async function a workflow. It takes the context first, and awaits tasks, waits and other workflows."""
    if function is None:
        return functools.partial(FunctionWorkflow, **options)
    return FunctionWorkflow(function, **options)
