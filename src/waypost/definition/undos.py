"""An undo as a step of its own, which is how it gets attempts, records, waits and a place on an engine."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.registry import WITH_UNDO
from waypost.calls.tasks import Task
from waypost.calls.user_code import is_async
from waypost.definition.plan import Vertex
from waypost.definition.steps import WorkflowStep
from waypost.definition.typed_state import StepTypes
from waypost.errors import ValidationError
from waypost.history.records import Undoable
from waypost.history.undos import Undo
from waypost.history.values import JsonValue, copy

_Arguments = Callable[[WorkflowFunctionContext[Any, Any]], tuple[list[Any], dict[str, Any]]]


def task_of(vertex: Vertex, stored: Undoable) -> Task[Any, Any]:
    """The task that a step has called."""
    seen, caller = vertex.undoable_tasks.get(stored.name), vertex.body.function if vertex.body else vertex.function
    found: list[Task[Any, Any]] = [seen] if seen else WITH_UNDO.find(stored.name, stored.origin, caller)
    if not found:
        raise ValidationError(
            f"This process has no task {stored.name!r} with an undo, as {stored.origin} was. "
            f"Import it, or give its successor @task(name={stored.name!r})."
        )
    return found[-1]


def undo_vertex(work: Vertex, types: StepTypes | None, undo: Undo, key: str) -> Vertex:
    """`work` is the step that is undone, or that made the call. `undo.result` has a step's output too."""
    settings: Any = work.step
    try:
        if undo.task:
            settings = task_of(work, undo.task)
            function = _calling(settings.undo_function, functools.partial(_task_arguments, settings, undo))
        else:
            function = _calling(settings.undo, functools.partial(_step_arguments, work, types, undo))
    except ValidationError as error:
        function = functools.partial(_fail, str(error))
    step = WorkflowStep(
        work.step.name,
        executor=function,
        idempotency_key=key,
        retry_policy=settings.retry_policy,
        timeout_ms=settings.timeout_ms,
        limit=settings.limits or None,
    )
    return Vertex(step, function, None, undoes=undo)


def _calling(function: Callable[..., Any], arguments: _Arguments) -> Callable[..., Any]:
    """Whatever it returns is dropped, so that a client's response cannot fail an undo that has worked."""

    async def call(context: WorkflowFunctionContext[Any, Any]) -> None:
        args, kwargs = arguments(context)
        if is_async(function):
            if inspect.iscoroutine(unawaited := await function(*args, **kwargs)):
                unawaited.close()
                raise ValidationError(f"It returned {unawaited.__name__}(...) without awaiting it. Add the await.")
        else:
            frame: Any = context._frame
            await frame.call(function, *args, **kwargs)

    return call


async def _fail(problem: str, _: object) -> None:
    raise ValidationError(problem)


def _step_arguments(
    work: Vertex, types: StepTypes | None, undo: Undo, context: WorkflowFunctionContext[Any, Any]
) -> tuple[list[Any], dict[str, Any]]:
    name = work.step.name
    context.iteration, context.item_index = undo.iteration, undo.item_index
    if undo.input is not None:
        context.input = types.input.load(undo.input, f"The item of step {name!r}") if types else copy(undo.input)
    if work.body and (declared := work.body.signature.result).is_typed:
        if types:
            undo = replace(undo, result=types.recode_output(undo.result, declared))
        return [context, _result(undo, declared.load, name)], {}
    return [context, _result(undo, types.load_output, name) if types else copy(undo.result)], {}


def _task_arguments(task: Task[Any, Any], undo: Undo, _: object) -> tuple[list[Any], dict[str, Any]]:
    assert undo.task is not None
    args, kwargs = task.signature.load(undo.task.arguments)
    named = (each for each in task.signature.parameters.values() if each.kind is each.KEYWORD_ONLY)
    defaults = {each.name: each.default for each in named}
    return [_result(undo, task.signature.result.load, task.name), *args], defaults | kwargs


def _result(undo: Undo, load: Callable[[JsonValue, str], Any], name: str) -> Any:
    """Work in doubt has none, unless the person who was asked gave one."""
    return None if undo.doubt and undo.result is None else load(undo.result, f"The result of {name}")
