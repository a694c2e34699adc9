"""Calling a user's reducer, which may change its arguments, without copying a large value every time."""

import itertools
import operator
from typing import Any, NoReturn

from waypost.definition.steps import WorkflowReducer
from waypost.history.patch import Edit, Patch, Splice, diff, diff_member
from waypost.history.values import JsonObject, JsonValue, copy, to_json

_APPENDERS = (operator.add, operator.iadd, operator.concat)
_MERGERS = (operator.or_, operator.ior)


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


def _merge(current: JsonObject, members: JsonObject) -> Patch | None:
    changed = {key: patch for key, value in members.items() if (patch := diff_member(current, key, value, 1))}
    return Edit(changed) if changed else None


class Reducing:
    """Keeps frozen twins of a reduced list's items, or an object's members. One that comes back is unchanged."""

    def __init__(self) -> None:
        self._twins: dict[str, dict[str, tuple[list[JsonValue], list[JsonValue]]]] = {}  # By space and key.

    def patch(
        self, reducer: WorkflowReducer, space: str, key: str, current: JsonValue, written: JsonValue
    ) -> Patch | None:
        kind, what = type(current), f"The reducer's result for {key!r}"
        if kind is type(written) is list and reducer in _APPENDERS:
            return Splice(len(current), len(current), written)
        if kind is type(written) is dict and reducer in _MERGERS:
            return _merge(current, written)
        if kind not in (list, dict):
            return diff(current, to_json(reducer(current, copy(written)), what))

        count, twins = len(current), self._twins_of(space, key, current if kind is list else list(current.values()))
        try:
            result = reducer(twins.copy() if kind is list else dict(zip(current, twins, strict=True)), copy(written))
        except _Changed:
            result = reducer(copy(current), copy(written))
        if type(result) is kind and len(result) >= count:
            if isinstance(result, list) and all(map(operator.is_, twins, result)):
                return Splice(count, count, to_json(result[count:], what))
            if isinstance(result, dict) and all(map(operator.eq, current, result)):
                differs = itertools.chain(map(operator.is_not, twins, result.values()), itertools.repeat(True))
                return _merge(current, to_json(dict(itertools.compress(result.items(), differs)), what))
        return diff(current, to_json(result, what))

    def _twins_of(self, space: str, key: str, values: list[JsonValue]) -> list[JsonValue]:
        seen, twins = self._twins.setdefault(space, {}).get(key, ([], []))
        del twins[len(values) :]
        for index in itertools.compress(itertools.count(), map(operator.is_not, seen, values)):
            twins[index] = _frozen(values[index])
        twins += map(_frozen, values[len(twins) :])
        self._twins[space][key] = values, twins
        return twins

    def forget(self, space: str) -> None:
        self._twins.pop(space, None)
