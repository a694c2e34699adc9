"""What is stored does not slow what is asked. Rows are counted rather than timed."""

import asyncio
import uuid

from tests.workers.kit import WEEK_MS, copy_runs, gated, send
from waypost import clock, open_store, start_workflow
from waypost.stores import journal, listing, queue

STATUSES = ["running", "suspended", "completed", "failed", "cancelled"]
ROWS_READ = "SELECT sum(seq_tup_read + COALESCE(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables"


async def test_postgres_reads_about_a_page_of_rows_for_a_page_or_a_claim_among_many_waiting_runs(postgres):
    async with open_store(f"{postgres.dsn}?table_prefix=t{uuid.uuid4().hex[:16]}") as store:
        common, rare = gated(store, send, timeout_ms=WEEK_MS), gated(store, send, name="rare")
        await asyncio.gather(*(common.run() for _ in range(50)))
        await copy_runs(store, 199)
        await rare.run(thread_id="chat")
        await asyncio.gather(*(start_workflow(common, thread_id="chat") for _ in range(600)))
        await start_workflow(common)
        await store.database.write(lambda tx: tx.execute("ANALYZE waypost_runs, waypost_interrupts, waypost_leases"))
        space, ttls = store.namespace, {common.definition_digest: 30_000}
        queries = {
            "due": lambda tx: queue.next_due(tx, space, ttls),
            "thread": lambda tx: journal.first_unfinished(tx, space, "chat"),
            "claim": lambda tx: queue.claim(tx, space, ttls, "test", clock.now_ms(), 100),
        }
        for name in None, "gated", "rare":
            queries[f"inbox of {name}"] = lambda tx, name=name: listing.inbox(
                tx, space, workflow=name, after=None, limit=50
            )
            queries[f"runs of {name}"] = lambda tx, name=name: listing.runs(
                tx, space, workflow=name, statuses=STATUSES, limit=50
            )

        async def count_rows(tx):
            most = dict.fromkeys(queries, 0)
            for name in [*queries] * 8:  # From its sixth use, a statement may get another plan.
                [(before,)] = await tx.rows(ROWS_READ)
                await queries[name](tx)
                [(after,)] = await tx.rows(ROWS_READ)
                most[name] = max(most[name], after - before)
            return most

        most = await store.database.write(count_rows)
    assert min(most.values()) > 0
    assert {name: rows for name, rows in most.items() if rows > 500} == {}
