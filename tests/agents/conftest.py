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


@pytest.fixture(autouse=True)
def _no_certificates(monkeypatch, tmp_path):
    """Each HTTP client would read them all, which takes longer than most of these tests. None of them uses TLS."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
