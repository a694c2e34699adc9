"""A worker's on_question and on_finish."""

import asyncio
import random
import signal
import sys
from pathlib import Path

import pytest

from tests.workers.kit import HOUR_MS, chain, draft, gated, send, until
from waypost import (
    ValidationError,
    Worker,
    WorkflowBuilder,
    WorkflowClient,
    clock,
    open_store,
    resume_workflow,
    start_workflow,
    upgrade_workflow,
)
from waypost.runtime.workers import hooks


async def rows(store, table):
    sql = f"SELECT count(*) FROM waypost_{table} WHERE namespace = $1"
    return (await store.database.read(lambda tx: tx.rows(sql, store.namespace)))[0][0]


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(hooks, "_FIRST_PAUSE_MS", 0)


async def test_each_question_and_end_is_told_once_whoever_caused_it(store):
    async def fail(ctx):
        raise RuntimeError("broken")

    told, client = [], WorkflowClient(store)
    asking, failing, other = gated(store, draft, send), chain(store, fail), chain(store, send, name="other")

    def worker():
        return Worker([asking, failing], deps="mailer", on_question=told.append, on_finish=told.append)

    early = await asking.run()  # It is still open when the first worker comes.
    async with worker():
        queued = await client.wait(await start_workflow(asking))
    assert [(each.run_id, each.interrupt, each.is_open, each.attempt, each.deps) for each in told].count(
        (early.run_id, early.interrupts[0], True, 1, "mailer")
    ) == 1
    assert {each.run_id for each in told} == {early.run_id, queued.run_id}

    # With no worker alive:
    told.clear()
    await client.cancel(early.run_id)
    failed, brief = await failing.run(), await asking.run()
    await resume_workflow(asking, brief.run_id, interrupt_id=brief.interrupts[0].interrupt_id)
    await other.run()
    async with worker(), worker():
        await until(lambda: len(told) >= 4)
    assert sorted((each.key, getattr(each, "status", None) or each.is_open) for each in told) == sorted(
        [
            (f"finish:{early.run_id}", "cancelled"),
            (f"finish:{failed.run_id}", "failed"),
            (f"finish:{brief.run_id}", "completed"),
            (f"question:{brief.run_id}:{brief.interrupts[0].interrupt_id}", False),
        ]
    )


async def test_a_store_without_hooks_does_not_grow(store):
    flow, client = gated(store, draft, send), WorkflowClient(store)
    async with Worker(flow):
        await client.cancel((await client.wait(await start_workflow(flow))).run_id)
    assert (await rows(store, "hooks"), await rows(store, "notices")) == (0, 0)


async def test_a_hook_that_is_long_gone_collects_nothing_and_spares_no_run(store):
    flow, client = chain(store, send), WorkflowClient(store)
    async with Worker(flow, on_finish=print):
        pass
    await flow.run()
    assert (await client.prune(older_than_ms=0)).run_ids == []  # Its end is still to be told.
    sql = "UPDATE waypost_hooks SET until_ms = 0 WHERE namespace = $1"
    await store.database.write(lambda tx: tx.execute(sql, store.namespace))
    await flow.run()
    assert await rows(store, "notices") == 1
    assert len((await client.prune(older_than_ms=0)).run_ids) == 2
    assert await rows(store, "notices") == 0


@pytest.mark.usefixtures("short_pauses")
async def test_hooks_that_fail_at_random_and_workers_that_come_and_go_lose_nothing(store):
    chance, done, flow = random.Random(7), [], gated(store, draft, send)

    async def hook(notice):
        await asyncio.sleep(chance.random() / 200)
        if chance.random() < 0.4:
            raise chance.choice([RuntimeError, SystemExit, asyncio.CancelledError])
        if hasattr(notice, "interrupt") and notice.is_open:
            await notice.client.answer(notice.run_id, notice.interrupt_id)
        done.append(notice.key)

    run_ids = [await start_workflow(flow) for _ in range(15)]
    for _ in range(4):
        async with Worker(flow, on_question=hook, on_finish=hook, grace_ms=0):
            await asyncio.sleep(chance.random() / 20)
    async with Worker(flow, on_question=hook, on_finish=hook):
        await until(lambda: {f"finish:{run_id}" for run_id in run_ids} <= set(done))
    assert {run.status for run in await WorkflowClient(store).runs()} == {"completed"}


async def test_a_failing_hook_waits_longer_each_time_and_holds_up_no_other(store, monkeypatch, caplog):
    monkeypatch.setattr(clock, "skipped_ms", 0)
    monkeypatch.setattr(hooks, "_FIRST_PAUSE_MS", 60_000)
    calls, flow = [], chain(store, draft)

    def hook(notice):
        calls.append((notice.result.text, notice.attempt))
        assert notice.result.text == "draft of good"

    async with Worker(flow, on_finish=hook):
        await flow.run(prompt="bad")
        await until(lambda: "tried again in 60 s" in caplog.text)
        await flow.run(prompt="good")
        await until(lambda: len(calls) == 2)
        clock.jump(HOUR_MS)
        await until(lambda: "tried again in 120 s" in caplog.text)
    assert calls == [("draft of bad", 1), ("draft of good", 1), ("draft of bad", 2)]


async def test_a_slow_hook_keeps_its_notice_from_other_workers(store):
    calls, flow = [], chain(store, send, lease_ttl_ms=400)

    async def slow(notice):
        calls.append(notice.attempt)
        await asyncio.sleep(1)

    async with Worker(flow, on_finish=slow), Worker(flow, on_finish=slow):
        await flow.run()
    assert calls == [1]


async def test_an_upgrade_does_not_tell_of_a_question_again(store):
    builder = WorkflowBuilder("flow").add_step(draft).interrupt_before("draft")
    old, new = (each.build(checkpoint_store=store) for each in (builder, builder.add_step(send, after="draft")))
    told = []
    async with Worker([old, new], on_question=told.append):
        run = await old.run()
        await until(lambda: told)
        after = await upgrade_workflow(new, run.run_id)
    assert [each.interrupt for each in told] == run.interrupts == after.interrupts


def test_a_hook_must_be_a_function():
    with pytest.raises(ValidationError, match="on_question must be a function"):
        Worker(chain(None, send), on_question="https://chat.example.com")


async def test_a_worker_that_is_killed_inside_its_hook_is_replaced(store_url):
    code = """
import asyncio, os, signal, sys
from tests.workers.kit import chain, send
from waypost import Worker

async def main():
    flow = chain(sys.argv[1], send, lease_ttl_ms=1000)
    async with Worker(flow, on_finish=lambda notice: os.kill(os.getpid(), signal.SIGKILL)):
        await flow.run()
        await asyncio.sleep(60)

asyncio.run(main())
"""
    killed = await asyncio.create_subprocess_exec(sys.executable, "-c", code, store_url, cwd=Path(__file__).parents[2])
    assert await killed.wait() == -signal.SIGKILL
    told = []
    async with open_store(store_url) as store, Worker(chain(store, send), on_finish=told.append):
        await until(lambda: told)
    assert [(each.attempt, each.result.text) for each in told] == [(2, "sent")]
