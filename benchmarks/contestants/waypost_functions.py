"""Waypost's workflow functions, typed, with default settings."""

import asyncio
import functools

from benchmarks import inputs
from benchmarks.contestants.waypost import connect as connect
from waypost import Context, resume_workflow, task, workflow

script = functools.cache(inputs.messages)


@task
async def add(a: int, b: int) -> int:
    return a + b


@task
async def multiply(factor: int, item: int) -> int:
    return factor * item


@task
async def model(turns: int, messages: list[dict[str, str]]) -> dict[str, str]:
    return script(2 * turns)[len(messages)]


@task
async def tool(turns: int, turn: int, request: dict[str, str]) -> dict[str, str]:
    return script(2 * turns)[2 * turn + 1]


@workflow
async def count_up(ctx: Context, size: int) -> int:
    count = 0
    for _ in range(size):
        count = await add(count, 1)
    return count


@workflow
async def double_all(ctx: Context, size: int) -> int:
    return sum(await asyncio.gather(*(multiply(2, index) for index in range(size))))


@workflow
async def count_and_ask(ctx: Context, size: int) -> int:
    count = 0
    for _ in range(size):
        count = await add(count, 1)
    await ctx.interrupt("gate")
    return await add(count, 1)


@workflow
async def talk(ctx: Context, size: int) -> int:
    messages = []
    for turn in range(size):
        messages.append(await model(size, messages))
        messages.append(await tool(size, turn, messages[-1]))
    return len(messages)


def measuring(function):
    async def measure(bench, store):
        stored = function.with_store(store)
        await bench.measure(lambda: stored(bench.size))

    return measure


calls, gather, tool_loop = map(measuring, [count_up, double_all, talk])


async def reach_gate(store, size):
    result = await count_and_ask.with_store(store).with_args(size).run()
    return result.run_id, result.interrupts[0].interrupt_id


async def go_on(store, run):
    run_id, interrupt_id = run
    stored = count_and_ask.with_store(store)
    return (await resume_workflow(stored, run_id, interrupt_id=interrupt_id, resume_value=True)).value
