import asyncio

import pytest

from tests.workers.kit import HOUR_MS, WEEK_MS, chain, draft, gated, send, suspended, types, until
from waypost import (
    ParallelAgent,
    ValidationError,
    Worker,
    WorkflowConflictError,
    WorkflowInterruptError,
    WorkflowRetryPolicy,
    WorkflowStep,
    WorkflowTimeoutError,
    resume_workflow,
    start_workflow,
)


def sleeper(store, duration_ms):
    async def nap(ctx):
        await ctx.sleep("nap", duration_ms)
        return "awake"

    return chain(store, nap)


async def test_a_caller_sits_out_a_short_sleep(store):
    assert (await sleeper(store, 20).run()).text == "awake"


async def test_a_long_sleep_suspends_says_when_it_is_due_and_ends_no_sooner(store, client, clock):
    workflow, before = sleeper(store, WEEK_MS), clock.now_ms()
    result = await workflow.run()
    assert result.status == "suspended"
    assert before + WEEK_MS <= result.due_at_ms <= clock.now_ms() + WEEK_MS
    assert (await client.summary(result.run_id)).due_at_ms == result.due_at_ms
    clock.advance(WEEK_MS - HOUR_MS)
    assert (await resume_workflow(workflow, result.run_id)).due_at_ms == result.due_at_ms
    clock.advance(HOUR_MS)
    assert (await resume_workflow(workflow, result.run_id)).text == "awake"


async def test_a_worker_wakes_a_plain_function_from_each_of_its_sleeps(store, client, clock):
    mails = []

    def remind(ctx):
        for number in range(2):
            ctx.sleep("day", 24 * HOUR_MS)
            ctx.once("mail", mails.append, number)

    workflow = chain(store, remind)
    async with Worker(workflow):
        run_id = await start_workflow(workflow)
        for count in (1, 2):
            await suspended(client, run_id)
            assert len(mails) == count - 1
            clock.advance(24 * HOUR_MS)
            await until(lambda: len(mails) == count)  # noqa: B023
        assert (await client.wait(run_id)).status == "completed"
    assert mails == [0, 1]


async def test_a_long_backoff_is_spent_in_the_store(store, client, clock):
    def flaky(ctx):
        if ctx.attempt == 1:
            raise ConnectionError

    policy = WorkflowRetryPolicy(2, backoff_ms=HOUR_MS, max_backoff_ms=HOUR_MS)
    workflow = chain(store, WorkflowStep("flaky", executor=flaky, retry_policy=policy))
    async with Worker(workflow):
        run_id = await start_workflow(workflow)
        await suspended(client, run_id)
        assert await store.leases.get(run_id) is None
        clock.advance(HOUR_MS)
        assert (await client.wait(run_id)).step_results[0].attempts == 2


async def test_a_run_starts_at_its_time_and_one_in_the_past_at_once(store, client, clock):
    workflow, start_at_ms = chain(store, send), clock.now_ms() + HOUR_MS
    async with Worker(workflow):
        later = await start_workflow(workflow, start_at_ms=start_at_ms, idempotency_key="later")
        await client.wait(await start_workflow(workflow, start_at_ms=0))
        early = await workflow.run(idempotency_key="later")
        assert (early.status, early.due_at_ms, early.step_results) == ("suspended", start_at_ms, [])
        clock.advance(HOUR_MS)
        assert (await client.wait(later)).text == "sent"


@pytest.mark.parametrize("start_at_ms", [-1, 1.5, "soon", 2**80])
async def test_a_start_time_must_be_a_time(memory, start_at_ms):
    with pytest.raises(ValidationError, match="start_at_ms"):
        await start_workflow(chain(memory, send), start_at_ms=start_at_ms)


async def receive(ctx):
    return [await ctx.wait_for_signal("item") for _ in range(3)]


async def test_signals_are_kept_in_order_and_each_is_consumed_once(store, client):
    workflow = chain(store, receive, WorkflowStep("again", executor=receive, output_key="again"))
    run_id = await start_workflow(workflow)
    await client.signal(run_id, "other", "unwanted")
    for early in (None, 1):
        await client.signal(run_id, "item", early)
    async with Worker(workflow):
        await suspended(client, run_id)
        for late in range(2, 6):
            await client.signal(run_id, "item", late)
        assert (await client.wait(run_id)).state == {"receive": [None, 1, 2], "again": [3, 4, 5]}


async def test_senders_that_race_with_one_key_deliver_one_signal(store, client):
    workflow = chain(store, receive)
    async with Worker(workflow):
        run_id = await start_workflow(workflow)
        sends = (client.signal(run_id, "item", key, idempotency_key=key) for key in "abc" * 4)
        assert sum(await asyncio.gather(*sends)) == 3
        assert sorted((await client.wait(run_id)).state["receive"]) == list("abc")
    assert await client.signal(run_id, "item", "a", idempotency_key="a") is False
    with pytest.raises(WorkflowConflictError, match="no more signals"):
        await client.signal(run_id, "item")


async def test_one_signal_wakes_one_of_two_waiting_steps(store, client):
    async def listen(ctx):
        return await ctx.wait_for_signal("go")

    steps = [WorkflowStep(name, executor=listen, output_key=name) for name in "ab"]
    workflow = ParallelAgent(name="both", steps=steps, checkpoint_store=store)
    run_id = (await workflow.run()).run_id
    await client.signal(run_id, "go", 1)
    assert list((await resume_workflow(workflow, run_id)).state.values()) == [1]
    await client.signal(run_id, "go", 2)
    assert sorted((await resume_workflow(workflow, run_id)).state.values()) == [1, 2]


async def test_a_signal_reaches_a_run_whose_other_branch_is_busy(store, client):
    heard = asyncio.Event()

    async def listen(ctx):
        await ctx.wait_for_signal("go")
        heard.set()

    async def busy(ctx):
        await heard.wait()

    async def is_listening():
        return "workflow-step-suspended" in types(await client.get(run_id))

    workflow = ParallelAgent(name="both", steps=[listen, busy], checkpoint_store=store)
    async with Worker(workflow):
        run_id = await start_workflow(workflow)
        await until(is_listening)
        await client.signal(run_id, "go")
        assert (await client.wait(run_id)).status == "completed"


@pytest.mark.parametrize(("sent_after_ms", "outcome"), [(0, "paid"), (2 * HOUR_MS, "too late")])
async def test_a_signal_counts_by_when_it_was_sent_not_by_when_a_worker_came(
    store, client, clock, sent_after_ms, outcome
):
    async def payment(ctx):
        try:
            return await ctx.wait_for_signal("paid", timeout_ms=HOUR_MS)
        except WorkflowTimeoutError:
            return "too late"

    workflow = chain(store, payment)
    run_id = (await workflow.run()).run_id
    clock.advance(sent_after_ms)
    await client.signal(run_id, "paid", "paid")
    clock.advance(WEEK_MS)
    async with Worker(workflow):
        assert (await client.wait(run_id)).text == outcome


async def test_an_expired_gate_is_refused_and_takes_no_late_answer(store, client, clock):
    workflow = gated(store, draft, send, timeout_ms=HOUR_MS)
    result = await workflow.run()
    clock.advance(HOUR_MS)
    with pytest.raises(WorkflowInterruptError, match="expired"):
        await client.answer(result.run_id, result.interrupts[0].interrupt_id)
    async with Worker(workflow):
        ended = await client.wait(result.run_id, until_finished=True)
    assert (ended.status, "send" in ended.state, await client.inbox()) == ("cancelled", False, [])


async def test_a_step_can_escalate_when_its_question_expires(store, client, clock):
    async def ask(ctx):
        try:
            return await ctx.interrupt("manager", timeout_ms=HOUR_MS)
        except WorkflowTimeoutError:
            return await ctx.interrupt("director")

    async def asked():
        return [item.interrupt.metadata["name"] for item in await client.inbox()] == ["director"]

    workflow = chain(store, ask)
    async with Worker(workflow):
        run_id = await start_workflow(workflow)
        await client.wait(run_id)
        clock.advance(HOUR_MS)
        await until(asked)
        await client.answer(run_id, (await client.inbox())[0].interrupt.interrupt_id, "yes")
        assert (await client.wait(run_id)).text == "yes"
