"""Calling a user's reducer, which may change its arguments, without copying a long list every time."""

import operator
from typing import Any, NoReturn

from waypost.definition.steps import WorkflowReducer
from waypost.history.patch import Patch, Splice, diff
from waypost.history.values import JsonValue, copy, to_json

_APPENDERS = (operator.add, operator.iadd, operator.concat)


class _Changed(BaseException):
    """The reducer changes what it is given, so it needs a real copy."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise _Changed


class _FrozenList(list[Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse


class _FrozenDict(dict[str, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def _frozen(value: JsonValue) -> JsonValue:
    if type(value) is list:
        return _FrozenList(map(_frozen, value))
    if type(value) is dict:
        return _FrozenDict(zip(value, map(_frozen, value.values()), strict=True))
    return value


class Reducing:
    """Keeps a frozen twin of each reduced list. If the twin's items come back in place, the rest was appended."""

    def __init__(self) -> None:
        self._twins: dict[tuple[str, str], tuple[list[JsonValue], list[JsonValue]]] = {}

    def patch(
        self, reducer: WorkflowReducer, space: str, key: str, current: JsonValue, written: JsonValue
    ) -> Patch | None:
        what = f"The reducer's result for {key!r}"
        if type(current) is not list:
            return diff(current, to_json(reducer(copy(current), copy(written)), what))
        count = len(current)
        if reducer in _APPENDERS and type(written) is list:
            return Splice(count, count, written)
        twin = self._twin(space, key, current)
        try:
            result = reducer(twin.copy(), copy(written))
        except _Changed:
            result = reducer(copy(current), copy(written))
        if type(result) is list and len(result) >= count and all(map(operator.is_, twin, result)):
            return Splice(count, count, to_json(result[count:], what))
        return diff(current, to_json(result, what))

    def _twin(self, space: str, key: str, current: list[JsonValue]) -> list[JsonValue]:
        seen, twin = self._twins.get((space, key), ([], []))
        if len(seen) > len(current) or not all(map(operator.is_, seen, current)):
            twin = []
        twin += map(_frozen, current[len(twin) :])
        self._twins[space, key] = current, twin
        return twin

    def forget(self, space: str) -> None:
        for entry in [entry for entry in self._twins if entry[0] == space]:
            del self._twins[entry]
