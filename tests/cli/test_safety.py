"""`waypost backup`, `verify`, `encrypt` and `key`."""

import asyncio
import os
import shutil
import stat
from pathlib import Path

import pytest

from tests.cli.kit import FLOWS, process, until
from tests.formats.kit import FOLDER, query
from tests.stores.kit import Counter, execute
from tests.workers.kit import chain, gated, send
from waypost import Attachment, LoopAgent, WorkflowClient, WorkflowStep, new_key, open_store

STORE = ".waypost/waypost.db"


async def test_a_backup_of_a_busy_store_is_whole_and_its_runs_go_on(tmp_path):
    async def work():
        while True:
            done.append((await Counter(store, steps=8).run()).run_id)

    done, copies = [], {}
    async with open_store(tmp_path / "store.db") as store:
        await Counter(store).run()
        workers = [asyncio.create_task(work()) for _ in range(5)]
        for number in range(4):
            await asyncio.sleep(0.05)
            copies[tmp_path / f"copy {number}'.db"] = set(done)
            await WorkflowClient(store).backup([*copies][-1])
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
    for path, finished_before in copies.items():
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        async with open_store(path, create=False) as copy:
            client = WorkflowClient(copy)
            assert (await client.verify()).is_sound
            assert {run.run_id for run in await client.runs(status="completed", limit=9999)} >= finished_before
            await Counter(copy).check(await Counter(copy).run())
            await client.prune(older_than_ms=0)
    assert not list(tmp_path.glob("*.partial"))


def test_a_backup_needs_no_key_and_overwrites_nothing(waypost, monkeypatch):
    assert "no store at" in waypost.mistake("backup", "copy.db")
    monkeypatch.setenv("WAYPOST_KEY", key := new_key())
    run_id = waypost.run("refund", "--set", "amount=180")
    monkeypatch.delenv("WAYPOST_KEY")
    assert waypost.json("backup", "copy.db")["bytes"] == os.path.getsize("copy.db")
    Path("other.db-wal").touch()
    for taken in "copy.db", STORE, "other.db":
        assert "is there already" in waypost.mistake("backup", taken)
    assert "no folder" in waypost.mistake("backup", "nowhere/copy.db")
    assert "has no key" in waypost.mistake("runs", "--store", "copy.db")
    monkeypatch.setenv("WAYPOST_KEY", key)
    assert waypost.json("show", run_id, "--store", "copy.db") == waypost.json("show", run_id)


def test_postgres_is_sent_to_its_own_tool(waypost, postgres):
    assert "pg_dump" in waypost.mistake("backup", "copy.db", "--store", postgres.dsn)


async def attach(ctx):
    return Attachment(ctx.run_id.encode(), "text/plain")


async def pad(ctx):
    await ctx.once("fill", lambda: "x" * 9000)


DAMAGE = {
    "an early entry": "UPDATE waypost_entries SET checksum = 1 WHERE {run} AND previous_sequence < 0",
    "a lost entry": "DELETE FROM waypost_entries WHERE {run} AND sequence > 30",
    "the snapshot": "UPDATE waypost_snapshots SET sequence = sequence - 1 WHERE {run}",
    "the status": "UPDATE waypost_runs SET status = 'completed' WHERE {run}",
    "the head": "DELETE FROM waypost_runs WHERE {run}",
    "a question": "UPDATE waypost_interrupts SET data = substr(data, 1, 20) WHERE {run}",
    "the inbox": "DELETE FROM waypost_interrupts WHERE {run}",
    "a file": """DELETE FROM waypost_attachment_chunks
                 WHERE namespace = $1 AND digest IN (SELECT digest FROM waypost_attachment_uses WHERE {run})""",
}


def test_verify_names_each_damaged_run_and_no_other(waypost, each_store):
    async def fill(store):
        laps = LoopAgent(name="laps", steps=[WorkflowStep("pad", pad)], max_iterations=20)
        workflow = chain(store, WorkflowStep("laps", laps), attach, send, interrupt_before=["send"])
        await gated(store, send).run()
        return {kind: (await workflow.run()).run_id for kind in (*DAMAGE, "sound")}

    async def damage(store):
        for kind, sql in DAMAGE.items():
            where = "namespace = $1 AND run_id = $2"
            assert await execute(store, sql.format(run=where), store.namespace, run_ids[kind])

    async def on_store(work):
        async with open_store() as store:
            return await work(store)

    run_ids = asyncio.run(on_store(fill))
    assert "Checked 10 runs: none damaged." in waypost.ok("verify")
    asyncio.run(on_store(damage))
    damaged = waypost("verify", "--json", code=1).json["damaged"]
    assert [kind for kind, run_id in run_ids.items() if run_id in damaged] == [*DAMAGE] and len(damaged) == len(DAMAGE)
    assert f"Run {run_ids['an early entry']} is damaged" in waypost("verify", code=1).out


def test_verify_reports_a_page_that_is_damaged(waypost):
    waypost.run("refund", "--set", "amount=180")
    [page], [size] = (
        query(STORE, sql)
        for sql in ("SELECT rootpage FROM sqlite_schema WHERE name = 'waypost_entries'", "PRAGMA page_size")
    )
    with open(STORE, "r+b") as file:
        file.seek((int(page) - 1) * int(size))
        file.write(b"\xff" * 100)
    found = waypost("verify", "--json", code=1).json
    assert found["problems"] and len(found["damaged"]) == 1


def test_a_store_of_the_first_release_is_verified_as_it_is_and_can_be_encrypted(waypost, monkeypatch):
    shutil.copy(FOLDER / "1/sqlite.db", "old.db")
    monkeypatch.setenv("WAYPOST_STORE", "old.db")
    before = waypost.ok("export")
    assert "none damaged" in waypost.ok("verify") and query("old.db", "PRAGMA user_version") == ["1"]
    assert b"workflow-step-finish" in Path("old.db").read_bytes()
    monkeypatch.setenv("WAYPOST_KEY", waypost.ok("key", "new"))
    assert "waypost encrypt" in waypost.mistake("runs")
    waypost.ok("encrypt")
    assert b"workflow-" not in Path("old.db").read_bytes()
    exported = waypost("export", code=0)
    assert exported.out == before and "this export is in the clear" in exported.err
    assert "none damaged" in waypost.ok("verify")


def test_the_key_changes_only_once_the_workers_have_it(waypost, each_store, monkeypatch):
    old, new = (waypost.json("key", "new")["key"] for _ in range(2))
    assert "no key to encrypt with" in waypost.mistake("encrypt")
    monkeypatch.setenv("WAYPOST_KEY", old)
    run_id = waypost.run("refund", "--set", "amount=180")
    assert "needs both keys" in waypost.mistake("key", "rotate")
    with process("worker", f"{FLOWS}:refund"):
        waypost.ok("approve", run_id)
        until(lambda: "refund" in waypost.ok("status") and waypost.json("runs")[0]["status"] == "completed")
        monkeypatch.setenv("WAYPOST_KEY", f"{new},{old}")
        assert "is missing from 1 live worker" in waypost.mistake("key", "rotate")
        assert waypost.json("key", "rotate", "--force")["rows"] > 0
    monkeypatch.setenv("WAYPOST_KEY", new)
    with process("worker", f"{FLOWS}:refund", "--prune-after", "0s"):
        until(lambda: waypost.json("runs") == [])


@pytest.mark.parametrize("words", [["key"], ["encrypt"], ["key", "rotate"], ["runs", "--store"]])
def test_a_key_that_is_given_as_an_argument_is_not_repeated(waypost, words):
    key = new_key()
    assert key[4:] not in waypost.mistake(*words, key)
