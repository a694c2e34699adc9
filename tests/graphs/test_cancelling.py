import asyncio
import contextlib

import pytest

from tests.graphs.kit import Hold, abandon, answer, graph, history, launch, reaches, statuses, until
from waypost import (
    WorkflowClient,
    WorkflowConflictError,
    WorkflowInterruptError,
    WorkflowRunNotFoundError,
    cancel_workflow,
    resume_workflow,
)


async def test_cancelling_stops_running_steps_and_drops_late_results(step, store):
    hold = Hold()

    async def stubborn(ctx):
        with contextlib.suppress(asyncio.CancelledError):
            await hold(ctx)
        return "late"

    flow = graph([step("a"), step("b", hold), step("c", stubborn), step("d")], "a>b", "c>d", checkpoint_store=store)
    task, run_id = await launch(flow)
    await until(lambda: hold.entered == 2)
    cancelled = await cancel_workflow(flow, run_id, reason="not needed")
    assert cancelled.checkpoint == (await task).checkpoint == await store.load_latest(run_id)
    assert (cancelled.status, cancelled.state, hold.cancelled) == ("cancelled", {"a": "a"}, 2)
    assert statuses(cancelled) == {"a": "completed", "b": "cancelled", "c": "cancelled"}
    transition = cancelled.checkpoint.transition
    assert (transition.type, transition.detail["reason"]) == ("workflow-cancelled", "not needed")
    assert cancelled.state_snapshot.cancellation_reason == "not needed"


async def test_cancelling_is_final(step, store):
    flow = graph([step("a")], interrupt_before=["a"], checkpoint_store=store)
    waiting = await flow.run(idempotency_key="key")
    cancelled = await cancel_workflow(flow, waiting.run_id)
    with pytest.raises(WorkflowInterruptError, match="cancelled"):
        await answer(flow, waiting)
    for call in cancel_workflow, resume_workflow:
        assert (await call(flow, waiting.run_id)).checkpoint == cancelled.checkpoint
    assert ((await flow.run(idempotency_key="key")).status, cancelled.interrupts, step.ran) == ("cancelled", [], [])


async def test_a_finished_run_stays_as_it_is_and_an_unknown_one_is_named(step):
    flow = graph([step("a")])
    done = await flow.run()
    assert (await cancel_workflow(flow, done.run_id)).checkpoint == done.checkpoint
    with pytest.raises(WorkflowRunNotFoundError, match="wf_unknown"):
        await cancel_workflow(flow, "wf_unknown")


async def test_a_step_may_cancel_its_own_run(step):
    async def give_up(ctx):
        await cancel_workflow(flow, ctx.run_id)

    flow = graph([step("a", give_up), step("b")], "a>b")
    assert ((await flow.run()).status, step.ran) == ("cancelled", ["a"])


@pytest.mark.parametrize("turns", [0, 2, 5, 20])
async def test_a_cancel_that_races_completion_leaves_one_final_status(step, store, turns):
    hold = Hold()
    flow = graph([step("a", hold)], checkpoint_store=store)
    task, run_id = await launch(flow)
    await until(lambda: hold.entered)
    cancelling = asyncio.create_task(cancel_workflow(flow, run_id))
    for _ in range(turns):
        await asyncio.sleep(0)
    hold.release()
    owners, callers = await asyncio.gather(task, cancelling)
    finals = [each.status for each in await history(flow, owners) if each.status != "running"]
    assert finals == [owners.status] == [callers.status]


async def test_cancelling_the_driving_task_leaves_the_run_ready_to_continue(step, store):
    hold = Hold()
    flow = graph([step("slow", hold), step("quick")], checkpoint_store=store)
    task, run_id = await launch(flow)
    await reaches(flow, run_id, "quick")
    await abandon(task)
    assert (hold.cancelled, (await store.load_latest(run_id)).status) == (1, "running")
    hold.release()
    assert ((await resume_workflow(flow, run_id)).status, step.ran) == ("completed", ["slow", "quick", "slow"])
    assert len({(ctx.attempt, ctx.idempotency_key) for ctx in step.calls("slow")}) == 1


async def test_the_driving_task_may_be_cancelled_at_any_moment(step, store):
    flow = graph(step.each("abc"), "a>b>c", checkpoint_store=store)
    for turns in range(30):
        task = asyncio.create_task(flow.run(idempotency_key=str(turns)))
        for _ in range(turns):
            await asyncio.sleep(0 if turns < 20 else 0.0001)
        task.cancel()
        await asyncio.wait([task])
        assert (await flow.run(idempotency_key=str(turns))).state == {"a": "a", "b": "b", "c": "c"}


async def cancel_soon(call, turns):
    task = asyncio.create_task(call)
    for _ in range(turns):
        await asyncio.sleep(0 if turns < 10 else 0.0001)
    task.cancel()
    await asyncio.wait([task])


async def test_a_call_that_is_cancelled_at_any_moment_leaves_no_lease_behind(step, store):
    flow = graph(step.each("ab"), "a>b", interrupt_before=["b"], checkpoint_store=store, lease_ttl_ms=600_000)
    for turns in range(20):
        await cancel_soon(flow.run(), turns)
        await cancel_soon(answer(flow, await flow.run()), turns)

    async def all_free():
        return not any([await store.leases.get(run.run_id) for run in await WorkflowClient(store).runs()])

    assert await until(all_free)


async def test_a_first_commit_that_lands_after_its_caller_was_cancelled_leaves_no_lease_behind(
    step, store, monkeypatch
):
    commit, held = store.journal.commit, []

    async def slow_at_first(sent):
        if not held:
            held.append(sent)
            await asyncio.Future()
        await commit(sent)

    monkeypatch.setattr(store.journal, "commit", slow_at_first)
    task = asyncio.create_task(graph([step("a")], checkpoint_store=store).run())
    await until(lambda: held)
    await abandon(task)
    with contextlib.suppress(WorkflowConflictError):
        await commit(held[0])
    assert await store.leases.get(held[0].run_id) is None
