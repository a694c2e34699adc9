"""DBOS's queue, with its polling tuned."""

import asyncio
from contextlib import nullcontext

from dbos import DBOS, SetEnqueueOptions

from benchmarks import inputs
from benchmarks.contestants.dbos import add, connect

POLL_SECONDS = 0.01

totals = asyncio.Queue()


@DBOS.workflow()
async def count_and_tell(count):
    for _ in range(inputs.STEPS_PER_RUN):
        count = await add(count, 1)
    totals.put_nowait(count)
    return count


async def partitioned(bench):
    def terms(number):
        tenant, priority = inputs.tenant_and_priority(number)
        return SetEnqueueOptions(queue_partition_key=tenant, priority=priority)

    await queued(bench, terms, partition_worker_concurrency=100)


async def queued(bench, terms=lambda number: nullcontext(), **options):
    async def enqueue(start):
        with terms(start):
            await queue.enqueue_async(count_and_tell, start)

    async def run():
        await asyncio.gather(*map(enqueue, range(bench.size)))
        results = [await totals.get() for _ in range(bench.size)]
        while await DBOS.list_workflows_async(status=["ENQUEUED", "PENDING"], limit=1):
            await asyncio.sleep(0.005)
        return sorted(results)

    async with connect(bench.store):
        queue = await DBOS.register_queue_async("bench", polling_interval_sec=POLL_SECONDS, **options)
        await bench.measure(run)
        assert not await DBOS.list_workflows_async(status="ERROR")
