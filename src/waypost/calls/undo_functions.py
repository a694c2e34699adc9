"""The functions that undo: checking one when it is defined, and finding a task's again from a stored call."""

import contextlib
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any, Protocol

from waypost.errors import ValidationError
from waypost.history.codecs import Signature
from waypost.history.records import Undoable

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class UndoableTask(Protocol):
    name: str
    function: Callable[..., Any]


_serials = itertools.count()
_tasks: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def check_step_undo(function: object) -> None:
    _check(function, "undo", [None, None], {}, "the context and the step's output: (ctx, output)")


def check_task_undo(function: object, task: Signature) -> None:
    parameters = task.parameters.values()
    args = [each.name for each in parameters if each.kind in _POSITIONAL]
    kwargs = {each.name: None for each in parameters if each.kind is Parameter.KEYWORD_ONLY}
    wanted = f"the result, and then the task's arguments: ({', '.join(['result', *task.parameters])})"
    own = _check(function, f"The undo of task {task.name!r}", [None, *args], kwargs, wanted)
    variadic = {each.kind for each in parameters} & {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}
    names = [each.name for each in own if each.kind in _POSITIONAL]
    is_shuffled = any(name in args and args.index(name) != index - 1 for index, name in enumerate(names))
    if not variadic <= {each.kind for each in own} or (is_shuffled and set(args) <= set(names)):
        raise ValidationError(f"The undo of task {task.name!r} must take {wanted}. It takes ({', '.join(names)}).")


def _check(function: object, what: str, args: list[Any], kwargs: dict[str, Any], wanted: str) -> list[Parameter]:
    if not callable(function) or isinstance(function, type):
        raise ValidationError(f"{what} must be a function; got {function!r}. Pass it without calling it.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ValidationError(f"{what} is a generator, so calling it would do nothing.")
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        raise ValidationError(f"{what} must take {wanted}. It takes ({', '.join(signature.parameters)}).") from None
    return list(signature.parameters.values())


def register(task: UndoableTask) -> None:
    _tasks[task] = next(_serials)


def origin_of(task: UndoableTask) -> str:
    return f"{getattr(task.function, '__module__', '')}:{getattr(task.function, '__qualname__', '')}"


def find_task(stored: Undoable, caller: object) -> Any:
    """Among the tasks that this process has defined. Nothing is imported for it.

    The name decides, so that a task may move to another module. Of several, it is the one that `caller`, the step's
    function, refers to; or else the one from the same place, which a process may have defined more than once.
    """
    named = [task for task in sorted(_tasks, key=_tasks.__getitem__) if task.name == stored.name]
    same = [task for task in named if origin_of(task) == stored.origin]
    if len(named) > 1:
        at_hand = list(_referred_to(caller))
        named = [task for task in same or named if any(task is each for each in at_hand)] or same
    if not named:
        raise ValidationError(
            f"This process has no task {stored.name!r} with an undo, as {stored.origin} was. "
            f"Import it, or give its successor @task(name={stored.name!r})."
        )
    return named[-1]


def names_undoable_task(function: object) -> bool:
    """Whether the function's own code names a task that has an undo."""
    return bool(_tasks) and any(task is each for each in _referred_to(function) for task in _tasks)


def _referred_to(function: object) -> Iterable[object]:
    if inspect.isfunction(function):
        yield from map(function.__globals__.get, _names_in(function.__code__))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has no value yet.
                yield cell.cell_contents


def _names_in(code: types.CodeType) -> Iterable[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)
