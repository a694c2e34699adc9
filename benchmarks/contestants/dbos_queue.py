"""DBOS's queue, with its polling tuned."""

import asyncio

from dbos import DBOS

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


async def queued(bench):
    async def run():
        await asyncio.gather(*(queue.enqueue_async(count_and_tell, start) for start in range(bench.size)))
        results = [await totals.get() for _ in range(bench.size)]
        while await DBOS.list_workflows_async(status=["ENQUEUED", "PENDING"], limit=1):
            await asyncio.sleep(0.005)
        return sorted(results)

    async with connect(bench.store):
        queue = await DBOS.register_queue_async("bench", polling_interval_sec=POLL_SECONDS)
        await bench.measure(run)
        assert not await DBOS.list_workflows_async(status="ERROR")
