"""A process that writes runs and deletes most of them again, until it is killed.

python -m tests.stores.removal_stress PATH NAME
"""

import asyncio
import itertools
import os
import random
import sys

from tests.workers.kit import chain
from waypost import WorkflowClient, open_store
from waypost.stores.sealing import sealer
from waypost.stores.sqlite import scrubbing

sealer.compress = lambda data: b"\0" + data  # So that the file can be searched.
scrubbing._READ_PAGES = scrubbing._SLICE_PAGES = 64  # So that commits come between the slices of a small file.


async def speak(ctx):
    return [ctx.input] * random.choice([1, 5, 40, 400])


async def listen(ctx):
    return len(ctx.state["speak"])


async def write(store, workflow, count):
    async def one():
        mark = f"mark-{random.getrandbits(48):012x}"
        await chain(store, speak, listen, name=workflow).run(prompt=mark, idempotency_key=mark)
        return mark

    return await asyncio.gather(*(one() for _ in range(count)))


async def keep(store):
    test = os.getppid()
    while os.getppid() == test:
        os.write(1, f"kept {' '.join(await write(store, 'kept', 2))}\n".encode())


async def delete(store, name):
    for turn in itertools.count():
        marks = await write(store, f"{name}-{turn}", 30)
        await WorkflowClient(store).prune(older_than_ms=0, workflow=f"{name}-{turn}")
        os.write(1, f"erased {' '.join(marks)}\n".encode())


async def main(path, name):
    store = open_store(path)
    for first in asyncio.as_completed([keep(store), delete(store, name)]):
        return await first


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
