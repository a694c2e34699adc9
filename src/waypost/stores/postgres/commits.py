"""The hot path on Postgres: commits that wait at the same time go in one statement."""

import asyncio
import functools
import itertools
from typing import Any, NamedTuple

import asyncpg

from waypost.stores.journal import GROUP_BYTES, Commit
from waypost.stores.postgres.pool import REPLY_SECONDS

_TYPES = (
    *("TEXT", "TEXT", "BIGINT", "BIGINT", "BIGINT", "BYTEA", "BIGINT", "TEXT"),
    *("TEXT", "BIGINT", "TEXT", "BOOLEAN", "BOOLEAN"),
    *("TEXT", "BIGINT", "TEXT", "TEXT", "BIGINT", "BYTEA"),
)


class Waiting(NamedTuple):
    namespace: str
    commit: Commit
    future: "asyncio.Future[None]"


def take_group(waiting: list[Waiting]) -> list[Waiting]:
    """The oldest, in the order in which every process locks rows."""
    count = size = 0
    while count < len(waiting) and size < GROUP_BYTES:
        size += len(waiting[count].commit.data)
        count += 1
    group = sorted(waiting[:count], key=lambda each: (each.namespace, each.commit.run_id))
    del waiting[:count]
    return group


async def write_one(connection: Any, prefix: str, namespace: str, commit: Commit) -> bool:
    """Return whether it was stored. Sending a commit twice stores nothing twice."""
    row = commit.as_row(namespace)
    return bool(await connection.fetchval(_call_for_one(prefix, len(row)), *row, timeout=REPLY_SECONDS))


async def write_group(connection: Any, prefix: str, group: list[Waiting]) -> list[bool]:
    """Return whether each was stored."""
    try:
        if len(group) == 1:
            return [await write_one(connection, prefix, group[0].namespace, group[0].commit)]
        columns = list(itertools.zip_longest(*(each.commit.as_row(each.namespace) for each in group)))
        return list(await connection.fetchval(_call_for_many(prefix, len(columns)), *columns, timeout=REPLY_SECONDS))
    except (asyncpg.LockNotAvailableError, asyncpg.TransactionRollbackError):
        return [False] * len(group)  # Someone holds one run's rows, and the others need not wait for that.


@functools.cache
def _call_for_one(prefix: str, width: int) -> str:
    return f"SELECT {prefix}_commit({', '.join(f'${index + 1}' for index in range(width))})"


@functools.cache
def _call_for_many(prefix: str, width: int) -> str:
    arrays = ", ".join(f"CAST(${index + 1} AS {_TYPES[index]}[])" for index in range(width))
    items = ", ".join(f"item{index}" for index in range(width))
    return f"SELECT ARRAY(SELECT {prefix}_commit({items}) FROM unnest({arrays}) AS commits ({items}))"
