"""The functions that undo: checking one when it is defined."""

import inspect
from inspect import Parameter
from typing import Any

from waypost.errors import ValidationError
from waypost.history.codecs import Signature

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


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
