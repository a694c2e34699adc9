import os
import signal
import uuid

import pytest

from tests.servers.postgres import Postgres
from waypost import open_store


def pytest_configure():
    os.environ.pop("WAYPOST_KEY", None)  # Before any module or wider fixture opens a store.
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _away_from_the_real_store(monkeypatch):
    monkeypatch.setenv("WAYPOST_STORE", "memory://")


@pytest.fixture
def uncompressed(monkeypatch):
    """For a test that searches a store's files for text, which compression alone would hide."""
    monkeypatch.setattr("waypost.stores.sealing.sealer.compress", lambda data: b"\0" + data)


@pytest.fixture(scope="session")
def postgres():
    """A server that tests share. One that restarts or pauses its server starts its own."""
    with Postgres() as server:
        yield server


def _url(request, tmp_path):
    if request.param == "postgres":
        return f"{request.getfixturevalue('postgres').dsn}?namespace={uuid.uuid4().hex}"
    return "memory://" if request.param == "memory" else str(tmp_path / "waypost.db")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
async def store(request, tmp_path):
    """An empty store of each kind."""
    async with open_store(_url(request, tmp_path)) as opened:
        yield opened


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    """An empty store of each kind that several processes can share."""
    return _url(request, tmp_path)
