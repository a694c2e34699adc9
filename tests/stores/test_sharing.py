"""One store among processes, threads, event loops, namespaces, and a pool that is the caller's."""

import asyncio
import contextlib
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import pytest

from tests.graphs.kit import until
from tests.stores.kit import Counter, output_of, program
from waypost import PostgresWorkflowCheckpointStore, SQLiteWorkflowCheckpointStore, WorkflowStoreError, open_store
from waypost.stores.store import Store

ODD_NAMES = ["a", "A", "a ", "%", "_", "a'; --", 'a"', "../a", "<b>", "$1", "waypost_runs", "ä 🧭"]


async def count(store, steps=3):
    counter = Counter(store, steps)
    await counter.check(await counter.run())


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "pgbouncer"])
def test_eight_processes_open_one_new_store_at_once(kind, request, tmp_path):
    url = tmp_path / "new/store.db" if kind == "sqlite" else request.getfixturevalue(kind).create_database()
    code = """
        import asyncio, multiprocessing, sys
        import asyncpg, filelock
        from tests.stores.kit import Counter
        from waypost import open_store

        def run():
            together.wait()
            asyncio.run(Counter(open_store(sys.argv[1])).run())

        forking = multiprocessing.get_context("fork")
        together = forking.Barrier(8)
        processes = [forking.Process(target=run) for _ in range(8)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        print(sum(each.status == "completed" for each in asyncio.run(open_store(sys.argv[1]).list())))
    """
    assert output_of(program(code, url)) == "8"


def test_one_store_object_serves_one_event_loop_after_another(store):
    for _ in range(3):
        asyncio.run(count(store))


def test_one_store_object_serves_several_threads(store):
    with ThreadPoolExecutor(4) as threads:
        for outcome in [threads.submit(asyncio.run, count(store, 10)) for _ in range(4)]:
            outcome.result()


async def test_a_closed_store_opens_again_when_it_is_used(store):
    counter = Counter(store)
    result = await counter.run()
    await store.close()
    await store.close()
    await counter.check(result)


def test_a_program_that_never_closes_its_store_exits_without_a_word(store_url):
    code = """
        import asyncio, sys, threading
        from tests.stores.kit import Counter
        from waypost import open_store

        store = open_store(sys.argv[1])
        result = asyncio.run(Counter(store, 100).run())
        print(result.status, [each.name for each in threading.enumerate() if not each.daemon])
    """
    assert output_of(program(code, store_url)) == "completed ['MainThread']"


def test_a_forked_child_and_its_parent_both_go_on_using_a_store(store_url):
    code = """
        import asyncio, os, sys, warnings
        from tests.stores.kit import Counter
        from waypost import open_store

        warnings.simplefilter("ignore", DeprecationWarning)
        store = open_store(sys.argv[1])
        asyncio.run(Counter(store).run())
        if os.fork() == 0:
            asyncio.run(Counter(store).run())
            sys.exit()
        os.wait()
        asyncio.run(Counter(store).run())
        print(sum(each.status == "completed" for each in asyncio.run(store.list())))
    """
    assert output_of(program(code, store_url)) == "3"


async def test_namespaces_with_odd_names_share_nothing(store):
    stores = [Store(store.database, f"{store.namespace}{name}") for name in ODD_NAMES]
    runs = [await Counter(each, 1).run("key") for each in stores]
    for each, run in zip(stores, runs, strict=True):
        assert {checkpoint.run_id for checkpoint in await each.list()} == {run.run_id}
        assert [other for other in runs if await each.load_latest(other.run_id)] == [run]


async def test_a_path_is_taken_literally(tmp_path):
    for name in "a b.db", "file:a?mode=ro", "%41#'.db", "ä🧭":
        async with SQLiteWorkflowCheckpointStore(str(tmp_path / name)) as store:
            await count(store)
        assert (tmp_path / name).stat().st_size


async def test_prefixes_share_nothing(postgres):
    dsn = postgres.create_database()
    for prefix in "_", "select", "waypost_x", "x" * 32:
        async with PostgresWorkflowCheckpointStore(dsn, table_prefix=prefix) as store:
            assert await store.list() == []
            await count(store)
        assert postgres.sql(f"SELECT count(*) FROM {prefix}_runs", dsn) == "1"


async def test_runs_of_several_stores_share_pgbouncers_sessions(pgbouncer):
    async with contextlib.AsyncExitStack() as stack:
        stores = [await stack.enter_async_context(open_store(pgbouncer.dsn)) for _ in range(3)]
        await asyncio.gather(*(count(store, 5) for store in stores * 8))


async def test_closing_gives_every_connection_back(postgres):
    name = uuid.uuid4().hex
    connections = f"SELECT count(*) FROM pg_stat_activity WHERE application_name = '{name}'"
    async with open_store(f"{postgres.dsn}?application_name={name}&namespace={name}") as store:
        await count(store)
        assert postgres.sql(connections) != "0"
    await until(lambda: postgres.sql(connections) == "0")


async def test_the_callers_pool_is_enough_with_one_connection_and_is_left_open_and_unchanged(postgres):
    async def never_reset(connection):
        pass

    async with asyncpg.create_pool(postgres.dsn, min_size=1, max_size=1, reset=never_reset) as pool:
        changed = "SELECT name, setting FROM pg_settings WHERE setting <> reset_val AND source = 'session'"
        async with PostgresWorkflowCheckpointStore(pool=pool, namespace=uuid.uuid4().hex) as store:
            await asyncio.gather(*(count(store) for _ in range(5)))
            with pytest.raises(WorkflowStoreError, match="another event loop"):
                await asyncio.to_thread(asyncio.run, store.list())
        assert await pool.fetch(changed) == []


async def test_a_pool_of_the_callers_works_behind_pgbouncer(pgbouncer):
    async with asyncpg.create_pool(pgbouncer.dsn, min_size=1, max_size=3, statement_cache_size=0) as pool:
        store = PostgresWorkflowCheckpointStore(pool=pool, namespace=uuid.uuid4().hex)
        await asyncio.gather(*(count(store) for _ in range(5)))


async def test_with_a_pool_and_a_dsn_the_lease_is_renewed_while_a_step_blocks_the_loop(postgres):
    namespace = uuid.uuid4().hex

    async def block():
        renewed = f"SELECT renewed_at_ms > taken_at_ms FROM waypost_leases WHERE namespace = '{namespace}'"
        while postgres.sql(renewed) != "t":
            time.sleep(0.01)

    async with (
        asyncpg.create_pool(postgres.dsn, min_size=1, max_size=1) as pool,
        PostgresWorkflowCheckpointStore(postgres.dsn, pool=pool, namespace=namespace) as store,
    ):
        counter = Counter(store, meanwhile={0: block}, lease_heartbeat_ms=50)
        await counter.check(await counter.run())


async def test_commits_are_synced_even_where_the_server_would_not(postgres):
    dsn = postgres.create_database()
    async with open_store(f"{dsn}?synchronous_commit=off") as store:
        await store.list()
        postgres.sql(
            """CREATE TABLE seen (setting text);
               CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
                   $$ BEGIN INSERT INTO seen VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;
               CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON waypost_entries INITIALLY DEFERRED
                   FOR EACH ROW EXECUTE FUNCTION note()""",
            dsn,
        )
        await Counter(store, interrupt_before=["add_2"]).run()
    assert postgres.sql("SELECT DISTINCT setting FROM seen", dsn) == "on"
