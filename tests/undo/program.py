"""An order that fails, in a process of its own: `python -m tests.undo.program FOLDER STORE LEASE_TTL_MS`."""

import asyncio
import json
import sys
from pathlib import Path

from waypost import SequentialAgent, WorkflowConflictError, WorkflowStep, current_step, task


async def act(what):
    """It stays at work for as long as the file named hold has its name."""
    step = current_step()
    with (step.deps / "acts").open("a") as acts:
        print(what, step.effect_key, file=acts)
    while (step.deps / "hold").read_text() == what:
        await asyncio.sleep(0.01)
    return what


@task
async def charge(cents: int) -> str:
    return await act(f"charge{cents}")


@charge.undo
async def refund(payment: str, cents: int) -> None:
    await act(f"-{payment}")


async def reserve(ctx):
    return await act("reserve")


async def release(ctx, output):
    await act(f"-{output}")


async def pay(ctx):
    await charge(1)
    await charge(2)
    raise RuntimeError("No stock.")


async def main(folder, store, lease_ttl_ms):
    steps = [WorkflowStep("reserve", reserve, undo=release), pay]
    flow = SequentialAgent(name="order", steps=steps, checkpoint_store=store, lease_ttl_ms=int(lease_ttl_ms))
    while True:
        try:
            return (await flow.run(idempotency_key="order", deps=Path(folder))).status
        except WorkflowConflictError:  # The dead owner's lease has yet to expire.
            await asyncio.sleep(0.05)


if __name__ == "__main__":
    print(json.dumps({"status": asyncio.run(main(*sys.argv[1:]))}), file=sys.stderr)
