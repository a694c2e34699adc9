"""Turns, answers and signals read what is new, and what a process remembers never stands in for the store."""

import asyncio
import operator
import shutil

import pytest

from waypost import (
    Context,
    SequentialAgent,
    Worker,
    WorkflowClient,
    WorkflowInterruptError,
    WorkflowRunNotFoundError,
    WorkflowStep,
    open_store,
    resume_workflow,
    start_workflow,
    workflow,
)
from waypost.stores import shelf

PADDING = "x" * shelf.SMALLEST_BYTES


def chat(store):
    async def reply(ctx):
        return [ctx.input]

    step = WorkflowStep("reply", reply, output_key="messages")
    return SequentialAgent(name="chat", steps=[step], reducers={"messages": operator.add}, checkpoint_store=store)


def listener(store):
    async def listen(ctx):
        return [await ctx.wait_for_signal("word") for _ in range(2)]

    return SequentialAgent(name="listener", steps=[listen], checkpoint_store=store)


async def test_a_turn_reads_only_those_since_this_process_last_took_one(store_url, work):
    async with open_store(store_url) as one, open_store(store_url) as other:
        flows, said = [chat(one), chat(other)], [f"{number} {'word ' * 100}" for number in range(30)]
        for number, prompt in enumerate(said):
            work.clear()
            result = await flows[number % 2].run(prompt=prompt, thread_id="t")
            assert (await WorkflowClient(one).get(result.run_id)).state["messages"] == said[: number + 1]
        assert work["changes"] <= 20


async def test_a_deleted_turn_or_thread_is_not_remembered(store_url):
    async with open_store(store_url) as store, open_store(store_url) as other:
        flow, client = chat(store), WorkflowClient(other)
        turns = [await flow.run(prompt=prompt, thread_id="t") for prompt in (PADDING, "second", "third")]
        for turn in turns[:0:-1]:
            await client.delete(turn.run_id, force=True)
        assert (await flow.run(prompt="again", thread_id="t")).state["messages"] == [PADDING, "again"]
        await client.delete_thread("t")
        assert (await flow.run(prompt="anew", thread_id="t")).state["messages"] == ["anew"]


async def test_an_answer_reads_nothing_of_its_run(store, work):
    inner = SequentialAgent(name="one", steps=[WorkflowStep("pay", lambda ctx: 1)], interrupt_before=["pay"])
    flow = SequentialAgent(name="all", steps=[WorkflowStep("each", inner, for_each="bills")], checkpoint_store=store)
    waiting, client = await flow.run(state={"bills": list(range(5))}), WorkflowClient(store)
    work.clear()
    for question in waiting.interrupts[1:]:
        await client.answer(waiting.run_id, question.interrupt_id, by="ann")
    assert not work

    last = waiting.interrupts[0].interrupt_id
    rivals = await asyncio.gather(*(client.answer(waiting.run_id, last) for _ in range(3)), return_exceptions=True)
    assert sorted(type(each) is WorkflowInterruptError for each in rivals) == [False, True, True]
    assert (await resume_workflow(flow, waiting.run_id)).status == "completed"


async def test_a_late_signal_to_a_function_on_a_worker_folds_as_little_as_an_early_one(store, work):
    heard, passes = asyncio.Queue(), []

    async def hear(value):
        heard.put_nowait(value)

    @workflow(checkpoint_store=store)
    async def meter(ctx: Context) -> None:
        passes.append("began")
        while True:
            await ctx.once("hear", hear, await ctx.wait_for_signal("reading"))

    client, run_id = WorkflowClient(store), await start_workflow(meter)
    async with Worker([meter]):
        for number in range(60):
            if number == 50:
                work.clear()
            await client.signal(run_id, "reading", number)
            assert await heard.get() == number
    assert work["changes"] < 10 * 15  # The run has about 400.
    assert passes == ["began"]  # Though most signals came while its owner was about to commit.


async def test_what_another_process_did_to_a_run_is_seen_at_once(store_url):
    async with open_store(store_url) as store, open_store(store_url) as other:
        here, there = WorkflowClient(store), WorkflowClient(other)
        run_id = (await listener(store).run(state={"padding": PADDING})).run_id
        assert (await here.get(run_id)).status == "suspended"
        await there.signal(run_id, "word", "a")
        assert (await here.get(run_id)).status == "running"
        await there.signal(run_id, "word", "b")
        await there.compact(run_id, force=True)
        assert (await resume_workflow(listener(store), run_id)).state["listen"] == ["a", "b"]
        await here.get(run_id)
        await there.delete(run_id)
        with pytest.raises(WorkflowRunNotFoundError):
            await here.get(run_id)


async def test_a_store_that_was_restored_and_went_another_way_is_read_anew(tmp_path):
    path, backup = tmp_path / "live.db", tmp_path / "backup.db"
    async with open_store(str(path)) as store:
        run_id = (await listener(store).run(state={"padding": PADDING})).run_id
    shutil.copy(path, backup)
    async with store:
        await WorkflowClient(store).signal(run_id, "word", "lost")
        await WorkflowClient(store).get(run_id)
    shutil.copy(backup, path)
    async with open_store(str(path)) as other:
        for word in "ab":
            await WorkflowClient(other).signal(run_id, "word", word)
    async with store:
        assert (await resume_workflow(listener(store), run_id)).state["listen"] == ["a", "b"]


def test_the_oldest_make_room(monkeypatch):
    monkeypatch.setattr(shelf, "_ROOM_BYTES", 30_000)
    kept = shelf.Shelf()
    for key in "abcad":
        kept.put(key, key, 10_000)
    assert [kept.get(key) for key in "abcd"] == ["a", None, "c", "d"]
    kept.put("huge", "huge", 50_000)
    assert [kept.get(key) for key in ("a", "c", "d", "huge")] == [None, None, None, "huge"]
