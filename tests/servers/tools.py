"""Finding the programs that the tests start, and a port to start them on."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / ".tools"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find(name):
    """The path of initdb, postgres, pgbouncer, temporal, restate-server or chromium, or None."""
    folders = [
        *sorted(TOOLS.glob("*/bin")),
        *TOOLS.glob("restate/node_modules/@restatedev/*/bin"),
        *os.get_exec_path(),
        # Debian keeps pgbouncer and Postgres off an ordinary user's PATH.
        "/usr/sbin",
        *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
    ]
    if shutil.which("pg_config"):
        bindir = subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True)
        folders += bindir.stdout.splitlines()
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def require(name):
    """The path of a program. Without it the test is skipped, or fails if WAYPOST_REQUIRE_SERVERS=1."""
    if path := find(name):
        return path
    give_up = pytest.fail if os.environ.get("WAYPOST_REQUIRE_SERVERS") == "1" else pytest.skip
    give_up(f"{name} is not installed: put it on PATH, or let scripts/test install it")
