"""How the ends of runs pass up and down a family, with no worker."""

import pytest

from waypost import (
    WorkflowBuilder,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowStep,
    cancel_workflow,
    fork_workflow,
    resume_workflow,
    stream_events,
    task,
    workflow,
)
from waypost.testing import SkippingClock

DAY_MS = 86_400_000


@pytest.mark.parametrize("end", ["timeout", "timeout and key", "client", "cancel_workflow"])
async def test_whoever_has_the_parents_code_undoes_its_descendants(store, end):
    refunds = []

    @task
    async def charge(who: str) -> None: ...

    @charge.undo
    async def refund(_: None, who: str) -> None:
        refunds.append(who)

    @workflow
    async def level(ctx, depth: int) -> None:
        if depth != 1:  # With nothing to undo, that one ends at once.
            await charge(f"level {depth}")
        await (ctx.interrupt("go") if depth == 3 else (await ctx.start(level.with_args(depth + 1))).result())

    flow = level.with_store(store).with_args(0)
    with SkippingClock(auto=False) as clock:
        run_id = (await flow.run(idempotency_key="key", timeout_ms=DAY_MS)).run_id
        if end == "client":
            await WorkflowClient(store).cancel(run_id)
        elif end != "cancel_workflow":
            clock.advance(2 * DAY_MS)
        if end == "timeout and key":
            await flow.run(idempotency_key="key")
        else:
            call = (cancel_workflow if end == "cancel_workflow" else resume_workflow)(flow, run_id)
            assert {event.run_id async for event in stream_events(call)} == {run_id}
    assert sorted(refunds) == ["level 0", "level 2", "level 3"]
    assert [each.status for each in await WorkflowClient(store).runs()] == ["cancelled"] * 4


async def test_a_grandchild_cannot_wait_for_its_grandparents_thread(store):
    @workflow
    async def level(ctx, depth: int) -> None:
        if depth < 2:
            await (await ctx.start(level.with_args(depth + 1), thread_id="chat" if depth else None)).result()

    result = await level.with_store(store).with_args(0).run(thread_id="chat")
    assert f"cannot use the thread 'chat' of run {result.run_id}" in str(result.error)


async def test_a_parent_learns_who_refused_its_child_and_why(memory):
    @workflow
    async def child(ctx) -> None:
        await ctx.interrupt("go")

    @workflow(checkpoint_store=memory)
    async def parent(ctx) -> None:
        await (await ctx.start(child)).result()

    waiting, client = await parent.run(), WorkflowClient(memory)
    [asked] = await client.inbox()
    await client.answer(asked.run_id, asked.interrupt.interrupt_id, approved=False, reason="too dear", by="Ada")
    assert "refused by Ada: too dear" in str((await resume_workflow(parent, waiting.run_id)).error)


async def test_a_fork_does_not_go_on_without_the_child_of_a_handled_failure(memory):
    @workflow
    async def child(ctx) -> None:
        await ctx.interrupt("go")

    async def begin(ctx):
        await ctx.start(child)
        raise ConnectionError

    builder = WorkflowBuilder("flow").add_step(begin).add_step(WorkflowStep("mend", lambda ctx: 1 / 0))
    flow = builder.add_edge("begin", "mend", on_error=True).build(checkpoint_store=memory)
    with pytest.raises(WorkflowConflictError, match="would not go on"):
        await fork_workflow(flow, (await flow.run()).run_id)
