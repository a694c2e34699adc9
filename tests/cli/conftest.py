import pytest

from tests.cli.kit import waypost  # noqa: F401


@pytest.fixture
def each_store(waypost, store_url, monkeypatch):  # noqa: F811
    monkeypatch.setenv("WAYPOST_STORE", store_url)
