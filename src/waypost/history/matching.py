"""Finding what a new list or text has kept of an old one.

`difflib` finds more, but can take quadratic time, and this runs on every write. These take linear time. What they miss
is merely stored again.
"""

from collections.abc import Callable
from typing import NamedTuple

_WORTH_BYTES = 32  # A shorter match is cheaper to store again than to refer to.
_CANDIDATES = 8  # How many places of an item that repeats are tried.
_PATIENCE = 64  # After each so many items without a match, one more is skipped between tries.
_PROBES = 48  # How often the old text is searched.


class Match(NamedTuple):
    """Where a stretch starts in each, and its length."""

    old: int
    new: int
    length: int


def matching_items(old: list[bytes], new: list[bytes]) -> list[Match]:
    """Of two lists whose items are given as JSON. The matches are in the order of `new`."""
    places: dict[bytes, list[int]] = {}
    for place, item in enumerate(old):
        if len(found := places.setdefault(item, [])) < _CANDIDATES:
            found.append(place)

    def run_from(place: int) -> int:
        length, most = 0, min(len(old) - place, len(new) - at)
        while length < most and old[place + length] == new[at + length]:
            length += 1
        return length

    matches: list[Match] = []
    at = shift = misses = 0
    while at < len(new):
        length = 0
        if candidates := places.get(new[at]):
            nearby = range(max(at + shift - 2, 0), at + shift + 3)  # Where the list goes on after a small edit.
            length, place = max((run_from(each), each) for each in (*nearby, *candidates))
            if sum(map(len, new[at : at + length])) + length >= _WORTH_BYTES:
                matches.append(Match(place, at, length))
                shift, misses = place - at, 0
        misses += 1
        at += (length or 1) + misses // _PATIENCE
    return matches


def matching_text(old: str, new: str) -> list[Match]:
    """Look for bits of `new` at even intervals, and extend each that is found both ways."""
    matches: list[Match] = []
    done = shift = 0
    for at in range(0, len(new) - _WORTH_BYTES + 1, max(len(new) // _PROBES, 2 * _WORTH_BYTES)):
        if at < done:
            continue
        probe = new[at : at + _WORTH_BYTES]
        # In a text that repeats itself, the first place after the last match is the likeliest.
        if (place := old.find(probe, done + shift)) < 0 and (not done or (place := old.find(probe)) < 0):
            continue
        match = _extended(old, new, place, at, done)
        matches.append(match)
        done, shift = match.new + match.length, match.old - match.new
    return matches


def _extended(old: str, new: str, place: int, at: int, done: int) -> Match:
    """The longest match through `old[place]` and `new[at]` that leaves out `new[:done]`."""
    before = _longest(min(place, at - done), lambda near, far: old.endswith(new[at - far : at - near], 0, place - near))
    after = _longest(len(new) - at, lambda near, far: old.startswith(new[at + near : at + far], place + near))
    return Match(place - before, at - before, before + after)


def _longest(most: int, agrees: Callable[[int, int], bool]) -> int:
    """How far two texts agree. It compares whole stretches, which is many times faster than letter by letter."""
    length, step = 0, _WORTH_BYTES
    while step:
        if length + step <= most and agrees(length, length + step):
            length, step = length + step, step * 2
        else:
            step //= 2
    return length
