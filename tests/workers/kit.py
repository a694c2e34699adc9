"""What the tests of workers share."""

import asyncio
import inspect
import time

from waypost import SequentialAgent, WorkflowBuilder

HOUR_MS = 3_600_000
WEEK_MS = 7 * 24 * HOUR_MS


def chain(store, *steps, name="flow", **options):
    return SequentialAgent(name=name, steps=steps, checkpoint_store=store, **options)


def gated(store, *steps, name="gated", **gate):
    """A chain whose last step needs approval."""
    builder, after = WorkflowBuilder(name), ()
    for step in steps:
        builder, after = builder.add_step(step, after=after), step.__name__
    return builder.interrupt_before(after, **gate).build(checkpoint_store=store)


async def draft(ctx):
    return f"draft of {ctx.input}"


async def send(ctx):
    return "sent"


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)


async def suspended(client, run_id):
    async def look():
        result = await client.get(run_id)
        return result if result.status == "suspended" else None

    return await until(look)


async def approve(client, run_id, value=None):
    [interrupt] = (await client.wait(run_id)).interrupts
    await client.answer(run_id, interrupt.interrupt_id, value)


def types(result):
    return [event.type for event in result.trace]
