"""Waypost's stores. Run as a program, it is the process whose commits a prune must not hold up."""

import asyncio
import contextlib
import itertools
import operator
import sys
import time

from benchmarks import inputs
from benchmarks.contestants import waypost as core
from benchmarks.harness import TIME
from tests.workers.kit import copy_runs
from waypost import LoopAgent, WorkflowClient, new_key, open_store

STEP_BYTES = "Bytes a step"
PER_BYTE = "Stored bytes for each byte written"
COMPACTED = "Log's bytes after, for each before"
LONGEST_WAIT = "Another process's longest step, ms"


@contextlib.asynccontextmanager
async def connect(bench, encrypted=False):
    async with open_store(bench.store.url, key=new_key() if encrypted else ()) as store:
        await store.load_latest("none")
        yield store


async def added_by_second(bench, work):
    await work()
    before = bench.store.size()
    await work()
    return bench.store.size() - before


def loop(store, step, key, laps, **options):
    steps = core.steps_of([step], key)
    return LoopAgent(name=key, steps=steps, max_iterations=laps, checkpoint_store=store, **options)


async def trivial_steps(bench, encrypted=False):
    async with connect(bench, encrypted) as store:
        workflow = core.in_line(store, core.steps_of([core.increment] * bench.size, "count"))

        async def run():
            bench.check(await core.final(workflow, "count", count=0))

        bench.record(STEP_BYTES, await added_by_second(bench, run) / bench.size)


def as_messages(texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


async def measure_prose(bench, converse):
    texts = inputs.conversation()

    async def work():
        for _ in range(bench.size):
            assert await converse(texts) == as_messages(texts)

    bench.record(PER_BYTE, await added_by_second(bench, work) / bench.size / len("".join(texts).encode()))


async def prose(bench, encrypted=False):
    async with connect(bench, encrypted) as store:

        async def converse(texts):
            async def say(ctx):
                return [messages[ctx.iteration - 1]]

            messages = as_messages(texts)
            workflow = loop(store, say, "messages", len(texts), reducers={"messages": operator.add})
            return await core.final(workflow, "messages", messages=[])

        await measure_prose(bench, converse)


async def take_turns(store, texts, thread_id):
    async def reply(ctx):
        return as_messages([ctx.input, next(unsaid)])

    unsaid = iter(texts)
    workflow = core.in_line(store, core.steps_of([reply], "messages"), reducers={"messages": operator.add})
    return [await workflow.run(prompt=prompt, thread_id=thread_id) for prompt in unsaid]


async def prose_on_threads(bench, encrypted=False):
    async with connect(bench, encrypted) as store:
        numbers = itertools.count()

        async def converse(texts):
            return (await take_turns(store, texts, f"thread-{next(numbers)}"))[-1].state["messages"]

        await measure_prose(bench, converse)


async def window(bench):
    items = [inputs.text(500, seed) for seed in range(200 + bench.size)]

    async def slide(ctx):
        return [*ctx.state["window"][1:], items[199 + ctx.iteration]]

    async with connect(bench) as store:

        async def run():
            assert (
                await core.final(loop(store, slide, "window", bench.size), "window", window=items[:200]) == items[-200:]
            )

        bench.record(PER_BYTE, await added_by_second(bench, run) / (500 * len(items)))


async def compact(bench):
    async with connect(bench) as store:
        client = WorkflowClient(store)
        turns = await take_turns(store, inputs.conversation()[: 2 * bench.size], "thread")
        before = (await client.delete_thread("thread", dry_run=True)).bytes
        for turn in turns:
            await client.compact(turn.run_id)
        bench.record(COMPACTED, (await client.delete_thread("thread", dry_run=True)).bytes / before)


async def chain(bench, encrypted=False):
    async with connect(bench, encrypted) as store:
        await core.chain(bench, store)


async def prune(bench, idle=False):
    async with connect(bench) as store:
        workflow = core.in_line(store, core.steps_of([core.increment] * inputs.STEPS_PER_RUN, "count"))
        await asyncio.gather(*(core.final(workflow, "count", count=0) for _ in range(1000)))
        await copy_runs(store, bench.size // 1000 - 1)
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        other = await asyncio.create_subprocess_exec(sys.executable, "-m", __name__, bench.store.url, **pipes)
        await other.stdout.readline()
        start = time.perf_counter()
        if idle:
            await asyncio.sleep(15)
        else:
            bench.check(len((await WorkflowClient(store).prune(older_than_ms=0, workflow="bench")).run_ids))
            bench.record(TIME, (time.perf_counter() - start) * 1000)
        bench.record(LONGEST_WAIT, float((await other.communicate(b"stop"))[0]))


async def keep_committing(url):
    times = []

    async def tick(ctx):
        times.append(time.perf_counter())

    async with open_store(url) as store:
        workflow = loop(store, tick, "tick", 200)
        await workflow.run()
        times.clear()
        print("ready", flush=True)
        told_to_stop = asyncio.ensure_future(asyncio.to_thread(sys.stdin.read))
        while not told_to_stop.done():
            await workflow.run()
    print(1000 * max(later - earlier for earlier, later in itertools.pairwise(times)))


if __name__ == "__main__":
    asyncio.run(keep_committing(sys.argv[1]))
