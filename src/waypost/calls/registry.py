"""Finding a task by its name, for an undo or an engine's worker. Nothing is imported for it."""

import contextlib
import inspect
import itertools
import types
import weakref
from collections.abc import Iterable
from typing import Any

_serials = itertools.count()


def place_of(function: object) -> str:
    return f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"


class Registry:
    def __init__(self) -> None:
        self._by_name: dict[str, weakref.WeakKeyDictionary[Any, int]] = {}

    def add(self, task: Any) -> None:
        self._by_name.setdefault(task.name, weakref.WeakKeyDictionary())[task] = next(_serials)

    def find(self, name: str, place: str, caller: object) -> list[Any]:
        """Oldest first. The name decides, so that a task may move to another module.

        Of several, it is those that the function `caller` refers to; or else those from the same place, which a
        process may have defined more than once.
        """
        named = [task for task, _ in sorted(self._by_name.get(name, {}).items(), key=lambda each: each[1])]
        if len(named) < 2:
            return named
        same, at_hand = [task for task in named if place_of(task.function) == place], list(_referred_to(caller))
        return [task for task in same or named if any(task is each for each in at_hand)] or same

    def has_one_named_in(self, function: object) -> bool:
        tasks = [task for named in self._by_name.values() for task in named]
        return bool(tasks) and any(task is each for each in _referred_to(function) for task in tasks)


TASKS = Registry()
WITH_UNDO = Registry()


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
