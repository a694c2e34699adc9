"""Steps' outputs. Where a text or a list grows from step to step, only its longest form is kept."""

import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from waypost.history.values import JsonValue

_SHORT = 64


class _Prefix(NamedTuple):
    line: int
    length: int


class Outputs(Mapping[str, JsonValue]):
    """By path, in the order of completion. It is a view of three tables of a run."""

    __slots__ = ("_completed", "_lines", "_longest")

    def __init__(self, completed: dict[str, JsonValue], lines: dict[str, int], longest: list[JsonValue]) -> None:
        self._completed, self._lines, self._longest = completed, lines, longest

    def __getitem__(self, path: str) -> JsonValue:
        entry = self._completed[path]
        if type(entry) is not _Prefix:
            return entry
        longest = self._longest[entry.line]
        return longest if entry.length == len(longest) else longest[: entry.length]

    def __contains__(self, path: object) -> bool:
        return path in self._completed

    def __iter__(self) -> Iterator[str]:
        return iter(self._completed)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._completed)

    def __len__(self) -> int:
        return len(self._completed)

    def add(self, path: str, output: JsonValue, key: str | None = None) -> None:
        """`key` is the state key whose whole value the output is."""
        if key is None or type(output) not in (str, list) or len(output) < _SHORT:
            self._completed[path] = output
            return
        line = self._lines.get(key)
        if line is None or not _begins_with(output, self._longest[line]):
            line = self._lines[key] = len(self._longest)
            self._longest.append(None)
        self._longest[line] = output
        self._completed[path] = _Prefix(line, len(output))

    def tidied(self) -> tuple[dict[str, JsonValue], dict[str, int], list[JsonValue]]:
        """Its three tables anew, without the long values that no output is a part of any more."""
        used = sorted({entry.line for entry in self._completed.values() if type(entry) is _Prefix})
        moved = {line: index for index, line in enumerate(used)}
        completed = {
            path: _Prefix(moved[entry.line], entry.length) if type(entry) is _Prefix else entry
            for path, entry in self._completed.items()
        }
        lines = {key: moved[line] for key, line in self._lines.items() if line in moved}
        return completed, lines, [self._longest[line] for line in used]


def _begins_with(new: JsonValue, old: JsonValue) -> bool:
    if type(new) is not type(old) or len(new) < len(old):
        return False
    return new.startswith(old) if isinstance(new, str) else all(map(operator.is_, old, new))
