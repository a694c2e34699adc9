import asyncio
import functools
import random
import re
import subprocess
import uuid

import pytest

from tests.stores.kit import execute
from tests.stores.proxy import Proxy
from tests.workers.kit import HOUR_MS, approve, chain, draft, gated, send, until
from waypost import (
    ValidationError,
    Worker,
    WorkflowCheckpoint,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowLeaseLostError,
    WorkflowRunNotFoundError,
    WorkflowStoreError,
    fork_workflow,
    open_store,
    resume_workflow,
    start_workflow,
)
from waypost.stores import retention


async def turns(ctx):
    return [*ctx.state.get("turns", []), ctx.input]


async def fail(ctx):
    raise ValueError("no")


async def listed(client):
    return {run.run_id for run in await client.runs()}


async def test_a_dry_run_reports_what_the_real_one_then_removes(store, client):
    run_id = (await chain(store, draft, send).run(idempotency_key="k")).run_id
    history = await store.list_checkpoints(run_id)
    for remove in (client.compact, client.delete):
        planned = await remove(run_id, dry_run=True)
        assert await store.list_checkpoints(run_id) == history
        done = await remove(run_id)
        assert (planned.run_ids, planned.bytes) == (done.run_ids, done.bytes)
        history = await store.list_checkpoints(run_id)
    assert done.bytes > 0
    assert (history, await listed(client)) == ([], set())
    assert (await chain(store, send).run(idempotency_key="k", prompt="new")).state == {"send": "sent"}


async def test_a_delete_that_dies_half_way_leaves_the_run_whole(store, client):
    result = await chain(store, draft, send).run()

    async def dies(tx):
        await retention.remove(tx, store.namespace, [result.run_id], {})
        raise ValidationError("killed")

    with pytest.raises(ValidationError, match="killed"):
        await store.database.write(dies)
    assert (await client.get(result.run_id)).checkpoint == result.checkpoint


async def test_an_unfinished_run_is_spared_unless_forced(store, client):
    run_id = (await gated(store, send).run()).run_id
    for remove in (client.delete, client.compact):
        with pytest.raises(WorkflowConflictError, match="is suspended"):
            await remove(run_id)
    assert (await client.prune(older_than_ms=0)).run_ids == []
    await client.delete(run_id, force=True)
    assert (await client.inbox(), await listed(client)) == ([], set())


async def test_the_owner_of_a_deleted_run_stops_and_brings_nothing_back(store, client):
    async def endless(ctx):
        await asyncio.Event().wait()

    running = asyncio.create_task(chain(store, endless).run())
    [run_id] = await until(lambda: listed(client))
    await client.delete(run_id, force=True)
    with pytest.raises(WorkflowLeaseLostError):
        await running
    assert await listed(client) == set()


async def test_pruning_goes_by_age_status_and_workflow(store, client, clock):
    old, old_failed = [(await chain(store, step).run()).run_id for step in (send, fail)]
    other = (await chain(store, send, name="other").run()).run_id
    waiting = (await gated(store, send).run()).run_id
    clock.advance(2 * HOUR_MS)
    new_failed = (await chain(store, fail).run()).run_id
    for filters, expected in [
        ({"older_than_ms": HOUR_MS}, {old, old_failed, other}),
        ({"older_than_ms": HOUR_MS, "workflow": "other"}, {other}),
        ({"status": "failed"}, {old_failed, new_failed}),
        ({"status": "failed", "older_than_ms": HOUR_MS}, {old_failed}),
        ({"status": ["suspended"]}, {waiting}),
    ]:
        assert set((await client.prune(dry_run=True, **filters)).run_ids) == expected
    await client.prune(older_than_ms=HOUR_MS)
    assert await listed(client) == {waiting, new_failed}
    with pytest.raises(ValidationError, match="older_than_ms or a status"):
        await client.prune()


async def test_a_thread_keeps_its_state_through_pruning_unless_told_otherwise(store, client):
    workflow = chain(store, turns)
    *_, last = [await workflow.run(prompt=word, thread_id="t") for word in "abc"]
    with pytest.raises(WorkflowConflictError, match="holds the state of thread 't'"):
        await client.delete(last.run_id)
    assert len((await client.prune(older_than_ms=0)).run_ids) == 2
    assert (await workflow.run(prompt="d", thread_id="t")).state["turns"] == list("abcd")
    await client.prune(older_than_ms=0, threads=True)
    assert (await workflow.run(prompt="e", thread_id="t")).state["turns"] == ["e"]


@pytest.mark.parametrize("removal", ["delete", "compact"])
@pytest.mark.parametrize("index", [0, 1, 2])
async def test_removing_any_turn_of_a_thread_harms_no_other(store, client, removal, index):
    results = [await chain(store, turns).run(prompt=word, thread_id="t") for word in "abc"]
    waits = gated(store, turns)
    waiting = await waits.run(prompt="d", thread_id="t")
    await getattr(client, removal)(results.pop(index).run_id, force=True)
    for result in results:
        assert (await client.get(result.run_id)).state == result.state
    await approve(client, waiting.run_id)
    assert (await resume_workflow(waits, waiting.run_id)).state["turns"] == list("abcd")


@pytest.mark.parametrize("damage", ["UPDATE waypost_entries SET checksum = 1", "DELETE FROM waypost_entries"])
@pytest.mark.parametrize("damaged", [0, 1, 2])
@pytest.mark.parametrize("deleted", [0, 1, 2])
async def test_a_damaged_turn_stops_no_deletion_and_gives_no_other_a_wrong_state(
    store, client, damage, damaged, deleted
):
    results = [await chain(store, turns).run(prompt=word, thread_id="t") for word in "abcd"]
    await execute(store, f"{damage} WHERE namespace = $1 AND run_id = $2", store.namespace, results[damaged].run_id)
    await client.delete(results[deleted].run_id)
    for index, result in enumerate(results):
        if index != deleted and index < damaged:
            assert (await client.get(result.run_id)).state == result.state
        elif index != deleted:
            with pytest.raises(WorkflowStoreError, match="is damaged"):
                await client.get(result.run_id)
    assert len((await client.prune(older_than_ms=0)).run_ids) == 2
    await client.delete(results[-1].run_id, force=True)
    assert (await chain(store, turns).run(prompt="e", thread_id="t")).state["turns"] == ["e"]


async def test_a_fork_outlives_its_source(store, client):
    workflow = gated(store, draft, send)
    source = await workflow.run(prompt="x")
    fork = await fork_workflow(workflow, source.run_id)
    await client.delete(source.run_id, force=True)
    await approve(client, fork.run_id)
    assert (await resume_workflow(workflow, fork.run_id)).state == {"draft": "draft of x", "send": "sent"}


async def test_a_compacted_run_keeps_its_latest_checkpoint_and_finishes_as_it_would_have(store, client):
    charges = []

    async def pay(ctx):
        await ctx.once("charge", charges.append, 1)
        return [await ctx.interrupt("sure"), await ctx.wait_for_signal("early")]

    workflow = chain(store, draft, pay)
    result = await workflow.run()
    await client.signal(result.run_id, "early", "kept")
    history = await store.list_checkpoints(result.run_id)
    await client.compact(result.run_id, force=True)
    assert await store.list_checkpoints(result.run_id) == history[-1:]
    with pytest.raises(WorkflowRunNotFoundError):
        await fork_workflow(workflow, result.run_id, checkpoint_id=history[1].checkpoint_id)
    await approve(client, result.run_id, "yes")
    async with Worker(workflow):
        positions = [event.position async for event in client.follow(result.run_id, 1)]
    assert ((await client.get(result.run_id)).state["pay"], charges) == (["yes", "kept"], [1])
    assert positions == list(range(history[-1].sequence, positions[-1] + 1))


async def test_a_run_that_is_compacted_under_its_owner_finishes(store, client):
    async def tidy(ctx):
        await client.compact(ctx.run_id, force=True)

    result = await chain(store, draft, tidy, send).run()
    assert (await client.get(result.run_id)).checkpoint == result.checkpoint


def on_disk(folder):
    """By another process, since only on Linux is it harmless for this one."""
    return subprocess.check_output(["cat", *folder.glob("waypost.db"), *folder.glob("waypost.db-wal")])


async def test_deleted_runs_are_nowhere_in_the_file_or_its_log_and_the_space_is_given_back(tmp_path, uncompressed):
    chance = random.Random(5)

    async def speak(ctx):
        ctx.emit(ctx.input)
        return [ctx.input] * chance.choice([1, 5, 40, 400])

    async with open_store(tmp_path / "waypost.db") as store:
        client, workflow = WorkflowClient(store), gated(store, speak, send, show=["speak"])
        marks = {f"secret-{chance.getrandbits(40):010x}" for _ in range(150)}
        async with Worker(workflow):
            runs = {mark: await start_workflow(workflow, prompt=mark, idempotency_key=mark) for mark in sorted(marks)}
            doomed = set(chance.sample(sorted(marks), 120))
            for mark, run_id in runs.items():
                await client.wait(run_id)
                if mark in doomed:
                    await client.cancel(run_id)
            before = len(on_disk(tmp_path))
            await client.delete(runs[min(doomed)])
            assert min(doomed).encode() not in on_disk(tmp_path)
            await client.prune(status="cancelled")
            after = on_disk(tmp_path)
    assert {mark.decode() for mark in re.findall(rb"secret-[0-9a-f]{10}", after)} == marks - doomed
    assert len(after) < before / 3


async def test_what_compaction_drops_is_nowhere_in_the_file(tmp_path, uncompressed):
    async def forget(ctx):
        await ctx.once("look", lambda: "secret-effect")
        return "public"

    async with open_store(tmp_path / "waypost.db") as store:
        result = await chain(store, forget).run(state={"forget": "secret-state"})
        assert b"secret-state" in on_disk(tmp_path)
        await WorkflowClient(store).compact(result.run_id)
        assert b"secret" not in on_disk(tmp_path)


async def test_a_deleted_checkpoint_is_nowhere_in_the_file(tmp_path, uncompressed):
    async with open_store(tmp_path / "waypost.db") as store:
        checkpoint_id = await store.save(WorkflowCheckpoint("c", "run", "w", "1", "digest", state={"a": "secret"}))
        assert b"secret" in on_disk(tmp_path)
        await store.delete(checkpoint_id)
        assert b"secret" not in on_disk(tmp_path)


@pytest.mark.parametrize("removal", ["delete", "prune", "compact"])
async def test_a_removal_whose_reply_is_lost_still_says_what_went(postgres, removal):
    async with Proxy(postgres) as proxy, WorkflowClient(f"{proxy.dsn}?namespace={uuid.uuid4().hex}") as client:
        run_id = (await chain(client.store, draft, send).run()).run_id
        remove = functools.partial(
            getattr(client, removal), **{"status": "completed"} if removal == "prune" else {"run_id": run_id}
        )
        expected = await remove(dry_run=True)
        proxy.lose(1)
        removed = await remove()
        assert not proxy.until_loss
        assert (removed.run_ids, removed.bytes) == ([run_id], expected.bytes)
