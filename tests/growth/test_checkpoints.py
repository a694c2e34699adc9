import copy
import dataclasses
import pickle
import random

import pytest

from waypost import (
    LoopAgent,
    SequentialAgent,
    WorkflowCheckpoint,
    WorkflowRunNotFoundError,
    fork_workflow,
    open_store,
    resume_workflow,
    serialize_workflow_checkpoint,
)
from waypost.history import replay


async def count(ctx):
    return [ctx.iteration]


def loop(store, laps, **more):
    return LoopAgent(name="loop", steps=[count], max_iterations=laps, checkpoint_store=store, **more)


async def test_listing_makes_no_checkpoint_until_a_large_field_is_read(store, work, monkeypatch):
    run = await loop(store, 100).run()
    made, make = [], replay.to_checkpoint
    monkeypatch.setattr(replay, "to_checkpoint", lambda run: made.append(run.sequence) or make(run))
    work.clear()

    history = await store.list_checkpoints(run.run_id)
    assert [each.sequence for each in history] == list(range(len(history)))
    finishes = [each for each in history if each.transition.type == "workflow-step-finish"]
    assert [each.state["count"] for each in finishes] == [[lap] for lap in range(1, 101)]
    assert not made
    assert work["changes"] <= 2 * len(history)

    assert len(finishes[4].nodes) == 5
    assert finishes[4].metadata
    assert made == [finishes[4].sequence]


async def test_they_are_the_same_in_any_order_of_reading():
    store = open_store("memory://")
    flow = loop(store, 45, interrupt_after=["count"])
    result = await flow.run()
    while result.interrupts:
        result = await resume_workflow(flow, result.run_id, interrupt_id=result.interrupts[0].interrupt_id)
    history, chance = await store.list_checkpoints(result.run_id), random.Random(1)

    for listed in chance.sample(history, 60):
        loaded = await store.load_checkpoint(listed.checkpoint_id)
        assert (listed.state, listed.pending_interrupt) == (loaded.state, loaded.pending_interrupt)
        assert loaded == listed == loaded


async def test_a_listed_checkpoint_is_used_like_any_other():
    store = open_store("memory://")
    run = await loop(store, 2).run()
    plain = await store.load_latest(run.run_id)

    async def last():
        return (await store.list_checkpoints(run.run_id))[-1]

    assert type(copy.deepcopy(await last())) is WorkflowCheckpoint
    assert pickle.loads(pickle.dumps(await last())) == plain
    assert dataclasses.replace(await last(), sequence=99) == dataclasses.replace(plain, sequence=99)
    assert serialize_workflow_checkpoint(await last()) == serialize_workflow_checkpoint(plain)
    assert repr(await last()) == repr(plain)

    edited = await last()
    edited.state["count"].append("mine")
    assert edited.nodes == plain.nodes
    assert edited.state == {"count": [2, "mine"]}


async def test_forking_before_and_after_a_step(store):
    calls = []

    def price(ctx):
        calls.append("price")
        return 100

    def total(ctx):
        return ctx.state["price"] * ctx.state["quantity"]

    flow = SequentialAgent(name="quote", steps=[price, total], checkpoint_store=store)
    source = await flow.run(state={"quantity": 2})
    before = await store.checkpoint_before(source.run_id, "price")
    after = await store.checkpoint_after(source.run_id, "price")
    assert [each.nodes["price"].status for each in (before, after)] == ["pending", "completed"]

    for checkpoint, priced in ((after, 1), (before, 2)):
        fork = await fork_workflow(
            flow, source.run_id, checkpoint_id=checkpoint.checkpoint_id, state_updates={"quantity": 3}
        )
        assert (fork.state["total"], len(calls)) == (300, priced)


async def test_a_step_in_a_loop_is_named_with_its_lap():
    store = open_store("memory://")
    run = await loop(store, 3).run()
    assert (await store.checkpoint_before(run.run_id, "[3]/count")).state == {"count": [2]}
    with pytest.raises(WorkflowRunNotFoundError, match=r"such as '\[3\]/count'"):
        await store.checkpoint_after(run.run_id, "count")
    with pytest.raises(WorkflowRunNotFoundError, match="'cuont' has not begun"):
        await store.checkpoint_before(run.run_id, "cuont")
