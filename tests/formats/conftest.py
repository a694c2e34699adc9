import shutil

import pytest

from tests.formats.kit import FOLDER, run_tool


@pytest.fixture(params=["sqlite", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
def empty(request, kind, tmp_path):
    """Returns the URL of a place where there is no store yet."""
    if kind == "sqlite":
        return lambda name="new": str(tmp_path / f"{name}.db")
    return lambda name=None: request.getfixturevalue("postgres").create_database()


@pytest.fixture
def restore(kind, empty):
    """Returns the URL of a copy of the store that was frozen in a format."""

    def restore(version):
        url, folder = empty("restored"), FOLDER / str(version)
        if kind == "sqlite":
            shutil.copy(folder / "sqlite.db", url)
        else:
            run_tool("psql", "-Xq1", "-v", "ON_ERROR_STOP=1", "-d", url, "-f", folder / "postgres.sql")
        return url

    return restore
