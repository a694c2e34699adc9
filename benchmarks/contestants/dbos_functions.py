"""DBOS, whose workflows are functions in every suite."""

import asyncio

from dbos import DBOS

from benchmarks.contestants.dbos import chain, multiply, resume, run_laps, script, stop_at_gate
from benchmarks.contestants.dbos import connect as connect

calls = chain


@DBOS.step()
async def model(turns, messages):
    return script(2 * turns)[len(messages)]


@DBOS.step()
async def tool(turns, turn, request):
    return script(2 * turns)[2 * turn + 1]


@DBOS.workflow()
async def double_all(size):
    return sum(await asyncio.gather(*(multiply(2, index) for index in range(size))))


@DBOS.workflow()
async def use_tools(size):
    messages = []
    for turn in range(size):
        messages.append(await model(size, messages))
        messages.append(await tool(size, turn, messages[-1]))
    return len(messages)


async def gather(bench, _):
    await bench.measure(lambda: double_all(bench.size))


async def tool_loop(bench, _):
    await bench.measure(lambda: use_tools(bench.size))


async def reach_gate(_, size):
    await DBOS.register_queue_async("resumed")  # It is stored, so the next process has it too.
    return await stop_at_gate(run_laps, size)


async def go_on(_, run_id):
    return await resume(run_id)
