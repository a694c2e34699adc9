"""What it costs to send a step to an engine: a chain of steps that do nothing, journalled in SQLite.

Each engine's server and one worker run on loopback, in processes of their own. Temporal is its development
server on a SQLite file, DBOS and Prefect have Postgres, and Restate has one partition. **local** runs
the same chain without an engine. Memory is the caller's alone.
"""

import asyncio
import os
import statistics
import subprocess
import sys
from contextlib import suppress

from benchmarks.harness import DISK, TIME, Workload

STEPS = 20
A_STEP = "Time a step, ms"


async def increment(ctx):
    return ctx.state["count"] + 1


def chain():
    from waypost import SequentialAgent, WorkflowStep

    steps = [WorkflowStep(f"step_{index}", executor=increment, output_key="count") for index in range(STEPS)]
    return SequentialAgent(name="chain", steps=steps)


async def count(workflow):
    return (await workflow.run(state={"count": 0})).state["count"]


async def measure(bench, workflow):
    await bench.measure(lambda: count(workflow))
    bench.record(A_STEP, statistics.median(bench.samples[TIME]) / STEPS)
    del bench.samples[DISK]  # It would leave out what the engine stores.


async def local(bench):
    await measure(bench, chain().with_store(bench.store.url))


def on(engine):
    async def enter(bench):
        from tests.engines.servers import QUIET, SERVERS
        from waypost.engines import open_adapter
        from waypost.errors import WorkflowEngineError

        os.environ.update(QUIET, PREFECT_HOME=os.path.dirname(bench.store.path))
        with SERVERS[engine]() as url, subprocess.Popen([sys.executable, "-m", __name__, url]) as worker:
            try:
                workflow = chain().with_store(bench.store.url).with_adapter(open_adapter(url))
                while worker.poll() is None:  # Until it has registered with the engine.
                    with suppress(WorkflowEngineError):
                        return await measure(bench, workflow)
                    await asyncio.sleep(0.5)
                raise RuntimeError("The worker has exited.")
            finally:
                worker.kill()

    return enter


WORKLOADS = [
    Workload(
        "engine-chain",
        "Chain of {size:,} steps on an engine",
        [STEPS],
        {"local": local} | {f"on-{engine}": on(engine) for engine in ("temporal", "dbos", "restate", "prefect")},
        stores=["sqlite"],
    )
]

if __name__ == "__main__":
    from waypost.engines import serve

    asyncio.run(serve(sys.argv[1], [chain()]))
