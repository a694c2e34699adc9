"""With a key, nothing that users or models wrote can be read, changed or moved in a store's files."""

import asyncio
import contextlib
import hashlib
import subprocess
import sys
import uuid
import zlib
from importlib import resources

import pytest

from tests.formats.kit import run_tool
from tests.stores.kit import Counter, execute, program
from tests.workers.kit import approve, chain, until
from waypost import (
    Attachment,
    LoopAgent,
    ValidationError,
    Worker,
    WorkflowClient,
    WorkflowStep,
    WorkflowStoreError,
    fork_workflow,
    open_store,
    start_workflow,
)
from waypost.integrations.agent_framework.table import Table
from waypost.stores import link_keys, resealing
from waypost.stores.labels import label
from waypost.stores.migrations import FORMAT_VERSION
from waypost.stores.migrations.older import columns_by_table
from waypost.stores.sealing import compression
from waypost.stores.sealing.columns import SEALED

KEY, OTHER = (f"wpk_{digit * 64}" for digit in "ab")  # Fixed, since they are in the names of tests.
RUN = "namespace = $1 AND run_id = $2"
KINDS = "prompt metadata state token file question answer signal error snapshot framework definition"
PLANTED = [f"planted-{kind}" for kind in KINDS.split()]


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    """With tables of its own, so that all of them can be searched."""
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return f"{request.getfixturevalue('postgres').dsn}?table_prefix=t{uuid.uuid4().hex[:12]}"


def readable(url):
    """Which of the planted texts are in the raw files, or in a dump."""
    if url.startswith("postgresql"):
        dsn, _, prefix = url.partition("?table_prefix=")
        content = run_tool("pg_dump", "-t", f"{prefix}_*", dsn).encode()
    else:
        content = subprocess.check_output(f"cat {url} {url}-wal || true", shell=True, stderr=subprocess.DEVNULL)
    found = {text for text in PLANTED if text.encode() in content or text.encode().hex().encode() in content}
    number = label("customer", "planted-metadata")
    return found | ({"label"} if number.to_bytes(8) in content or str(number).encode() in content else set())


def planting(store):
    async def pad(ctx):
        await ctx.once("fill", lambda: "x" * 9000)
        return "planted-snapshot"

    async def speak(ctx):
        ctx.emit("planted-token")
        return Attachment(b"planted-file", "text/plain")

    async def ask(ctx):
        return [await ctx.interrupt("first"), await ctx.interrupt("second", "planted-question")]

    async def fail(ctx):
        raise ValueError("planted-error")

    laps = LoopAgent(name="laps", steps=[WorkflowStep("pad", pad, output_key="pad")], max_iterations=20)
    failing = WorkflowStep("planted-definition", fail, output_key="failure", error_policy="capture")
    return chain(store, WorkflowStep("laps", laps), speak, failing, ask)


async def plant(store):
    """Fill every sealed table. Return the id of the run, which waits for its second answer."""
    client, workflow = WorkflowClient(store), planting(store)
    async with Worker(workflow):
        inputs = {"state": {"note": "planted-state"}, "metadata": {"customer": "planted-metadata"}}
        run_id = await start_workflow(workflow, prompt="planted-prompt", **inputs)
        await client.signal(run_id, "news", "planted-signal")
        await approve(client, run_id, "planted-answer")
        await until(lambda: asks_again(client))

    async def others(tx):
        await link_keys.create(tx, store.namespace)
        await Table(tx, store.namespace).create()
        await Table(tx, store.namespace).save("one", "flow", b"planted-framework", None, None)

    await store.database.write(others)
    for column in SEALED:
        assert await store.database.read(lambda tx: tx.rows(f"SELECT 1 FROM {column.table}")), column.table  # noqa: B023
    return run_id


async def asks_again(client):
    return [item for item in await client.inbox() if item.interrupt.payload == "planted-question"]


async def check_whole(store, run_id):
    client = WorkflowClient(store)
    assert (await client.verify()).is_sound
    assert await asks_again(client)
    assert [run.run_id for run in await client.runs(metadata={"customer": "planted-metadata"})] == [run_id]
    assert await (await client.get(run_id)).state["speak"].read() == b"planted-file"
    events = [event async for event in client.follow(run_id, until_finished=False)]
    assert "planted-token" in [event.data for event in events]
    assert await store.database.read(lambda tx: Table(tx, store.namespace).load("one")) == b"planted-framework"
    assert len(await store.database.read(lambda tx: link_keys.current(tx, store.namespace))) == 32


async def test_nothing_that_was_written_is_in_the_files_or_a_dump(url, uncompressed):
    async with open_store(url, key=KEY) as store:
        run_id = await plant(store)
        await check_whole(store, run_id)
        fork = await fork_workflow(planting(store), run_id)
        await WorkflowClient(store).compact(fork.run_id, force=True)
        assert readable(url) == set()


async def test_an_existing_store_is_encrypted_and_then_rotated(url, uncompressed):
    async with open_store(url) as store:
        run_id = await plant(store)
        assert readable(url) == {*PLANTED, "label"}
    async with open_store(url, key=KEY) as store:
        with pytest.raises(WorkflowStoreError, match=r"is not encrypted.*waypost encrypt"):
            await Counter(store).run()
        assert (await WorkflowClient(store).encrypt()).rows > 20
        assert readable(url) == set()
        await check_whole(store, run_id)
        assert (await WorkflowClient(store).encrypt()).rows == 0
    async with open_store(url, key=f"{OTHER}, {KEY}") as store:
        await WorkflowClient(store).encrypt()
    async with open_store(url, key=OTHER) as store:
        await check_whole(store, run_id)


@pytest.mark.parametrize("before", [(), OTHER])
async def test_encrypting_can_be_stopped_after_any_batch_and_goes_on_from_there(url, uncompressed, before):
    def stop(done):
        raise InterruptedError

    async with open_store(url, key=before) as store:
        run_id = await plant(store)
    keys, stops = [KEY, OTHER] if before else [KEY], 0
    while True:
        async with open_store(url, key=keys) as store:
            with contextlib.suppress(InterruptedError):
                await resealing.reseal(store, stop)
                break
            stops += 1
            await check_whole(store, run_id)
        if before:
            async with open_store(url, key=KEY) as store:
                with pytest.raises(WorkflowStoreError, match="is being rotated, and still has rows under key"):
                    await store.load_latest(run_id)
    assert stops >= len(SEALED) and readable(url) == set()
    async with open_store(url, key=KEY) as store:
        await check_whole(store, run_id)


@pytest.mark.parametrize(("key", "held"), [((), "no key"), (OTHER, "only key [0-9a-f]{8}")])
async def test_a_process_without_the_key_is_refused_by_name(url, key, held):
    async with open_store(url, key=KEY) as store, open_store(url, key=key) as other:
        run_id = (await Counter(store).run()).run_id
        client, counter = WorkflowClient(other), Counter(other)
        for attempt in counter.run, client.runs, client.verify, Worker(counter.flow).run, lambda: client.delete(run_id):
            with pytest.raises(
                WorkflowStoreError, match=f"encrypted with key [0-9a-f]{{8}}, and this process has {held}"
            ):
                await attempt()
        assert counter.ran == [] and len(await WorkflowClient(store).runs()) == 1


@pytest.mark.parametrize("before", [(), OTHER])
async def test_a_process_that_was_already_running_cannot_write_as_it_did(url, before):
    """Many commits are in flight when the key changes. Any that landed late would fail the check."""

    async def write(store):
        with pytest.raises(WorkflowStoreError, match="encrypted"):
            while True:
                await Counter(store, steps=10).run()

    async with open_store(url, key=before) as old, open_store(url, key=[KEY, OTHER]) as new:
        await Counter(old).run()
        writers = asyncio.gather(*(write(old) for _ in range(8)))
        await asyncio.sleep(0.1)
        await WorkflowClient(new).encrypt()
        await writers
    async with open_store(url, key=KEY) as store:
        found = await WorkflowClient(store).verify()
        assert found.is_sound and found.runs > 8


async def test_a_commit_that_is_under_way_is_waited_for(postgres):
    url, begun, go_on = f"{postgres.dsn}?table_prefix=t{uuid.uuid4().hex[:12]}", [], []

    async def slow(tx):
        begun.append(True)
        await until(lambda: go_on)
        await link_keys.create(tx, "default")

    async with open_store(url) as old, open_store(url, key=KEY) as new:
        await Counter(old).run()
        writing = asyncio.ensure_future(old.database.write(slow))
        await until(lambda: begun)
        asyncio.get_running_loop().call_later(0.5, go_on.append, True)
        await asyncio.gather(WorkflowClient(new).encrypt(), writing)
        assert len(await new.database.read(lambda tx: link_keys.current(tx, "default"))) == 32


async def test_keys_rotate_while_a_worker_in_another_process_runs(url, monkeypatch):
    code = """
        import asyncio, sys
        from tests.stores.kit import Counter
        from waypost import Worker, open_store
        asyncio.run(Worker(Counter(open_store(sys.argv[1]), steps=5).flow).run())
    """
    monkeypatch.setenv("WAYPOST_KEY", f"{OTHER},{KEY}")
    async with open_store(url, key=KEY) as first:
        await Counter(first, steps=5).run()
    with program(code, url) as worker:
        try:
            async with open_store(url) as store, open_store(url) as rotator:
                client, flow, run_ids = WorkflowClient(store), Counter(store, steps=5).flow, []

                async def keep_queueing(count):
                    for _ in range(count):
                        run_ids.append(await start_workflow(flow, state={"count": 0}))
                        await asyncio.sleep(0.005)

                await keep_queueing(20)
                await client.wait(run_ids[0])
                await asyncio.gather(keep_queueing(40), WorkflowClient(rotator).encrypt())
                await keep_queueing(5)
                assert [(await client.wait(run_id)).state["count"] for run_id in run_ids] == [5] * 65
        finally:
            worker.kill()
        assert worker.stderr.read() == ""
    async with open_store(url, key=OTHER) as store:
        assert (await WorkflowClient(store).verify()).is_sound


async def test_stores_that_start_together_agree_on_one_key(url):
    stores = [open_store(url, key=key) for key in (KEY, OTHER, ()) * 2]
    results = await asyncio.gather(*(Counter(store).run() for store in stores), return_exceptions=True)
    [winner] = {index % 3 for index, result in enumerate(results) if not isinstance(result, WorkflowStoreError)}
    found = await WorkflowClient(stores[winner]).verify()
    assert (found.runs, found.is_sound) == (2, True)
    await asyncio.gather(*(store.close() for store in stores))


async def entries(store, run_id):
    sql = f"SELECT sequence, data FROM waypost_entries WHERE {RUN} ORDER BY sequence"
    return [tuple(row) for row in await store.database.read(lambda tx: tx.rows(sql, store.namespace, run_id))]


async def overwrite(store, run_id, sequence, data):
    """As someone would who can write to the tables, and so also mend the checksum."""
    sql = f"UPDATE waypost_entries SET data = $4, checksum = $5 WHERE {RUN} AND sequence = $3"
    await execute(store, sql, store.namespace, run_id, sequence, data, zlib.crc32(data))


async def test_a_changed_byte_a_swapped_row_and_a_row_in_the_clear_are_all_damage(url):
    async with open_store(url, key=KEY) as store:
        client = WorkflowClient(store)
        one, other = [(await Counter(store).run()).run_id for _ in range(2)]
        (sequence, own), (next_sequence, following) = (await entries(store, one))[1:3]
        log = await store.journal.log(one)
        forgeries = [own[:at] + bytes([own[at] ^ 1]) + own[at + 1 :] for at in range(0, len(own), 3)]
        forgeries += [own[:-1], own[:8], b"", (await entries(store, other))[1][1], log.content(log.entries[1])]
        for forgery in forgeries:
            await overwrite(store, one, sequence, forgery)
            with pytest.raises(WorkflowStoreError, match=f"Run {one} is damaged"):
                await client.get(one)
        await overwrite(store, one, sequence, following)
        await overwrite(store, one, next_sequence, own)
        [(damaged, reason)] = (await client.verify()).damaged.items()
        assert damaged == one and "moved from another row" in reason

    async with open_store(url, key=[OTHER, KEY]) as store:
        assert len((await WorkflowClient(store).encrypt()).damaged) == 2
        assert list((await WorkflowClient(store).verify()).damaged) == [one]


async def test_damage_in_the_clear_is_not_made_to_look_sound_by_encrypting(url):
    async with open_store(url) as store:
        run_id = (await Counter(store).run()).run_id
        await execute(store, "UPDATE waypost_entries SET checksum = checksum + 1 WHERE previous_sequence < 0")
    async with open_store(url, key=KEY) as store:
        await WorkflowClient(store).encrypt()
        assert list((await WorkflowClient(store).verify()).damaged) == [run_id]


async def test_deleting_the_keys_row_does_not_let_a_keyed_process_write_in_the_clear(url):
    async with open_store(url, key=KEY) as store:
        await Counter(store).run()
        await execute(store, "DELETE FROM waypost_keys")
        with pytest.raises(WorkflowStoreError, match="is not encrypted"):
            await Counter(store).run()


async def test_each_namespace_has_its_own_key(tmp_path):
    url = f"sqlite:///{tmp_path}/store.db?namespace="
    for namespace, key in ("a", KEY), ("b", OTHER), ("c", ()):
        async with open_store(url + namespace, key=key) as store:
            await Counter(store).check(await Counter(store).run())
    async with open_store(url + "a", key=KEY) as store:
        assert (await WorkflowClient(store).encrypt()).in_the_clear == ["c"]


@pytest.mark.parametrize("key", ["", " ", f"{KEY},", KEY[:-1], KEY + "0", KEY[4:], "hunter2", KEY.encode(), 5])
def test_a_bad_key_is_refused_and_not_repeated(key, monkeypatch):
    with pytest.raises(ValidationError) as raised:
        open_store("memory://", key=key)
    assert KEY[10:30] not in str(raised.value) and "hunter2" not in str(raised.value)
    if isinstance(key, str):
        monkeypatch.setenv("WAYPOST_KEY", key)
        with pytest.raises(ValidationError, match="WAYPOST_KEY is"):
            open_store()


def test_a_key_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(WorkflowStoreError, match=r"waypost\[encryption\]"):
        open_store("memory://", key=KEY)


def test_every_blob_in_the_tables_is_sealed():
    tables = columns_by_table(FORMAT_VERSION)
    blobs = {(table, each.name) for table, columns in tables.items() for each in columns if each.type == "BYTEA"}
    assert blobs - {(each.table, each.name) for each in SEALED} == {("waypost_keys", "state")}


@pytest.mark.parametrize("size", [0, 1, 40, 600, 40_000])
@pytest.mark.parametrize("first", [b"", b"\0", b"\1", b"\2", b"\3", b"["])
def test_any_bytes_come_back_from_compression_and_never_look_encrypted(first, size):
    for data in first + hashlib.shake_128().digest(size), first + b"a" * size:
        blob = compression.compress(data)
        assert compression.decompress(blob) == data and len(blob) <= len(data) + 1
        assert not blob.startswith(compression.ENCRYPTED)


def test_the_dictionary_never_changes():
    content = resources.files("waypost.stores.sealing").joinpath("dictionary.zstd").read_bytes()
    assert hashlib.sha256(content).hexdigest()[:16] == "c9a681120f0d667a"
