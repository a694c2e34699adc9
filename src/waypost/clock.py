"""The time of day, for timers and timestamps. Order never depends on it, and leases go by the store's clock."""

import time

skipped_ms = 0  # Moved by `waypost.testing.SkippingClock`, and by nothing else.


def now_ms() -> int:
    return time.time_ns() // 1_000_000 + skipped_ms
