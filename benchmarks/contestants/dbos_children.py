"""DBOS's child workflows on a queue, with its polling tuned."""

from dbos import DBOS

from benchmarks.contestants.dbos import add, connect
from benchmarks.contestants.dbos_queue import POLL_SECONDS

queues = []


@DBOS.workflow()
async def child(number):
    return await add(number, 1)


@DBOS.workflow()
async def parent(count):
    started = [await queues[0].enqueue_async(child, number) for number in range(count)]
    # In turn: a thousand handles that poll at once would slow the queue down.
    return [await each.get_result(polling_interval_sec=POLL_SECONDS) for each in started]


async def children(bench, concurrency):
    async def run():
        handle = await DBOS.start_workflow_async(parent, bench.size)
        return await handle.get_result(polling_interval_sec=POLL_SECONDS)

    async with connect(bench.store):
        options = {"worker_concurrency": concurrency, "polling_interval_sec": POLL_SECONDS}
        queues.append(await DBOS.register_queue_async("children", **options))
        await bench.measure(run)
