"""A process that commits and reads while its other threads read the store's files and fork. It ends by SIGKILL.

python -m tests.stores.sqlite_stress PATH NAME
"""

import asyncio
import contextlib
import itertools
import os
import shutil
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

from tests.stores.kit import Counter
from waypost import open_store

# In any one view of the store, each run's head is at its last entry.
ASTRAY = """SELECT count(*) FROM waypost_runs r WHERE sequence IS NOT (
                SELECT max(sequence) FROM waypost_entries e WHERE e.namespace = r.namespace AND e.run_id = r.run_id)"""


def say(line):
    os.write(1, f"{line}\n".encode())


def read_files(folder):
    for turn in itertools.count():
        for path in folder.glob("store.db*/*" if turn % 10 == 0 else "store.db*"):
            with contextlib.suppress(OSError), path.open("rb") as file:
                file.read(100)
        if turn % 200 == 0:
            shutil.copy(folder / "store.db", folder / f"copy-{os.getpid()}")
        time.sleep(0.0002)


async def run(store, key):
    await Counter(store).flow.run(state={"count": 0, "ballast": key * 5000}, idempotency_key=key)
    say(key)


def fork(store, name):
    for turn in itertools.count():
        time.sleep(0.1)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            continue
        try:
            asyncio.run(run(store, f"{name}-child-{turn}"))
            if turn % 2:
                asyncio.run(store.close())
        except BaseException:
            traceback.print_exc()
        os._exit(0)


async def write(store, name):
    test = os.getppid()
    for turn in itertools.count():
        assert os.getppid() == test, "The test was killed."
        await run(store, f"{name}-{turn}")


async def read(store):
    async def look(tx):
        before = await tx.rows("SELECT count(*), sum(checksum) FROM waypost_entries")
        time.sleep(0.01)
        await tx.rows("PRAGMA shrink_memory")  # So that the pages are read again.
        assert await tx.rows("SELECT count(*), sum(checksum) FROM waypost_entries") == before
        assert await tx.rows(ASTRAY) == [(0,)]

    while True:
        await store.database.read(look)
        await asyncio.sleep(0.05)


async def main(path, name):
    store = open_store(path)
    assert await store.leases.acquire(name, owner_id=store.database.owner_id, ttl_ms=600_000)
    await run(store, f"{name}-first")  # Whatever is imported late now is, so that no fork lands in an import.
    threading.Thread(target=read_files, args=[path.parent], daemon=True).start()
    threading.Thread(target=fork, args=[store, name], daemon=True).start()
    await asyncio.gather(write(store, f"{name}-a"), write(store, f"{name}-b"), read(store))


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
    asyncio.run(main(Path(sys.argv[1]), sys.argv[2]))
