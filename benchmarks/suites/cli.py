"""How long `waypost runs` takes, from starting its process to its exit.

The floor is `python -c "import asyncio, typer, rich"`. The store holds finished runs, and the first page is printed.
"""

import asyncio
import subprocess
import sys
import time

from benchmarks.harness import FLOOR, TIME, Workload

PAGE = 20


async def increment(ctx):
    return ctx.state["count"] + 1


def time_process(bench, *arguments):
    """Return what it printed."""
    for repeat in range(bench.repeats + 1):
        start = time.perf_counter()
        printed = subprocess.check_output([sys.executable, *arguments], text=True)
        if repeat:  # The first one warms up.
            bench.record(TIME, (time.perf_counter() - start) * 1000)
    return printed


async def list_runs(bench):
    from waypost import WorkflowBuilder, open_store

    async with open_store(bench.store.url) as store:
        workflow = WorkflowBuilder("count").add_step(increment).build(checkpoint_store=store)
        for first in range(0, bench.size, 1_000):
            await asyncio.gather(*(workflow.run(state={"count": 0}) for _ in range(min(1_000, bench.size - first))))
    bench.check(time_process(bench, "-m", "waypost", "runs", "--store", bench.store.url).count("completed"))


async def bare(bench):
    time_process(bench, "-c", "import asyncio, typer, rich")


WORKLOADS = [
    Workload(
        "cli-runs",
        "`waypost runs`, {size:,} runs stored",
        [PAGE, 100_000],
        {"waypost": list_runs, FLOOR: bare},
        expected=lambda size: PAGE,
    )
]
