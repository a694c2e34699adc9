"""Telling a Waypost store from any other file, and creating its tables."""

import sqlite3
from pathlib import Path

from waypost.errors import WorkflowStoreError
from waypost.stores.sqlite.connection import Connection

_APPLICATION_ID = int.from_bytes(b"WAYP")


def format_version(raw: sqlite3.Connection, path: Path) -> int | None:
    """None for an empty database. Anything else that is no Waypost store is refused."""
    sql = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
    advice = "It was left as it is. Choose another path for the store."
    no_database = f"{path} is not a Waypost store, nor any SQLite database. {advice}"
    if path.stat().st_size == 1:  # SQLite would take it for empty, and write over it.
        raise WorkflowStoreError(no_database)
    try:
        application, version, objects = raw.execute(sql).fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname != "SQLITE_NOTADB":
            raise
        raise WorkflowStoreError(no_database) from None
    if application == _APPLICATION_ID:
        return int(version)
    if application or objects:
        raise WorkflowStoreError(f"{path} is not a Waypost store, but another SQLite database. {advice}")
    return None


def create(connection: Connection) -> None:
    """Make an empty database a store."""
    raw = connection.raw
    # Smaller pages fit compressed messages badly, and larger ones make each commit write more (docs/stores.md).
    # Neither of the first two can change once there is a table.
    raw.executescript("PRAGMA page_size = 4096; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;")
    raw.execute("BEGIN IMMEDIATE")
    connection.run_migrations()
    raw.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    raw.execute("COMMIT")
