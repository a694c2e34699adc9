"""A SQLite store's files while other code reads, copies, deletes and replaces them, and while the process forks."""

import asyncio
import contextlib
import ctypes
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading

import pytest

from tests.graphs.kit import until
from tests.stores.kit import ROOT, Counter, output_of, program
from waypost import SequentialAgent, WorkflowClient, WorkflowStoreError, open_store
from waypost.stores.sqlite import descriptors, session

with_locks = pytest.mark.skipif(not descriptors.AVAILABLE, reason="It takes locks that only Linux and macOS have.")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def read_files(path):
    return b"".join(each.read_bytes() for each in path.parent.rglob("*") if each.is_file())


def query(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return [row[0] for row in database.execute(sql)]


def query_elsewhere(path, sql):
    """As the sqlite3 shell would, which knows nothing of Waypost's locks."""
    code = """
        import sqlite3, sys
        database = sqlite3.connect(sys.argv[1], timeout=0)
        print(database.execute(sys.argv[2]).fetchone()[0])
        database.close()
    """
    return output_of(program(code, path, sql))


def completed_keys(path):
    return set(query(path, "SELECT idempotency_key FROM waypost_runs WHERE status = 'completed'"))


@with_locks
async def test_no_commit_is_lost_while_processes_read_the_files_fork_come_and_go(path, tmp_path):
    """WAYPOST_STRESS_RUNS=1000 makes it longer."""
    names, runs = ["p", "q", "r"], int(os.environ.get("WAYPOST_STRESS_RUNS", "60"))
    said, errors = tmp_path / "said", tmp_path / "errors"
    with said.open("a") as out, errors.open("a") as err:
        command = [sys.executable, "-m", "tests.stores.sqlite_stress", path]
        options = {"cwd": ROOT, "stdout": out, "stderr": err, "start_new_session": True}
        processes = [subprocess.Popen([*command, name], **options) for name in names]
    try:
        keys, visit = [], 0
        while not errors.read_text() and (len(keys) < runs or not all(f"{name}-child-1" in keys for name in names)):
            async with open_store(path) as visitor:
                await WorkflowClient(visitor).delete((await Counter(visitor).run()).run_id)
                for name in names:
                    if f"{name}-first" in keys:
                        assert not await visitor.leases.acquire(name, owner_id="thief", ttl_ms=1), "it is alive"
            visit += 1
            await asyncio.sleep(0.5 if visit % 4 == 0 else 0.02)  # Long enough for commits to start checkpoints.
            keys = said.read_text().split()
    finally:
        for process in processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    assert errors.read_text() == ""
    assert query(path, "PRAGMA integrity_check") == ["ok"]
    assert set(said.read_text().split()) <= completed_keys(path)
    async with open_store(path) as store:
        for name in names:
            assert await store.leases.acquire(name, owner_id="heir", ttl_ms=1)


@with_locks
async def test_after_the_files_were_read_another_program_that_closes_leaves_the_log(path):
    async with open_store(path) as store:
        await Counter(store).run("before")
        read_files(path)
        assert query_elsewhere(path, "SELECT count(*) FROM waypost_runs") == "1"
        await Counter(store).run("after")
        assert query_elsewhere(path, "SELECT count(*) FROM waypost_runs") == "2"


@with_locks
async def test_a_write_keeps_other_writers_out_though_the_files_are_read_in_the_middle_of_it(path):
    code = """
        import asyncio, sys
        from tests.stores.kit import Counter
        from waypost import WorkflowStoreError, open_store
        from waypost.stores.sqlite import session

        session.BUSY_TIMEOUT_SECONDS = 0.05
        try:
            asyncio.run(Counter(open_store(sys.argv[1])).run())
        except WorkflowStoreError as error:
            print(error)
    """

    async def write(tx):
        read_files(path)
        return output_of(program(code, path))

    async with open_store(path) as store:
        assert "database is locked" in await store.database.write(write)


@with_locks
async def test_a_read_keeps_checkpoints_out_though_the_files_are_read_in_the_middle_of_it(path):
    async def read(tx):
        await tx.rows("SELECT * FROM waypost_runs")
        read_files(path)
        return query_elsewhere(path, "PRAGMA wal_checkpoint(TRUNCATE)")

    async with open_store(path) as store:
        await Counter(store).run()
        assert await store.database.read(read) == "1", "busy"
        assert query_elsewhere(path, "PRAGMA wal_checkpoint(TRUNCATE)") == "0"


@with_locks
async def test_a_read_mends_the_index_that_a_writer_died_in(path):
    async with open_store(path) as store:
        counter = Counter(store)
        await counter.check(result := await counter.run())
        with open(f"{path}-shm", "r+b") as index:
            index.seek(48 + 8)  # The change counter in the header's second copy, which a commit writes first.
            index.write(b"torn")
        await counter.check(result)


def test_a_child_goes_on_after_its_parent_has_exited_and_the_parents_runs_are_free(path):
    code = """
        import asyncio, os, subprocess, sys, time, warnings
        from tests.stores.kit import Counter
        from waypost import open_store

        warnings.simplefilter("ignore", DeprecationWarning)
        store, parent = open_store(sys.argv[1]), os.getpid()
        asyncio.run(store.leases.acquire("run", owner_id=store.database.owner_id, ttl_ms=600_000))
        if os.fork():
            os._exit(0)
        while os.getppid() == parent:
            time.sleep(0.01)
        print(bool(asyncio.run(store.leases.acquire("run", owner_id="child", ttl_ms=1))), flush=True)
        visit = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('PRAGMA user_version').connection.close()"
        subprocess.run([sys.executable, "-c", visit, sys.argv[1]], check=True)
        asyncio.run(Counter(store).run("child"))
        os._exit(0)
    """
    assert output_of(program(code, path)) == "True"
    assert completed_keys(path) == {"child"}


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_fork_in_the_middle_of_a_write_waits_for_it(path, in_memory):
    code = """
        import asyncio, os, sys, threading, time, warnings
        from tests.stores.kit import Counter
        from waypost import open_store

        async def slow(tx):
            await tx.execute("DELETE FROM waypost_runs")
            writing.set()
            time.sleep(0.1)

        async def write():
            await store.database.write(slow)

        warnings.simplefilter("ignore", DeprecationWarning)
        store, writing = open_store(sys.argv[1]), threading.Event()
        threading.Thread(target=asyncio.run, args=[write()]).start()
        writing.wait()
        if child := os.fork():
            os.waitpid(child, 0)
        print(asyncio.run(Counter(store).run()).status, flush=True)
        os._exit(0)
    """
    assert output_of(program(code, "memory://" if in_memory else path)).split() == ["completed"] * 2


def replace(file):
    os.replace(shutil.copy(file, f"{file}.new"), file)


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
@pytest.mark.parametrize(("harm", "how"), [(os.unlink, "deleted"), (replace, "replaced")])
async def test_once_a_file_is_deleted_or_replaced_nothing_is_committed_and_no_later_step_starts(
    path, suffix, harm, how
):
    async def meanwhile():
        harm(f"{path}{suffix}")

    async with open_store(path) as store:
        counter = Counter(store, meanwhile={1: meanwhile})
        for use in counter.run, counter.run, store.list:
            with pytest.raises(WorkflowStoreError, match=rf"store\.db{suffix} was {how}"):
                await use()
        assert counter.ran == [0, 1]
    async with store:
        await counter.check(await counter.run())


async def test_commits_in_a_log_that_was_deleted_are_saved_at_close(path):
    async with open_store(path) as store:
        await Counter(store).run("key")
        os.unlink(f"{path}-wal")
    assert completed_keys(path) == {"key"}


@pytest.mark.parametrize("whole_folder", [True, False])
async def test_a_deleted_store_leaves_the_one_in_its_place_alone(tmp_path, whole_folder):
    path = tmp_path / "folder/store.db"
    async with open_store(path) as new:
        async with open_store(path) as old:
            await Counter(old).run("old")
            await asyncio.sleep(0.06)  # From here on it trusts the folder's time.
            await Counter(old).run()
            shutil.rmtree(path.parent) if whole_folder else path.unlink()
            await Counter(new).run("first")
            with pytest.raises(WorkflowStoreError, match="was replaced"):
                await Counter(old).run()
        await Counter(new).run("second")
    assert completed_keys(path) == {"first", "second"}


@with_locks
async def test_once_a_backup_is_copied_over_the_file_nothing_is_committed(path, tmp_path):
    async with open_store(path) as store:
        await Counter(store).run()
    backup = shutil.copy(path, tmp_path / "backup")
    async with store:
        await Counter(store).run()
        assert query_elsewhere(path, "PRAGMA wal_checkpoint") == "0"  # That too writes to the file, and is fine.
        await Counter(store).run()
        shutil.copyfile(backup, path)
        with pytest.raises(WorkflowStoreError, match="was overwritten"):
            await (counter := Counter(store)).run()
        assert counter.ran == []


async def test_a_closed_store_is_one_file(path):
    for turn in range(20):
        async with open_store(path) as store:
            stop_listening = store.database.listen(lambda: None)
            await Counter(store, 1).run(str(turn))
            await asyncio.sleep(0.03 if turn < 3 else 0)
            stop_listening()
        assert {each.name for each in path.parent.iterdir() if each.is_file()} == {"store.db"}
    assert len(completed_keys(path)) == 20


async def test_the_file_has_all_that_a_closed_store_wrote_though_another_is_open(path, tmp_path):
    async with open_store(path) as other:
        await other.list()
        async with open_store(path) as store:
            await Counter(store).run("key")
        subprocess.run(["cp", path, tmp_path / "copy.db"], check=True)
    assert completed_keys(tmp_path / "copy.db") == {"key"}


async def test_a_backup_without_a_log_is_read_as_it_is_and_gets_one_when_it_is_written(path, tmp_path):
    async with open_store(path) as store:
        result = await Counter(store).run()
    query(path, f"VACUUM INTO '{(backup := tmp_path / 'backup.db')}'")
    before = backup.read_bytes()
    async with open_store(backup) as store:
        await (counter := Counter(store)).check(result)
        assert backup.read_bytes() == before
        await counter.check(await counter.run())
    assert query(backup, "PRAGMA journal_mode") == ["wal"]


@pytest.mark.parametrize("own_locks", [True, False])
async def test_no_copy_of_a_deleted_row_stays_in_a_page_that_it_once_was_in(path, monkeypatch, own_locks):
    async def speak(ctx):
        return ctx.input

    monkeypatch.setattr(descriptors, "AVAILABLE", descriptors.AVAILABLE and own_locks)
    chance = random.Random(1)
    marks = [f"secret-{chance.getrandbits(40):010x}" for _ in range(600)]
    async with open_store(path) as store:
        doomed, spared = [SequentialAgent(name=name, steps=[speak], checkpoint_store=store) for name in "ab"]
        keys = [mark + "x" * chance.randrange(200) for mark in marks]
        await asyncio.gather(*((doomed, spared)[n % 2].run(idempotency_key=key) for n, key in enumerate(keys)))
        await WorkflowClient(store).prune(status="completed", workflow="a")
        stored = subprocess.check_output(["cat", path, f"{path}-wal"])
    assert [mark for mark in marks if mark.encode() in stored] == marks[1::2]
    assert query(path, "PRAGMA integrity_check") == ["ok"]


async def test_a_deletion_waits_for_a_read_that_could_still_see_the_run_and_says_so_if_that_never_ends(
    path, monkeypatch
):
    async def linger(tx):
        await tx.rows("SELECT * FROM waypost_runs")
        reading.set()
        done.wait()

    monkeypatch.setattr(session, "_CHECKPOINT_SECONDS", 0.01)
    reading, done = threading.Event(), threading.Event()
    async with open_store(path) as store, open_store(path) as reader:
        client = WorkflowClient(store)
        first, second = [await Counter(store).run(key) for key in ("secret-1", "secret-2")]
        read = reader.database.read(linger)
        try:
            await until(reading.is_set)
            with monkeypatch.context() as briefly:
                briefly.setattr(session, "BUSY_TIMEOUT_SECONDS", 0.05)
                with pytest.raises(WorkflowStoreError, match="its bytes are still in"):
                    await client.delete(first.run_id)
            asyncio.get_running_loop().call_later(0.1, done.set)
            await client.delete(second.run_id)
        finally:
            done.set()
        await read
        assert b"secret" not in subprocess.check_output(["cat", path, f"{path}-wal"])


@pytest.mark.parametrize(
    "lack", ["sys.modules['fcntl'] = None", "import waypost.stores.sqlite.descriptors as d; d.AVAILABLE = False"]
)
@with_locks
def test_the_store_works_on_a_system_without_such_locks(path, lack):
    code = f"""
        import asyncio, sys, warnings
        {lack}
        from tests.stores.kit import Counter
        from waypost import WorkflowClient, open_store

        async def main():
            async with open_store(sys.argv[1]) as store, open_store(sys.argv[1]) as other:
                await store.leases.acquire("run", owner_id=store.database.owner_id, ttl_ms=600_000)
                assert not await other.leases.acquire("run", owner_id="thief", ttl_ms=1)
                await WorkflowClient(other).delete((await Counter(store).run("deleted")).run_id)
                await Counter(store).run("kept")

        warnings.filterwarnings("ignore", "only soft file lock")
        asyncio.run(main())
    """
    output_of(program(code, path))
    assert b"deleted" not in path.read_bytes()
    assert completed_keys(path) == {"kept"}


@pytest.mark.parametrize(
    ("system", "declared"),
    [
        (descriptors.LINUX, "short type; short whence; off_t start; off_t len; pid_t pid"),
        (descriptors.MACOS, "off_t start; off_t len; pid_t pid; short type; short whence"),
    ],
    ids=["linux", "macos"],
)
def test_a_lock_is_laid_out_as_the_systems_struct_flock(system, declared):
    types = {"short": ctypes.c_short, "off_t": ctypes.c_int64, "pid_t": ctypes.c_int32}
    fields = [(name, types[kind]) for kind, name in map(str.split, declared.split(";"))]
    flock = type("flock", (ctypes.Structure,), {"_fields_": fields})
    assert system.request(3, descriptors.Bytes(2**33, 510)) == bytes(flock(type=3, start=2**33, len=510))
    assert system.kind_in(bytes(flock(type=2, whence=1, start=5, len=6, pid=-1))) == 2
