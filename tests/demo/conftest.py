import os
import subprocess
from pathlib import Path

import pytest

from tests.cli.kit import waypost  # noqa: F401


class Repository:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.git("init", "--initial-branch=main")

    def __str__(self):
        return str(self.path)

    def git(self, *arguments, stdin=None):
        command = ["git", "-C", self.path, *arguments]
        return subprocess.run(command, input=stdin, check=True, capture_output=True).stdout.decode().strip()

    def commit(self, message, *files, author="Ann"):
        """Return its short hash."""
        for name in files:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(message)
        self.git("add", "--all")
        self.git(
            "commit", "--allow-empty", "--allow-empty-message", f"--author={author} <a@example.org>", "-m", message
        )
        return self.git("rev-parse", "--short", "HEAD")

    def commit_many(self, count):
        commit = "commit refs/heads/main\ncommitter Ann <a@example.org> {0} +0000\ndata <<.\nAdd part {0}\n.\n"
        self.git("fast-import", stdin="".join(map(commit.format, range(1, count + 1))).encode())


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """An empty one, out of reach of the settings of whoever runs the tests."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.setenv("GIT_COMMITTER_NAME", "Ann")
    monkeypatch.setenv("GIT_COMMITTER_EMAIL", "a@example.org")
    return Repository(tmp_path / "lantern")


@pytest.fixture
def notes(waypost):  # noqa: F811
    return Path("RELEASE_NOTES.md").absolute()
