"""The hot path on SQLite: commits that wait at the same time go in one statement.

Each statement makes the writing thread wait its turn for the interpreter, so one lets it work beside the event loop.
"""

import functools
import sqlite3
import time
from importlib import resources

from waypost.stores.database import Row

MAX_GROUP = 256
_COLUMNS = [
    "now_ms",
    "namespace",
    "run_id",
    "previous",
    "sequence",
    "checksum",
    "data",
    "updated_at_ms",
    "token",
    "status",
    "due_at_ms",
    "digest",
    "releases",
    "wakes",
    "workflow_name",
    "created_at_ms",
    "idempotency_key",
    "owner_id",
    "ttl_ms",
    "shape",
]


def prepare(connection: sqlite3.Connection) -> None:
    connection.executescript(resources.files(__package__).joinpath("commits.sql").read_text("utf-8"))


def write_group(connection: sqlite3.Connection, rows: list[Row]) -> bool:
    """Return whether all were stored. Otherwise none was."""
    now_ms, width = time.time_ns() // 1_000_000, max(map(len, rows))
    values: list[object] = []
    for row in rows:
        values += (now_ms, *row, *[None] * (width - len(row)))
    try:
        connection.execute(_insert(len(rows), 1 + width), values)
    except sqlite3.IntegrityError:
        return False
    return True


@functools.cache
def _insert(count: int, width: int) -> str:
    row = f"({', '.join('?' * width)})"
    return f"INSERT INTO waypost_commits ({', '.join(_COLUMNS[:width])}) VALUES {', '.join([row] * count)}"
