"""Running the shared SQL on one Postgres connection, and creating the tables."""

import functools
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

from waypost.errors import WorkflowStoreError
from waypost.stores.database import FORMAT_VERSION, Row, check_format, schema

STATEMENT_SECONDS = 600  # Pruning can be slow, but a connection that died in silence must not be awaited for ever.


@functools.lru_cache(maxsize=1024)
def translated(sql: str, prefix: str) -> str:
    sql = re.sub(r"\bowner_is_gone\([\w.]+\)", "FALSE", sql)
    sql = sql.replace("now_ms()", "CAST(floor(date_part('epoch', now()) * 1000) AS BIGINT)")
    return re.sub(r"\bwaypost_", f"{prefix}_", sql)


class PostgresTransaction:
    def __init__(self, connection: Any, prefix: str, *, repeated: bool = False) -> None:
        self.repeated = repeated
        self._connection = connection
        self._prefix = prefix
        self._notifies = False

    async def rows(self, sql: str, *args: object) -> Sequence[Row]:
        rows: list[Row] = await self._connection.fetch(translated(sql, self._prefix), *args, timeout=STATEMENT_SECONDS)
        return rows

    async def execute(self, sql: str, *args: object) -> int:
        status = await self._connection.execute(translated(sql, self._prefix), *args, timeout=STATEMENT_SECONDS)
        count = status.rpartition(" ")[2]
        return int(count) if count.isdigit() else 0

    async def lock(self, name: str) -> None:
        await self.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", f"{self._prefix} {name}")

    async def notify(self) -> None:
        self._notifies = True

    def array(self, values: Iterable[str]) -> object:
        return list(values)

    async def commit(self) -> None:
        await self.execute("NOTIFY waypost_work; COMMIT" if self._notifies else "COMMIT")


async def set_up(tx: PostgresTransaction, label: str, *, create: bool) -> None:
    """Where the tables are there, this only reads."""
    if not await _has_tables(tx):
        if not create:
            raise WorkflowStoreError(
                f"There is no store at {label}. Check the URL and its table_prefix, or run a workflow first."
            )
        await tx.lock("set up")
        if not await _has_tables(tx):
            # "C" orders text as SQLite and Python do, whatever the database's locale.
            tables = ";\n".join(schema()).replace(" TEXT", ' TEXT COLLATE "C"')
            await tx.execute(f"{tables};\n{resources.files(__package__).joinpath('schema.sql').read_text('utf-8')}")
            await tx.execute("INSERT INTO waypost_format VALUES ($1)", FORMAT_VERSION)
    for row in await tx.rows("SELECT version FROM waypost_format"):
        check_format(label, row[0])


async def _has_tables(tx: PostgresTransaction) -> bool:
    # Not `to_regclass`, whose cache may not know of a table that was created while this waited for the lock.
    sql = "SELECT 1 FROM pg_class WHERE relname = 'waypost_format' AND pg_table_is_visible(oid)"
    return bool(await tx.rows(sql))
