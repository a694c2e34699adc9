import pytest

from waypost import WorkflowClient, open_store
from waypost.testing import SkippingClock


@pytest.fixture
def client(store):
    return WorkflowClient(store)


@pytest.fixture
def memory():
    return open_store("memory://")


@pytest.fixture
def clock():
    """It moves only when told to."""
    with SkippingClock(auto=False) as clock:
        yield clock
