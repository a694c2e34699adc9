"""Waypost, in runs and threads that have grown old."""

import asyncio
import multiprocessing
import operator
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

from benchmarks.contestants.waypost import connect
from waypost import (
    Context,
    LoopAgent,
    SequentialAgent,
    Worker,
    WorkflowClient,
    WorkflowEdge,
    WorkflowGraph,
    WorkflowStep,
    resume_workflow,
    start_workflow,
    task,
    workflow,
)

CPU = "CPU time, ms"
ALLOCATED = "Allocated, KiB"
SAMPLES, COLD_SAMPLES, GENERATION = 40, 5, 100


async def cpu_ms(awaitable):
    start = time.process_time()
    await awaitable
    return (time.process_time() - start) * 1000


async def turn(bench, store):
    async def reply(ctx):
        return [ctx.input, "y" * 600]

    step = WorkflowStep("reply", reply, output_key="messages")
    chat = SequentialAgent(name="chat", steps=[step], reducers={"messages": operator.add}, checkpoint_store=store)
    for number in range(bench.size + SAMPLES):
        took_ms = await cpu_ms(chat.run(prompt="x" * 100, thread_id="chat"))
        if number >= bench.size:
            bench.record(CPU, took_ms)
    bench.check(len((await WorkflowClient(store).thread("chat")).state["messages"]) // 2 - SAMPLES)


def counter(store, kind, size):
    """It counts to `size`, and then one further for each signal."""

    async def tick(ctx):
        if ctx.iteration > size:
            await ctx.wait_for_signal("go")
        return ctx.iteration

    @task
    async def add_one(count: int) -> int:
        return count + 1

    @workflow(checkpoint_store=store)
    async def meter(ctx: Context, count: int = 0) -> None:
        for _ in range(GENERATION):
            await ctx.wait_for_signal("go")
            count = await add_one(count)
        await ctx.continue_as_new(count)

    options = {"name": kind, "steps": [WorkflowStep("tick", tick, output_key="count")], "checkpoint_store": store}
    if kind == "cycle":
        edges = [WorkflowEdge("tick", "tick", condition=lambda ctx: True)]
        return WorkflowGraph(edges=edges, max_visits=2 * size, **options)
    return LoopAgent(max_iterations=2 * size, **options) if kind == "loop" else meter


async def go(flow, run_id):
    await WorkflowClient(flow.checkpoint_store).signal(run_id, "go")
    return await resume_workflow(flow, run_id)


async def signal(bench, store, kind):
    flow = counter(store, kind, bench.size)
    run_id = (await flow.run()).run_id
    for _ in range(SAMPLES):
        bench.record(CPU, await cpu_ms(go(flow, run_id)))
    bench.check((await resume_workflow(flow, run_id)).state["count"] - SAMPLES)


def signal_once(stored, kind, size, run_id, figure):
    async def connected():
        async with connect(stored) as store:
            await store.database.migrate()  # Opens what a write needs.
            sending = go(counter(store, kind, size), run_id)
            if figure == CPU:
                return await cpu_ms(sending)
            tracemalloc.start()
            await sending
            return tracemalloc.get_traced_memory()[1] / 1024

    return asyncio.run(connected())


async def cold_signal(bench, store, kind):
    flow = counter(store, kind, bench.size)
    run_id = (await flow.run()).run_id
    for _ in range(bench.size if kind == "function" else 0):
        await WorkflowClient(store).signal(run_id, "go")
    await resume_workflow(flow, run_id)
    figures = [CPU] * COLD_SAMPLES + [ALLOCATED]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for figure in figures:
            bench.record(figure, processes.submit(signal_once, bench.store, kind, bench.size, run_id, figure).result())
    count = (await resume_workflow(flow, run_id)).state["count"]
    bench.check(count if kind == "function" else count - len(figures))


async def signals_on_worker(bench, store):
    heard = asyncio.Queue()

    @task
    async def hear(number: int) -> None:
        heard.put_nowait(number)

    @workflow(checkpoint_store=store)
    async def listen(ctx: Context) -> None:
        while True:
            await hear(await ctx.wait_for_signal("number"))

    async def send(numbers):
        for number in numbers:
            await client.signal(run_id, "number", number)
            received.append(await heard.get())

    client, run_id, received = WorkflowClient(store), await start_workflow(listen), []
    async with Worker(listen):
        await send(range(bench.size - 100))
        bench.record(CPU, await cpu_ms(send(range(bench.size - 100, bench.size))) / 100)
    bench.check(sum(map(operator.eq, received, range(bench.size))))


async def answer(bench, store):
    async def pay(ctx):
        return 1

    one = SequentialAgent(name="one", steps=[pay], interrupt_before=["pay"])
    flow = SequentialAgent(name="all", steps=[WorkflowStep("each", one, for_each="bills")], checkpoint_store=store)
    waiting, client = await flow.run(state={"bills": list(range(bench.size))}), WorkflowClient(store)
    for question in waiting.interrupts[:SAMPLES]:
        bench.record(CPU, await cpu_ms(client.answer(waiting.run_id, question.interrupt_id)))
    bench.check(await client.count_questions() + SAMPLES)


async def listing(bench, store):
    async def count_finishes():
        history = await store.list_checkpoints(run_id)
        bench.check(sum(each.transition.type == "workflow-step-finish" for each in history))

    run_id = (await counter(store, "loop", bench.size).run()).run_id
    for _ in bench.rounds():
        bench.record(CPU, await cpu_ms(count_finishes()))
