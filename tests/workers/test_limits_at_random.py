"""Limited tasks inside limited tasks, where timing decides who waits for whom."""

import asyncio
import os
import random

import pytest

from tests.workers.test_limits import Gauge, left_over
from waypost import Limit, Worker, WorkflowClient, start_workflow, task, workflow


@pytest.mark.parametrize("seed", range(int(os.environ.get("WAYPOST_SEEDS", 6))))
async def test_random_trees_of_limited_tasks_finish_within_their_limits_on_a_slow_store(memory, monkeypatch, seed):
    chance, limits = random.Random(seed), [Limit("a", concurrency=1), Limit("b", concurrency=2)]
    gauges, write = {limit: Gauge() for limit in limits}, memory.database.write

    async def slowly(operation):
        await asyncio.sleep(chance.random() / 500)
        return await write(operation)

    def node(name, depth):
        own = chance.sample(limits, chance.randint(0, 2))
        below, together = (
            [node(f"{name}{n}", depth - 1) for n in range(chance.randint(0, 2) * (depth > 0))],
            chance.random() < 0.5,
        )

        async def work():
            await asyncio.gather(*(gauges[limit].work(seconds=0.001) for limit in own))
            counts = await asyncio.gather(*(each() for each in below)) if together else [await each() for each in below]
            await asyncio.gather(*(gauges[limit].work(seconds=0.001) for limit in own))
            return 1 + sum(counts)

        names.append(name)
        return task(name=name, limit=own)(work)

    names = []
    roots = [node(name, 2) for name in "xy"]

    @workflow(checkpoint_store=memory)
    async def tree(ctx):
        return sum(await asyncio.gather(*(root() for root in roots)))

    monkeypatch.setattr(memory.database, "write", slowly)
    async with Worker(tree):
        queued = WorkflowClient(memory).wait(await start_workflow(tree))
        assert [result.text for result in await asyncio.gather(queued, tree.run())] == [str(len(names))] * 2
    assert all(gauge.peak <= limit.concurrency for limit, gauge in gauges.items()) and await left_over(memory) == []
