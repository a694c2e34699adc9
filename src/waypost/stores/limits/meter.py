"""What one limit has been charged, and when it next has room. No I/O.

Two rules apply to a rate. The *window* is the promise: no minute holds more than the limit. The *pace* spreads
requests evenly over the minute. Without it a backlog would use up each minute in its first second, and leave an urgent
request to wait for the other 59; and providers enforce their limits over spans shorter than a minute, too.
"""

import math

from msgspec import Struct

from waypost.history.limits import Limit

_WINDOW_MS = 61_000  # A second more than the provider's, since a request reaches it a little after it is charged.
_BURST_MS = 1000  # How far requests may run ahead of the pace.
# The window, its rounding to seconds and the burst. A faster pace would run into the window, and pause every minute.
_PACE_MS = 63_000


class Rate(Struct, omit_defaults=True, forbid_unknown_fields=True):
    paid_until_ms: float = 0  # When the pace will have caught up with all that was charged.
    by_second: dict[int, int] = {}

    def used(self, now_ms: int) -> int:
        return sum(amount for second, amount in self.by_second.items() if _leaves_at_ms(second) > now_ms)

    def room_at_ms(self, per_minute: int, amount: int) -> int:
        at_ms = math.ceil(self.paid_until_ms) - _BURST_MS
        # A request that was queued before the limit was lowered goes alone.
        excess = sum(self.by_second.values()) + min(amount, per_minute) - per_minute
        for second in sorted(self.by_second) if excess > 0 else ():
            if (excess := excess - self.by_second[second]) <= 0:
                return max(at_ms, _leaves_at_ms(second))
        return at_ms

    def charge(self, per_minute: int | None, amount: int, at_ms: int, now_ms: int) -> None:
        """A negative amount is given back. `at_ms` is when the request was first charged."""
        if per_minute:
            start_ms = max(self.paid_until_ms, now_ms) if amount > 0 else self.paid_until_ms
            # No debt outlasts the window, which by then has forgotten what caused it.
            self.paid_until_ms = min(start_ms + amount * _PACE_MS / per_minute, now_ms + _BURST_MS + _PACE_MS)
        self.count(amount, at_ms, now_ms)

    def count(self, amount: int, at_ms: int, now_ms: int) -> None:
        counts = {**self.by_second, at_ms // 1000: self.by_second.get(at_ms // 1000, 0) + amount}
        self.by_second = {second: sum for second, sum in counts.items() if sum > 0 and _leaves_at_ms(second) > now_ms}


def _leaves_at_ms(second: int) -> int:
    return (second + 1) * 1000 + _WINDOW_MS


class Share(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """What a request takes of one limit, beside a place."""

    name: str
    tenant: str  # Empty, unless the limit is per tenant.
    requests: int
    tokens: int

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.tenant


class Meter(Struct, omit_defaults=True, forbid_unknown_fields=True):
    limit: Limit  # As the latest request defined it.
    requests: Rate
    tokens: Rate
    paused_until_ms: int = 0

    def room_at_ms(self, share: Share) -> int:
        """As far as the rates and a pause go. A call that only takes its place back is held up by neither."""
        limit, at_ms = self.limit, self.paused_until_ms if share.requests else 0
        if limit.requests_per_minute and share.requests:
            at_ms = max(at_ms, self.requests.room_at_ms(limit.requests_per_minute, share.requests))
        if limit.tokens_per_minute and share.requests:
            at_ms = max(at_ms, self.tokens.room_at_ms(limit.tokens_per_minute, share.tokens))
        return at_ms

    def charge(self, requests: int, tokens: int, at_ms: int, now_ms: int) -> None:
        self.requests.charge(self.limit.requests_per_minute, requests, at_ms, now_ms)
        self.tokens.charge(self.limit.tokens_per_minute, tokens, at_ms, now_ms)

    def move_to_now(self, share: Share, at_ms: int, now_ms: int) -> None:
        """A request was charged when it was called, and is made only now. The provider will count it from now."""
        for rate, amount in (self.requests, share.requests), (self.tokens, share.tokens):
            rate.count(-amount, at_ms, now_ms)
            rate.count(amount, now_ms, now_ms)
