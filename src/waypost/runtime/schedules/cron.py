"""The ticks of a cron line, as Unix times in milliseconds.

Clock changes follow Debian's cron. A line with a fixed hour and minute ticks once on such a day: at the first of two
02:30s, and at 03:00 if there is no 02:30. Any other line goes by the time that passes.
"""

import datetime
import itertools
import zoneinfo
from collections.abc import Iterator

from cronsim import CronSim, CronSimError

from waypost import clock
from waypost.errors import ValidationError

_ADVICE = "It takes a minute, an hour, a day, a month and a weekday, such as '0 2 * * *'."


class Cron:
    def __init__(self, line: str, timezone: str) -> None:
        self._line, self._zone = line, _zone(timezone)
        if not isinstance(line, str):
            raise ValidationError(f"A cron line is text; got {line!r}. {_ADVICE}")
        try:
            first = self.next(clock.now_ms())
        except (CronSimError, ValueError) as error:  # It lets through what `int` raises, as for "²".
            raise ValidationError(f"The cron line {line!r} cannot be read: {error}. {_ADVICE}") from None
        if first is None:
            raise ValidationError(f"The cron line {line!r} names a day that never comes.")
        if len(fields := line.split()) == 6 and fields[2] != "*":  # A clock change would double or drop such a tick.
            raise ValidationError(f"The cron line {line!r} begins with seconds, so its hour must be *. {_ADVICE}")

    def after(self, at_ms: int) -> Iterator[int]:
        for tick in CronSim(self._line, self.local(at_ms)):
            if (tick_ms := int(tick.timestamp()) * 1000) > at_ms:  # In a repeated hour, it can be in the past.
                yield (at_ms := tick_ms)

    def next(self, at_ms: int) -> int | None:
        return next(self.after(at_ms), None)

    def between(self, after_ms: int, until_ms: int) -> Iterator[int]:
        return itertools.takewhile(lambda tick_ms: tick_ms <= until_ms, self.after(after_ms))

    def latest(self, until_ms: int) -> int:
        """There must have been one. It looks ever further back, so a long downtime costs no more than a short one."""
        span_ms = 1000
        while (found := max(self.between(until_ms - span_ms, until_ms), default=None)) is None:
            span_ms *= 2
        return found

    def local(self, at_ms: int) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(at_ms // 1000, self._zone)


def _zone(name: str) -> datetime.tzinfo:
    try:
        return datetime.UTC if name == "UTC" else zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise ValidationError(
            f"The time zone {name!r} is unknown. Give a name such as 'Europe/Berlin'. "
            "On a system without time zones: pip install tzdata"
        ) from None
