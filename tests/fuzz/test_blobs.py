"""A blob that is damaged or made up gives an error of Waypost's, and under a key is never taken for content."""

import contextlib
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cli.test_import_fuzz import with_other_values
from tests.fuzz.kit import damaged, fill, quickly, read_everything
from waypost import LoopAgent, WorkflowClient, WorkflowStoreError, open_store
from waypost.stores.commit import checksum
from waypost.stores.log import fetch_log
from waypost.stores.sealing.columns import SEALED
from waypost.stores.sealing.keys import read_keys
from waypost.stores.sealing.sealer import CLEAR, EncryptingSealer

KEY = "wpk_" + "5" * 64
ENCRYPTING = EncryptingSealer(read_keys(KEY, "default"))

contents = st.builds(lambda data, times: data * times, st.binary(min_size=1), st.sampled_from([1, 30, 9000]))


@quickly
@given(contents, st.randoms(use_true_random=True))
def test_an_encrypted_blob_opens_only_as_it_was_sealed(content, random):
    blob = ENCRYPTING.seal(content, "table", 1)
    assert ENCRYPTING.open(blob, "table", 1) == content
    for wrong, row in (damaged(blob, random), 1), (blob, 2), (content, 1):
        with pytest.raises(ValueError):
            ENCRYPTING.open(wrong, "table", row)


@quickly
@given(contents, st.randoms(use_true_random=True))
def test_a_damaged_frame_opens_or_is_refused(content, random):
    blob = CLEAR.seal(content)
    assert CLEAR.open(blob) == content
    try:
        assert isinstance(CLEAR.open(b"\1" + damaged(blob, random)[1:]), bytes)
    except ValueError as error:
        assert str(error) == "it cannot be decompressed"


async def with_each_changed(store, tables, change, tries):
    """Yield while one row at a time has another blob, with a checksum that fits it."""
    chance, write = random.Random(1), store.database.write
    await WorkflowClient(store).question_link(*await fill(store), "https://example.com")
    run_ids = [run.run_id for run in await WorkflowClient(store).runs()]
    for column in (each for each in SEALED if each.table.removeprefix("waypost_") in tables):
        owner = "run_id" if "run_id" in column.row else "NULL"
        sql = f"SELECT rowid, {owner}, {column.name} FROM {column.table} ORDER BY rowid"
        rows = await store.database.read(lambda tx: tx.rows(sql))  # noqa: B023

        async def put(row, blob, column=column):
            more = f", checksum = {checksum(blob)}" * column.checksum
            sql = f"UPDATE {column.table} SET {column.name} = $1{more} WHERE rowid = $2"
            await write(lambda tx: tx.execute(sql, blob, row))

        for row, run_id, blob in chance.choices(rows, k=tries):
            await put(row, change(blob, chance))
            await read_everything(store, [run_id] if run_id else run_ids[:2])
            yield column.table
            await put(row, blob)


@pytest.mark.parametrize("key", [KEY, ()], ids=["encrypted", "clear"])
async def test_a_store_with_a_damaged_blob(key):
    tables = "entries", "interrupts", "attachment_chunks", "definitions", "link_keys"
    async with open_store("memory://", key=key) as store:
        async for table in with_each_changed(store, tables, damaged, tries=6):
            if key and table != "waypost_link_keys":
                assert not (await WorkflowClient(store).verify()).is_sound
        assert (await WorkflowClient(store).verify()).is_sound


async def test_a_store_with_a_record_that_has_other_values():
    def change(blob, chance):
        return CLEAR.seal(with_other_values([CLEAR.open(blob)], chance))

    async with open_store("memory://") as store:
        async for _ in with_each_changed(store, ["entries"], change, tries=100):
            pass
        assert (await WorkflowClient(store).verify()).is_sound


async def test_a_long_run_with_a_snapshot_that_is_damaged_or_has_other_values():
    def change(blob, chance):
        return chance.choice([damaged(blob, chance), CLEAR.seal(with_other_values([CLEAR.open(blob)], chance))])

    async def ask_at_last(ctx):
        return await ctx.interrupt("stop") if ctx.iteration == 600 else ctx.iteration

    async with open_store("memory://") as store:
        run = await LoopAgent(name="long", steps=[ask_at_last], max_iterations=600, checkpoint_store=store).run()
        [(blob,)] = await store.database.read(lambda tx: tx.rows("SELECT changes FROM waypost_snapshots"))
        for seed in range(100):
            await put_snapshot(store, change(blob, random.Random(seed)))
            log = await store.database.read(lambda tx: fetch_log(tx, store.namespace, run.run_id, shed_too=True))
            with contextlib.suppress(WorkflowStoreError):
                assert log.run().sequence == log.head
        await put_snapshot(store, blob)
        assert (await WorkflowClient(store).verify()).is_sound


async def put_snapshot(store, blob):
    sql = "UPDATE waypost_snapshots SET changes = $1, checksum = $2"
    await store.database.write(lambda tx: tx.execute(sql, blob, checksum(blob)))
