import pytest

from tests.agents.libraries import LIBRARIES
from tests.agents.model_server import ModelServer


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running


@pytest.fixture(params=LIBRARIES)
def library(request):
    return LIBRARIES[request.param]
