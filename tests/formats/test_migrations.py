"""A store in an older format is read as it is, and migrated by its first write."""

import io
import json
import os
import signal
import subprocess
import sys
import tarfile

import pytest

from tests.formats import flows
from tests.formats.freeze import contents
from tests.formats.kit import FOLDER, dump, format_of, query
from tests.stores.kit import ROOT, Counter, output_of, program
from waypost import WorkflowClient, WorkflowStoreError, open_store, retry_workflow
from waypost.calls.schemas import json_schema
from waypost.stores import migrations
from waypost.stores.migrations import FORMAT_VERSION, older
from waypost.stores.transfer import export_runs, import_runs

RELEASE_0_1 = "3d1d2d9"


async def write_to(url):
    async with open_store(url) as store:
        counter = Counter(store)
        await counter.check(await counter.run())


def migrate(url):
    return json.loads(subprocess.check_output([sys.executable, "-m", "waypost", "migrate", "--store", url, "--json"]))


async def test_format_1_migrated_has_the_schema_of_a_new_store_and_its_history_untouched(restore, empty, kind):
    old, new = restore(1), empty()
    identity = "xmin" if kind == "postgres" else "checksum"  # Postgres gives a rewritten row a new one.
    entries = query(old, sql := f"SELECT {identity} FROM waypost_entries ORDER BY position")
    await write_to(old)
    await write_to(new)
    assert format_of(old) == format_of(new) == FORMAT_VERSION
    assert dump(old, rows=False) == dump(new, rows=False)
    assert query(old, sql)[: len(entries)] == entries


async def test_reading_changes_nothing(restore, kind):
    before = dump(url := restore(1))
    async with open_store(url) as store:
        client = WorkflowClient(store)
        runs = await contents(store)
        assert len(await export_runs(store, io.BytesIO())) == len(runs)
        assert len(await client.inbox()) == 3
        assert len((await client.prune(status="failed", dry_run=True)).run_ids) == 1
        finished = (await store.find_by_idempotency_key("finished")).run_id
        assert (await client.delete(finished, dry_run=True)).run_ids == [finished]
        assert await store.leases.get(finished) is None
    assert (format_of(url), dump(url)) == (1, before)


async def test_a_reader_goes_on_when_another_migrates_the_store(restore):
    async with open_store(url := restore(1)) as store:
        before = await contents(store)
        assert migrate(url) == {"from_version": 1, "to_version": FORMAT_VERSION}
        assert await contents(store) == before


@pytest.fixture
def longer_migration(monkeypatch):
    """The newest migration also adds a column and a table."""
    script = migrations.script
    more = [
        "ALTER TABLE waypost_runs ADD COLUMN rank BIGINT NOT NULL DEFAULT 7",
        "CREATE TABLE waypost_notes (position BIGSERIAL PRIMARY KEY, run_id TEXT NOT NULL, note BYTEA)",
    ]
    monkeypatch.setattr(migrations, "script", lambda name: script(name) + more * (name == f"{FORMAT_VERSION}.sql"))
    for cached in "columns_by_table", "_adapted":
        monkeypatch.setattr(older, cached, getattr(older, cached).__wrapped__)
    monkeypatch.setattr("waypost.stores.postgres.tables.columns_by_table", older.columns_by_table)


@pytest.mark.usefixtures("longer_migration")
async def test_columns_and_tables_that_a_migration_adds_read_the_same_before_it(restore):
    sql = """WITH RECURSIVE one (n) AS (SELECT 1)
             SELECT DISTINCT rank, (SELECT count(note) FROM waypost_notes n WHERE n.run_id = waypost_runs.run_id)
             FROM waypost_runs, one WHERE rank > $1"""
    async with open_store(url := restore(1)) as store:
        before = await store.database.read(lambda tx: tx.rows(sql, 0))
        assert format_of(url) == 1
        after = await store.database.write(lambda tx: tx.rows(sql, 0))
    assert list(map(tuple, before)) == list(map(tuple, after)) == [(7, 0)]


def test_eight_processes_migrate_one_store_at_once(restore):
    code = """
        import asyncio, multiprocessing, sys
        import asyncpg
        from tests.stores.kit import Counter
        from waypost import WorkflowClient, open_store

        async def run():
            async with open_store(sys.argv[1]) as store:
                await store.list("none")
                together.wait()
                await asyncio.gather(Counter(store).run(), store.list("refund"))

        forking = multiprocessing.get_context("fork")
        together = forking.Barrier(8)
        processes = [forking.Process(target=lambda: asyncio.run(run())) for _ in range(8)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    """
    url = restore(1)
    completed = "SELECT count(*) FROM waypost_runs WHERE status = 'completed'"
    [before] = query(url, completed)
    output_of(program(code, url))
    assert query(url, completed) == [str(int(before) + 8)]


async def test_a_process_killed_in_the_middle_of_a_migration_leaves_the_old_format_whole(restore, kind):
    code = """
        import asyncio, os, sqlite3, sys
        from tests.stores.kit import Counter
        from waypost import open_store
        from waypost.stores import migrations
        from waypost.stores.postgres import tables

        def die(*_):
            os.kill(os.getpid(), 9)

        def traced(*args, connect=sqlite3.connect, **options):
            connection = connect(*args, **options)
            connection.set_trace_callback(lambda sql: "user_version =" in sql and die())
            return connection

        # Each is reached once the tables are altered, before that is committed.
        sqlite3.connect, tables._install_function = traced, die
        asyncio.run(Counter(open_store(sys.argv[1])).run())
    """
    before = dump(url := restore(1))
    with program(code, url) as process:
        assert process.wait(60) == -signal.SIGKILL
    assert (format_of(url), dump(url)) == (1, before)
    await write_to(url)
    async with open_store(url) as store:
        assert json.loads((FOLDER / "1/contents.json").read_text())[kind].items() < (await contents(store)).items()


@pytest.mark.usefixtures("longer_migration")
@pytest.mark.parametrize("kind", ["postgres"])
async def test_a_role_that_may_not_alter_tables_is_told_the_command_and_gets_the_new_ones(restore, postgres, caplog):
    url, role = restore(1), f"waypost_{os.urandom(4).hex()}"
    query(
        url,
        f"""CREATE ROLE {role} LOGIN PASSWORD 'modest'; REVOKE CREATE ON SCHEMA public FROM PUBLIC;
            GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role};
            GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {role}""",
    )
    modest = url.replace(f"postgres:{postgres.password}", f"{role}:modest")
    async with open_store(modest) as store:
        counter = Counter(store)
        assert len(await WorkflowClient(store).inbox()) == 3
        with pytest.raises(WorkflowStoreError, match="as the tables' owner: waypost migrate --store URL"):
            await counter.run()
        async with open_store(url) as owners:
            await owners.database.migrate()
        await counter.check(await counter.run())
    assert query(modest, "INSERT INTO waypost_notes (run_id) VALUES ('a') RETURNING position") == ["1"]
    assert not caplog.messages

    # As after a release that changes the function.
    [function] = query(url, "SELECT proname FROM pg_proc WHERE proname LIKE 'waypost%'")
    query(url, f"ALTER FUNCTION {function} RENAME TO waypost_commit_earlier")
    await write_to(modest)
    assert "waypost migrate --store URL" in caplog.text
    await write_to(url)
    assert len(query(url, "SELECT proname FROM pg_proc WHERE proname LIKE 'waypost%'")) == 2


@pytest.fixture(scope="session")
def release_0_1(tmp_path_factory):
    """Starts a program on that release's code."""
    archive = subprocess.run(["git", "archive", RELEASE_0_1, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("This checkout lacks the history of release 0.1.")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder)
    return lambda code, *args: program(code, *args, env=os.environ | {"PYTHONPATH": str(folder / "src")})


async def test_a_running_worker_of_release_0_1_can_neither_claim_nor_commit_once_migrated(release_0_1, empty):
    code = """
        import asyncio, logging, sys
        from waypost import *
        from waypost.stores import queue
        from waypost.stores.database import FORMAT_VERSION

        async def work(ctx):
            if ctx.input == "slow":
                print("in a step of format", FORMAT_VERSION, flush=True)
                await asyncio.to_thread(input)
                resumed.set()

        async def main():
            store = open_store(sys.argv[1])
            flow, client = SequentialAgent(name="flow", steps=[work], checkpoint_store=store), WorkflowClient(store)
            done = await flow.run()
            async with Worker(flow, concurrency=1):
                await start_workflow(flow, prompt="slow")
                queued = await start_workflow(flow)
                ttls = {(await client.summary(queued)).definition_digest: 1000}
                await resumed.wait()
                for attempt in (
                    lambda: store.database.write(lambda tx: queue.claim(tx, "default", ttls, "old", 2**60, 9)),
                    lambda: store.leases.acquire(queued, owner_id="old", ttl_ms=1000),
                    flow.run,
                    lambda: flow.run(thread_id="chat"),
                    lambda: client.cancel(queued),
                    lambda: client.compact(done.run_id),
                    lambda: client.delete(done.run_id),
                ):
                    try:
                        print("got through:", await attempt())
                    except WorkflowStoreError:
                        print("refused")

        logging.disable()
        resumed = asyncio.Event()
        asyncio.run(main())
    """
    url = empty()
    stored = (
        "SELECT run_id || status || sequence FROM waypost_runs "
        "UNION ALL SELECT run_id || sequence FROM waypost_entries "
        "UNION ALL SELECT run_id || fencing_token FROM waypost_leases ORDER BY 1"
    )
    with release_0_1(code, url) as old:
        assert old.stdout.readline() == "in a step of format 1\n"
        while len(query(url, "SELECT 1 FROM waypost_runs")) < 3:
            assert old.poll() is None
        async with open_store(url) as store:
            assert await store.database.migrate() == 1
        before = query(url, stored)
        old.stdin.write("\n")
        assert output_of(old).splitlines() == ["refused"] * 7
    assert query(url, stored) == before


@pytest.mark.parametrize("moved", [False, True], ids=["in place", "exported"])
async def test_a_retry_that_release_0_1_made_is_remembered_once_it_is_pruned(release_0_1, restore, empty, moved):
    code = """
        import asyncio, logging, sys
        from tests.formats import flows
        from waypost import open_store, retry_workflow

        async def main():
            async with open_store(sys.argv[1]) as store:
                failed = await store.find_by_idempotency_key("failed")
                retry = await retry_workflow(flows.refund.with_store(store), failed.run_id, deps=[])
                print(failed.run_id, retry.run_id)

        logging.disable()
        asyncio.run(main())
    """
    failed, retry = output_of(release_0_1(code, url := restore(1))).split()
    async with open_store(url) as store, open_store(empty()) as other:
        if moved:
            await export_runs(store, file := io.BytesIO(), [failed])
            await import_runs(other, file, json_schema)
        else:
            await WorkflowClient(store).delete(retry)
        result = await retry_workflow(flows.refund.with_store(other if moved else store), failed, deps=[])
    assert result.run_id == failed


async def test_spending_counts_runs_of_format_1_once(restore):
    async with open_store(restore(1)) as store:
        client = WorkflowClient(store)
        with pytest.raises(WorkflowStoreError, match="waypost migrate"):
            await client.spending()
        await store.database.migrate()
        for _ in range(2):
            [total] = await client.spending(by=())
            assert total.usage.requests > 0
            assert (total.usage.total_tokens, total.usage.cost_usd) == (
                25 * total.usage.requests,
                total.usage.requests / 4,
            )
