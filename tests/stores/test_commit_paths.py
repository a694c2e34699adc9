"""Each database's fast path for common commits leaves the same tables as `journal.write_commit`."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from tests.stores.kit import Counter
from waypost import WorkflowConflictError, WorkflowExecutionLease, WorkflowUsage
from waypost.history.records import Header
from waypost.stores import journal, notices
from waypost.stores.commit import Commit
from waypost.stores.migrations import FORMAT_VERSION
from waypost.stores.migrations.older import columns_by_table

# What the database's own counter or clock fills in. A lease's length is compared instead.
VARYING = {"until_ms": "0", "position": "0", "namespace": "0", "taken_at_ms": "0", "renewed_at_ms": "0"}
VARYING["expires_at_ms"] = "expires_at_ms - taken_at_ms"


def random_commit(chance, heads, shape):
    """Mostly one that fits its run; sometimes one with a stale sequence, another's lease, or a key that is taken."""
    run_id, maybe = f"run {chance.randrange(12)}", lambda value: chance.choice([None, value])
    previous = heads.get(run_id, -1) if chance.random() < 0.8 else chance.randrange(-1, 3)
    digest, key = f"digest {chance.randrange(3)}", maybe(f"key {chance.randrange(6)}")
    header = Header(run_id, "flow", "1", digest, chance.randrange(99), (), idempotency_key=key)
    header = replace(header, priority=chance.randrange(3), tenant=maybe("acme"), metadata=maybe({"a": 1, "b": 2}) or {})
    status = chance.choice(["running", "suspended", "completed"])
    times = chance.randrange(99), maybe(chance.randrange(99))
    commit = Commit(header, [], chance.randbytes(9), previous, previous + chance.randint(1, 3), status, *times)
    commit.moved, commit.wakes, commit.releases = (chance.random() < 0.3 for _ in range(3))
    commit.lease = maybe(WorkflowExecutionLease(run_id, "owner", chance.choice("aaab"), 1, 0, 0, 5000))
    commit.definition = maybe((digest, shape)) if previous < 0 else None
    commit.usage = maybe(WorkflowUsage(1, 2, 3, maybe(0.5))) if previous >= 0 else None
    return commit


async def outcome(writing):
    try:
        await writing
    except WorkflowConflictError as error:
        return type(error)


async def rows_of(store, namespace):
    found = {}
    for table, columns in columns_by_table(FORMAT_VERSION).items():
        names = ", ".join(VARYING.get(column.name, column.name) for column in columns)
        sql = f"SELECT {names} FROM {table} WHERE namespace = $1"
        rows = await store.database.read(lambda tx, sql=sql: tx.rows(sql, namespace))
        found[table] = sorted(map(tuple, rows), key=repr)
    return found


@pytest.mark.parametrize("seed", range(3))
async def test_both_paths_leave_the_same_tables(store, seed):
    chance, heads, database = random.Random(seed), {}, store.database
    shape = await store.journal.shape((await Counter(store).run()).checkpoint.definition_digest)
    fast, general = f"{store.namespace} fast", f"{store.namespace} general"
    for namespace in fast, general:
        await database.write(lambda tx, namespace=namespace: notices.subscribe(tx, namespace, ["flow"], ["finish"]))
    for _ in range(25):
        drawn = [random_commit(chance, heads, shape) for _ in range(chance.randint(1, 4))]
        group = {each.run_id: each for each in drawn}
        # Within a group the order is the database's, so no two of it may want one key.
        group = list({each.header.idempotency_key or each.run_id: each for each in group.values()}.values())
        assert all(commit.is_common for commit in group)
        together = await asyncio.gather(*(outcome(database.commit(fast, commit)) for commit in group))
        for commit, refusal in zip(group, together, strict=True):
            alone = database.write(lambda tx, commit=commit: journal.write_commit(tx, general, commit))
            assert await outcome(alone) is refusal
            if refusal is None:
                heads[commit.run_id] = commit.sequence
    stored = await rows_of(store, fast)
    assert len(stored["waypost_entries"]) > 20 and stored["waypost_notices"]
    assert stored == await rows_of(store, general)
