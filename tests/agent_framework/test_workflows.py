import subprocess
import sys

import pytest
from agent_framework import FileCheckpointStorage, WorkflowBuilder, WorkflowContext, executor

from benchmarks.suites.agent_framework import conversation, texts
from tests.agent_framework import review
from waypost import WorkflowClient, WorkflowStoreError
from waypost.integrations.agent_framework import CheckpointNotSaved, WaypostCheckpointStorage


def test_a_workflow_that_is_killed_while_it_asks_resumes_in_a_new_process(store_url):
    command = [sys.executable, review.__file__, store_url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as asking:
        try:
            assert [asking.stdout.readline() for _ in range(2)] == ["drafting\n", "asking On tides\n"]
        finally:
            asking.kill()
    assert subprocess.check_output([*command, "approved"], text=True) == "On tides, approved (tides)\n"


async def test_a_class_that_is_not_allowed_stops_the_run_and_is_named(store):
    storage = WaypostCheckpointStorage(store)
    with pytest.raises(CheckpointNotSaved, match=r"review:Question.*allowed_checkpoint_types"):
        await review.review(storage).run("tides")
    assert not (await storage.get_latest(workflow_name="review")).pending_request_info_events


async def test_no_executor_runs_after_a_failed_save_and_the_run_continues_once_that_is_mended(store):
    ran = []

    async def rename(old, new):
        await store.database.write(lambda tx: tx.execute(f"ALTER TABLE waypost_{old} RENAME TO waypost_{new}"))

    @executor
    async def first(text: str, ctx: WorkflowContext[str]) -> None:
        ran.append("first")
        if len(ran) == 1:
            await rename("framework", "away")
        await ctx.send_message(text)

    @executor
    async def second(text: str, ctx: WorkflowContext[str, str]) -> None:
        ran.append("second")
        await ctx.yield_output(text)

    storage = WaypostCheckpointStorage(store)
    flow = WorkflowBuilder(name="two", start_executor=first, checkpoint_storage=storage).add_edge(first, second).build()
    try:
        with pytest.raises(CheckpointNotSaved) as raised:
            await flow.run("hello")
    finally:
        await rename("away", "framework")
    assert isinstance(raised.value.__cause__, WorkflowStoreError)
    assert ran == ["first"]
    latest = await storage.get_latest(workflow_name="two")
    assert (await flow.run(checkpoint_id=latest.checkpoint_id)).get_outputs() == ["hello"]


@pytest.mark.parametrize("in_state", [False, True])
async def test_a_conversation_takes_under_a_fifth_of_the_bytes_of_the_frameworks_files(store, tmp_path, in_state):
    for storage in WaypostCheckpointStorage(store), FileCheckpointStorage(tmp_path / "files"):
        assert await conversation(20, storage, in_state=in_state)() == texts(20)
    sql = "SELECT sum(length(data)) FROM waypost_framework WHERE namespace = $1"
    [[stored]] = await store.database.read(lambda tx: tx.rows(sql, store.namespace))
    assert stored < 1.2 * sum(map(len, texts(20)))
    assert stored < sum(file.stat().st_size for file in (tmp_path / "files").iterdir()) / 5


async def test_waypost_s_own_tools_neither_see_nor_remove_these_checkpoints(store):
    storage = WaypostCheckpointStorage(store, allowed_checkpoint_types=[review.Question])
    await review.review(storage).run("tides")
    saved = await storage.list_checkpoint_ids(workflow_name="review")
    await WorkflowClient(store).prune(older_than_ms=0)
    assert await store.list() == []
    assert await storage.list_checkpoint_ids(workflow_name="review") == saved != []
