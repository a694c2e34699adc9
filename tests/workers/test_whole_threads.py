"""Reading and deleting a conversation."""

import operator

import pytest

from tests.attachments.kit import note, stored_bytes
from tests.workers.kit import chain
from waypost import Removal, WorkflowClient, WorkflowConflictError, WorkflowFunctionResult, start_workflow


async def remember(ctx):
    assert ctx.input != "fail"
    return WorkflowFunctionResult(None, {"said": [ctx.input]})


async def test_a_thread_is_read_and_deleted_as_a_whole(store):
    flow, client = chain(store, remember, reducers={"said": operator.add}), WorkflowClient(store)
    run_ids = [(await flow.run(prompt=each, thread_id="ada")).run_id for each in ("one", [note("two")], "fail")]
    run_ids.append(await start_workflow(flow, prompt="later", thread_id="ada"))
    await flow.run(prompt="other", thread_id="bob")

    thread = await client.thread("ada")
    assert [turn.run_id for turn in thread.turns] == run_ids
    assert [turn.status for turn in thread.turns] == ["completed", "completed", "failed", "running"]
    assert (thread.state["said"][0], await thread.state["said"][1][0].read()) == ("one", b"two")

    with pytest.raises(WorkflowConflictError, match=f"busy with run {run_ids[-1]}"):
        await client.delete_thread("ada")
    expected = await client.delete_thread("ada", force=True, dry_run=True)
    assert await client.delete_thread("ada", force=True) == Removal(sorted(run_ids), expected.bytes)
    thread = await client.thread("ada")
    assert (thread.state, thread.turns, await stored_bytes(store)) == ({}, [], 0)
    assert (await client.delete_thread("ada")).run_ids == []
    assert (await flow.run(prompt="anew", thread_id="ada")).state["said"] == ["anew"]
    assert (await client.thread("bob")).state["said"] == ["other"]
