"""The difference between two JSON values, so that a run stores only what changed."""

from typing import TypeAlias

import msgspec
from msgspec import Struct

from waypost.history.matching import Match, matching_items, matching_text
from waypost.history.values import JsonObject, JsonValue, same

_SHORT_TEXT = 64
_LONG_ITEM_BYTES = 128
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


class Keep(Struct, tag="keep", array_like=True, forbid_unknown_fields=True, gc=False):
    """The piece `old[start:stop]`."""

    start: int
    stop: int


class Amend(Struct, tag="amend", array_like=True, forbid_unknown_fields=True, gc=False):
    """A piece of one item: `old[index]`, changed."""

    index: int
    patch: "Patch"


class Pieces(Struct, tag="pieces", array_like=True, forbid_unknown_fields=True, gc=False):
    """A list or a string that is put together from pieces of the old one and new ones.

    A window that has slid by one is `Pieces([Keep(1, 200), Put([item])])`.
    """

    pieces: list[Keep | Amend | Put]


Patch: TypeAlias = Put | Splice | Edit | Pieces

_encode = msgspec.json.Encoder().encode


def diff(old: JsonValue, new: JsonValue, depth: int = 0) -> Patch | None:
    """What turns `old` into `new`, or None if they are the same."""
    if old is new:
        return None
    kind = type(new)
    if kind is type(old) and old:
        if kind is list:
            return _diff_lists(old, new, depth)
        if kind is dict and depth < _MAX_EDIT_DEPTH:
            return _diff_objects(old, new, depth)
        if kind is str and len(old) > _SHORT_TEXT and old != new:
            return _diff_texts(old, new)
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
    if isinstance(patch, Pieces):
        pieces = [_piece(old, each) for each in patch.pieces]
        return "".join(pieces) if isinstance(old, str) else [item for piece in pieces for item in piece]
    new = dict(old)
    for key in patch.dropped:
        del new[key]
    for key, member in patch.members.items():
        new[key] = patched(new.get(key), member)
    return new


def _piece(old: JsonValue, piece: Keep | Amend | Put) -> JsonValue:
    if isinstance(piece, Keep):
        return old[piece.start : piece.stop]
    return piece.value if isinstance(piece, Put) else [patched(old[piece.index], piece.patch)]


def diff_member(old: JsonObject, key: str, value: JsonValue, depth: int = 0) -> Patch | None:
    return diff(old[key], value, depth) if key in old else Put(value)


def _diff_texts(old: str, new: str) -> Patch:
    if new.startswith(old):
        return Splice(len(old), len(old), new[len(old) :])
    pieces: list[Keep | Amend | Put] = []
    done = 0
    for match in matching_text(old, new):
        if done < match.new:
            pieces.append(Put(new[done : match.new]))
        pieces.append(Keep(match.old, match.old + match.length))
        done = match.new + match.length
    if not pieces:
        return Put(new)
    return Pieces([*pieces, Put(new[done:])] if done < len(new) else pieces)


def _diff_lists(old: list[JsonValue], new: list[JsonValue], depth: int) -> Patch | None:
    shortest = min(len(old), len(new))
    start = 0
    while start < shortest and same(old[start], new[start]):
        start += 1
    if start == len(old) == len(new):
        return None
    tail = 0
    while tail < shortest - start and same(old[-1 - tail], new[-1 - tail]):
        tail += 1
    stop, added = len(old) - tail, new[start : len(new) - tail]
    pieces = _pieces_of(added, old, start, stop, depth) if added and start < stop else []
    if all(isinstance(each, Put) for each in pieces):
        return Splice(start, stop, added) if start or tail else Put(new)
    ends = [Keep(0, start), *pieces, Keep(stop, len(old))]
    return Pieces([each for each in ends if not isinstance(each, Keep) or each.start < each.stop])


def _pieces_of(
    new: list[JsonValue], old: list[JsonValue], start: int, stop: int, depth: int
) -> list[Keep | Amend | Put]:
    """Make `new` from `old[start:stop]`. An item that has no match may be an edit of the one that had its place."""
    texts = [_encode(item) for item in new]
    matches = matching_items([_encode(item) for item in old[start:stop]], texts)
    pieces: list[Keep | Amend | Put] = []
    done, place = 0, start
    for match in [*matches, Match(stop - start, len(new), 0)]:
        for index in range(done, match.new):
            item, size = new[index], len(texts[index])
            could_be_edit = size > _LONG_ITEM_BYTES and place < stop and depth < _MAX_EDIT_DEPTH
            edit = diff(old[place], item, depth + 2) if could_be_edit else None
            if edit and not isinstance(edit, Put) and 2 * len(_encode(edit)) < size:
                pieces.append(Amend(place, edit))
            elif pieces and isinstance(pieces[-1], Put):
                pieces[-1].value.append(item)
            else:
                pieces.append(Put([item]))
            place += 1
        done, place = match.new + match.length, start + match.old + match.length
        if match.length:
            pieces.append(Keep(start + match.old, place))
    return pieces


def _diff_objects(old: JsonObject, new: JsonObject, depth: int) -> Patch | None:
    kept = [key for key in old if key in new]
    if not kept or kept != list(new)[: len(kept)]:
        return Put(new)  # An edit cannot reorder keys.
    members = {key: patch for key, value in new.items() if (patch := diff_member(old, key, value, depth + 1))}
    dropped = tuple(key for key in old if key not in new)
    return Edit(members, dropped) if members or dropped else None
