"""The hot path on Postgres: commits that wait at the same time go in one statement, which calls one function."""

import asyncio
import functools
import typing
import zlib
from importlib import resources
from typing import NamedTuple

import asyncpg

from waypost.stores.commit import GROUP_BYTES, RUN_COLUMNS, CommitRow
from waypost.stores.database import Operation
from waypost.stores.postgres.transaction import translated
from waypost.stores.postgres.watchdog import WatchedConnection

_SQL_TYPES = {str: "TEXT", int: "BIGINT", float: "FLOAT8", bytes: "BYTEA", bool: "BOOLEAN"}
_PARAMETERS = {
    name: _SQL_TYPES[(*typing.get_args(hint), hint)[0]] for name, hint in typing.get_type_hints(CommitRow).items()
}
_DEFINITION = (
    resources.files(__package__)
    .joinpath("commits.sql")
    .read_text("utf-8")
    .format(
        parameters=", ".join(f"_{name} {sql_type} = NULL" for name, sql_type in _PARAMETERS.items()),
        run_columns=", ".join(RUN_COLUMNS),
        run_values=", ".join(f"_{name}" for name in RUN_COLUMNS),
    )
)

# Named after its text: a release that changes it installs its own, and older workers go on calling theirs.
FUNCTION = f"waypost_commit_{zlib.crc32(_DEFINITION.encode()):08x}"
CREATE_FUNCTION = f"CREATE FUNCTION {FUNCTION}\n{_DEFINITION}"


class Waiting(NamedTuple):
    row: CommitRow
    general_path: Operation[None]
    future: "asyncio.Future[None]"


def take_group(waiting: list[Waiting]) -> list[Waiting]:
    """Take the oldest commits. They are sorted, so that all processes lock rows in the same order."""
    count = size = 0
    while count < len(waiting) and size < GROUP_BYTES:
        size += len(waiting[count].row.data)
        count += 1
    group = sorted(waiting[:count], key=lambda each: (each.row.namespace, each.row.run_id))
    del waiting[:count]
    return group


async def write_group(connection: WatchedConnection, prefix: str, group: list[Waiting]) -> list[bool]:
    """Return whether each was stored. Sending a commit twice stores nothing twice."""
    rows = [each.row for each in group]
    width = max(row.width for row in rows)
    try:
        if len(rows) == 1:
            results = await connection.fetch(_call_for_one(prefix, width), *rows[0][:width])
        else:
            results = await connection.fetch(_call_for_many(prefix, width), *list(zip(*rows, strict=True))[:width])
    except (asyncpg.LockNotAvailableError, asyncpg.QueryCanceledError, asyncpg.TransactionRollbackError):
        return [False] * len(group)  # Someone holds one run's rows, and the others need not wait for that.
    return [stored for (stored,) in results]


@functools.cache
def _call_for_one(prefix: str, width: int) -> str:
    return translated(f"SELECT {FUNCTION}({', '.join(f'${index + 1}' for index in range(width))})", prefix)


@functools.cache
def _call_for_many(prefix: str, width: int) -> str:
    names = list(_PARAMETERS)[:width]
    arrays = ", ".join(f"CAST(${number} AS {_PARAMETERS[name]}[])" for number, name in enumerate(names, 1))
    fields = ", ".join(f"_{name}" for name in names)
    return translated(f"SELECT {FUNCTION}({fields}) FROM unnest({arrays}) AS commits ({fields})", prefix)
