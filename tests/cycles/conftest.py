import pytest

from tests.graphs.kit import Steps


@pytest.fixture
def step():
    return Steps()
