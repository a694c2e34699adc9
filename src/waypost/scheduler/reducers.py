"""Calling a user's reducer, which may change its arguments, without copying a large value every time.

A reducer never sees the run's own value. It gets a working copy of each item of a list (or member of an object), and
those copies are kept from one write to the next. After the call, each copy is checked for changes by the identity of
all that it holds. That is quick, and sees a change however it was made: `heapq`, for one, passes by any guard on a
list. An item that comes back unchanged needs neither converting nor comparing.
"""

import operator
from collections.abc import Collection, Iterable
from itertools import chain, compress, count, repeat
from typing import Any

from waypost.definition.steps import WorkflowReducer
from waypost.definition.typed_state import JSON
from waypost.history.codecs import Codec
from waypost.history.codecs.containers import Items, Table
from waypost.history.patch import Edit, Patch, Splice, diff, diff_member
from waypost.history.values import JsonObject, JsonValue, copy, to_json

_APPENDERS = (operator.add, operator.iadd, operator.concat)
_MERGERS = (operator.or_, operator.ior)
_END = (object(),)  # Follows each list's or object's contents, so that an item that moves to the next is noticed.
_flat = chain.from_iterable


def _views(value: JsonValue) -> list[Collection[Any]]:
    """Live views of what each list and object in `value` holds."""
    if type(value) is list:
        return [value, _END, *_flat(map(_views, value))]
    if type(value) is dict:
        return [value, value.values(), _END, *_flat(map(_views, value.values()))]
    return []


def _is_as_before(views: Iterable[Collection[Any]], contents: Iterable[Any]) -> bool:
    return all(map(operator.is_, _flat(views), contents))


class _WorkingCopies:
    """Of one list's items, or one object's members."""

    def __init__(self) -> None:
        self.copies: list[JsonValue] = []
        self._originals: list[JsonValue] = []
        self._views: list[list[Collection[Any]]] = []
        self._contents: list[list[Any]] = []  # What each copy's views held when it was made.

    def refresh(self, originals: list[JsonValue]) -> None:
        size = len(originals)
        for table in (self.copies, self._views, self._contents):
            table[size:] = []
            table.extend([[]] * (size - len(table)))
        for index in compress(count(), map(operator.is_not, originals, chain(self._originals, repeat(_END)))):
            self.copies[index] = copy(originals[index])
            self._views[index] = _views(self.copies[index])
            self._contents[index] = list(_flat(self._views[index]))
        self._originals = originals

    def drop_changed(self) -> None:
        """A copy that the reducer changed no longer stands for its original. The next `refresh` makes a new one."""
        if _is_as_before(_flat(self._views), _flat(self._contents)):
            return
        for index, (views, contents) in enumerate(zip(self._views, self._contents, strict=True)):
            if not _is_as_before(views, contents):
                self.copies[index] = self._originals[index] = _END


def _merge(current: JsonObject, members: JsonObject) -> Patch | None:
    changed = {key: patch for key, value in members.items() if (patch := diff_member(current, key, value, 1))}
    return Edit(changed) if changed else None


def _as_written(codec: Codec, written: JsonValue) -> Any:
    """A write is a value of the field's type, or one of its items, or else JSON."""
    return next(each for each in (codec, codec.item, JSON) if each.fits(written)).load(written, "The write")


class Reducing:
    def __init__(self) -> None:
        self._working: dict[str, dict[str, _WorkingCopies]] = {}  # By space and key.

    def patch(
        self, reducer: WorkflowReducer, space: str, key: str, current: JsonValue, written: JsonValue, codec: Codec
    ) -> Patch | None:
        kind, what = type(current), f"The reducer's result for {key!r}"
        if (
            kind is type(written) is list
            and reducer in _APPENDERS
            and (codec.form.is_plain or type(codec.form) is Items)
        ):
            return Splice(len(current), len(current), written)
        if (
            kind is type(written) is dict
            and reducer in _MERGERS
            and (codec.form.is_plain or isinstance(codec.form, Table))
        ):
            return _merge(current, written)
        if not codec.form.is_plain:  # The reducer gets values of the declared type, made anew for each write.
            result = reducer(codec.load(current, f"The state's {key!r}"), _as_written(codec, written))
            return diff(current, codec.accept(result, what))
        if kind not in (list, dict):
            return diff(current, to_json(reducer(current, copy(written)), what))

        working = self._working.setdefault(space, {}).setdefault(key, _WorkingCopies())
        working.refresh(list(current if kind is list else current.values()))
        size, copies = len(current), working.copies
        try:
            result = reducer(copies.copy() if kind is list else dict(zip(current, copies, strict=True)), copy(written))
        finally:
            working.drop_changed()
        if type(result) is kind and len(result) >= size:
            if isinstance(result, list) and all(map(operator.is_, copies, result)):
                return Splice(size, size, to_json(result[size:], what))
            if isinstance(result, dict) and all(map(operator.eq, current, result)):
                differs = chain(map(operator.is_not, copies, result.values()), repeat(True))
                return _merge(current, to_json(dict(compress(result.items(), differs)), what))
        return diff(current, to_json(result, what))

    def forget(self, space: str) -> None:
        self._working.pop(space, None)
