"""Workers as they are deployed: in processes of their own, which get signals and lose their database."""

import asyncio
import contextlib
import signal

import pytest

from tests.servers.postgres import PgBouncer, Postgres
from tests.workers import program
from tests.workers.kit import approve, chain, draft, gated, send, types, until
from tests.workers.processes import Fleet
from waypost import Worker, WorkflowClient, open_store, start_workflow
from waypost.runtime.workers import worker as worker_module

FOR_EVER_MS = 3_600_000


@pytest.fixture
async def store(store_url):
    async with open_store(store_url) as opened:
        yield opened


@pytest.fixture
def deploy(tmp_path):
    with contextlib.ExitStack() as stack:

        def deploy(url, lease_ttl_ms=FOR_EVER_MS, grace_ms=FOR_EVER_MS):
            return stack.enter_context(Fleet(program.__name__, tmp_path, url, lease_ttl_ms, grace_ms))

        yield deploy


async def held(fleet, store):
    """A worker, and the id of a run that it is in the middle of."""
    process = fleet.start()
    run_id = await start_workflow(program.build(store), prompt="hold")
    await until(lambda: fleet.notes(what="middle"))
    return process, run_id


def let_go(fleet):
    (fleet.folder / "go").touch()


def did(fleet, process):
    return [note.what for note in fleet.notes(pid=process.pid)]


async def exit_status(process):
    await until(lambda: process.poll() is not None)
    return process.returncode


async def test_sigterm_lets_the_step_finish_and_another_worker_goes_on_at_once(deploy, store_url, store, client):
    fleet = deploy(store_url)
    old, run_id = await held(fleet, store)
    old.terminate()
    new = fleet.start()
    await until(lambda: "Stopping" in fleet.log(old))
    let_go(fleet)
    result = await client.wait(run_id)
    assert (result.text, await exit_status(old)) == ("done", 0)
    assert (did(fleet, old), did(fleet, new)) == (["first", "charge", "middle"], ["last"])
    assert "workflow-recovered" not in types(result)


async def test_sigterm_hands_back_a_step_that_outlasts_the_grace(deploy, store_url, store, client):
    fleet = deploy(store_url, grace_ms=50)
    process, run_id = await held(fleet, store)
    process.terminate()
    assert await exit_status(process) == 0
    assert types(await client.get(run_id))[-1] == "workflow-released"
    assert await client.is_stranded(run_id)


async def test_a_killed_workers_run_is_taken_over_and_only_the_step_in_flight_repeats(deploy, store_url, store, client):
    fleet = deploy(store_url, lease_ttl_ms=1000 if "://" in store_url else FOR_EVER_MS)  # SQLite sees the death.
    old, run_id = await held(fleet, store)
    old.kill()
    await exit_status(old)
    new = fleet.start()
    let_go(fleet)
    result = await client.wait(run_id)
    assert (result.text, did(fleet, new)) == ("done", ["middle", "last"])
    assert len({note.key for note in fleet.notes(what="middle")}) == 1
    assert ([step.attempts for step in result.step_results], types(result).count("workflow-recovered")) == ([1] * 3, 1)


async def test_a_paused_worker_wakes_to_find_its_run_gone_and_serves_on(deploy, postgres):
    dsn = postgres.create_database()
    fleet = deploy(dsn, lease_ttl_ms=1000)
    async with WorkflowClient(dsn) as client:
        old, run_id = await held(fleet, client.store)
        old.send_signal(signal.SIGSTOP)
        new = fleet.start()
        await until(lambda: did(fleet, new))
        let_go(fleet)
        finished = await client.wait(run_id)
        new.kill()
        old.send_signal(signal.SIGCONT)
        await until(lambda: "taken over by another owner" in fleet.log(old))
        assert did(fleet, old) == ["first", "charge", "middle"]
        assert (await client.get(run_id)).checkpoint == finished.checkpoint
        assert (await client.wait(await start_workflow(program.build(client.store)))).text == "done"


async def test_a_follower_gets_the_tokens_of_a_worker_in_another_process_as_they_come(deploy, store_url, store, client):
    fleet, told = deploy(store_url), []
    fleet.start()
    async for event in client.follow(await start_workflow(program.build(store), prompt="hold")):
        if event.path == "middle" and (event.kind == "token" or event.type == "workflow-step-finish"):
            told.append(event.type or event.data)
            let_go(fleet)
    assert told == ["before", "after", "workflow-step-finish"]


async def test_a_worker_outlasts_an_outage_and_repeats_no_step(deploy):
    with Postgres() as postgres:
        fleet = deploy(postgres.dsn, lease_ttl_ms=1000)
        async with WorkflowClient(postgres.dsn) as client:
            process, run_id = await held(fleet, client.store)
            postgres.stop("immediate")
            let_go(fleet)
            await until(lambda: "WARNING The store cannot be reached" in fleet.log())
            postgres.start()
            assert (await client.wait(run_id)).text == "done"
            assert did(fleet, process) == ["first", "charge", "middle", "last"]
            assert (await client.wait(await start_workflow(program.build(client.store)))).text == "done"
        assert "The store is back." in fleet.log()
        postgres.stop("immediate")
        process.terminate()
        assert await exit_status(process) == 0


async def serves_one_by_one(url):
    """From a second store object, which shares nothing with the worker's but the database."""
    async with WorkflowClient(url) as client:
        workflow = gated(client.store, draft, send)
        for _ in range(2):
            run_id = await start_workflow(workflow)
            await approve(client, run_id)
            assert (await client.wait(run_id)).text == "sent"


async def test_an_idle_worker_is_woken_without_polling(store_url, store, monkeypatch):
    monkeypatch.setattr(worker_module, "_LOOK_SECONDS", 3600)
    async with Worker(gated(store, draft, send)):
        await serves_one_by_one(store_url)


async def test_a_worker_listens_again_when_its_connections_are_cut(postgres, monkeypatch):
    monkeypatch.setattr(worker_module, "_LOOK_SECONDS", 3600)
    dsn = postgres.create_database()
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    async with open_store(dsn) as store, Worker(gated(store, draft, send)):
        await serves_one_by_one(dsn)
        postgres.sql(f"SELECT pg_terminate_backend(pid) {others}", dsn)
        await serves_one_by_one(dsn)


async def test_behind_pgbouncer_workers_find_their_runs_by_polling(postgres):
    with PgBouncer(postgres) as bouncer:
        dsn = bouncer.create_database()
        async with open_store(dsn) as store:
            workflow = chain(store, draft, send)
            async with Worker([gated(store, draft, send), workflow]), Worker(workflow):
                await serves_one_by_one(dsn)
                ids = await asyncio.gather(*(start_workflow(workflow) for _ in range(30)))
                assert {(await WorkflowClient(store).wait(run_id)).text for run_id in ids} == {"sent"}
