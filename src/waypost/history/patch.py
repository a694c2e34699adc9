"""The difference between two JSON values, so that a run stores only what changed."""

from typing import TypeAlias

from msgspec import Struct

from waypost.history.values import JsonObject, JsonValue, same

_SHORT_TEXT = 64
_MAX_EDIT_DEPTH = 32  # An edit nests twice as deep as its value, and decoders have limits.


class Put(Struct, tag="put", array_like=True, forbid_unknown_fields=True, gc=False):
    """A whole new value."""

    value: JsonValue


class Splice(Struct, tag="splice", array_like=True, forbid_unknown_fields=True, gc=False):
    """A list or a string with `old[start:stop]` replaced."""

    start: int
    stop: int
    added: JsonValue


class Edit(Struct, tag="edit", array_like=True, forbid_unknown_fields=True, gc=False):
    """An object with some members changed or added, and some dropped."""

    members: "dict[str, Patch]"
    dropped: tuple[str, ...] = ()


Patch: TypeAlias = Put | Splice | Edit


def diff(old: JsonValue, new: JsonValue, depth: int = 0) -> Patch | None:
    """What turns `old` into `new`, or None if they are the same."""
    if old is new:
        return None
    kind = type(new)
    if kind is type(old) and old:
        if kind is list:
            return _diff_lists(old, new)
        if kind is dict and depth < _MAX_EDIT_DEPTH:
            return _diff_objects(old, new, depth)
        if kind is str and _SHORT_TEXT < len(old) < len(new) and new.startswith(old):
            return Splice(len(old), len(old), new[len(old) :])
    return None if same(old, new) else Put(new)


def patched(old: JsonValue, patch: Patch | None) -> JsonValue:
    """The new value. It shares with `old` all that did not change, and `old` is left alone."""
    if patch is None:
        return old
    if isinstance(patch, Put):
        return patch.value
    if isinstance(patch, Splice):
        if patch.start == len(old):
            return old + patch.added
        return old[: patch.start] + patch.added + old[patch.stop :]
    new = dict(old)
    for key in patch.dropped:
        del new[key]
    for key, member in patch.members.items():
        new[key] = patched(new.get(key), member)
    return new


def diff_member(old: JsonObject, key: str, value: JsonValue, depth: int = 0) -> Patch | None:
    return diff(old[key], value, depth) if key in old else Put(value)


def _diff_lists(old: list[JsonValue], new: list[JsonValue]) -> Patch | None:
    shortest = min(len(old), len(new))
    start = 0
    while start < shortest and same(old[start], new[start]):
        start += 1
    if start == len(old) == len(new):
        return None
    tail = 0
    while tail < shortest - start and same(old[-1 - tail], new[-1 - tail]):
        tail += 1
    return Splice(start, len(old) - tail, new[start : len(new) - tail]) if start or tail else Put(new)


def _diff_objects(old: JsonObject, new: JsonObject, depth: int) -> Patch | None:
    kept = [key for key in old if key in new]
    if not kept or kept != list(new)[: len(kept)]:
        return Put(new)  # An edit cannot reorder keys.
    members = {key: patch for key, value in new.items() if (patch := diff_member(old, key, value, depth + 1))}
    dropped = tuple(key for key in old if key not in new)
    return Edit(members, dropped) if members or dropped else None
