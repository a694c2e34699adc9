"""One parent starts its children one by one, and then gathers their results. Each child makes one recorded call.

A trial is timed from the parent's enqueue until its result is read from the store, with one worker in the same process.
**waypost** has a worker with a concurrency of 4 for both workflows. **dbos** has the children on a queue with a
concurrency of 4, and the parent outside it; it polls that queue and each result every 10 ms instead of every second.
"""

import importlib

from benchmarks.harness import Workload

CONCURRENCY = 4


def entry(contestant):
    async def enter(bench):
        await importlib.import_module(f"benchmarks.contestants.{contestant}_children").children(bench, CONCURRENCY)

    return {contestant: enter}


WORKLOADS = [
    Workload(
        "children",
        "{size:,} children of one parent",
        [100, 1_000],
        entry("waypost") | entry("dbos"),
        expected=lambda size: list(range(1, size + 1)),
    )
]
