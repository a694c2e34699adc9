"""Where two JSON values differ, for people to read. `history.patch` is the form that is stored."""

import itertools
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Literal

import msgspec
from msgspec import Struct

from waypost.history.values import JsonObject, JsonValue, as_text, same

_PLAIN_KEY = re.compile(r"[^\W\d][\w-]*")
_WORDS = re.compile(r"\w+|\s+|.", re.DOTALL)
_MOST_ALIGNED = 400  # Aligning takes more than quadratic time. A longer stretch counts as replaced.


class Difference(Struct, frozen=True):
    """`path` reads like `order.items[0].price`, and is empty for the whole value.

    `before` is None for what was added, and `after` for what was removed.
    For an object whose keys were reordered, they are the keys in their two orders.
    Where an insertion has moved it, `path_before` says where `before` is.
    """

    path: str
    kind: Literal["added", "removed", "changed", "reordered"]
    before: JsonValue = None
    after: JsonValue = None
    path_before: str | None = None


class MarkedDifference(Difference, frozen=True):
    """Two texts also come cut into `pieces`: pairs that are equal wherever the texts agree."""

    pieces: list[tuple[str, str]] | None = None


def differences(before: JsonValue, after: JsonValue) -> list[Difference]:
    """The innermost paths that differ. It is empty only if both have the same JSON text."""
    return list(_between(before, after, "", ""))


def marked(found: Sequence[Difference]) -> list[MarkedDifference]:
    return [MarkedDifference(**msgspec.structs.asdict(each), pieces=_pieces(each.before, each.after)) for each in found]


def _pieces(before: JsonValue, after: JsonValue) -> list[tuple[str, str]] | None:
    if not (isinstance(before, str) and isinstance(after, str)):
        return None
    old, new = _WORDS.findall(before), _WORDS.findall(after)
    return [("".join(old[left]), "".join(new[right])) for left, right in _aligned(old, new)]


def _aligned(old: Sequence[object], new: Sequence[object]) -> list[tuple[slice, slice]]:
    """The two cut into stretches that belong together: each pair is either equal, or takes the other's place."""
    shortest = min(len(old), len(new))
    head = next((index for index in range(shortest) if old[index] != new[index]), shortest)
    tail = next((index for index in range(shortest - head) if old[-1 - index] != new[-1 - index]), shortest - head)
    old_end, new_end = len(old) - tail, len(new) - tail
    cuts = [(0, 0), (head, head), (old_end, new_end), (len(old), len(new))]
    if max(old_end, new_end) - head <= _MOST_ALIGNED:
        matcher = SequenceMatcher(None, old[head:old_end], new[head:new_end])
        cuts[2:2] = [(head + left, head + right) for _, _, left, _, right in matcher.get_opcodes()]
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts) if (a, b) != (c, d)]


def _between(before: JsonValue, after: JsonValue, was: str, path: str) -> Iterator[Difference]:
    """`was` is the path in the first value, and `path` that in the second."""
    if before is after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        yield from _between_objects(before, after, was, path)
    elif isinstance(before, list) and isinstance(after, list):
        yield from _between_lists(before, after, was, path)
    elif not same(before, after):
        yield Difference(path, "changed", before, after, None if was == path else was)


def _between_objects(before: JsonObject, after: JsonObject, was: str, path: str) -> Iterator[Difference]:
    if [key for key in before if key in after] != [key for key in after if key in before]:
        yield Difference(path, "reordered", list(before), list(after), None if was == path else was)
    for key, value in before.items():
        if key not in after:
            yield Difference(_member(was, key), "removed", before=value)
    for key, value in after.items():
        if key not in before:
            yield Difference(_member(path, key), "added", after=value)
        elif before[key] is not value:
            yield from _between(before[key], value, _member(was, key), _member(path, key))


def _between_lists(before: list[JsonValue], after: list[JsonValue], was: str, path: str) -> Iterator[Difference]:
    """Equal items are matched first, so that an insertion does not show as a change to every later item."""
    old, new = ([msgspec.json.encode(item) for item in items] for items in (before, after))
    for left, right in _aligned(old, new):
        for i, j in itertools.zip_longest(range(len(old))[left], range(len(new))[right]):
            if i is None:
                yield Difference(f"{path}[{j}]", "added", after=after[j])
            elif j is None:
                yield Difference(f"{was}[{i}]", "removed", before=before[i])
            elif old[i] != new[j]:
                yield from _between(before[i], after[j], f"{was}[{i}]", f"{path}[{j}]")


def _member(path: str, key: str) -> str:
    if not _PLAIN_KEY.fullmatch(key):
        return path + as_text([key])
    return f"{path}.{key}" if path else key
