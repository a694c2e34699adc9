import asyncio

import pytest

from tests.workers.kit import HOUR_MS, chain, draft, gated, send, until
from waypost import (
    ValidationError,
    Worker,
    WorkflowClient,
    WorkflowInterruptError,
    WorkflowRunNotFoundError,
    WorkflowStoreError,
    WorkflowTimeoutError,
    start_workflow,
)


def ids(page):
    return [each.run_id for each in page]


async def all_pages(fetch, **filters):
    found = list(page := await fetch(**filters))
    while page.next is not None:
        found += (page := await fetch(after=page.next, **filters))
    return found


async def test_runs_are_listed_newest_first_by_each_filter(store, client, clock):
    done = (await chain(store, send).run(idempotency_key="order-1", thread_id="t")).run_id
    clock.advance(HOUR_MS)
    noon = clock.now_ms()
    waiting = (await gated(store, send).run(idempotency_key="order-2")).run_id
    queued = await start_workflow(chain(store, send))
    for filters, expected in [
        ({}, [queued, waiting, done]),
        ({"workflow": "flow"}, [queued, done]),
        ({"workflow": "flow", "status": "completed"}, [done]),
        ({"status": ["suspended", "running"]}, [queued, waiting]),
        ({"status": []}, []),
        ({"thread_id": "t"}, [done]),
        ({"since_ms": noon}, [queued, waiting]),
        ({"until_ms": noon}, [done]),
        ({"search": "order-"}, [waiting, done]),
        ({"search": "order-", "status": "completed"}, [done]),
        ({"search": queued[:12]}, [queued]),
        ({"search": queued[3:12]}, [queued]),
    ]:
        assert ids(await client.runs(**filters)) == expected, filters
        assert ids(await all_pages(client.runs, limit=1, **filters)) == expected, filters
    assert await client.workflows() == ["flow", "gated"]


async def test_a_page_neither_repeats_nor_skips_when_runs_arrive(store, client):
    workflow = chain(store, send)
    earlier = [await start_workflow(workflow) for _ in range(4)]
    first = await client.runs(limit=2)
    await start_workflow(workflow)
    second = await client.runs(limit=2, after=first.next)
    assert (ids(first + second), second.next) == (earlier[::-1], None)


@pytest.mark.parametrize("text", ["%", "_", "'; DROP TABLE waypost_runs; --", "../<b>?$1", "é😀"])
async def test_a_filter_is_taken_literally(store, client, text):
    await gated(store, send).run(idempotency_key="plain", thread_id="plain")
    odd = await gated(store, send, name=text).run(idempotency_key=text, thread_id=text)
    for name in ("workflow", "thread_id", "search"):
        assert ids(await client.runs(**{name: text})) == [odd.run_id]
    assert ids(await client.inbox(workflow=text)) == [odd.run_id]


@pytest.mark.parametrize(
    "bad", [{"workflow": "a\0"}, {"status": "done"}, {"limit": 0}, {"limit": "5"}, {"after": -1}, {"since_ms": 2**70}]
)
async def test_a_bad_filter_is_refused_by_name(memory, bad):
    with pytest.raises(ValidationError, match=next(iter(bad))):
        await WorkflowClient(memory).runs(**bad)


async def test_the_inbox_has_the_open_questions_oldest_first(store, client):
    workflow = gated(store, draft, send, reason="Send it?", show=["draft"])
    first, second, third = [await workflow.run(prompt=name) for name in "abc"]
    inbox = await all_pages(client.inbox, limit=2)
    assert [item.interrupt.payload["draft"] for item in inbox] == ["draft of a", "draft of b", "draft of c"]
    assert inbox[0].interrupt == first.interrupts[0]
    await client.answer(first.run_id, first.interrupts[0].interrupt_id, by="ada")
    await client.cancel(third.run_id)
    assert ids(await client.inbox()) == [second.run_id]
    with pytest.raises(WorkflowInterruptError, match="already approved by ada"):
        await client.answer(first.run_id, first.interrupts[0].interrupt_id)


async def test_every_call_says_when_there_is_no_such_run(client):
    for call in (client.get, client.summary, client.wait, client.cancel, client.delete, client.compact, client.resolve):
        with pytest.raises(WorkflowRunNotFoundError, match="wf_none"):
            await call("wf_none")
    for call in (client.signal("wf_none", "go"), client.answer("wf_none", "id"), anext(client.follow("wf_none"))):
        with pytest.raises(WorkflowRunNotFoundError, match="wf_none"):
            await call


async def test_a_run_is_found_by_the_beginning_of_its_id(store, client):
    run_id, _ = [await start_workflow(chain(store, send)) for _ in range(2)]
    assert await client.resolve(run_id[:15]) == await client.resolve(run_id[3:15]) == run_id
    with pytest.raises(WorkflowRunNotFoundError, match="more than one"):
        await client.resolve("wf_")


async def test_a_wait_that_times_out_says_that_no_worker_has_the_run(store, client):
    run_id = await start_workflow(chain(store, send))
    with pytest.raises(WorkflowTimeoutError, match="No live worker"):
        await client.wait(run_id, timeout_ms=0)
    assert (await client.wait((await chain(store, send).run()).run_id, timeout_ms=0)).text == "sent"


async def test_a_follower_that_reconnects_anywhere_has_no_gap_and_no_repeat(store, client):
    result = await chain(store, draft, send).run()
    everything = [event async for event in client.follow(result.run_id)]
    assert [event.type for event in everything] == [event.type for event in result.trace]
    for index, event in enumerate(everything):
        assert [each async for each in client.follow(result.run_id, event.position)] == everything[index + 1 :]


async def test_a_follower_gets_every_token_of_a_worker_between_the_steps_start_and_finish(store, client):
    async def speak(ctx):
        for word in range(200):
            ctx.emit(word, kind="token")
            await asyncio.sleep(0)

    def report(ctx):
        ctx.emit({"done": True})

    workflow = chain(store, speak, report)
    async with Worker(workflow):
        run_id = await start_workflow(workflow)
        events = [event async for event in client.follow(run_id)]
    told = [event.type or event.data for event in events if event.path and event.type != "workflow-edge-decisions"]
    start, finish = "workflow-step-start", "workflow-step-finish"
    assert told == [start, *range(200), finish, start, {"done": True}, finish]


async def test_tokens_reach_a_follower_while_the_step_runs_and_not_again_after_a_reconnect(store, client):
    go = asyncio.Event()

    async def speak(ctx):
        ctx.emit("first", kind="token")
        await go.wait()

    workflow = chain(store, speak)
    async with Worker(workflow):
        run_id = await start_workflow(workflow)
        async for token in client.follow(run_id):
            if token.kind == "token":
                break
        go.set()
        rest = [event.kind async for event in client.follow(run_id, token.position)]
    assert (token.data, token.path, token.attempt, set(rest)) == ("first", "speak", 1, {"transition"})


async def test_a_follower_can_stop_at_a_suspension_or_go_through_it(store, client):
    workflow, seen = gated(store, draft, send), []

    async def follow():
        async for event in client.follow(result.run_id):
            seen.append(event.type)

    result = await workflow.run()
    assert [event.type async for event in client.follow(result.run_id, until_finished=False)][-1] == (
        "workflow-interrupt"
    )
    following = asyncio.create_task(follow())
    await until(lambda: "workflow-interrupt" in seen)
    await client.answer(result.run_id, result.interrupts[0].interrupt_id)
    async with Worker(workflow):
        await following
    assert seen == [event.type for event in (await client.get(result.run_id)).trace]


@pytest.mark.parametrize("which", ["MIN", "MAX"])
async def test_a_follower_is_told_of_a_missing_record(store, client, which):
    run_id = (await chain(store, draft, send).run()).run_id
    sql = f"""DELETE FROM waypost_entries
              WHERE position = (SELECT {which}(position) FROM waypost_entries WHERE run_id = $1)"""
    await store.database.write(lambda tx: tx.execute(sql, run_id))
    with pytest.raises(WorkflowStoreError, match=f"{run_id} is damaged"):
        await anext(client.follow(run_id))


async def test_a_client_of_the_default_store_follows_the_environment(tmp_path, monkeypatch):
    async with WorkflowClient() as client:
        monkeypatch.setenv("WAYPOST_STORE", str(tmp_path / "other.db"))
        run_id = await start_workflow(chain(None, send))
        assert ids(await client.runs()) == [run_id]
