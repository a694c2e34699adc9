import asyncio
import collections
import logging
import threading

import pytest

from tests.workers.kit import HOUR_MS, approve, chain, draft, gated, send, suspended, types, until
from waypost import (
    InMemoryAgentRunStore,
    InMemoryWorkflowLeaseManager,
    ValidationError,
    Worker,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowStep,
    WorkflowStoreError,
    open_store,
    retry_workflow,
    start_workflow,
)


async def test_a_queued_run_waits_for_a_worker_which_runs_it_with_its_deps(store, client):
    async def greet(ctx):
        return f"{ctx.deps} {ctx.input}{ctx.state['mark']}"

    workflow = chain(store, greet)
    run_id = await start_workflow(workflow, prompt="world", state={"mark": "!"})
    assert (await client.get(run_id)).step_results == []
    async with Worker([workflow], deps="hello"):
        assert (await client.wait(run_id)).text == "hello world!"


async def test_queueing_with_a_known_key_gives_the_same_run(store, client):
    workflow = chain(store, draft)
    ids = await asyncio.gather(*(start_workflow(workflow, prompt="a", idempotency_key="k") for _ in range(5)))
    assert set(ids) == {run.run_id for run in await client.runs()} == {ids[0]}
    with pytest.raises(WorkflowConflictError, match="another prompt"):
        await start_workflow(workflow, prompt="b", idempotency_key="k")


async def test_workers_share_a_queue_and_run_each_step_once(store, client):
    calls = collections.Counter()

    async def count(ctx):
        calls[ctx.run_id] += 1

    workflow = chain(store, count, send)
    async with Worker(workflow, concurrency=4), Worker(workflow, concurrency=4), Worker(workflow):
        ids = await asyncio.gather(*(start_workflow(workflow) for _ in range(60)))
        assert {(await client.wait(run_id)).status for run_id in ids} == {"completed"}
    assert calls == dict.fromkeys(ids, 1)


async def test_a_worker_keeps_to_its_concurrency_and_takes_the_oldest_first(store, client):
    started, go = [], asyncio.Event()

    async def hold(ctx):
        started.append(ctx.run_id)
        await go.wait()

    workflow = chain(store, hold)
    ids = [await start_workflow(workflow) for _ in range(6)]
    async with Worker(workflow, concurrency=2):
        await until(lambda: len(started) == 2)
        assert [await store.leases.get(run_id) is not None for run_id in ids] == [True] * 2 + [False] * 4
        go.set()
        await client.wait(ids[-1])


async def test_an_answer_from_a_client_wakes_the_run(store, client):
    workflow = gated(store, draft, send)
    async with Worker(workflow):
        run_id = await start_workflow(workflow)
        await approve(client, run_id)
        assert (await client.wait(run_id)).text == "sent"


async def test_a_worker_serves_two_versions_and_leaves_other_definitions_alone(store, client):
    def version(number):
        step = WorkflowStep("say", executor=lambda ctx: number)
        return WorkflowBuilder("flow", definition_version=number).add_step(step).build(checkpoint_store=store)

    one, two, three = map(version, "123")
    ids = [await start_workflow(workflow) for workflow in (three, one, two)]
    async with Worker([one, two]):
        assert [(await client.wait(run_id)).text for run_id in ids[1:]] == ["1", "2"]
        assert await client.is_served(one.definition_digest)
        assert [await client.is_stranded(run_id) for run_id in ids] == [True, False, False]
    assert not await client.is_served(one.definition_digest)
    assert types(await client.get(ids[0])) == ["workflow-start"]


async def test_a_worker_leaves_a_run_to_its_live_owner(store, client):
    calls, go = [], asyncio.Event()

    async def hold(ctx):
        calls.append(ctx.input)
        if ctx.input == "direct":
            await go.wait()

    workflow = chain(store, hold)
    direct = asyncio.create_task(workflow.run(prompt="direct"))
    await until(lambda: calls)
    assert not await client.is_stranded((await client.runs())[0].run_id)
    async with Worker(workflow):
        await client.wait(await start_workflow(workflow, prompt="queued"))
        go.set()
        assert (await direct).status == "completed"
    assert calls == ["direct", "queued"]


async def test_runs_on_a_thread_take_turns_and_each_starts_from_the_last(store, client):
    async def turns(ctx):
        await asyncio.sleep(0.002)
        if ctx.input == "bad":
            raise ValueError("no")
        return [*ctx.state.get("turns", []), ctx.input]

    workflow = chain(store, turns)
    async with Worker(workflow), Worker(workflow):
        ids = [await start_workflow(workflow, prompt=each, thread_id="t") for each in ("a", "b", "bad", "c", "d")]
        assert (await client.wait(ids[-1])).state["turns"] == list("abcd")


async def test_a_waiting_run_holds_up_only_its_own_thread_until_it_is_cancelled(store, client):
    waits, passes = gated(store, send), chain(store, draft)
    async with Worker([waits, passes]):
        first = await start_workflow(waits, thread_id="t")
        behind = await start_workflow(passes, thread_id="t")
        await client.wait(first)
        await client.wait(await start_workflow(passes, thread_id="other"))
        assert types(await client.get(behind)) == ["workflow-start"]
        await client.cancel(first)
        assert (await client.wait(behind)).status == "completed"


async def test_stopping_lets_the_running_step_finish_and_starts_no_other(store, client):
    calls, go = [], asyncio.Event()

    async def slow(ctx):
        calls.append("slow")
        await go.wait()

    workflow = chain(store, slow, send)
    run_id = await start_workflow(workflow)
    async with Worker(workflow) as worker:
        await until(lambda: calls)
        worker.stop()
        asyncio.get_running_loop().call_later(0.02, go.set)
    assert [step.name for step in (await client.get(run_id)).step_results] == ["slow"]
    assert await store.leases.get(run_id) is None
    async with worker:
        result = await client.wait(run_id)
    assert (result.text, calls) == ("sent", ["slow"])
    assert "workflow-recovered" not in types(result)


async def test_a_step_that_outlasts_the_grace_is_stopped_and_uses_up_no_attempt(store, client):
    seen = []

    async def endless(ctx):
        seen.append((ctx.attempt, ctx.idempotency_key))
        if len(seen) == 1:
            await asyncio.Event().wait()

    workflow = chain(store, endless)
    run_id = await start_workflow(workflow)
    async with Worker(workflow, grace_ms=20):
        await until(lambda: seen)
    async with Worker(workflow):
        assert (await client.wait(run_id)).status == "completed"
    assert seen == [seen[0]] * 2


async def test_cancelling_the_workers_task_hands_its_runs_back(store):
    started = asyncio.Event()

    async def endless(ctx):
        started.set()
        await asyncio.Event().wait()

    workflow = chain(store, endless)
    run_id = await start_workflow(workflow)
    serving = asyncio.create_task(Worker(workflow).run())
    await started.wait()
    serving.cancel()
    await asyncio.wait([serving])
    assert await store.leases.get(run_id) is None


async def test_a_worker_runs_on_another_thread_and_is_stopped_from_this_one(store, client):
    workflow = chain(store, send)
    worker = Worker(workflow)
    thread = threading.Thread(target=asyncio.run, args=[worker.run()])
    thread.start()
    assert (await client.wait(await start_workflow(workflow))).text == "sent"
    worker.stop()
    await until(lambda: not thread.is_alive())


async def test_a_cancel_stops_the_step_in_the_worker(store, client):
    events = []

    async def endless(ctx):
        try:
            events.append("began")
            await asyncio.Event().wait()
        finally:
            events.append("ended")

    workflow = chain(store, endless)
    async with Worker(workflow):
        run_id = await start_workflow(workflow)
        await until(lambda: events)
        assert (await client.cancel(run_id, reason="enough")).status == "cancelled"
        await until(lambda: events == ["began", "ended"])


async def test_bad_runs_are_logged_and_set_aside_while_others_go_on(store, client, caplog):
    async def maybe(ctx):
        if ctx.input == "exit":
            raise SystemExit(3)
        if ctx.input == "raise":
            raise ValueError("no")

    workflow = chain(store, maybe)
    exits, raises, damaged = [await start_workflow(workflow, prompt=each) for each in ("exit", "raise", "")]
    sql = "UPDATE waypost_entries SET checksum = 0 WHERE run_id = $1"
    await store.database.write(lambda tx: tx.execute(sql, damaged))
    async with Worker(workflow, concurrency=1):
        assert (await client.wait(await start_workflow(workflow))).status == "completed"
        assert (await client.wait(raises)).status == "failed"
    assert f"Run {exits} stopped" in caplog.text
    assert f"Run {damaged} is damaged" in caplog.text
    assert len(await client.runs()) == 4


async def test_a_run_that_keeps_stopping_is_set_aside_for_longer_each_time(memory, caplog):
    async def exits(ctx):
        raise SystemExit

    async def pause_ms():
        lease = await memory.leases.get(run_id)
        return lease and lease.expires_at_ms - lease.acquired_at_ms

    async def reached(wanted_ms):
        return await pause_ms() == wanted_ms

    workflow = chain(memory, exits)
    run_id = await start_workflow(workflow)
    async with Worker(workflow):
        await until(lambda: reached(1000))
    assert caplog.text.count(f"Run {run_id} stopped") == 2


async def test_a_worker_logs_each_run_and_fills_the_run_store(memory, caplog):
    caplog.set_level(logging.INFO, "waypost.worker")
    run_store = InMemoryAgentRunStore()
    workflow = chain(memory, send, run_store=run_store)
    async with Worker(workflow):
        run_id = await start_workflow(workflow)
        await until(lambda: f"Run {run_id} of flow is completed." in caplog.messages)
    assert (await run_store.load(run_id)).status == "completed"


async def test_a_retry_of_a_workers_failed_run_pays_once_and_asks_nothing_again(store, client):
    charges, mended = [], False

    async def pay(ctx):
        await ctx.once("charge", charges.append, 5)
        if not mended:
            raise ConnectionError("down")

    workflow = gated(store, draft, pay)
    async with Worker(workflow):
        run_id = await start_workflow(workflow)
        await approve(client, run_id)
        assert (await client.wait(run_id)).status == "failed"
        mended = True
        retried = await retry_workflow(workflow, run_id)
    assert (retried.status, retried.forked_from_run_id, charges) == ("completed", run_id, [5])
    assert (await retry_workflow(workflow, run_id)).run_id == retried.run_id
    with pytest.raises(WorkflowConflictError, match="Only a failed run"):
        await retry_workflow(workflow, retried.run_id)


async def test_waiting_runs_hold_no_task_and_no_lease(store, client):
    async def nap(ctx):
        await ctx.sleep("nap", HOUR_MS)

    workflow = chain(store, nap)
    async with Worker(workflow, concurrency=3):
        await suspended(client, await start_workflow(workflow))  # By now it has started its chores.
        idle = len(asyncio.all_tasks())
        ids = [await start_workflow(workflow) for _ in range(12)]
        for run_id in ids:
            await suspended(client, run_id)
            assert await store.leases.get(run_id) is None
        await until(lambda: len(asyncio.all_tasks()) <= idle)


@pytest.mark.parametrize("workflows", [[], "flow", [WorkflowBuilder("unbuilt")], None])
def test_a_worker_needs_built_workflows(workflows):
    with pytest.raises(ValidationError, match="built workflows"):
        Worker(workflows)


async def test_a_worker_refuses_what_it_could_not_serve(memory):
    for workflows, message in [
        ([chain(memory, send), chain(open_store("memory://"), draft)], "share one store"),
        ([chain(memory, send), chain(memory, send)], "another definition_version"),
        ([chain(memory, send, lease_manager=InMemoryWorkflowLeaseManager())], "its own leases"),
    ]:
        with pytest.raises(ValidationError, match=message):
            await Worker(workflows).run()
    async with Worker(chain(memory, send)) as worker:
        with pytest.raises(ValidationError, match="already running"):
            await worker.run()


async def test_a_store_that_is_wrong_from_the_start_is_an_error(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("Not a database, but long enough to be taken for one." * 20)
    with pytest.raises(WorkflowStoreError, match="not a Waypost store"):
        await Worker(chain(path, send)).run()


async def test_a_worker_stays_in_its_namespace(tmp_path):
    from waypost import SQLiteWorkflowCheckpointStore as SQLite

    async with SQLite(tmp_path / "db", namespace="a") as ours, SQLite(tmp_path / "db", namespace="b") as theirs:
        workflow = chain(ours, send)
        foreign = await start_workflow(workflow.with_store(theirs))
        async with Worker(workflow):
            await WorkflowClient(ours).wait(await start_workflow(workflow))
            assert await WorkflowClient(theirs).is_stranded(foreign)
        assert types(await WorkflowClient(theirs).get(foreign)) == ["workflow-start"]


async def test_a_worker_does_not_take_over_its_own_run_when_the_lease_has_lapsed(store, client):
    calls, release = [], asyncio.Event()

    async def charge(ctx):
        calls.append(ctx.input)
        if ctx.input == "slow":
            await release.wait()

    flow = chain(store, charge, lease_ttl_ms=HOUR_MS)
    slow = await start_workflow(flow, prompt="slow")
    async with Worker([flow]):
        await until(lambda: calls)
        lapse = "UPDATE waypost_leases SET expires_at_ms = 0 WHERE namespace = $1"
        await store.database.write(lambda tx: tx.execute(lapse, store.namespace))
        await client.wait(await start_workflow(flow, prompt="quick"))
        release.set()
        assert ((await client.wait(slow)).status, calls) == ("completed", ["slow", "quick"])


async def test_a_threads_queue_moves_on_however_its_runs_end(store, client):
    flow = gated(store, send)
    first = (await flow.run(thread_id="chat")).run_id
    queued = [await start_workflow(flow, thread_id="chat") for _ in range(8)]
    async with Worker([flow]):
        await client.delete(first, force=True)
        await suspended(client, queued[0])
        await asyncio.gather(*map(client.cancel, queued[:6]))
        for run_id in queued[6:]:
            await approve(client, run_id)
        assert (await client.wait(queued[-1], until_finished=True)).status == "completed"
