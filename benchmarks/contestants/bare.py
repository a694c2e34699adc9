"""No engine: one small row, committed and synced, for each step."""

import sqlite3
from contextlib import asynccontextmanager, closing

import asyncpg

from benchmarks.harness import DISK


@asynccontextmanager
async def connect(store):
    if store.path:
        with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")

            async def execute(statement, *values):
                return db.execute(statement.replace("$", "?"), values).fetchone()

            yield execute
    else:
        db = await asyncpg.connect(store.url)
        yield db.fetchrow
        await db.close()


async def commits(bench, execute):
    await execute("CREATE TABLE steps (count integer, record text)")

    async def run():
        count = 0
        for _ in range(bench.size):
            count += 1
            await execute("INSERT INTO steps VALUES ($1, $2)", count, f'{{"count": {count}}}')
        return count

    await bench.measure(run)
    del bench.samples[DISK]  # These rows are a floor for time only.
