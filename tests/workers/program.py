"""A worker's program: `python -m tests.workers.program FOLDER STORE LEASE_TTL_MS GRACE_MS`."""

import asyncio
import sys

from tests.workers.processes import note, serve
from waypost import SequentialAgent


async def first(ctx):
    note(ctx, "first")
    if ctx.input == "ask":
        await ctx.interrupt("go on?")
        note(ctx, "answered")


async def middle(ctx):
    """With the prompt "hold", it lasts until the folder has a file named go."""
    await ctx.once("charge", lambda: note(ctx, "charge"))
    note(ctx, "middle")
    ctx.emit("before", kind="token")
    while ctx.input == "hold" and not (ctx.deps / "go").exists():
        await asyncio.sleep(0.01)
    ctx.emit("after", kind="token")


def last(ctx):
    note(ctx, "last")
    return "done"


def build(store, lease_ttl_ms=30_000):
    steps = [first, middle, last]
    return SequentialAgent(name="program", steps=steps, checkpoint_store=store, lease_ttl_ms=lease_ttl_ms)


if __name__ == "__main__":
    folder, url, lease_ttl_ms, grace_ms = sys.argv[1:]
    serve(build(url, int(lease_ttl_ms)), folder, grace_ms=int(grace_ms))
