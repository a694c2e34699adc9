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


async def copy_runs(store, copies):
    """Multiply what a store holds, far sooner than running them would."""
    columns = {
        "runs": "workflow_name, digest, status, sequence, created_at_ms, updated_at_ms, due_at_ms, priority, tenant",
        "entries": "previous_sequence, sequence, checksum, data",
        "leases": "owner_id, token, fencing_token, taken_at_ms, renewed_at_ms, expires_at_ms",
        "interrupts": "interrupt_id, data",
    }

    async def copy(tx):
        for table, names in columns.items():
            await tx.execute(
                f"""WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {copies})
                    INSERT INTO waypost_{table} (namespace, run_id, {names})
                    SELECT namespace, run_id || '-' || n, {names} FROM copies CROSS JOIN waypost_{table}"""
            )

    if copies:
        await store.database.write(copy)
