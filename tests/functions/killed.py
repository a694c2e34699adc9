"""A worker of random programs: `python -m tests.functions.killed FOLDER STORE`."""

import asyncio
import os
import sys

from tests.functions.programs import Shop
from tests.workers.processes import note, serve
from waypost import current_step, workflow

shop = Shop(os.getpid())


async def note_call(place):
    note(current_step(), [place, current_step().effect_key, current_step()._frame.name])
    await asyncio.sleep(0.02)


@workflow(lease_ttl_ms=1000)
async def program(ctx, tree: list) -> int:
    seen = await shop.run(ctx, tree, "", 0)
    await ctx.interrupt("end", seen)
    return seen


if __name__ == "__main__":
    folder, url = sys.argv[1:]
    shop.on_call = note_call
    serve([program.with_store(url), shop.child.with_store(url)], folder)
