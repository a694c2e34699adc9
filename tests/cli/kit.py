"""Three ways to call `waypost`: in this process, in another, and in another at a terminal."""

import contextlib
import io
import json
import os
import pty
import re
import select
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from waypost.cli import main

FLOWS = str(Path(__file__).with_name("flows.py"))
COMMAND = [sys.executable, "-m", "waypost"]
PATIENCE_S = 90


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Waypost:
    def __call__(self, *arguments, stdin=b"", code=None):
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with pytest.MonkeyPatch.context() as patch:
            for name, stream in ("stdin", io.TextIOWrapper(io.BytesIO(stdin))), ("stdout", out), ("stderr", err):
                patch.setattr(sys, name, stream)
            exit_code = main([str(each) for each in arguments])
        result = Result(exit_code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
        assert code in (None, result.code), result
        return result

    def ok(self, *arguments, **options):
        return self(*arguments, code=0, **options).out

    def json(self, *arguments, **options):
        result = self(*arguments, "--json", **options)
        assert result.code != 2, result.err
        return result.json

    def mistake(self, *arguments, **options):
        """The one line that a mistake gets."""
        [line] = self(*arguments, code=2, **options).err.splitlines()
        assert line.startswith("waypost: ")
        return line

    def run(self, name, *arguments):
        """Run one of flows.py, and return the run's id."""
        return self.json("run", f"{FLOWS}:{name}", *arguments)["run_id"]


@pytest.fixture
def waypost(tmp_path, monkeypatch):
    """The command, in an empty folder, with the default store."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name in "WAYPOST_STORE", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE":
        monkeypatch.delenv(name, raising=False)
    return Waypost()


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def process(*arguments, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    with subprocess.Popen([*COMMAND, *map(str, arguments)], text=True, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def paste(command, cwd):
    """Give a shell a command that `waypost` printed."""
    subprocess.run(command, shell=True, cwd=cwd, stdin=subprocess.DEVNULL, check=True)


class Screen:
    def __init__(self, child, terminal):
        self.child, self._terminal = child, terminal
        self._received, self._seen = b"", 0

    @property
    def raw(self):
        return self._received.decode(errors="ignore")

    @property
    def text(self):
        return re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", self.raw)

    def _read(self):
        assert select.select([self._terminal], [], [], PATIENCE_S)[0], self.text
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            self._received += (more := os.read(self._terminal, 65536))
            return more

    def expect(self, text):
        while (found := self.text.find(text, self._seen)) < 0:
            assert self._read(), self.text
        self._seen = found + len(text)

    def answer(self, prompt, line):
        self.expect(prompt)
        os.write(self._terminal, f"{line}\n".encode())

    def wait(self):
        while self._read():
            pass
        return self.child.wait()


@contextlib.contextmanager
def at_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "40"}
    with process(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as child:
        os.close(theirs)
        try:
            yield Screen(child, ours)
        finally:
            os.close(ours)
