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
            "due": lambda tx: queue.look(tx, space, ttls),
            "thread": lambda tx: journal.first_unfinished(tx, space, "chat"),
            "claim": lambda tx: queue.claim(tx, space, ttls, "test", 100),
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


async def test_a_claim_does_no_more_work_behind_a_large_backlog_or_among_many_sleeping_tenants(store_url):
    if on_postgres := store_url.startswith("postgres"):
        store_url += f"&table_prefix=t{uuid.uuid4().hex[:16]}"

    async def work_done(tx):
        if on_postgres:
            return (await tx.rows(ROWS_READ))[0][0]
        tx.raw.set_progress_handler(lambda: ticks.append(1), 100)
        return len(ticks)

    async def claim(tx):
        before = await work_done(tx)
        await queue.look(tx, store.namespace, ttls)
        await queue.wake_due(tx, store.namespace, ttls, clock.now_ms())
        assert len(await queue.claim(tx, store.namespace, ttls, "test", 4)) == 4
        work = await work_done(tx) - before
        await tx.execute("DELETE FROM waypost_leases")
        return work

    async with open_store(store_url) as store:
        flow, ticks = gated(store, send), []
        ttls = {flow.definition_digest: 30_000}
        await start_workflow(flow, start_at_ms=clock.now_ms() + WEEK_MS)
        for tenant in "ab":
            await start_workflow(flow, tenant=tenant)
            await start_workflow(flow, tenant=tenant, priority=-1)
        await copy_runs(store, 3999)
        sql = "UPDATE waypost_runs SET tenant = run_id WHERE status = 'suspended'"
        await store.database.write(lambda tx: tx.execute(sql))
        works = [await store.database.write(claim) for _ in range(8)]
        await store.database.write(lambda tx: tx.execute("ANALYZE waypost_runs"))
        works += [await store.database.write(claim) for _ in range(8)]
    assert 0 < max(works) < 100
