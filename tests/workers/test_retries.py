import asyncio

import pytest

from tests.workers.kit import approve, chain, gated, send
from waypost import (
    Worker,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowDefinitionMismatchError,
    WorkflowRetryPolicy,
    WorkflowStep,
    fork_workflow,
    resume_workflow,
    retry_workflow,
    upgrade_workflow,
)


class Shop:
    """Its bank takes the money, and then its mail fails until it is mended."""

    def __init__(self):
        self.mended = False
        self.calls, self.keys = [], set()

    def quote(self, ctx):
        self.calls.append("quote")

    def pay(self, ctx):
        self.keys.add(ctx.idempotency_key)
        ctx.once("charge", lambda: self.calls.append("charge"))
        if not self.mended:
            raise ConnectionError("the mail is down")
        return "paid"

    def refund(self, ctx):
        raise ConnectionError("so is the bank")


@pytest.fixture
def shop():
    return Shop()


async def test_a_queued_retry_keeps_work_keys_effects_and_approvals_and_leaves_its_source(store, client, shop):
    workflow = gated(store, shop.quote, shop.pay)
    run_id = (await workflow.run()).run_id
    await approve(client, run_id)
    failed = await resume_workflow(workflow, run_id)
    shop.mended = True
    queued = await retry_workflow(workflow, run_id, queue=True)
    assert (queued.status, queued.forked_from_run_id) == ("running", run_id)
    async with Worker(workflow):
        assert (await client.wait(queued.run_id)).text == "paid"
    assert (shop.calls, len(shop.keys)) == (["quote", "charge"], 1)
    assert await store.load_latest(run_id) == failed.checkpoint


async def test_retries_that_race_make_one_run(store, client, shop):
    workflow = chain(store, shop.pay)
    run_id = (await workflow.run()).run_id
    retries = await asyncio.gather(*(retry_workflow(workflow, run_id, queue=True) for _ in range(8)))
    assert len({each.run_id for each in retries}) == 1
    assert len(await client.runs()) == 2


async def test_a_retry_that_fails_is_retried_in_turn_with_all_its_attempts(memory, shop):
    workflow = chain(memory, WorkflowStep("pay", shop.pay, retry_policy=WorkflowRetryPolicy(2, backoff_ms=0)))
    first = await workflow.run()
    second = await retry_workflow(workflow, first.run_id)
    assert (second.status, second.step_results[0].attempts) == ("failed", 2)
    shop.mended = True
    assert (await retry_workflow(workflow, first.run_id)).run_id == second.run_id
    assert (await retry_workflow(workflow, second.run_id)).text == "paid"
    assert (shop.calls, len(shop.keys)) == (["charge"], 1)


async def test_a_retry_asks_a_condition_that_raised_again(memory, shop):
    builder = WorkflowBuilder("flow").add_step(shop.quote).add_step(shop.pay)
    workflow = builder.add_edge("quote", "pay", condition=lambda ctx: 1 / shop.mended > 0).build(
        checkpoint_store=memory
    )
    failed = await workflow.run()
    shop.mended = True
    assert (failed.status, (await retry_workflow(workflow, failed.run_id)).text) == ("failed", "paid")
    assert shop.calls == ["quote", "charge"]


async def test_a_run_whose_error_handler_has_run_is_not_retried(memory, shop):
    builder = WorkflowBuilder("flow").add_step(shop.pay).add_step(shop.refund)
    workflow = builder.add_edge("pay", "refund", on_error=True).build(checkpoint_store=memory)
    with pytest.raises(WorkflowConflictError, match="error handler 'refund' has run"):
        await retry_workflow(workflow, (await workflow.run()).run_id)


async def test_only_a_failed_run_is_retried(store, client, shop):
    workflow = gated(store, shop.pay)
    run_id = (await workflow.run()).run_id
    with pytest.raises(WorkflowConflictError, match="is suspended"):
        await retry_workflow(workflow, run_id)
    await client.cancel(run_id)
    with pytest.raises(WorkflowConflictError, match="is cancelled"):
        await retry_workflow(workflow, run_id)


async def test_a_retry_on_a_thread_is_its_next_turn_unless_the_thread_has_moved_on(store, shop):
    workflow = chain(store, shop.pay)
    earlier, later = [await workflow.run(thread_id="chat", state={name: 1}) for name in ("earlier", "later")]
    shop.mended = True
    await retry_workflow(workflow, later.run_id)
    assert (await workflow.run(thread_id="chat")).state == {"later": 1, "pay": "paid"}
    with pytest.raises(WorkflowConflictError, match="has moved on"):
        await retry_workflow(workflow, earlier.run_id)


async def test_a_failed_run_reaches_a_new_definition_through_a_queued_retry_and_pays_once(store, shop):
    old, new = chain(store, shop.pay), chain(store, shop.quote, WorkflowStep("settle", shop.pay))
    run_id = (await old.run()).run_id
    shop.mended = True
    with pytest.raises(WorkflowDefinitionMismatchError, match="step 'settle' was added"):
        await retry_workflow(new, run_id)
    retry = await retry_workflow(old, run_id, queue=True)
    await upgrade_workflow(new, retry.run_id, renamed={"pay": "settle"})
    assert (await resume_workflow(new, retry.run_id)).text == "paid"
    assert (shop.calls, len(shop.keys)) == (["charge", "quote"], 1)


@pytest.mark.parametrize("nested", [False, True])
async def test_a_step_put_before_a_retried_one_is_seen_by_it_and_voids_its_approval_but_not_its_key(
    memory, shop, nested
):
    def pay(ctx):
        return shop.pay(ctx) and ctx.state["address"]

    def flow(*before):
        if nested:
            return chain(memory, *before, WorkflowStep("inner", gated(None, pay)))
        return chain(memory, *before, pay, interrupt_before=["pay"])

    client, old, new = (
        WorkflowClient(memory),
        flow(),
        flow(WorkflowStep("look", lambda ctx: "here", output_key="address")),
    )
    await approve(client, run_id := (await old.run()).run_id)
    await resume_workflow(old, run_id)
    shop.mended = True
    run_id = (await retry_workflow(old, run_id, queue=True)).run_id
    await upgrade_workflow(new, run_id)
    assert (await resume_workflow(new, run_id)).status == "suspended"
    await approve(client, run_id)
    assert (await resume_workflow(new, run_id)).text == "here"
    assert (shop.calls, len(shop.keys)) == (["charge"], 1)


@pytest.mark.parametrize("again", [retry_workflow, fork_workflow])
async def test_an_upgraded_retry_or_fork_keeps_the_finished_work_inside_a_failed_step(memory, shop, again):
    each = WorkflowStep("each", chain(None, shop.quote, shop.pay, name="inner"), for_each="list")
    old, new = chain(memory, each), chain(memory, each, send)
    failed = await old.run(state={"list": [1]})
    shop.mended = True
    run_id = (await again(old, failed.run_id, queue=True)).run_id
    await upgrade_workflow(new, run_id)
    assert (await resume_workflow(new, run_id)).text == "sent"
    assert (shop.calls.count("quote"), len(shop.keys)) == (1, 1 if again is retry_workflow else 2)
