"""Deleting in batches: beside other work, through crashes, and on a disk that is nearly full."""

import asyncio
import contextlib
import io
import itertools
import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys

import pytest

from tests.formats.kit import query
from tests.stores.kit import ROOT, Counter
from tests.workers.kit import HOUR_MS, chain, gated, send, until
from waypost import (
    Attachment,
    LoopAgent,
    Retention,
    ValidationError,
    Worker,
    WorkflowClient,
    WorkflowStep,
    WorkflowStoreError,
    open_store,
)
from waypost.calls.schemas import json_schema
from waypost.stores import remains
from waypost.stores.sqlite import pages
from waypost.stores.transfer import export_runs, import_runs
from waypost.testing import SkippingClock

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's locks and mounts.")


@pytest.fixture
def clock():
    with SkippingClock(auto=False) as clock:
        yield clock


class Stopped(Exception):
    pass


def stop_at(store, monkeypatch, batch, room=20_000):
    """Make batches small, and let the removal die before one of them."""
    batches = itertools.count()

    async def make_room():
        if next(batches) == batch:
            raise Stopped
        return room

    monkeypatch.setattr(store.database, "make_room", make_room)


async def rows_of(store, table):
    sql = f"SELECT count(*) FROM waypost_{table} WHERE namespace = $1"
    return (await store.database.read(lambda tx: tx.rows(sql, store.namespace)))[0][0]


def noise(store, laps, size, name="noise"):
    async def speak(ctx):
        return os.urandom(size // 2).hex()

    return LoopAgent(name=name, steps=[WorkflowStep("speak", speak)], max_iterations=laps, checkpoint_store=store)


async def turns(ctx):
    return [*ctx.state.get("turns", []), ctx.input]


@pytest.mark.parametrize("threads", [False, True])
async def test_a_prune_that_dies_between_any_two_batches_leaves_each_run_whole_or_gone(store, monkeypatch, threads):
    client = WorkflowClient(store)
    results = [await chain(store, turns).run(prompt=word, thread_id=thread) for word in "abc" for thread in "tu"]
    results += [await noise(store, 6, 20_000).run() for _ in range(2)]
    states, stops = {result.run_id: result.state for result in results}, 0
    while True:
        stop_at(store, monkeypatch, 2)
        with contextlib.suppress(Stopped):
            await client.prune(older_than_ms=0, threads=threads)
            break
        stops += 1
        assert (await client.verify()).is_sound
        for run in await client.runs():
            assert (await client.get(run.run_id)).state == states[run.run_id]
        for thread in "tu":
            assert (await client.thread(thread)).state.get("turns") in (None, list("abc"))
    assert stops > 4 and len(await client.runs()) == (0 if threads else 2)
    assert await rows_of(store, "remains") == 0 and (await rows_of(store, "entries") == 0) == threads


async def test_no_transaction_deletes_much_more_than_it_has_room_for(store, monkeypatch):
    async def attach(ctx):
        return Attachment(os.urandom(3_500_000), "image/png")

    await noise(store, 40, 200_000).run()
    await chain(store, attach).run()
    sweep, sizes = remains.sweep, []

    async def held(tx):
        sql = "SELECT COALESCE(SUM(LENGTH(data)), 0) FROM waypost_{} WHERE namespace = $1"
        return sum(
            [(await tx.rows(sql.format(each), store.namespace))[0][0] for each in ("entries", "attachment_chunks")]
        )

    async def measured(tx, namespace, room):
        before, more = await held(tx), await sweep(tx, namespace, room)
        sizes.append(before - await held(tx))
        return more

    monkeypatch.setattr(remains, "sweep", measured)
    stop_at(store, monkeypatch, None, room=500_000)
    removal = await WorkflowClient(store).prune(older_than_ms=0)
    assert sum(sizes) == removal.bytes > 7_000_000 and max(sizes) < 500_000 + 2**20


async def test_a_file_that_is_half_deleted_can_be_stored_again(store, monkeypatch):
    data, client = os.urandom(3_500_000), WorkflowClient(store)

    async def attach(ctx):
        return Attachment(data, "image/png")

    first = await chain(store, attach).run()
    stop_at(store, monkeypatch, 2)
    with pytest.raises(Stopped):
        await client.delete(first.run_id)
    assert await rows_of(store, "attachment_chunks") == 2
    second = await chain(store, attach).run()
    await client.prune(status="failed")
    assert await rows_of(store, "remains") == 0
    assert await (await client.get(second.run_id)).state["attach"].read() == data


@pytest.mark.parametrize("way", ["import", "save"])
async def test_a_run_that_is_half_deleted_can_be_copied_back(store, monkeypatch, way):
    client, result, file = WorkflowClient(store), await noise(store, 6, 20_000).run(), io.BytesIO()
    await export_runs(store, file)
    checkpoints = await store.list_checkpoints(result.run_id)
    stop_at(store, monkeypatch, 1)
    with pytest.raises(Stopped):
        await client.delete(result.run_id)
    assert await rows_of(store, "entries") > 0 and await store.load_latest(result.run_id) is None
    if way == "import":
        await import_runs(store, file, json_schema)
    else:
        for checkpoint in checkpoints:
            await store.save(checkpoint)
    await client.prune(status="failed")
    assert await store.list_checkpoints(result.run_id) == checkpoints


async def test_compacting_a_threads_turns_never_grows_the_store_and_keeps_only_their_last_checkpoints(store):
    async def log_bytes():
        return await store.database.read(lambda tx: remains.log_bytes(tx, store.namespace, run_ids))

    client, chance = WorkflowClient(store), random.Random(1)
    results = [await chain(store, turns).run(prompt=chance.randbytes(999).hex(), thread_id="t") for _ in range(12)]
    run_ids = [result.run_id for result in results]
    for result in chance.sample(results, len(results)):
        before = await log_bytes()
        removal = await client.compact(result.run_id)
        assert before - await log_bytes() == removal.bytes > 0
        assert await store.list_checkpoints(result.run_id) == [result.checkpoint]

    await export_runs(store, file := io.BytesIO())
    await client.delete(results.pop(5).run_id)
    async with open_store("memory://") as other:
        await import_runs(other, file, json_schema)
        for each, result in itertools.product((store, other), results):
            assert await each.load_latest(result.run_id) == result.checkpoint
    assert len((await chain(store, turns).run(prompt="next", thread_id="t")).state["turns"]) == 13


async def test_a_worker_prunes_the_finished_runs_of_its_own_workflows_by_its_rule(store, clock):
    client, own = WorkflowClient(store), gated(store, send, name="flow")

    async def listed():
        return {run.run_id for run in await client.runs()}

    async def only(run_ids):
        return await listed() == run_ids

    await chain(store, send).run()
    spared = {(await flow.run()).run_id for flow in (own, chain(store, send, name="other"))}
    clock.advance(2 * HOUR_MS)
    young = (await chain(store, send).run()).run_id
    async with Worker(own, retention=Retention(older_than_ms=HOUR_MS, every_ms=20)):
        await until(lambda: only(spared | {young}))
        clock.advance(2 * HOUR_MS)
        await until(lambda: only(spared))


def test_a_retention_rule_is_checked():
    for wrong in (
        {"older_than_ms": -1},
        {"older_than_ms": 1, "status": "suspended"},
        {"older_than_ms": 1, "every_ms": 0},
    ):
        with pytest.raises(ValidationError):
            Retention(**wrong)
    with pytest.raises(ValidationError, match="Retention"):
        Worker(chain("memory://", send), retention=HOUR_MS)


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("Only root can mount a small disk.")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@on_linux
@pytest.mark.parametrize(("runs", "laps"), [(100, 2), (1, 200)])
async def test_pruning_works_on_a_disk_that_is_nearly_full(small_disk, runs, laps):
    async with open_store(small_disk / "store.db") as store:
        kept = await Counter(store).run()
        for _ in range(runs):
            await noise(store, laps, 80_000).run()
    (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - 500_000))
    async with store:
        removal = await WorkflowClient(store).prune(older_than_ms=0, workflow="noise")
        assert len(removal.run_ids) == runs and shutil.disk_usage(small_disk).free > 8_000_000
        await Counter(store).check(kept)
        assert (await WorkflowClient(store).verify()).is_sound


@on_linux
async def test_a_store_that_has_filled_its_disk_can_be_pruned_once_its_log_has_room(small_disk):
    (spare := small_disk / "spare").write_bytes(bytes(5_000_000))
    async with open_store(small_disk / "store.db") as store:
        with pytest.raises(WorkflowStoreError, match=r"full.*free 5 MB"):
            while True:
                await noise(store, 2, 80_000).run()
        spare.unlink()
        assert len((await WorkflowClient(store).prune(older_than_ms=0)).run_ids) > 50
        await Counter(store).check(await Counter(store).run())


def marks_in(path):
    content = subprocess.check_output(f"cat {path} {path}-wal || true", shell=True, stderr=subprocess.DEVNULL)
    return {mark.decode() for mark in re.findall(rb"mark-[0-9a-f]{12}", content)}


@on_linux
@pytest.mark.parametrize("seed", range(int(os.environ.get("WAYPOST_SEEDS", 20)) // 20))
def test_processes_that_commit_erase_and_are_killed_leave_a_sound_file_without_the_erased_text(tmp_path, seed):
    path, chance, said = tmp_path / "store.db", random.Random(seed), {"kept": set(), "erased": set()}
    for turn in range(2):
        command = [sys.executable, "-m", "tests.stores.removal_stress", path]
        options = {"cwd": ROOT, "text": True, "stdout": subprocess.PIPE}
        processes = [subprocess.Popen([*command, f"{name}{turn}"], **options) for name in "ab"]
        lines = []
        try:
            for process in processes:
                lines += itertools.takewhile(lambda line: not line.startswith("erased"), process.stdout)
                while not lines[-1].startswith("erased"):
                    lines.append(next(process.stdout))
            lines += itertools.islice(processes[0].stdout, chance.randrange(1, 20))
        finally:
            for process in processes:
                process.kill()
        for process in processes:
            with process:
                lines += process.stdout
        for what, *marks in map(str.split, lines):
            said[what].update(marks)
        assert not said["erased"] & marks_in(path)
        assert query(str(path), "PRAGMA integrity_check") == ["ok"]

    async def check():
        async with WorkflowClient(path) as client:
            assert (await client.verify()).is_sound
            return {run.idempotency_key for run in await client.runs(workflow="kept", limit=10_000)}

    assert asyncio.run(check()) >= said["kept"]


class File:
    def __init__(self, path):
        self.content = bytearray(path.read_bytes())

    def read(self, where):
        return bytes(self.content[where.start : where.start + where.length])

    def write(self, offset, data):
        self.content[offset : offset + len(data)] = data


@pytest.mark.parametrize("page_bytes", [1024, 2048, 4096, 8192])
def test_zeroing_gaps_removes_what_sqlite_leaves_and_harms_nothing_even_if_any_part_of_it_is_lost(tmp_path, page_bytes):
    path, chance = tmp_path / "any.db", random.Random(page_bytes)
    marks = [f"mark-{chance.getrandbits(48):012x}" for _ in range(3000)]
    with contextlib.closing(sqlite3.connect(path)) as raw:
        raw.executescript(f"PRAGMA page_size = {page_bytes}; PRAGMA auto_vacuum = 2; PRAGMA secure_delete = ON")
        raw.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, mark TEXT UNIQUE, data BLOB)")
        for mark in marks:
            # Overflow pages and pointer maps start with all sorts of bytes, and must not be taken for pages of rows.
            data = bytes([13, 0, 0, 0, 0, 1, 0, 9]) * chance.choice([1, 2, 5, 10, 20, 40, 1200])
            raw.execute("INSERT INTO t VALUES (?, ?, ?)", [chance.getrandbits(60), mark, data])
        doomed = chance.sample(marks, 900)
        raw.executemany("DELETE FROM t WHERE mark = ?", [[mark] for mark in doomed])
        raw.commit()
        rows, file = raw.execute("SELECT * FROM t").fetchall(), File(path)
        layout = pages.Pages.of(file, raw)
    assert marks_in(path) & set(doomed), "SQLite's own secure_delete is enough now."
    before = bytes(file.content)
    layout.zero_gaps(range(2, len(before) // page_bytes + 1))
    sectors = range(0, len(before), 512)
    torn = b"".join(chance.choice([before, file.content])[start : start + 512] for start in sectors)
    for content in torn, file.content:
        path.write_bytes(content)
        with contextlib.closing(sqlite3.connect(path)) as raw:
            assert raw.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert raw.execute("SELECT * FROM t").fetchall() == rows
    assert not marks_in(path) & set(doomed)
