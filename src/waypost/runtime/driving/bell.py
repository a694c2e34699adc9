"""How the parts of a driver wake it. They hold this instead of the driver, so a finished run is freed at once."""

import asyncio


class Bell:
    def __init__(self) -> None:
        self.has_rung = False  # Since the driver began its round.
        self.is_outdated = False  # Someone else has written to the run.
        self.has_lost_lease = False
        self._loop = asyncio.get_running_loop()
        self._nap: asyncio.Future[None] | None = None

    def ring(self) -> None:
        self.has_rung = True
        if self._nap and not self._nap.done():
            self._nap.set_result(None)

    def ring_in(self, seconds: float) -> asyncio.TimerHandle:
        return self._loop.call_later(seconds, self.ring)

    def note_change(self) -> None:
        self.is_outdated = True
        self.ring()

    def note_loss(self) -> None:
        self.has_lost_lease = True
        self.ring()

    async def wait(self, seconds: float | None) -> None:
        self._nap = self._loop.create_future()
        timer = None if seconds is None else self.ring_in(seconds)
        try:
            await self._nap
        finally:
            if timer:
                timer.cancel()
