"""Looking at a store from outside Waypost."""

import contextlib
import re
import sqlite3
import subprocess
from pathlib import Path

from tests.servers.tools import require

FOLDER = Path(__file__).parent
FROZEN = sorted(int(each.name) for each in FOLDER.iterdir() if each.name.isdigit())


def run_tool(name, *args):
    return subprocess.check_output([Path(require("initdb")).resolve().parent / name, *args], text=True)


def query(url, sql):
    """The first column of each row, as text."""
    if url.startswith("postgresql"):
        return run_tool("psql", "-XAtq", "-d", url, "-c", sql).splitlines()
    with contextlib.closing(sqlite3.connect(url, isolation_level=None, timeout=30)) as database:
        return [str(row[0]) for row in database.execute(sql)]


def format_of(url):
    return int(*query(url, "SELECT * FROM waypost_format" if url.startswith("postgresql") else "PRAGMA user_version"))


def dump(url, *, rows=True):
    if url.startswith("postgresql"):
        text = run_tool("pg_dump", "--no-owner", *[] if rows else ["--schema-only"], url)
        return re.sub(r"(?m)^(--.*|\\(un)?restrict.*|)\n", "", text).splitlines()
    with contextlib.closing(sqlite3.connect(url)) as database:
        return [line for line in database.iterdump() if rows or not line.startswith("INSERT")]
