import asyncio
import time

import pytest

from tests.workers.kit import WEEK_MS, chain, gated, send, suspended
from waypost import ValidationError, Worker, WorkflowClient, WorkflowRetryPolicy, WorkflowStep, start_workflow
from waypost.testing import SkippingClock


async def nap(ctx):
    await ctx.sleep("week", WEEK_MS)


def weeks(result):
    return (result.checkpoint.updated_at_ms - result.checkpoint.created_at_ms) // WEEK_MS


async def test_sleeps_and_backoffs_pass_at_once_and_show_in_the_history(store, skipping_clock):
    def flaky(ctx):
        assert ctx.attempt == 2

    retried = WorkflowStep("flaky", flaky, retry_policy=WorkflowRetryPolicy(2, WEEK_MS, WEEK_MS))
    result = await chain(store, nap, retried).run()
    assert (result.status, weeks(result)) == ("completed", 2)


async def test_sleeps_end_in_their_order_and_not_while_a_step_works(skipping_clock):
    woke = []

    async def step(ctx):
        await (ctx.sleep("nap", ctx.input * WEEK_MS) if ctx.input else asyncio.sleep(0.05))
        woke.append(ctx.input)

    result = await chain(None, WorkflowStep("each", step, for_each="weeks")).run(state={"weeks": [3, 1, 0, 2]})
    assert (woke, weeks(result)) == ([0, 1, 2, 3], 3)


async def test_a_deadline_leaves_the_test_time_to_answer_until_it_waits_for_the_end(store, skipping_clock):
    client, workflow = WorkflowClient(store), gated(store, send, timeout_ms=WEEK_MS)
    async with Worker(workflow):
        answered, ignored = [await client.wait(await start_workflow(workflow)) for _ in range(2)]
        await client.answer(answered.run_id, answered.interrupts[0].interrupt_id)
        results = [await client.wait(each.run_id, until_finished=True) for each in (answered, ignored)]
    assert [(result.status, weeks(result)) for result in results] == [("completed", 0), ("cancelled", 1)]


async def test_waiting_for_a_later_start_skips_to_it(store, skipping_clock):
    workflow = chain(store, send)
    async with Worker(workflow):
        run_id = await start_workflow(workflow, start_at_ms=skipping_clock.now_ms() + WEEK_MS + 60_000)
        assert weeks(await WorkflowClient(store).wait(run_id)) == 1


async def test_without_auto_only_advance_moves_it(store):
    client, workflow = WorkflowClient(store), chain(store, nap)
    with SkippingClock(auto=False) as clock:
        async with Worker(workflow):
            asleep = await suspended(client, await start_workflow(workflow))
            assert asleep.due_at_ms - clock.now_ms() > WEEK_MS / 2
            clock.advance(WEEK_MS)
            assert (await client.wait(asleep.run_id)).status == "completed"


async def test_a_jump_expires_no_lease_and_no_step_timeout(store, skipping_clock):
    async def jump(ctx):
        skipping_clock.advance(WEEK_MS)
        await asyncio.sleep(0.02)
        return await store.leases.acquire(ctx.run_id, owner_id="rival", ttl_ms=1000) is None

    assert (await chain(store, WorkflowStep("jump", jump, timeout_ms=60_000)).run()).text == "true"


async def test_the_time_is_real_again_afterwards():
    with SkippingClock() as clock:
        clock.advance(WEEK_MS)
    assert abs(clock.now_ms() - time.time() * 1000) < WEEK_MS / 2
    assert (await chain(None, nap).run()).status == "suspended"
    with pytest.raises(ValidationError, match="not in use"):
        clock.advance(1)


@pytest.mark.parametrize("duration_ms", [-1, 1.5, "1h"])
def test_it_moves_only_forwards_by_whole_milliseconds(skipping_clock, duration_ms):
    with pytest.raises(ValidationError, match="duration_ms"):
        skipping_clock.advance(duration_ms)
