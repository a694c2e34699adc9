"""A clock under which a week passes in a moment."""

from typing import Self

from waypost import clock
from waypost.errors import ValidationError
from waypost.history.values import check_count


class SkippingClock:
    """Inside `with`, this process's time of day jumps over waits. Leases and step timeouts keep real time.

    Sleeps and retry backoffs pass as soon as their run has nothing else to do. Deadlines and `start_at_ms` leave
    the test time to act: they pass on `advance`, or while `WorkflowClient.wait` waits for their run.
    With `auto=False`, only `advance` moves it.
    """

    def __init__(self, *, auto: bool = True) -> None:
        self._auto = auto
        self._outside: tuple[int, bool] | None = None

    def __enter__(self) -> Self:
        self._outside, clock.skipping = (clock.skipped_ms, clock.skipping), self._auto
        return self

    def __exit__(self, *_: object) -> None:
        assert self._outside is not None
        (clock.skipped_ms, clock.skipping), self._outside = self._outside, None

    def now_ms(self) -> int:
        return clock.now_ms()

    def advance(self, duration_ms: int) -> None:
        check_count(duration_ms, "duration_ms", least=0)
        if self._outside is None:
            raise ValidationError("This clock is not in use. Write: with SkippingClock() as clock: ...")
        clock.jump(duration_ms)
