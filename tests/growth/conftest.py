import collections

import pytest

from waypost.history.replay import Replay
from waypost.stores.log import Log


@pytest.fixture
def work(monkeypatch):
    """Counts the stored changes that are folded, and the bytes of JSON that are read. Clear it to begin."""
    counts = collections.Counter()
    apply, content = Replay.apply, Log.content

    def counted_apply(self, change):
        counts["changes"] += 1
        apply(self, change)

    def counted_content(self, entry):
        data = content(self, entry)
        counts["bytes"] += len(data)
        return data

    monkeypatch.setattr(Replay, "apply", counted_apply)
    monkeypatch.setattr(Log, "content", counted_content)
    return counts
