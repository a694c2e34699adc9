"""Attachments in runs, on each store."""

import asyncio
import io
import json
import operator
import random

import asyncpg
import pytest

from tests.attachments.kit import PHOTO_BYTES, count_reads, log_bytes, note, photo, stored_bytes
from tests.stores.own import OwnStore
from tests.workers.kit import chain
from waypost import (
    Attachment,
    InMemoryWorkflowCheckpointStore,
    PostgresWorkflowCheckpointStore,
    ValidationError,
    Worker,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowFunctionResult,
    WorkflowStep,
    WorkflowStoreError,
    fork_workflow,
    open_store,
    resume_workflow,
    retry_workflow,
    serialize_workflow_checkpoint,
    start_workflow,
)
from waypost.calls.schemas import json_schema
from waypost.stores.transfer import export_runs, import_runs
from waypost.testing import crash_at_every_commit, note_effect


async def idle(ctx):
    return None


async def test_it_goes_wherever_a_value_does(store):
    async def gather(ctx):
        made = await ctx.once("make", note, "made")
        answer = await ctx.interrupt("sign", {"draft": note("draft")})
        return [ctx.input[1], ctx.state["first"], made, answer, (await ctx.wait_for_signal("scan"))["page"]]

    def read(ctx):
        return ctx.input.read_sync().decode()

    steps = (
        WorkflowStep("gather", executor=gather, output_key="files"),
        WorkflowStep("read", executor=read, for_each="files", output_key="texts"),
    )
    flow, client = chain(store, *steps), WorkflowClient(store)
    run = await flow.run(prompt=["Look:", note("prompt")], state={"first": note("first")})
    assert await (await client.get(run.run_id)).interrupts[0].payload["draft"].read() == b"draft"
    await client.signal(run.run_id, "scan", {"page": note("")})
    await client.answer(run.run_id, run.interrupts[0].interrupt_id, note("answer"))
    result = await resume_workflow(flow, run.run_id)
    assert result.state["texts"] == ["prompt", "first", "made", "answer", ""]
    checkpoint = await store.load_checkpoint(result.checkpoint.checkpoint_id)
    assert await checkpoint.state["first"].read() == b"first"
    assert json.loads(json.dumps(serialize_workflow_checkpoint(checkpoint)))["state"]["first"] == dict(note("first"))


async def test_through_turns_a_fork_and_an_export_it_is_stored_once_and_never_loaded(store, monkeypatch):
    async def turn(ctx):
        return WorkflowFunctionResult(ctx.state["file"], {"seen": [ctx.state["file"]]})

    reads = count_reads(monkeypatch)
    flow = chain(store, turn, reducers={"seen": operator.add})
    result = await flow.run(thread_id="chat", state={"file": photo()})
    assert not isinstance(result.state["file"].content, bytes)  # The run has let go of them.
    for _ in range(49):
        result = await flow.run(thread_id="chat")
    fork = await fork_workflow(flow, result.run_id, state_updates={"again": photo()})
    assert (await stored_bytes(store), reads) == (len(PHOTO_BYTES), [])
    assert await log_bytes(store) < 150_000

    await export_runs(store, file := io.BytesIO())
    assert len(file.getvalue()) < 1.5 * len(PHOTO_BYTES)
    other = InMemoryWorkflowCheckpointStore()
    for _ in range(2):
        await import_runs(other, file, json_schema)
    await WorkflowClient(store).prune(older_than_ms=0, threads=True)
    assert (await stored_bytes(store), await stored_bytes(other)) == (0, len(PHOTO_BYTES))
    assert await (await WorkflowClient(other).get(fork.run_id)).state["seen"][49].read() == PHOTO_BYTES


async def test_it_goes_with_the_last_run_that_refers_to_it(store):
    async def fails_once(ctx):
        assert ctx.deps
        return len(await ctx.state["file"].read())

    flow, client = chain(store, fails_once), WorkflowClient(store)
    failed = await flow.run(state={"file": (mine := photo())})
    retry = await retry_workflow(flow, failed.run_id, deps=True)
    assert (await client.delete(failed.run_id)).bytes < 10_000
    assert (retry.text, await retry.state["file"].read()) == (str(len(PHOTO_BYTES)), PHOTO_BYTES)
    expected = (await client.delete(retry.run_id, dry_run=True)).bytes
    assert (await client.delete(retry.run_id)).bytes == expected > len(PHOTO_BYTES)
    assert await stored_bytes(store) == 0
    with pytest.raises(WorkflowStoreError, match="deleted with the last run"):
        await retry.state["file"].read()
    with pytest.raises(WorkflowConflictError, match="Attach the file again"):
        await flow.run(state=retry.state)
    assert (await flow.run(state={"file": mine}, deps=True)).status == "completed"


@pytest.mark.parametrize("seed", range(4))
async def test_whatever_is_removed_every_checkpoint_keeps_its_files_and_no_others_stay(store, seed):
    chance, client = random.Random(seed), WorkflowClient(store)

    async def write(ctx):
        return WorkflowFunctionResult(None, {chance.choice("abc"): note(f"{chance.randrange(12):02}")})

    flow = chain(store, write, WorkflowStep("again", executor=write))
    for _ in range(25):
        runs, action = await client.runs(), chance.random()
        run_id = chance.choice(runs).run_id if runs else None
        if action < 0.4 or not run_id:
            await flow.run(thread_id=chance.choice(["one", "two", None]))
        elif action < 0.5:
            await fork_workflow(flow, run_id)
        elif action < 0.75:
            expected = await client.delete(run_id, force=True, dry_run=True)
            assert (await client.delete(run_id, force=True)).bytes == expected.bytes
        elif action < 0.9:
            await client.compact(run_id)
        elif older := (await store.list_checkpoints(run_id))[2:-1]:
            await store.delete(chance.choice(older).checkpoint_id)
        files = {file for checkpoint in await store.list() for file in checkpoint.state.values() if file}
        assert all([note((await file.read()).decode()) == file for file in files])
        assert await stored_bytes(store) <= 2 * len(files)


async def test_runs_that_start_while_others_are_deleted_keep_their_files(store):
    flow, client = chain(store, idle), WorkflowClient(store)

    async def churn():
        for _ in range(10):
            result = await flow.run(state={"files": [note("a"), note("b")]})
            assert [await each.read() for each in result.state["files"]] == [b"a", b"b"]
            await client.delete(result.run_id)

    await asyncio.gather(*(churn() for _ in range(4)))
    assert await stored_bytes(store) == 0


async def test_one_from_another_store_brings_its_bytes(store, tmp_path):
    async def ask(ctx):
        return await ctx.interrupt("file")

    async with open_store(tmp_path / "other.db") as other:
        source = await chain(other, idle).run(state={each: note(each) for each in "abc"})
        run = await chain(store, ask).run(state={"a": source.state["a"]})
        await WorkflowClient(store).answer(run.run_id, run.interrupts[0].interrupt_id, source.state["b"])
        assert await stored_bytes(store) == 2
        await store.save(source.checkpoint)
        await WorkflowClient(other).delete(source.run_id)
    assert await (await store.load_latest(source.run_id)).state["c"].read() == b"c"


async def test_an_invented_reference_stops_nothing_until_it_is_read(store):
    async def invent(ctx):
        return WorkflowFunctionResult(None, {"file": dict(note("never stored"))})

    flow = chain(store, invent)
    await flow.run(thread_id="chat")
    result = await fork_workflow(flow, (await flow.run(thread_id="chat")).run_id)
    with pytest.raises(WorkflowStoreError, match="only the reference was copied"):
        await result.state["file"].read()


async def test_damage_is_noticed(store):
    file = (await chain(store, idle).run(state={"file": note("pay 10")})).state["file"]
    sql = "UPDATE waypost_attachment_chunks SET data = $2 WHERE namespace = $1"
    await store.database.write(lambda tx: tx.execute(sql, store.namespace, b"pay 99"))
    with pytest.raises(WorkflowStoreError, match="is damaged"):
        await file.read()


@pytest.mark.parametrize(
    ("lost", "words"), [(slice(2, 3), "do not match its digest"), (slice(2, 5), "lacks an attach")]
)
async def test_an_export_that_lost_part_of_a_file_is_refused(tmp_path, lost, words):
    async with open_store(tmp_path / "a.db") as store, open_store(tmp_path / "b.db") as other:
        await chain(store, idle).run(prompt=photo())
        await export_runs(store, file := io.BytesIO())
        lines = file.getvalue().splitlines(keepends=True)
        del lines[lost]
        with pytest.raises(ValidationError, match=words):
            await import_runs(other, io.BytesIO(b"".join(lines)), json_schema)
        assert await stored_bytes(other) == 0


async def test_a_key_is_for_one_prompt(store):
    flow = chain(store, idle)
    first = await flow.run(prompt=["What is it?", note("a")], idempotency_key="k")
    assert (await flow.run(prompt=("What is it?", note("a")), idempotency_key="k")).run_id == first.run_id
    with pytest.raises(WorkflowConflictError, match="another prompt"):
        await flow.run(prompt=["What is it?", note("b")], idempotency_key="k")
    with pytest.raises(ValidationError, match="a list of texts and Attachments"):
        await flow.run(prompt=[1])


async def test_a_plain_function_reads_through_the_application_s_pool(postgres):
    def size(ctx):
        return len(ctx.input[0].read_sync())

    async with asyncpg.create_pool(postgres.dsn, min_size=1) as pool:
        store = PostgresWorkflowCheckpointStore(pool=pool, namespace="given pool of attachments")
        result = await chain(store, size).run(prompt=note("four"), state={"file": note("a")})
        assert result.text == "4"
        with pytest.raises(ValidationError, match="use await"):
            result.state["file"].read_sync()


async def test_a_store_of_one_s_own_refuses_it():
    with pytest.raises(ValidationError, match="needs a built-in store"):
        await chain(OwnStore(), idle).run(prompt=Attachment(b"a"))


async def test_a_worker_reads_it_and_the_inbox_offers_it(store):
    async def ask(ctx):
        await ctx.interrupt("sign", [note((await ctx.input[0].read()).decode().upper())])

    flow, client = chain(store, ask), WorkflowClient(store)
    async with Worker(flow):
        await client.wait(await start_workflow(flow, prompt=note("contract")), timeout_ms=20_000)
    [shown] = (await client.inbox())[0].interrupt.payload
    assert await shown.read() == await client.attachment(json.loads(json.dumps(shown))).read() == b"CONTRACT"


async def test_a_crash_at_any_commit_loses_no_file():
    def scan(text):
        note_effect(f"scan {text}")
        return note(text)

    async def collect(ctx):
        return [await ctx.once("scan", scan, "a"), await ctx.wait_for_signal("page"), note("b"), ctx.input[0]]

    async def shout(ctx):
        return note((await ctx.input.read()).decode().upper())

    steps = (
        WorkflowStep("collect", executor=collect, output_key="files"),
        WorkflowStep("shout", executor=shout, for_each="files", output_key="loud"),
    )
    inputs = {"prompt": note("d"), "signals": {"page": note("c")}}
    results = await crash_at_every_commit(chain(None, *steps), trust_once=True, **inputs)
    assert len(results) > 5
    for result in results:
        assert [await each.read() for each in result.state["loud"]] == [b"A", b"C", b"B", b"D"]
