"""A worker's program: `python -m tests.children.program FOLDER STORE`."""

import asyncio
import sys

from tests.workers.processes import note, serve
from waypost import Context, current_step, task, workflow

LEASE_TTL_MS = 1000


@task
async def pay(number: int) -> int:
    note(current_step(), number)
    await asyncio.sleep(0.02)
    return number


@workflow(lease_ttl_ms=LEASE_TTL_MS)
async def split(ctx: Context, numbers: list[int]) -> int:
    if len(numbers) == 1:
        return await pay(numbers[0])
    children = [await ctx.start(split.with_args(numbers[offset::4])) for offset in range(4)]
    return sum(await asyncio.gather(*(child.result() for child in children)))


if __name__ == "__main__":
    folder, url = sys.argv[1:]
    serve(split.with_store(url), folder, concurrency=2)
