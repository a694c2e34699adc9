"""Waypost's child runs."""

import asyncio

from benchmarks.contestants.waypost import connect
from waypost import Context, Worker, WorkflowClient, start_workflow, task, workflow


@task
async def add(a: int, b: int) -> int:
    return a + b


@workflow
async def child(ctx: Context, number: int) -> int:
    return await add(number, 1)


@workflow
async def parent(ctx: Context, count: int) -> list[int]:
    started = [await ctx.start(child.with_args(number)) for number in range(count)]
    return list(await asyncio.gather(*(each.result() for each in started)))


async def children(bench, concurrency):
    async def run():
        run_id = await start_workflow(parent.with_store(store).with_args(bench.size))
        return (await WorkflowClient(store).wait(run_id, until_finished=True)).value

    async with (
        connect(bench.store) as store,
        Worker([parent.with_store(store), child.with_store(store)], concurrency=concurrency),
    ):
        await bench.measure(run)
