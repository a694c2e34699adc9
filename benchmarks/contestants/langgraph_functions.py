"""LangGraph's functional API."""

import asyncio
import functools

from langgraph.func import entrypoint, task
from langgraph.types import Command, interrupt

from benchmarks import inputs
from benchmarks.contestants.langgraph import connect as connect
from benchmarks.contestants.langgraph import new_thread, pooled

script = functools.cache(inputs.messages)


@task
async def add(a, b):
    return a + b


@task
async def multiply(factor, item):
    return factor * item


@task
async def model(turns, messages):
    return script(2 * turns)[len(messages)]


@task
async def tool(turns, turn, request):
    return script(2 * turns)[2 * turn + 1]


async def count_up(size):
    count = 0
    for _ in range(size):
        count = await add(count, 1)
    return count


async def double_all(size):
    return sum(await asyncio.gather(*(multiply(2, index) for index in range(size))))


async def count_and_ask(size):
    count = await count_up(size)
    interrupt("gate")
    return await add(count, 1)


async def talk(size):
    messages = []
    for turn in range(size):
        messages.append(await model(size, messages))
        messages.append(await tool(size, turn, messages[-1]))
    return len(messages)


def measuring(function):
    async def measure(bench, saver):
        async with pooled(bench.store, saver) as saver:
            app = entrypoint(saver)(function)
            await bench.measure(lambda: app.ainvoke(bench.size, new_thread(), durability="sync"))

    return measure


calls, gather, tool_loop = map(measuring, [count_up, double_all, talk])


async def reach_gate(saver, size):
    thread = new_thread()
    await entrypoint(saver)(count_and_ask).ainvoke(size, thread, durability="sync")
    return thread


async def go_on(saver, thread):
    return await entrypoint(saver)(count_and_ask).ainvoke(Command(resume=True), thread, durability="sync")
