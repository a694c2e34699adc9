"""Priorities, tenants, busy threads and timeouts."""

import asyncio
import collections
import datetime
import random

import pytest

from tests.workers.kit import HOUR_MS, chain, gated, send, until
from waypost import (
    AgentRunResult,
    ValidationError,
    Worker,
    WorkflowConflictError,
    WorkflowStep,
    WorkflowUsage,
    fork_workflow,
    retry_workflow,
    start_workflow,
)
from waypost.clock import now_ms
from waypost.stores import queue


def noting(store, name="flow"):
    async def note(ctx):
        ctx.deps.append(ctx.input)

    return chain(store, note, name=name)


async def served_in_order(flows, count):
    order = []
    async with Worker(flows, deps=order, concurrency=1):
        await until(lambda: len(order) == count)
    return order


async def test_higher_priority_goes_first_across_workflows_and_after_a_timer(store, clock):
    one, other = noting(store), noting(store, "other")
    await start_workflow(one, prompt="low", priority=-1)
    await start_workflow(one, prompt="usual")
    await start_workflow(other, prompt="high", priority=5)
    await start_workflow(one, prompt="timed", priority=9, start_at_ms=now_ms() + HOUR_MS)
    await start_workflow(one, prompt="not due", priority=99, start_at_ms=now_ms() + 3 * HOUR_MS)
    clock.advance(2 * HOUR_MS)
    assert await served_in_order([one, other], 4) == ["timed", "high", "usual", "low"]


async def test_tenants_take_turns_and_each_keeps_its_order(store, clock):
    one, other = noting(store), noting(store, "other")
    for flow, tenant, count in (one, "a", 4), (other, "a", 1), (other, "b", 2), (one, None, 1):
        for number in range(count):
            clock.advance(1)
            await start_workflow(flow, prompt=f"{tenant} {flow.name} {number}", tenant=tenant)
    assert await served_in_order([one, other], 8) == [
        *("None flow 0", "a flow 0", "b other 0", "a flow 1", "b other 1", "a flow 2", "a flow 3", "a other 0")
    ]


@pytest.mark.parametrize("seed", range(3))
async def test_claims_of_any_size_keep_priorities_and_equal_shares(store, client, seed):
    chance, flows = random.Random(seed), [noting(store), noting(store, "other")]
    tenants = ["a", "B", "é", "it's", '"', "10", "9"]
    starts = [(tenant, priority) for tenant in tenants for priority in (0, 1) for _ in range(5)]
    ids = await asyncio.gather(*(start_workflow(chance.choice(flows), tenant=t, priority=p) for t, p in starts))
    terms, ttls = dict(zip(ids, starts, strict=True)), {flow.definition_digest: HOUR_MS for flow in flows}
    served = []
    while len(served) < len(ids):
        size = chance.choice([1, 2, 5, 9, 16])
        claims = await store.database.write(lambda tx, size=size: queue.claim(tx, store.namespace, ttls, "test", size))
        assert 0 < len(claims) <= size
        served += [terms.pop(claim.lease.run_id) for claim in claims]
        shares = collections.Counter(tenant for tenant, _ in served)
        assert max(shares.values()) - min(shares[tenant] for tenant in tenants) <= 1
    assert [priority for _, priority in served] == [1] * 35 + [0] * 35


async def test_a_busy_thread_rejects_or_is_superseded_once(store, client):
    flow = gated(store, send)
    waiting = await flow.run(thread_id="chat")
    queued = await start_workflow(flow, thread_id="chat")
    with pytest.raises(WorkflowConflictError, match=waiting.run_id):
        await start_workflow(flow, thread_id="chat", if_busy="reject")
    options = {"thread_id": "chat", "if_busy": "supersede", "idempotency_key": "edit"}
    latest = await start_workflow(flow, **options)
    for run_id in waiting.run_id, queued:
        result = await client.get(run_id)
        assert result.status == "cancelled" and latest in str(result.error)
    later = await start_workflow(flow, thread_id="chat")
    assert await start_workflow(flow, **options) == latest
    async with Worker(flow):
        assert (await client.wait(latest)).interrupts
    assert (await client.summary(later)).queued and not (await client.summary(latest)).queued
    assert await start_workflow(flow, thread_id="free", if_busy="reject")


async def test_a_timeout_cancels_a_run_that_works_waits_or_is_still_queued(store, client, clock):
    began = []

    async def hang(ctx):
        began.append(ctx.run_id)
        await asyncio.Event().wait()

    hanging, asking = chain(store, hang), gated(store, send)
    assert "timed out after 50 ms" in str((await hanging.run(timeout_ms=50)).error)
    began.clear()
    asked = await asking.run(timeout_ms=HOUR_MS)
    queued = await start_workflow(hanging, timeout_ms=HOUR_MS)
    later = await start_workflow(asking, timeout_ms=HOUR_MS, start_at_ms=now_ms() + HOUR_MS - 60_000)
    clock.advance(HOUR_MS)
    async with Worker([hanging, asking]):
        for run_id in asked.run_id, queued:
            assert (await client.wait(run_id, until_finished=True)).status == "cancelled"
        assert (await client.wait(later)).interrupts
    assert began == [] and [item.run_id for item in await client.inbox()] == [later]


async def test_forks_and_retries_keep_the_terms_with_a_new_deadline(store, client, clock):
    def fail(ctx):
        raise OSError

    flow = chain(store, fail)
    failed = await flow.run(priority=3, tenant="acme", timeout_ms=HOUR_MS)
    clock.advance(2 * HOUR_MS)
    for result in await retry_workflow(flow, failed.run_id), await fork_workflow(flow, failed.run_id):
        summary = await client.summary(result.run_id)
        assert (summary.status, summary.priority, summary.tenant) == ("failed", 3, "acme")


@pytest.mark.parametrize(
    "bad",
    [
        {"priority": "high"},
        {"priority": 2**63},
        {"tenant": ""},
        {"timeout_ms": 0},
        {"if_busy": "drop"},
        {"if_busy": "reject"},
    ],
)
async def test_bad_terms_are_refused_by_name(memory, bad):
    with pytest.raises(ValidationError, match=next(iter(bad))):
        await start_workflow(noting(memory), **bad)


async def test_runs_are_listed_by_tenant_and_metadata(store, client):
    flow = noting(store)
    first = await start_workflow(flow, tenant="acme", metadata={"order": 7, "tags": ["a"], "shop": "née"})
    second = await start_workflow(flow, metadata={"order": "8", "shop": "née"}, thread_id="chat")

    async def listed(**filters):
        return [run.run_id for run in await client.runs(**filters)]

    assert await listed(tenant="acme") == await listed(metadata={"order": "7", "shop": "née"}) == [first]
    assert await listed(metadata={"shop": "née"}) == [second, first]
    assert await listed(metadata={"order": 8}, tenant="acme") == await listed(metadata={"shop": 7}) == []
    with pytest.raises(ValidationError, match="text, a number"):
        await listed(metadata={"tags": ["a"]})


class Spender:
    name = "spender"

    def respond(self, ctx):
        return AgentRunResult(text="ok", usage=WorkflowUsage(1, 100, 10, ctx.state["cost"]))


async def test_spending_is_summed_by_workflow_tenant_and_the_day_of_each_request(store, client, clock):
    flow = chain(store, Spender())
    await flow.run(tenant="acme", state={"cost": 0.25})
    await flow.run(tenant="acme", state={"cost": 0.5}, thread_id="chat")
    unpriced = await flow.run(state={"cost": None})
    clock.advance(24 * HOUR_MS)
    await flow.run(tenant="acme", state={"cost": 1.0})
    nobody, today, tomorrow = await client.spending()
    assert (nobody.tenant, nobody.usage, nobody.known_cost_usd) == (None, WorkflowUsage(1, 100, 10, None), 0)
    assert (today.workflow, today.tenant, today.usage) == ("flow", "acme", WorkflowUsage(2, 200, 20, 0.75))
    assert tomorrow.day - today.day == datetime.timedelta(1)
    [total] = await client.spending(by=())
    assert (total.usage.requests, total.usage.cost_usd, total.known_cost_usd) == (4, None, 1.75)
    [recent] = await client.spending(by="tenant", tenant="acme", since_ms=now_ms() - HOUR_MS)
    assert recent.usage.cost_usd == 1.0
    await client.delete(unpriced.run_id)
    assert [each.tenant for each in await client.spending(by="tenant")] == ["acme"]


async def test_a_timeout_and_a_newer_turn_undo_what_the_run_has_done(store, client, clock):
    undone = []
    book = WorkflowStep("book", send, undo=lambda ctx, output: undone.append(ctx.run_id))
    flow = chain(store, book, send, interrupt_before=["send"])
    timed, superseded = await flow.run(timeout_ms=HOUR_MS), await flow.run(thread_id="chat")
    latest = await start_workflow(flow, thread_id="chat", if_busy="supersede")
    clock.advance(HOUR_MS)
    async with Worker(flow):
        for run in timed, superseded:
            assert (await client.wait(run.run_id, until_finished=True)).status == "cancelled"
        assert (await client.wait(latest)).interrupts
    assert sorted(undone) == sorted([timed.run_id, superseded.run_id])
