"""The fixtures that pytest finds once Waypost is installed. A test gets them only if it asks."""

from collections.abc import Iterator

import pytest

from waypost.stores.store import Store
from waypost.stores.urls import STORE_VARIABLE, default_store
from waypost.testing.clock import SkippingClock
from waypost.threads import in_background


@pytest.fixture
def waypost_store(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Iterator[Store]:
    """An empty store, which stands in for the default one in workflows, clients, workers and child processes."""
    monkeypatch.setenv(STORE_VARIABLE, str(tmp_path_factory.mktemp("waypost") / "waypost.db"))
    store = default_store()
    yield store
    in_background(store.close()).result()


@pytest.fixture
def skipping_clock() -> Iterator[SkippingClock]:
    """A `waypost.testing.SkippingClock` for the length of the test."""
    with SkippingClock() as clock:
        yield clock
