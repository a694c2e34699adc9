"""The hot path on SQLite: commits that wait at the same time go in one statement.

After each statement the writing thread must win the GIL back from the event loop, so fewer statements are faster.
"""

import functools
import sqlite3
import time
from collections.abc import Sequence
from importlib import resources

from waypost.stores.commit import RUN_COLUMNS, CommitRow

MAX_GROUP = 256
_COLUMNS = ("now_ms", *CommitRow._fields)


def prepare(connection: sqlite3.Connection) -> None:
    template = resources.files(__package__).joinpath("commits.sql").read_text("utf-8")
    connection.executescript(
        template.format(
            columns=", ".join(f"NULL AS {name}" for name in _COLUMNS),
            run_columns=", ".join(RUN_COLUMNS),
            run_values=", ".join(f"new.{name}" for name in RUN_COLUMNS),
        )
    )


def write_group(connection: sqlite3.Connection, rows: Sequence[CommitRow]) -> bool:
    """Return whether all were stored. Otherwise none was."""
    now_ms, width = time.time_ns() // 1_000_000, max(row.width for row in rows)
    values: list[object] = []
    for row in rows:
        values += (now_ms, *row[:width])
    try:
        connection.execute(_insert(len(rows), 1 + width), values)
    except sqlite3.IntegrityError:
        return False
    return True


@functools.cache
def _insert(count: int, width: int) -> str:
    row = f"({', '.join('?' * width)})"
    return f"INSERT INTO waypost_commits ({', '.join(_COLUMNS[:width])}) VALUES {', '.join([row] * count)}"
