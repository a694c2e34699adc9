"""Running the shared SQL on one `sqlite3` connection, for the file store and the in-memory one."""

import functools
import json
import re
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from waypost.errors import WorkflowConflictError
from waypost.stores import migrations
from waypost.stores.commit import Commit, CommitRow
from waypost.stores.database import Database, Operation, Row, Transaction
from waypost.stores.journal import write_commit
from waypost.stores.migrations import FORMAT_VERSION, check_format
from waypost.stores.migrations.older import as_current
from waypost.stores.replies import Outcome
from waypost.stores.sealing.sealer import Sealer
from waypost.stores.sqlite import commits

T = TypeVar("T")


class Request(NamedTuple):
    operation: Operation[Any]
    is_commit: bool = False  # A commit raises its conflicts before it writes, and so needs no savepoint.
    row: CommitRow | None = None  # The same commit as a row for `commits.write_group`, if it is of a common kind.

    @classmethod
    def to_commit(cls, database: Database, namespace: str, commit: Commit) -> "Request":
        operation = database.admitted(lambda tx: write_commit(tx, namespace, commit), writes=True)
        return cls(operation, True, database.fast_row(namespace, commit))


_JSON_FUNCTIONS = {
    "json_array_elements_text(": "json_each(",
    "json_agg(": "json_group_array(",
    "json_build_array(": "json_array(",
}


@functools.lru_cache(maxsize=512)
def _translated(sql: str) -> str:
    sql = re.sub(r"\s+FOR (UPDATE|SHARE)( OF \w+)?( SKIP LOCKED)?", "", sql)  # One writer at a time needs no row locks.
    sql = re.sub(r"^LOCK TABLE .*", "SELECT 1", sql)
    sql = re.sub(r"to_regclass\(('\w+')\)", r"(SELECT name FROM sqlite_master WHERE name = \1)", sql)
    sql = re.sub(r"= ANY\((\$\d+)\)", r"IN (SELECT value FROM json_each(\1))", sql)
    for theirs, ours in _JSON_FUNCTIONS.items():
        sql = sql.replace(theirs, ours)
    return re.sub(r"\$(\d+)", r"?\1", sql).replace("BIGSERIAL", "INTEGER").replace("BYTEA", "BLOB")


class Connection:
    """A `Transaction` whose methods never wait, so that a plain thread can run an operation to its end."""

    repeated = False
    sealer: Sealer

    def __init__(self, connection: sqlite3.Connection, owner_is_gone: Callable[[str], bool]) -> None:
        self.raw = connection
        self.notified = False
        self._format_version = 0
        self._cursor = connection.cursor()
        # Both functions give the same answer throughout a transaction.
        self._now_ms = now_ms = [0]
        self._gone = functools.cache(owner_is_gone)
        connection.create_function("now_ms", 0, lambda: now_ms[0])
        connection.create_function("owner_is_gone", 1, self._gone)

    async def rows(self, sql: str, *args: object) -> Sequence[Row]:
        return self._cursor.execute(_translated(sql), args).fetchall()

    async def execute(self, sql: str, *args: object) -> int:
        return self._cursor.execute(_translated(sql), args).rowcount

    async def lock(self, name: str) -> None:
        """The transaction already holds the whole database."""

    async def notify(self) -> None:
        self.notified = True

    def array(self, values: Iterable[str]) -> object:
        return json.dumps(list(values))

    @property
    def format_version(self) -> int:
        """Until the store is seen to be current, each call looks again: another process may migrate it."""
        if self._format_version < FORMAT_VERSION:
            [(version,)] = self.raw.execute("PRAGMA user_version")
            check_format("that is open", version)
            self._format_version = version
        return self._format_version

    def run_migrations(self) -> None:
        """Within the caller's transaction."""
        for statement in migrations.statements("sqlite", after=self.format_version):
            self.raw.execute(_translated(statement))
        self.raw.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def prepare_to_write(self) -> None:
        """Call it once, before the first `write`. It migrates a store that is in an older format."""
        if self.format_version < FORMAT_VERSION:
            with self.raw:
                self.raw.execute("BEGIN IMMEDIATE")
                self.run_migrations()
        commits.prepare(self.raw)

    def read(self, requests: Sequence[Request]) -> list[Outcome]:
        return self._transact(requests, write=False)

    def write(self, requests: Sequence[Request]) -> list[Outcome]:
        """Common commits go in one statement. If that refuses any, the general way finds out which, and why."""
        rows = [request.row for request in requests if request.row]
        if len(rows) == len(requests) and commits.write_group(self.raw, rows):
            return [(None, None)] * len(requests)
        return self._transact(requests, write=True)

    def _transact(self, requests: Sequence[Request], *, write: bool) -> list[Outcome]:
        """Run them in one transaction. One that raises is undone alone; a database error undoes all."""
        execute = self._cursor.execute
        outcomes: list[Outcome] = []
        try:
            execute("BEGIN IMMEDIATE" if write else "BEGIN")
            self._now_ms[0] = time.time_ns() // 1_000_000
            self._gone.cache_clear()
            tx = self if write else as_current(self, self.format_version)
            for operation, is_commit, _ in requests:
                savepoint = write and not is_commit
                if savepoint:
                    execute("SAVEPOINT operation")
                try:
                    outcomes.append((self._complete(operation, tx), None))
                except Exception as error:
                    if isinstance(error, sqlite3.Error) or (is_commit and not isinstance(error, WorkflowConflictError)):
                        raise
                    if savepoint:
                        execute("ROLLBACK TO operation")
                    outcomes.append((None, error))
                if savepoint:
                    execute("RELEASE operation")
            execute("COMMIT")
        except BaseException:
            self.raw.rollback()
            raise
        return outcomes

    def _complete(self, operation: Operation[T], tx: Transaction) -> T:
        try:
            next(operation(tx).__await__())
        except StopIteration as finished:
            result: T = finished.value
            return result
        raise RuntimeError("A store operation may await nothing but its transaction.")
