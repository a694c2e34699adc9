"""Where two JSON values differ, for people to read. `history.patch` is the form that is stored."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from waypost.history.values import JsonObject, JsonValue, as_text, same

_PLAIN_KEY = re.compile(r"[^\W\d][\w-]*")


class Difference(Struct, frozen=True):
    """`path` reads like `order.items[0].price`, and is empty for the whole value.

    `before` is None for what was added, and `after` for what was removed.
    For an object whose keys were reordered, they are the keys in their two orders.
    """

    path: str
    kind: Literal["added", "removed", "changed", "reordered"]
    before: JsonValue = None
    after: JsonValue = None


def differences(before: JsonValue, after: JsonValue) -> list[Difference]:
    """The innermost paths that differ. It is empty only if both have the same JSON text."""
    return list(_between(before, after, ""))


def _between(before: JsonValue, after: JsonValue, path: str) -> Iterator[Difference]:
    if before is after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        yield from _between_objects(before, after, path)
    elif isinstance(before, list) and isinstance(after, list):
        yield from _between_lists(before, after, path)
    elif not same(before, after):
        yield Difference(path, "changed", before, after)


def _between_objects(before: JsonObject, after: JsonObject, path: str) -> Iterator[Difference]:
    if [key for key in before if key in after] != [key for key in after if key in before]:
        yield Difference(path, "reordered", list(before), list(after))
    for key, value in before.items():
        if key not in after:
            yield Difference(_member(path, key), "removed", before=value)
    for key, value in after.items():
        if key not in before:
            yield Difference(_member(path, key), "added", after=value)
        elif before[key] is not value:
            yield from _between(before[key], value, _member(path, key))


def _between_lists(before: list[JsonValue], after: list[JsonValue], path: str) -> Iterator[Difference]:
    # Matching the ends first keeps one insertion from showing as a change to every later item.
    tail = 0
    while tail < min(len(before), len(after)) and same(before[-1 - tail], after[-1 - tail]):
        tail += 1
    if all(map(same, before, after)):  # It only grew or shrank at its end.
        tail = 0
    old, new = len(before) - tail, len(after) - tail
    for index in range(max(old, new)):
        if index >= old:
            yield Difference(f"{path}[{index}]", "added", after=after[index])
        elif index >= new:
            yield Difference(f"{path}[{index}]", "removed", before=before[index])
        elif before[index] is not after[index]:
            yield from _between(before[index], after[index], f"{path}[{index}]")


def _member(path: str, key: str) -> str:
    if not _PLAIN_KEY.fullmatch(key):
        return path + as_text([key])
    return f"{path}.{key}" if path else key
