"""Matching the calls that code makes to the records of its earlier passes. It is pure: no I/O and no asyncio.

A call is its name, its arguments, and how many equal calls came before. Its record is called `kind:name#n`, where
`n` only keeps the names apart: it is the first number that was free when the call was first made.
"""

from collections import deque
from collections.abc import Mapping

from waypost.errors import ValidationError
from waypost.history.calls import WAIT_KINDS
from waypost.history.paths import numbered, record_kind, record_label, split_number
from waypost.history.records import Record


class Playback:
    """For one pass through one function. `records` are those of the calls that the function itself has made."""

    def __init__(self, records: Mapping[str, Record]) -> None:
        self.unclaimed = dict(records)
        # The records that the code must reach before it may make a new call.
        self.unreached = {name: record for name, record in records.items() if _is_required(name, record)}
        ordered = sorted((record.order, name) for name, record in records.items() if record.order)
        self._turns = deque(name for _, name in ordered if not records[name].abandoned)
        self._last_order = ordered[-1][0] if ordered else 0
        # The function's own task has made every call, and has seen each through.
        self.is_sequential = not any(each.abandoned or (each.start and each.start.aside) for each in records.values())
        self._taken = set(records)
        self._counts: dict[str, int] = {}
        self._numbers: dict[str, int] = {}
        self._equals: dict[tuple[str, str], deque[str]] = {}
        self._redos: dict[str, list[str]] = {}
        for (base, _), name in sorted((split_number(name), name) for name in records):
            record = records[name]
            self._equals.setdefault((base, record.hash), deque()).append(name)
            if record.is_redo or (record_kind(name) == "ask" and not record.optional):
                self._redos.setdefault(base, []).append(name)

    def claim(self, base: str, digest: str) -> tuple[str, Record | None]:
        """The name of a call's record, and that record if the call has been made before."""
        count = self._counts[base] = self._counts.get(base, 0) + 1
        equals = self._equals.get((base, digest))
        while equals:
            if (name := equals.popleft()) in self.unclaimed:
                return name, self.take(name)
        self._check_format_1(numbered(base, count))
        return self.new_name(base), None

    def new_name(self, base: str) -> str:
        number = self._numbers.get(base, 0) + 1
        while (name := numbered(base, number)) in self._taken:
            number += 1
        self._numbers[base] = number
        return name

    def take(self, name: str) -> Record:
        self.unreached.pop(name, None)
        return self.unclaimed.pop(name)

    def _check_format_1(self, name: str) -> None:
        """Those records do not say whether the code must reach them, so other arguments are an error."""
        record = self.unclaimed.get(name)
        if record and record.start is None and not record.open and record_kind(name) == "once":
            raise ValidationError(
                f"The step ran its effect {record_label(name)!r} before with other arguments. The step runs again "
                "from its top, so put whatever varies (time, chance, a lookup) in a ctx.once of its own."
            )

    def outdated(self, base: str) -> str | None:
        """The record that a new call of this name stands in for: a question asked anew, or a call made again."""
        return next((name for name in self._redos.get(base, ()) if name in self.unclaimed), None)

    def excuse_all(self) -> list[str]:
        """The code may pass over what it has not reached. If it does reach one of them later, that still replays."""
        names, self.unreached = list(self.unreached), {}
        return names

    def awaited(self, base: str | None) -> list[Record]:
        """What a slow task might yet come for: the next turn's record, those required, and one `outdated` by `base`."""
        names = [self.turn, base and self.outdated(base), *self.unreached]
        return [self.unclaimed[name] for name in names if name in self.unclaimed]

    @property
    def turn(self) -> str | None:
        """The record whose outcome the first pass got next."""
        return self._turns[0] if self._turns else None

    def end_turn(self) -> None:
        self._turns.popleft()

    def next_order(self) -> int:
        self._last_order += 1
        return self._last_order

    @property
    def is_behind(self) -> bool:
        """Whether an earlier pass got further than this one has."""
        return bool(self._turns or self.unreached) or any(
            record.start is None and not record.optional and record_kind(name) != "pause"
            for name, record in self.unclaimed.items()
        )


def _is_required(name: str, record: Record) -> bool:
    if record.start is None or record.may_be_passed or record_kind(name) == "pause":
        return False
    return not (record.abandoned and record_kind(name) in WAIT_KINDS)
