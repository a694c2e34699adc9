"""Stores as each released format wrote them. Every later release must open them whole, and continue their runs."""

import json
from types import SimpleNamespace

import pytest

from tests.formats import flows
from tests.formats.freeze import contents
from tests.formats.kit import FOLDER, FROZEN
from waypost import WorkflowClient, WorkflowUsage, fork_workflow, open_store, resume_workflow, retry_workflow


@pytest.fixture(params=FROZEN)
async def old(request, kind, restore):
    folder, url = FOLDER / str(request.param), restore(request.param)
    async with open_store(url) as store:
        client = WorkflowClient(store)
        ids = {run.idempotency_key: run.run_id for run in await client.runs()}
        expected = json.loads((folder / "contents.json").read_text())[kind]
        yield SimpleNamespace(store=store, client=client, ids=ids, expected=expected)


async def test_every_checkpoint_reads_as_it_was_written(old):
    assert await contents(old.store) == old.expected
    finished = await old.client.get(old.ids["finished"])
    assert repr(finished.state["score"]) == repr(flows.ODD_VALUES)
    assert (finished.text, finished.usage) == ("pay 100", WorkflowUsage(1, 20, 5, 0.25))
    assert (await old.client.get(old.ids["failed"])).error.type == "ZeroDivisionError"
    assert (await old.client.get(old.ids["forked"])).forked_from_run_id == old.ids["waiting"]


async def test_the_waiting_runs_are_in_the_inbox_and_continue(old):
    inbox = await old.client.inbox()
    assert [each.run_id for each in inbox] == [old.ids[key] for key in ("waiting", "forked", "nested")]
    done, results = [], []
    for asked, flow in zip(inbox, (flows.refund, flows.refund, flows.book), strict=True):
        await old.client.answer(asked.run_id, asked.interrupt.interrupt_id, 9)
        results.append(await resume_workflow(flow.with_store(old.store), asked.run_id, deps=done))
    assert ([result.status for result in results], done) == (["completed"] * 3, ["pay 50", "pay 25"])
    assert results[2].state["pages"] == [["draft bees 1", "draft bees 2"], ["draft moss 1", "draft moss 2", 9]]


async def test_the_sleeping_run_wakes_with_its_effect_and_its_signal(old, skipping_clock):
    skipping_clock.advance(max(0, (await old.client.get(old.ids["sleeping"])).due_at_ms - skipping_clock.now_ms()))
    result = await resume_workflow(flows.reminder.with_store(old.store), old.ids["sleeping"], deps=(done := []))
    assert (result.status, done) == ("completed", ["reply early"])


async def test_the_queued_and_the_crashed_run_continue(old):
    queued = await resume_workflow(flows.refund.with_store(old.store), old.ids["queued"], deps=(done := ["alive"]))
    crashed = await resume_workflow(flows.counter.with_store(old.store), old.ids["crashed"], deps=done)
    assert (queued.status, crashed.status, done) == ("suspended", "completed", ["alive", "score", 30, 31])


async def test_the_failed_run_can_be_retried_and_forked(old):
    refund, done = flows.refund.with_store(old.store), []
    assert isinstance((await retry_workflow(refund, old.ids["failed"], deps=done)).error, ZeroDivisionError)
    fork = await fork_workflow(refund, old.ids["failed"], state_updates={"shares": 10}, deps=done)
    assert (fork.interrupts[0].payload, done) == ({"shares": 10}, [])


async def test_the_thread_goes_on(old):
    result = await flows.chat.with_store(old.store).run(prompt="three", thread_id="chat")
    assert result.state["say"] == ["one", "two", "three"]
