"""Damaged records, disks that take no more, and clocks that stand still."""

import itertools
import time

import pytest

from tests.stores.kit import Counter, execute, output_of, program
from waypost import WorkflowClient, WorkflowStoreError, open_store

RUN = "namespace = $1 AND run_id = $2"
LAST = f"sequence = (SELECT max(sequence) FROM waypost_entries WHERE {RUN})"


@pytest.mark.parametrize(
    "damage",
    [
        f"UPDATE waypost_entries SET data = substr(data, 1, 20) WHERE {RUN} AND {LAST}",
        f"UPDATE waypost_entries SET checksum = checksum + 1 WHERE {RUN} AND previous_sequence < 0",
        f"UPDATE waypost_entries SET data = '', checksum = 0 WHERE {RUN} AND {LAST}",
        f"DELETE FROM waypost_entries WHERE {RUN} AND {LAST}",
        f"DELETE FROM waypost_entries WHERE {RUN} AND previous_sequence >= 0 AND NOT {LAST}",
        f"DELETE FROM waypost_entries WHERE {RUN}",
        "INSERT INTO waypost_snapshots VALUES ($1, $2, 1, 0, 'rot', 0)",
    ],
    ids=["cut off", "changed", "emptied", "last lost", "middle lost", "all lost", "snapshot"],
)
async def test_a_damaged_run_is_named_and_harms_no_other(store, damage):
    counter, client = Counter(store), WorkflowClient(store)
    broken, sound = await counter.run("broken"), await counter.run("sound")
    assert await execute(store, damage, store.namespace, broken.run_id)
    for read in store.load_latest(broken.run_id), client.get(broken.run_id), counter.run("broken"):
        with pytest.raises(WorkflowStoreError, match=f"Run {broken.run_id} is damaged"):
            await read
    assert {run.run_id for run in await client.runs()} == {broken.run_id, sound.run_id}
    await counter.check(await counter.run("sound"))
    await client.delete(broken.run_id)
    await counter.check(await counter.run("broken"))


async def test_a_file_that_was_cut_short_is_an_error(tmp_path):
    async with open_store(path := tmp_path / "store.db") as store:
        result = await Counter(store).run()
    path.write_bytes(path.read_bytes()[:8192])
    with pytest.raises(WorkflowStoreError, match=r"store\.db.*malformed"):
        await store.load_latest(result.run_id)


def test_on_a_full_disk_no_later_step_starts_and_the_run_continues_once_there_is_room(tmp_path):
    code = """
        import asyncio, resource, sys
        from tests.stores.kit import Counter
        from waypost import WorkflowStoreError, open_store

        async def allow(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        async def main():
            counter = Counter(open_store(sys.argv[1]), meanwhile={1: lambda: allow(1)})
            try:
                await counter.run("key")
            except WorkflowStoreError as error:
                print(counter.ran, sys.argv[1] in str(error))
            await allow(resource.RLIM_INFINITY)
            await counter.check(await counter.run("key"))
            print(counter.ran)

        asyncio.run(main())
    """
    assert output_of(program(code, tmp_path / "store.db")) == "[0, 1] True\n[0, 1, 1, 2]"


async def test_a_read_only_file_is_read_and_starts_no_step_until_it_is_mended(tmp_path):
    def set_write_version(version):  # SQLite only reads a file with one over 2, even as root.
        content = path.read_bytes()
        path.write_bytes(content[:18] + bytes([version]) + content[19:])

    async with open_store(path := tmp_path / "store.db") as store:
        earlier = await Counter(store).run()
    set_write_version(3)
    async with store:
        with pytest.raises(WorkflowStoreError, match="readonly"):
            await (counter := Counter(store)).run("key")
        assert counter.ran == []
        await counter.check(earlier)
    set_write_version(2)
    async with store:
        await counter.check(await counter.run("key"))


async def test_when_postgres_turns_read_only_no_later_step_starts_and_the_run_continues_once_it_is_mended(postgres):
    dsn = postgres.create_database()
    name = dsn.rpartition("/")[2]

    async def turn_read_only():
        postgres.sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        postgres.sql(f"SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = '{name}'")

    async with open_store(dsn) as store:
        counter = Counter(store, meanwhile={1: turn_read_only})
        with pytest.raises(WorkflowStoreError, match="read-only"):
            await counter.run("key")
        assert counter.ran == [0, 1]
        assert (await store.find_by_idempotency_key("key")).state == {"count": 1}
        postgres.sql(f"ALTER DATABASE {name} RESET default_transaction_read_only")
        await counter.check(await counter.run("key"))


@pytest.mark.parametrize("tick_ns", [0, -(10**6)], ids=["frozen", "backwards"])
async def test_history_keeps_its_order_whatever_the_clock_does(store, monkeypatch, tick_ns):
    monkeypatch.setattr(time, "time_ns", itertools.count(time.time_ns(), tick_ns).__next__)
    counter = Counter(store)
    results = [await counter.run() for _ in range(4)]
    for result in results:
        await counter.check(result)
    in_order = [result.run_id for result in results]
    assert list(dict.fromkeys(each.run_id for each in await store.list())) == in_order
    assert [run.run_id for run in await WorkflowClient(store).runs()] == in_order[::-1]
