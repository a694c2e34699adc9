from typing import assert_type

from waypost import ChildRun, Context, WorkflowClient, WorkflowEvent, iter_sync, run_sync, workflow


@workflow
async def measure(ctx: Context, text: str) -> int:
    return len(text)


@workflow
async def parent(ctx: Context) -> None:
    child = await ctx.start(measure.with_args("a"), detached=True, priority=2)
    assert_type(child, ChildRun[int])
    assert_type(await child.result(), int)
    assert_type(child.run_id, str)
    await ctx.start(measure.with_args(1))  # wrong
    await ctx.start(measure, priority="high")  # wrong
    await ctx.start(measure, if_busy="wait")  # wrong
    await ctx.start(measure, deps=1)  # wrong
    await ctx.start(len)  # wrong


def view(client: WorkflowClient) -> None:
    assert_type(run_sync(measure("a")), int)
    assert_type(next(iter_sync(client.follow("run"))), WorkflowEvent)
    run_sync(client.inbox)  # wrong
