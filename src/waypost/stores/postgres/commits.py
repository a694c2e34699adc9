"""The hot path on Postgres: commits that wait at the same time go in one statement."""

import asyncio
from typing import Any, NamedTuple

import asyncpg
import msgspec

from waypost.stores.journal import Commit, checksum
from waypost.stores.postgres.pool import REPLY_SECONDS
from waypost.stores.postgres.transaction import translated

_CALL = f"SELECT waypost_commit({', '.join(f'${number}' for number in range(1, 20))})"
_GROUP_BYTES = 4 * 1024 * 1024


class Waiting(NamedTuple):
    namespace: str
    commit: Commit
    future: "asyncio.Future[None]"


def is_common(commit: Commit) -> bool:
    """Whether the function in commit.sql does all that this commit needs."""
    header = commit.header
    if commit.previous < 0:
        unusual = header.thread_id is not None or header.forked_from_run_id is not None
    else:
        unusual = commit.rebased or commit.definition is not None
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


async def write_group(connection: Any, prefix: str, group: list[Waiting]) -> set[int]:
    """Return the indexes of the commits that were not stored. Sending a group twice stores nothing twice."""
    columns = zip(*(_row(each.namespace, each.commit) for each in group), strict=True)
    try:
        refused = await connection.fetchval(translated(_CALL, prefix), *columns, timeout=REPLY_SECONDS)
    except (asyncpg.LockNotAvailableError, asyncpg.TransactionRollbackError):
        return set(range(len(group)))  # Someone holds one run's rows, and the others need not wait for that.
    return {number - 1 for number in refused}


def _row(namespace: str, commit: Commit) -> tuple[object, ...]:
    header, lease, new = commit.header, commit.lease, commit.previous < 0
    moves = new or commit.moved
    return (
        namespace,
        header.run_id,
        commit.previous,
        commit.sequence,
        checksum(commit.data),
        commit.data,
        commit.updated_at_ms,
        commit.status if moves else None,
        commit.due_at_ms,
        header.definition_digest if moves else None,
        lease and lease.token,
        commit.releases and lease is not None,
        commit.wakes,
        header.workflow_name,
        header.created_at_ms or commit.updated_at_ms,
        header.idempotency_key,
        lease and lease.owner_id,
        lease and lease.expires_at_ms - lease.acquired_at_ms,
        commit.definition and msgspec.json.encode(commit.definition[1]),
    )
