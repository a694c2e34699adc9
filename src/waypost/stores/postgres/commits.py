"""The hot path on Postgres: commits that wait at the same time go in one statement."""

import asyncio
import functools
import itertools
from typing import Any, NamedTuple

import asyncpg
import msgspec

from waypost.history.checkpoint import FINISHED
from waypost.stores.journal import Commit, checksum
from waypost.stores.postgres.pool import REPLY_SECONDS

_TYPES = (
    *("TEXT", "TEXT", "BIGINT", "BIGINT", "BIGINT", "BYTEA", "BIGINT", "TEXT"),
    *("TEXT", "BIGINT", "TEXT", "BOOLEAN", "BOOLEAN"),
    *("TEXT", "BIGINT", "TEXT", "TEXT", "BIGINT", "BYTEA"),
)
_GROUP_BYTES = 4 * 1024 * 1024


class Waiting(NamedTuple):
    namespace: str
    commit: Commit
    future: "asyncio.Future[None]"


def is_common(commit: Commit) -> bool:
    """Whether the function in schema.sql does all that this commit needs."""
    header = commit.header
    if commit.previous < 0:
        unusual = header.thread_id is not None or header.forked_from_run_id is not None
    else:
        frees_thread = header.thread_id is not None and commit.status in FINISHED
        unusual = commit.rebased or commit.definition is not None or frees_thread
    large = len(commit.data) > _GROUP_BYTES
    return not (unusual or large or commit.interrupts or commit.inherits or commit.snapshot or commit.checkpoint_id)


def take_group(waiting: list[Waiting]) -> list[Waiting]:
    """The oldest, in the order in which every process locks rows."""
    count = size = 0
    while count < len(waiting) and size < _GROUP_BYTES:
        size += len(waiting[count].commit.data)
        count += 1
    group = sorted(waiting[:count], key=lambda each: (each.namespace, each.commit.run_id))
    del waiting[:count]
    return group


async def write_one(connection: Any, prefix: str, namespace: str, commit: Commit) -> bool:
    """Return whether it was stored. Sending a commit twice stores nothing twice."""
    row = _arguments(namespace, commit)
    return bool(await connection.fetchval(_call_for_one(prefix, len(row)), *row, timeout=REPLY_SECONDS))


async def write_group(connection: Any, prefix: str, group: list[Waiting]) -> list[bool]:
    """Return whether each was stored."""
    try:
        if len(group) == 1:
            return [await write_one(connection, prefix, group[0].namespace, group[0].commit)]
        columns = list(itertools.zip_longest(*(_arguments(each.namespace, each.commit) for each in group)))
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


def _arguments(namespace: str, commit: Commit) -> tuple[object, ...]:
    """Those of the function in schema.sql, as far as this commit needs them."""
    header, lease, new = commit.header, commit.lease, commit.previous < 0
    row: tuple[object, ...] = (namespace, header.run_id, commit.previous, commit.sequence)
    row += (checksum(commit.data), commit.data, commit.updated_at_ms, lease and lease.token)
    if new or commit.moved or commit.releases or commit.wakes:
        head = (commit.status, commit.due_at_ms, header.definition_digest) if new or commit.moved else (None,) * 3
        row += (*head, commit.releases and lease is not None, commit.wakes)
    if new:
        row += (header.workflow_name, header.created_at_ms or commit.updated_at_ms, header.idempotency_key)
        row += (lease.owner_id, lease.expires_at_ms - lease.acquired_at_ms) if lease else (None, None)
        row += (commit.definition and msgspec.json.encode(commit.definition[1]),)
    return row
