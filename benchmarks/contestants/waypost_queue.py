"""Waypost's workers, with default settings."""

import asyncio
import random
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager

from benchmarks import inputs
from benchmarks.contestants.waypost import connect, in_line, increment, steps_of
from tests.workers import program
from tests.workers.kit import WEEK_MS, copy_runs, gated, send, until
from tests.workers.processes import Fleet
from waypost import Worker, WorkflowClient, start_workflow
from waypost.stores import queue

TO_START = "Time to a step's start, ms"
IDLE_SECONDS = 10
REAL_RUNS = 1_000
PAGE = 50


async def partitioned(bench):
    await queued(
        bench, lambda number: dict(zip(["tenant", "priority"], inputs.tenant_and_priority(number), strict=True))
    )


async def queued(bench, terms=lambda number: {}):
    totals = asyncio.Queue()

    async def increment_and_tell(ctx):
        totals.put_nowait(total := await increment(ctx))
        return total

    async def run():
        await asyncio.gather(
            *(start_workflow(workflow, state={"count": start}, **terms(start)) for start in range(bench.size))
        )
        results = [await totals.get() for _ in range(bench.size)]
        while await client.runs(status="running", limit=1):
            await asyncio.sleep(0.005)
        return sorted(results)

    async with connect(bench.store) as store:
        client = WorkflowClient(store)
        workflow = in_line(store, steps_of([increment] * (inputs.STEPS_PER_RUN - 1) + [increment_and_tell], "count"))
        async with Worker(workflow):
            await bench.measure(run)
        assert not await client.runs(status=["failed", "cancelled", "suspended"])


@asynccontextmanager
async def elsewhere(bench, lease_ttl_ms=30_000):
    """A workflow and its client, with one worker in another process."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Fleet(program.__name__, folder, bench.store.url, lease_ttl_ms, 0) as fleet,
    ):
        async with connect(bench.store) as store:
            await add_worker(fleet)
            yield fleet, program.build(store), WorkflowClient(store)


async def add_worker(fleet):
    process = fleet.start()
    await until(lambda: fleet.is_serving(process))


async def idle():
    """For a time that falls at no fixed point of anyone's polling."""
    await asyncio.sleep(random.uniform(0.05, 0.1))


async def record_start(bench, fleet, began, **wanted):
    notes = await until(lambda: [note for note in fleet.notes(**wanted) if note.at > began])
    bench.record(TO_START, (notes[0].at - began) * 1000)


async def from_enqueue(bench):
    async with elsewhere(bench) as (fleet, workflow, _):
        for _ in range(bench.size):
            await idle()
            began = time.time()
            await record_start(bench, fleet, began, run_id=await start_workflow(workflow), what="first")


async def from_answer(bench):
    async with elsewhere(bench) as (fleet, workflow, client):
        for _ in range(bench.size):
            waiting = await client.wait(await start_workflow(workflow, prompt="ask"))
            await idle()
            began = time.time()
            await client.answer(waiting.run_id, waiting.interrupts[0].interrupt_id)
            await record_start(bench, fleet, began, run_id=waiting.run_id, what="answered")


async def from_kill(bench):
    async with elsewhere(bench, lease_ttl_ms=bench.size) as (fleet, workflow, _):
        await start_workflow(workflow, prompt="hold")
        await until(lambda: fleet.notes(what="middle"))
        for _ in range(bench.repeats):
            owner = fleet.processes[-1]
            await add_worker(fleet)
            await idle()
            began = time.time()
            owner.kill()
            await record_start(bench, fleet, began, what="middle")


async def backlog(bench):
    @contextmanager
    def timing(figure):
        began = time.perf_counter()
        yield
        bench.record(figure, (time.perf_counter() - began) * 1000)

    async with connect(bench.store) as store:
        client, workflow = WorkflowClient(store), gated(store, send, timeout_ms=WEEK_MS)
        await asyncio.gather(*(workflow.run() for _ in range(REAL_RUNS)))
        await copy_runs(store, bench.size // REAL_RUNS - 1)
        if not bench.store.path:
            await store.database.write(lambda tx: tx.execute("ANALYZE"))
        bench.check((await store.database.read(lambda tx: tx.rows("SELECT count(*) FROM waypost_interrupts")))[0][0])

        for _ in range(20 * bench.repeats):
            run_id = await start_workflow(workflow)
            with timing("Time to claim, ms"):
                [claimed] = await claim(store, workflow)
            assert claimed.lease.run_id == run_id
            await client.cancel(run_id)
            with timing("Time for the inbox's first page, ms"):
                assert len(await client.inbox()) == PAGE
            with timing("Time for the run list's first page, ms"):
                assert len(await client.runs()) == PAGE
            with timing("Time for the first page of one workflow's runs, ms"):
                assert len(await client.runs(workflow=workflow.name)) == PAGE

        async with Worker(workflow):
            began = time.process_time()
            await asyncio.sleep(IDLE_SECONDS)
            bench.record("An idle worker, % of a core", (time.process_time() - began) / IDLE_SECONDS * 100)


async def claim(store, workflow):
    database, ttls = store.database, {workflow.definition_digest: 30_000}
    outlook = await database.read(lambda tx: queue.look(tx, store.namespace, ttls))
    return await database.write(
        lambda tx: queue.claim(tx, store.namespace, ttls, "bench", 100, one_lane=outlook.one_lane)
    )
