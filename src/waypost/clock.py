"""The time of day, for timers and timestamps. Order never depends on it, and leases go by the store's clock."""

import time
from collections.abc import Callable

# Set by `waypost.testing.SkippingClock`, and by nothing else.
skipped_ms = 0
skipping = False

on_jump: set[Callable[[], None]] = set()  # Wakes those who sleep until a time of day.


def now_ms() -> int:
    return time.time_ns() // 1_000_000 + skipped_ms


def jump(duration_ms: int) -> None:
    global skipped_ms
    skipped_ms += duration_ms
    for wake in on_jump.copy():
        wake()


def skip_to(due_at_ms: int | None) -> bool:
    """For a caller with nothing to do until then. Return whether a test's clock has made the wait pass."""
    if not skipping or due_at_ms is None:
        return False
    jump(max(0, due_at_ms - now_ms()))
    return True
