"""Reading a store in an older format without changing it.

Queries are written for the current tables only. Where a table has changed since the store's format, the query gets a
WITH clause that shows the old table as the migrations would leave it: renamed columns have their new names, added
columns their defaults, and an added table is empty. All this is worked out from the migrations themselves. What a
migration's UPDATE or INSERT would fill in is not seen.
"""

import contextlib
import functools
import re
import sqlite3
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from waypost.stores import migrations
from waypost.stores.database import Row, Transaction
from waypost.stores.sealing.sealer import Sealer

_TABLE = re.compile(r"\bwaypost_\w+")
_WITH = re.compile(r"\s*WITH( RECURSIVE)?\s")


class Column(NamedTuple):
    name: str
    type: str
    default: str | None


def as_current(tx: Transaction, version: int, collation: str = "") -> Transaction:
    """For a transaction that only reads a store in that format. Its text columns have the clause `collation`."""
    return tx if version == migrations.FORMAT_VERSION else _OlderFormat(tx, version, collation)


@functools.cache
def columns_by_table(version: int) -> dict[str, list[Column]]:
    """The tables that every database has in a format."""
    with contextlib.closing(sqlite3.connect(":memory:")) as scratch:
        for number in range(1, version + 1):
            for statement in migrations.script(f"{number}.sql"):
                scratch.execute(statement)
        names = [name for (name,) in scratch.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        sql = "SELECT name, replace(type, 'SERIAL', 'INT'), dflt_value FROM pragma_table_info(?)"
        return {name: [Column(*row) for row in scratch.execute(sql, [name])] for name in names}


@functools.lru_cache(maxsize=256)
def _adapted(sql: str, version: int, collation: str) -> str:
    old, new = columns_by_table(version), columns_by_table(migrations.FORMAT_VERSION)
    changed = sorted({name for name in _TABLE.findall(sql) if old.get(name) != new.get(name)})
    if not changed:
        return sql
    sql = _TABLE.sub(lambda name: f"current_{name[0]}" if name[0] in changed else name[0], sql)
    views = ", ".join(
        f"current_{name} AS NOT MATERIALIZED ({_view(name, old.get(name, []), new[name], collation)})"
        for name in changed
    )
    if own := _WITH.match(sql):
        return f"{own[0]}{views}, {sql[own.end() :]}"
    return f"WITH {views} {sql}"


def _view(table: str, old: list[Column], new: list[Column], collation: str) -> str:
    """Migrations rename columns and append them, so an old column is found by its place."""
    kept = [f"{was.name} AS {now.name}" for was, now in zip(old, new, strict=False)]
    added = [
        f"CAST({default or 'NULL'} AS {kind}) {collation if kind == 'TEXT' else ''} AS {name}"
        for name, kind, default in new[len(old) :]
    ]
    return f"SELECT {', '.join(kept + added)} {f'FROM {table}' if old else 'WHERE FALSE'}"


class _OlderFormat:
    repeated = False
    sealer: Sealer

    def __init__(self, tx: Transaction, version: int, collation: str) -> None:
        self._tx, self._collation = tx, collation
        self.format_version = version

    async def rows(self, sql: str, *args: object) -> Sequence[Row]:
        return await self._tx.rows(_adapted(sql, self.format_version, self._collation), *args)

    async def execute(self, sql: str, *args: object) -> int:
        raise RuntimeError("A store is migrated before it is written.")

    async def lock(self, name: str) -> None:
        """A reader needs none."""

    async def notify(self) -> None:
        """A reader makes no work."""

    def array(self, values: Iterable[str]) -> object:
        return self._tx.array(values)
