"""DBOS, whose workflows are ordinary functions that call recorded steps."""

import asyncio
import functools
import sqlite3
import uuid
from contextlib import asynccontextmanager, closing, suppress

from dbos import DBOS, SetWorkflowID, error

from benchmarks import inputs


@asynccontextmanager
async def connect(store):
    if store.path:
        with closing(sqlite3.connect(store.path)) as db:
            db.execute("PRAGMA journal_mode = WAL")
    DBOS(config={"name": "bench", "system_database_url": store.url, "enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


# A workflow's arguments and result are stored, so what need not be stored goes through these.
script = functools.cache(inputs.messages)
transcripts = []
gates = {}


@DBOS.step()
def plain_add(a, b):
    return a + b


@DBOS.step()
async def add(*terms):
    return sum(terms)


@DBOS.step()
async def multiply(factor, item):
    return factor * item


@DBOS.step()
async def say(size, turn):
    return script(size)[turn]


@DBOS.step()
async def say_all(size, messages):
    return [*messages, script(size)[len(messages)]]


@DBOS.step()
async def nap(count, seconds):
    await asyncio.sleep(seconds)
    return count + 1


@DBOS.workflow()
async def count_up(count, steps):
    for _ in range(steps):
        count = await add(count, 1)
    return count


async def chain(bench, _):
    await bench.measure(lambda: count_up(0, bench.size))


async def concurrent(bench, _):
    starts = range(bench.size)
    await bench.measure(lambda: asyncio.gather(*(count_up(n, inputs.STEPS_PER_RUN) for n in starts)))


@DBOS.workflow()
def plain_count_up(count, steps):
    for _ in range(steps):
        count = plain_add(count, 1)
    return count


async def plain_chain(bench, _):
    await bench.measure(lambda: asyncio.to_thread(plain_count_up, 0, bench.size))


@DBOS.workflow()
async def talk(size):
    transcripts.append([await say(size, turn) for turn in range(size)])


async def conversation(bench, _, workflow=talk):
    async def run():
        await workflow(bench.size)
        return transcripts.pop()

    await bench.measure(run)


@DBOS.workflow()
async def talk_in_whole_lists(size):
    messages = []
    for _ in range(size):
        messages = await say_all(size, messages)
    transcripts.append(messages)


async def whole_list(bench, _):
    await conversation(bench, _, talk_in_whole_lists)


@DBOS.workflow()
async def split_and_join(size):
    factor = await add(2)
    return await add(*await asyncio.gather(*(multiply(factor, index) for index in range(size))))


async def fan_out(bench, _):
    await bench.measure(lambda: split_and_join(bench.size))


@DBOS.workflow()
async def nap_in_turn(naps):
    count = 0
    for seconds in naps:
        count = await nap(count, seconds)
    return count


@DBOS.workflow()
async def nap_side_by_side(chains):
    # Steps must start in a fixed order, so each chain is a child workflow.
    handles = {key: await DBOS.start_workflow_async(nap_in_turn, naps) for key, naps in chains.items()}
    return {key: await handle.get_result() for key, handle in handles.items()}


async def out_of_phase(bench, _):
    await bench.measure(lambda: nap_side_by_side(inputs.naps(bench.size)))


async def gate():
    """Wait to be cancelled. Waiting in `recv` would keep the run in memory, with nothing to continue."""
    if barrier := gates.pop(DBOS.workflow_id, None):
        await barrier.wait()
        await barrier.wait()


@DBOS.workflow()
async def double_each(items):
    slots = asyncio.Semaphore(inputs.ITEMS_AT_ONCE)

    async def double(item):
        async with slots:  # First come, first served: the steps start in item order.
            return await multiply(2, item)

    parts = await asyncio.gather(*map(double, items))
    await gate()
    return await add(*parts)


async def for_each(bench, _):
    await measure_with_gate(bench, double_each, list(range(bench.size)))


@DBOS.workflow()
async def run_laps(laps):
    count = 0
    for _ in range(laps):
        count = await add(count, 1)
    await gate()
    return await add(count, 1)


async def loop(bench, _):
    await measure_with_gate(bench, run_laps, bench.size)


async def stop_at_gate(workflow, argument):
    run_id = str(uuid.uuid4())
    barrier = gates[run_id] = asyncio.Barrier(2)

    async def start():
        with SetWorkflowID(run_id), suppress(error.DBOSAwaitedWorkflowCancelledError):
            await workflow(argument)
            raise AssertionError("the workflow did not stop at its gate")

    async def cancel():
        await barrier.wait()
        await DBOS.cancel_workflow_async(run_id)
        await barrier.wait()

    await asyncio.gather(start(), cancel())
    return run_id


async def resume(run_id):
    # By default, both the queue and the handle would poll only once a second.
    handle = await DBOS.resume_workflow_async(run_id, queue_name="resumed")
    DBOS.wake_queue("resumed")
    return await handle.get_result(polling_interval_sec=0.02)


async def measure_with_gate(bench, workflow, argument):
    await DBOS.register_queue_async("resumed")
    await bench.measure(lambda: stop_at_gate(workflow, argument), resume)


@DBOS.workflow()
async def count_beside(document):
    count = 0
    for _ in range(inputs.STEPS_BESIDE_DOCUMENT):
        count = await add(count, 1)
    return await add(count, len(document))


async def large_state(bench, _):
    document = inputs.document(bench.size)
    await bench.measure(lambda: count_beside(document))
