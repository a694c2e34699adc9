"""The user's functions from a request to an outcome: calling one, and finding the right one."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from waypost.adapters.envelopes import WorkflowStepOutcome, WorkflowStepRequest
from waypost.errors import ValidationError, WorkflowDefinitionMismatchError
from waypost.history.values import check_name

WorkflowStepExecutor: TypeAlias = Callable[[WorkflowStepRequest], WorkflowStepOutcome | Awaitable[WorkflowStepOutcome]]


def check_executor(executor: object, what: str) -> None:
    if not callable(executor):
        raise ValidationError(f"{what} must be a function from a request to an outcome; got {executor!r}.")


async def execute(executor: WorkflowStepExecutor, request: WorkflowStepRequest) -> WorkflowStepOutcome:
    """Call a plain or async executor, and check that what it returns answers `request`."""
    is_async = inspect.iscoroutinefunction(executor)
    outcome = executor(request) if is_async else await _on_a_thread(executor, request)
    if inspect.isawaitable(outcome):
        outcome = await outcome
    if not isinstance(outcome, WorkflowStepOutcome):
        raise ValidationError(
            f"The executor of step {request.node_id!r} returned {type(outcome).__name__}. "
            'Return WorkflowStepOutcome.for_request(request, status="completed", output=...).'
        )
    outcome.check_answers(request)
    return outcome


async def _on_a_thread(executor: WorkflowStepExecutor, request: WorkflowStepRequest) -> object:
    # A thread of its own: executors block for as long as a step takes, and the loop's pool is small.
    pool = ThreadPoolExecutor(1, thread_name_prefix="waypost-executor")
    call = asyncio.wrap_future(pool.submit(contextvars.copy_context().run, executor, request))
    pool.shutdown(wait=False)
    try:
        return await asyncio.shield(call)
    except asyncio.CancelledError:
        # A thread cannot be stopped, and a retry must not run beside it.
        await asyncio.gather(call, return_exceptions=True)
        raise


class WorkflowStepExecutorRegistry:
    """A worker's executors, each for one `executor_ref` of one definition."""

    def __init__(self) -> None:
        self._by_ref: dict[str, dict[str, WorkflowStepExecutor]] = {}

    def register(self, *, executor_ref: str, definition_digest: str, executor: WorkflowStepExecutor) -> None:
        check_name(executor_ref, "executor_ref")
        check_name(definition_digest, "definition_digest")
        check_executor(executor, f"The executor for {executor_ref!r}")
        by_digest = self._by_ref.setdefault(executor_ref, {})
        if by_digest.setdefault(definition_digest, executor) != executor:
            raise ValidationError(
                f"{executor_ref!r} already has an executor for definition {definition_digest}. "
                "Give the second one another executor_ref."
            )

    def resolve(self, request: WorkflowStepRequest) -> WorkflowStepExecutor:
        by_digest = self._by_ref.get(request.executor_ref)
        if by_digest is None:
            raise ValidationError(
                f"Step {request.node_id!r} needs the executor {request.executor_ref!r}, and this registry "
                f"has only {sorted(self._by_ref)}. Register it on the worker."
            )
        digest, run_id, _ = request.current
        if digest not in by_digest:
            raise WorkflowDefinitionMismatchError(
                f"Run {run_id} needs {request.executor_ref!r} for definition "
                f"{digest}, and it is registered for {sorted(by_digest)}. "
                "Deploy the same workflow to the caller and the worker."
            )
        return by_digest[digest]

    async def dispatch(self, request: WorkflowStepRequest) -> WorkflowStepOutcome:
        return await execute(self.resolve(request), request)
