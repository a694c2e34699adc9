"""Memory and reading grow with the job. Bytes and calls are counted; nothing is timed."""

import logging
import tracemalloc

import pytest

from tests.graphs.kit import graph
from waypost import LoopAgent, WorkflowClient, WorkflowStep
from waypost.history.run import Run


async def peak_bytes(call):
    tracemalloc.start()
    try:
        return await call, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("with_effects", [False, True])
async def test_a_text_that_grows_lap_by_lap_is_held_once_also_after_a_reload(store, with_effects):
    async def append(ctx):
        if with_effects:
            await ctx.once("count", int)
        return ctx.state["append"] + f"{ctx.iteration:5000}"

    flow = LoopAgent(name="loop", steps=[append], max_iterations=200, checkpoint_store=store)
    for _ in "run", "load":
        result, peak = await peak_bytes(flow.run(state={"append": ""}, idempotency_key="key"))
        assert peak < 15 * len(result.text)
        assert result.step_results[1].output_text == f"{1:5000}{2:5000}"


@pytest.mark.parametrize("values", [["a" * 70, "a" * 80, "b" * 90, "b" * 70], [[1] * 70, [True] * 80, [True] * 90]])
async def test_outputs_under_one_key_stay_as_each_step_gave_them(step, values):
    steps = [step(str(number), value, output_key="k") for number, value in enumerate(values)]
    result = await graph(steps, ">".join(each.name for each in steps)).run()
    assert repr([each.output.output for each in result.step_results]) == repr(values)


async def test_failed_items_do_not_keep_their_copies_of_the_state(caplog):
    async def fail(ctx):
        raise ValueError(len(ctx.state["rows"]))

    caplog.set_level(logging.CRITICAL, "waypost")
    flow = graph([WorkflowStep("each", fail, for_each="items", max_failures=300)])
    result, peak = await peak_bytes(flow.run(state={"items": [0] * 300, "rows": [0] * 20_000}))
    assert result.status == "completed"
    assert peak < 100 * 20_000 * 8


async def test_an_owner_reads_only_what_is_new_when_others_write_to_its_run(store, monkeypatch):
    applied, apply = [], Run.apply
    client = WorkflowClient(store)

    async def lap(ctx):
        if ctx.iteration > 100:
            count = len(applied)
            await client.signal(ctx.run_id, "noise")
            del applied[count:]  # The sender's own reading.

    monkeypatch.setattr(Run, "apply", lambda run, change: (applied.append(change), apply(run, change)))
    result = await LoopAgent(name="loop", steps=[lap], max_iterations=120, checkpoint_store=store).run()
    assert result.status == "completed"
    assert len(applied) < 4 * len(result.trace)
