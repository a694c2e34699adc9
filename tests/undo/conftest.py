import pytest

from tests.undo.shop import Shop
from waypost import open_store
from waypost.calls.stopwatch import Stopwatch


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def memory():
    async with open_store("memory://") as opened:
        yield opened


@pytest.fixture
def time_out(monkeypatch):
    """Call it to have the latest `timeout_ms` that was begun pass now, so that a test need not race a short one."""
    begun, start = [], Stopwatch.start
    monkeypatch.setattr(Stopwatch, "start", lambda watch: (begun.append(watch), start(watch)))

    def time_out():
        begun[-1].stop()
        begun[-1]._left_seconds = 0
        start(begun[-1])

    return time_out
