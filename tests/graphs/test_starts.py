"""Idempotent starts, and the store that a run goes to."""

import asyncio
import concurrent.futures
import os
import subprocess

import pytest

from tests.graphs.kit import Hold, abandon, graph, launch, until
from waypost import AgentSession, WorkflowConflictError, open_store, resume_workflow


@pytest.mark.parametrize(
    ("work", "gates", "status"), [("a", [], "completed"), (OSError(), [], "failed"), ("a", ["a"], "suspended")]
)
async def test_a_known_key_returns_its_finished_or_waiting_run(step, store, work, gates, status):
    flow = graph([step("a", work)], interrupt_after=gates, checkpoint_store=store)
    first = await flow.run(idempotency_key="key", prompt="go", state={"n": 1, "m": 2})
    again = await flow.run(idempotency_key="key", prompt="go", state={"m": 2, "n": 1}, recover_running=False)
    assert (again.status, again.checkpoint, again.text, step.ran) == (status, first.checkpoint, first.text, ["a"])


@pytest.mark.parametrize(
    ("name", "inputs", "cause"),
    [
        ("other", {}, "another workflow"),
        ("flow", {"prompt": "stop"}, "another prompt"),
        ("flow", {"state": {"n": 2}}, "another first state"),
        ("flow", {"state": {"n": True}}, "another first state"),
        ("flow", {"state": None, "session": AgentSession(state={"n": 2})}, "another first state"),
    ],
)
async def test_a_key_used_for_other_work_is_a_conflict(step, name, inputs, cause):
    store, same = open_store("memory://"), {"idempotency_key": "key", "prompt": "go", "state": {"n": 1}}
    first = await graph([step("a")], checkpoint_store=store).run(**same)
    with pytest.raises(WorkflowConflictError, match=cause) as caught:
        await graph([step("a")], name=name, checkpoint_store=store).run(**same | inputs)
    assert (caught.value.run_id, step.ran) == (first.run_id, ["a"])


async def test_a_run_is_continued_only_once_its_owner_is_gone(step, store):
    hold = Hold()
    flow = graph([step("a"), step("b", hold)], "a>b", checkpoint_store=store)
    task, run_id = await launch(flow)
    await until(lambda: hold.entered)
    for rival in flow.run(idempotency_key="key"), resume_workflow(flow, run_id):
        with pytest.raises(WorkflowConflictError) as caught:
            await rival
        assert caught.value.run_id == run_id
    await abandon(task)
    hold.release()
    with pytest.raises(WorkflowConflictError, match="recover_running"):
        await flow.run(idempotency_key="key", recover_running=False)
    result = await flow.run(idempotency_key="key")
    assert (result.run_id, result.status, step.ran) == (run_id, "completed", ["a", "b", "b"])


async def test_starts_that_race_make_one_run(step, store):
    flow = graph([step("a")], checkpoint_store=store)
    results = await asyncio.gather(*(flow.run(idempotency_key="key") for _ in range(8)), return_exceptions=True)
    assert (len({each.run_id for each in results}), step.ran) == (1, ["a"])


async def test_checkpoints_name_their_writer_but_not_its_secret(step, store):
    leases = []

    async def look(ctx):
        leases.append(await flow.lease_manager.get(ctx.run_id))

    flow = graph([step("a", look)], checkpoint_store=store)
    checkpoints = await store.list_checkpoints((await flow.run()).run_id)
    assert checkpoints[1].metadata["execution_lease"] == {"owner_id": leases[0].owner_id, "fencing_token": 1}
    assert leases[0].token not in repr(checkpoints)


async def test_with_store_gives_a_copy_on_another_store(step, store):
    flow = graph([step("a")])
    moved = flow.with_store(store)
    run_id = (await moved.run()).run_id
    assert moved.definition_digest == flow.definition_digest
    assert (await store.load_latest(run_id)).status == "completed"
    assert await flow.checkpoint_store.load_latest(run_id) is None


async def test_with_memory_as_the_default_each_workflow_has_its_own_store(step):
    for _ in range(2):
        flow = graph([step("a")])
        await flow.run(idempotency_key="key"), await flow.run(idempotency_key="key")
    assert step.ran == ["a", "a"]


async def test_the_default_store_is_made_on_first_use_private_and_ignored_by_git(step, tmp_path, monkeypatch):
    monkeypatch.delenv("WAYPOST_STORE")
    monkeypatch.chdir(tmp_path)
    flow = graph([step("a")])
    assert list(tmp_path.iterdir()) == []
    run_id = (await flow.run()).run_id
    async with open_store(tmp_path / ".waypost/waypost.db") as store:
        assert (await store.load_latest(run_id)).status == "completed"
    assert os.name != "posix" or (tmp_path / ".waypost").stat().st_mode & 0o077 == 0
    subprocess.run(["git", "init", "--quiet"], check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""
    await flow.checkpoint_store.close()


async def test_waypost_store_names_another_default(step, store_url, monkeypatch):
    flow = graph([step("a")])
    monkeypatch.setenv("WAYPOST_STORE", store_url)
    run_id = (await flow.run()).run_id
    async with flow.checkpoint_store, open_store(store_url) as store:
        assert (await store.load_latest(run_id)).status == "completed"


def test_run_sync_uses_one_store_from_several_loops_and_threads(step, store):
    flow = graph([step("a", lambda ctx: ctx.input)], checkpoint_store=store)
    assert [flow.run_sync(prompt=prompt).text for prompt in "xy"] == ["x", "y"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: flow.run_sync(prompt=prompt).text, "abcdefgh")) == [*"abcdefgh"]
