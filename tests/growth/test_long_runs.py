"""A loop or a cycle that has gone round many times costs what a young one does, and still has all its history."""

import asyncio
import dataclasses

import pytest

from waypost import (
    LoopAgent,
    SequentialAgent,
    WorkflowClient,
    WorkflowEdge,
    WorkflowGraph,
    WorkflowInterruptError,
    WorkflowRetryPolicy,
    WorkflowRunNotFoundError,
    WorkflowStep,
    fork_workflow,
    open_store,
    resume_workflow,
    retry_workflow,
    upgrade_workflow,
)
from waypost.runtime.driving import tenure


@pytest.fixture(autouse=True)
def _soon(monkeypatch):
    monkeypatch.setattr(tenure, "WHOLE_TRANSITIONS", 0)
    monkeypatch.setattr(tenure, "SHEDDING_BYTES", 2048)


def ticking(laps):
    """It waits for a signal in each lap after the first so many."""

    async def tick(ctx):
        if ctx.iteration > laps:
            await ctx.wait_for_signal("go")
        return ctx.iteration

    return WorkflowStep("tick", tick, output_key="count")


def loop(store, laps, **more):
    return LoopAgent(name="loop", steps=[ticking(laps)], max_iterations=10**6, checkpoint_store=store, **more)


def cycle(store, laps):
    edges = [WorkflowEdge("tick", "tick", condition=lambda ctx: True)]
    return WorkflowGraph(name="cycle", steps=[ticking(laps)], edges=edges, max_visits=10**6, checkpoint_store=store)


def nested(store, laps, **more):
    return SequentialAgent(name="outer", steps=[WorkflowStep("in", loop(None, laps), **more)], checkpoint_store=store)


async def go(flow, run_id):
    await WorkflowClient(flow.checkpoint_store).signal(run_id, "go")
    return await resume_workflow(flow, run_id)


@pytest.mark.parametrize("make", [loop, cycle, nested])
async def test_a_signal_in_a_new_process_reads_little(store_url, work, make):
    async with open_store(store_url) as store:
        run_id = (await make(store, 150).run()).run_id
    async with open_store(store_url) as store:
        work.clear()
        await WorkflowClient(store).get(run_id)
        assert work["changes"] < 12
        result = await go(make(store, 150), run_id)
        assert (result.status, result.state["count"]) == ("suspended", 151)
        assert work["changes"] < 100 < 450 < result.run.sequence
        assert len(result.run.nodes) < 20


@pytest.mark.parametrize("make", [loop, cycle])
async def test_a_result_has_every_lap_as_it_was_then(store, make):
    flow = make(store, 60)
    result = await flow.run()
    stored = await store.load_latest(result.run_id)
    assert result.run.shed
    await go(flow, result.run_id)

    assert result.text == "60"
    assert [(each.iteration, each.output_text) for each in result.step_results[:-1]] == [
        (lap, str(lap)) for lap in range(1, 61)
    ]
    assert result.checkpoint == stored
    history = await store.list_checkpoints(result.run_id)
    assert [each.type for each in result.trace] == [each.transition.type for each in history[: stored.sequence + 1]]
    assert (await WorkflowClient(store).verify()).is_sound


async def test_a_lap_that_was_shed_can_be_forked(store):
    flow = loop(store, 60)
    source = await flow.run()
    early = await store.checkpoint_after(source.run_id, "[3]/tick")
    for checkpoint_id in (early.checkpoint_id, None):
        fork = await fork_workflow(flow, source.run_id, checkpoint_id=checkpoint_id)
        assert [each.iteration for each in fork.step_results] == list(range(1, 62))


async def test_an_early_failure_still_decides_the_end_and_is_mended_by_a_retry():
    calls = []

    async def tick(ctx):
        calls.append(ctx.iteration)
        if calls == [1, 2, 3]:
            raise RuntimeError("Lap 3")

    step = WorkflowStep("tick", tick, error_policy="continue")
    flow = LoopAgent(name="loop", steps=[step], max_iterations=60, checkpoint_store=open_store("memory://"))
    failed = await flow.run()
    assert (failed.status, str(failed.error), failed.run.shed[""].kept) == ("failed", "Lap 3", (3,))
    assert (await retry_workflow(flow, failed.run_id)).status == "completed"
    assert calls == [*range(1, 61), 3]


async def test_a_stop_condition_reads_the_store_only_to_look_far_back(work):
    store, seen = open_store("memory://"), []

    def stop(result):
        seen.append(result.step_results[-1].iteration)
        if result.state["count"] == 62:
            seen.append([each.iteration for each in result.step_results])
            return True

    flow = loop(store, 60, stop_condition=stop)
    run_id = (await flow.run()).run_id
    work.clear()
    await go(flow, run_id)
    assert work["changes"] < 100
    assert (await go(flow, run_id)).status == "completed"
    assert seen == [*range(1, 63), list(range(1, 63))]


async def test_an_old_question_is_still_known_as_answered():
    store = open_store("memory://")
    flow = loop(store, 99, interrupt_before=["tick"])
    result = await flow.run()
    first = result.interrupts[0].interrupt_id
    for _ in range(20):
        result = await resume_workflow(flow, result.run_id, interrupt_id=result.interrupts[0].interrupt_id)
    assert first not in result.run.answers
    for again in (
        resume_workflow(flow, result.run_id, interrupt_id=first),
        WorkflowClient(store).answer(result.run_id, first),
    ):
        with pytest.raises(WorkflowInterruptError, match="was already approved"):
            await again


async def test_a_loop_that_may_be_tried_again_is_worked_on_whole():
    store = open_store("memory://")
    run_id = (await nested(store, 60).run()).run_id
    result = await go(nested(store, 60, retry_policy=WorkflowRetryPolicy(2)), run_id)
    assert (result.state["count"], result.run.shed, len(result.run.nodes)) == (61, {}, 63)


async def test_a_checkpoint_from_outside_can_follow():
    store = open_store("memory://")
    flow = loop(store, 60)
    run_id = (await flow.run()).run_id
    await go(flow, run_id)
    edited = await store.load_latest(run_id)
    edited.checkpoint_id, edited.sequence, edited.state["note"] = "mine", edited.sequence + 1, "edited"
    await store.append(edited, expected_sequence=edited.sequence - 1)
    result = await go(flow, run_id)
    assert (result.state, len(result.step_results)) == ({"count": 62, "note": "edited"}, 63)


async def test_a_result_says_so_if_its_laps_were_deleted():
    store = open_store("memory://")
    result = await loop(store, 60).run()
    await WorkflowClient(store).delete(result.run_id, force=True)
    assert result.state == {"count": 60}
    with pytest.raises(WorkflowRunNotFoundError, match="they have been deleted"):
        _ = result.step_results


async def test_signals_that_come_while_it_runs_are_each_taken_once(store):
    flow, client = loop(store, 0), WorkflowClient(store)
    run_id = (await flow.run()).run_id
    sending = asyncio.gather(*(client.signal(run_id, "go", idempotency_key=str(n % 40)) for n in range(50)))
    while not sending.done():
        await resume_workflow(flow, run_id)
        await asyncio.sleep(0)
    assert sum(await sending) == 40
    assert (await resume_workflow(flow, run_id)).state["count"] == 40


async def test_an_upgrade_moves_the_laps_that_were_shed_too(store):
    run_id = (await loop(store, 60).run()).run_id
    step = dataclasses.replace(ticking(60), name="tock")
    new = LoopAgent(name="loop", steps=[step], max_iterations=10**6, checkpoint_store=store)
    await upgrade_workflow(new, run_id, renamed={"tick": "tock"})
    result = await go(new, run_id)
    assert [(each.name, each.iteration) for each in result.step_results] == [("tock", lap) for lap in range(1, 63)]


async def test_a_crash_at_any_commit_loses_no_lap(monkeypatch):
    monkeypatch.setattr(tenure, "SHEDDING_BYTES", 0)
    store = open_store("memory://")

    class Crash(BaseException):
        pass

    async def tick(ctx):
        ticks.append(ctx.iteration)

    async def commit_and_crash(commit):
        await type(store.journal).commit(store.journal, commit)
        snapshots.append(commit.has_shed)
        if len(snapshots) == crash_at:
            raise Crash

    flow = LoopAgent(name="loop", steps=[tick], max_iterations=18, checkpoint_store=store)
    monkeypatch.setattr(store.journal, "commit", commit_and_crash)
    for crash_at in range(1, 20):
        ticks, snapshots = [], []
        with pytest.raises(Crash):
            await flow.run(idempotency_key=str(crash_at))
        result = await flow.run(idempotency_key=str(crash_at))
        assert any(snapshots)
        assert ticks == [each.iteration for each in result.step_results] == list(range(1, 19))
