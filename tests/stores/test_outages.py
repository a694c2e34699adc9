"""Postgres restarts, goes away, falls silent, or drops a connection between a commit and its reply."""

import asyncio
import itertools
import threading
import uuid

import asyncpg
import pytest

from tests.graphs.kit import until
from tests.servers.postgres import Postgres
from tests.stores.kit import Counter
from tests.stores.proxy import Proxy
from waypost import (
    PostgresWorkflowCheckpointStore,
    WorkflowCheckpoint,
    WorkflowClient,
    WorkflowStoreError,
    open_store,
    resume_workflow,
)
from waypost.stores import journal
from waypost.stores.postgres import pool, watchdog


@pytest.fixture(scope="module")
def server():
    with Postgres() as own:
        yield own


@pytest.fixture
async def proxy(postgres):
    async with Proxy(postgres) as running:
        yield running


@pytest.fixture
async def store(proxy):
    async with open_store(f"{proxy.dsn}?namespace={uuid.uuid4().hex}") as opened:
        await opened.load_latest("none")
        yield opened


async def at_each_commit(proxy, scenario):
    """Play it again and again, losing the first reply, then the second, until none is left to lose."""
    for nth in itertools.count(1):
        proxy.lose(nth)
        await scenario(f"key {nth}")
        if proxy.until_loss:
            assert nth > 1
            return


async def test_a_lost_reply_neither_loses_nor_doubles_a_transition(proxy, store):
    async def scenario(key):
        counter = Counter(store)
        await counter.check(await counter.run(key))
        assert counter.ran == [0, 1, 2]

    await at_each_commit(proxy, scenario)


async def test_a_lost_reply_to_a_group_harms_none_of_its_runs(proxy, store):
    async def scenario(key):
        counter = Counter(store, steps=2)
        results = await asyncio.gather(*(counter.run(f"{key}.{n}") for n in range(4)))
        assert [result.state["count"] for result in results] == [2] * 4
        assert sorted(counter.ran) == [0] * 4 + [1] * 4
        await counter.check(results[-1])

    await at_each_commit(proxy, scenario)


async def test_an_answer_whose_reply_is_lost_counts_once(proxy, store):
    async def scenario(key):
        counter = Counter(store, steps=2, interrupt_before=["add_1"])
        waiting = await counter.run(key)
        result = await resume_workflow(counter.flow, waiting.run_id, interrupt_id=waiting.interrupts[0].interrupt_id)
        assert (result.status, counter.ran) == ("completed", [0, 1])
        assert [event.type for event in result.trace].count("workflow-resume") == 1

    await at_each_commit(proxy, scenario)


async def test_the_store_s_own_methods_answer_rightly_after_a_lost_reply(proxy, store):
    async def scenario(key):
        first, second = (WorkflowCheckpoint(f"{key}#{n}", key, "flow", "1", "digest", n) for n in range(2))
        assert await store.append(first) == first
        assert await store.save(second) == second.checkpoint_id
        assert await store.delete(first.checkpoint_id) is True
        lease = await store.leases.acquire(key, owner_id="owner", ttl_ms=60_000)
        assert lease.fencing_token == 1
        assert await store.leases.release(key, token=lease.token) is True
        assert await store.list(key) == [second]

    await at_each_commit(proxy, scenario)


@pytest.fixture
def impatient(monkeypatch):
    """Only the watchdog's question to the server can end a silence before the test gives up."""
    monkeypatch.setattr(watchdog, "LATE_SECONDS", 0.05)
    monkeypatch.setattr(watchdog, "UNKNOWN_SECONDS", 600)
    monkeypatch.setattr(pool, "STALL_SECONDS", 600)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("lost", ["request", "reply"])
@pytest.mark.parametrize("words", [b"FOR UPDATE", b"COMMIT\0", b"BEGIN ISO", b"waypost_commit_", b"waypost_snapshots"])
async def test_a_connection_that_goes_silent_is_replaced(proxy, words, lost):
    # Without a cache of statements, each one's text passes the proxy.
    async with open_store(f"{proxy.dsn}?namespace={uuid.uuid4().hex}&statement_cache_size=0") as store:
        counter = Counter(store, steps=2, interrupt_before=["add_1"])
        waiting = await counter.run()
        proxy.silence(words, lost)
        async with asyncio.timeout(20):
            result = await resume_workflow(counter.flow, waiting.run_id, node_name="add_1")
        assert (result.status, counter.ran, proxy.silenced) == ("completed", [0, 1], 1)
        assert [event.type for event in result.trace].count("workflow-resume") == 1


@pytest.mark.usefixtures("impatient")
async def test_a_session_that_went_silent_with_a_run_locked_is_ended(proxy, store):
    run_id = (await Counter(store).run()).run_id

    async def lock_twice(tx):
        await journal.lock_head(tx, store.namespace, run_id)
        return await tx.rows("SELECT 'after the lock'")

    proxy.silence(b"after the lock", "request")
    async with asyncio.timeout(20):
        assert len(await store.database.write(lock_twice)) == proxy.silenced == 1


async def test_the_caller_s_pool_recovers_with_no_connection_left_to_ask_the_server_on(proxy, monkeypatch):
    async with asyncpg.create_pool(proxy.dsn, min_size=1, max_size=1) as given:
        counter = Counter(PostgresWorkflowCheckpointStore(pool=given, namespace=uuid.uuid4().hex))
        await counter.run()
        monkeypatch.setattr(watchdog, "LATE_SECONDS", 0.05)
        monkeypatch.setattr(watchdog, "UNKNOWN_SECONDS", 0.2)
        proxy.silence(b"BEGIN ISO", "reply")
        async with asyncio.timeout(20):
            await counter.check(await counter.run("key"))
    assert proxy.silenced == 1


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("through", ["postgres", "pgbouncer"])
async def test_a_slow_statement_is_not_taken_for_silence(request, through):
    tries = []

    async def sleep(tx):
        tries.append(1)
        await tx.rows("SELECT pg_sleep(0.5)")

    async with open_store(request.getfixturevalue(through).dsn) as store:
        await store.database.write(sleep)
        await store.database.read(sleep)
    assert len(tries) == 2


async def test_a_locked_run_is_waited_for_past_the_server_s_statement_timeout(postgres):
    namespace, holders = uuid.uuid4().hex, []

    async def lock_the_run():
        await other.execute(f"BEGIN; SELECT FROM waypost_runs WHERE namespace = '{namespace}' FOR UPDATE")
        holders.append(asyncio.create_task(other.execute("SELECT pg_sleep(1); COMMIT")))

    async with open_store(postgres.dsn) as store:
        await store.list("none")
    other = await asyncpg.connect(postgres.dsn)
    async with open_store(f"{postgres.dsn}?namespace={namespace}&statement_timeout=200") as store:
        counter = Counter(store, meanwhile={1: lock_the_run})
        await counter.check(await counter.run())
    await holders[0]
    await other.close()
    assert counter.ran == [0, 1, 2]


async def test_a_client_that_stalls_with_a_run_locked_is_cut_off(postgres, monkeypatch):
    monkeypatch.setattr(pool, "STALL_SECONDS", 0.3)
    url = f"{postgres.dsn}?namespace={uuid.uuid4().hex}"
    locked, woken = threading.Event(), threading.Event()

    async def stall(tx):
        if not locked.is_set():
            await tx.rows("SELECT 1 FROM waypost_runs WHERE namespace = $1 FOR UPDATE", store.namespace)
            locked.set()
            await until(woken.is_set)

    async def lock_the_run():
        stalled.append(other.database.write(stall))
        await until(locked.is_set)

    async with open_store(url) as store, open_store(url) as other:
        stalled, counter = [], Counter(store, meanwhile={1: lock_the_run})
        await counter.check(await counter.run())
        woken.set()
        await stalled[0]


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_busy_runs_ride_out_a_restart(server, mode):
    restarts = []

    async def restart():
        restarts.append(asyncio.create_task(asyncio.to_thread(server.restart, mode)))

    async def wait_for_it():
        await asyncio.gather(*restarts)

    async with open_store(f"{server.dsn}?namespace={uuid.uuid4().hex}") as store:
        counters = [Counter(store, 30, {29: wait_for_it}) for _ in range(3)]
        counters[0].meanwhile[5] = restart
        results = await asyncio.gather(*(counter.run() for counter in counters))
        for counter, result in zip(counters, results, strict=True):
            await counter.check(result)
            assert counter.ran == list(range(30))
        assert len(await WorkflowClient(store).runs()) == 3


async def test_a_long_outage_stops_the_run_and_it_continues_when_the_server_is_back(server, monkeypatch):
    monkeypatch.setattr(pool, "OUTAGE_SECONDS", 0.1)
    async with open_store(server.dsn) as store:
        counter = Counter(store, meanwhile={1: lambda: asyncio.to_thread(server.stop)})
        try:
            with pytest.raises(WorkflowStoreError, match=f"127.0.0.1:{server.port}") as raised:
                await counter.run("key")
        finally:
            monkeypatch.undo()
            server.start()
        assert server.password not in str(raised.value)
        assert counter.ran == [0, 1]
        await counter.check(await counter.run("key"))
