"""SequentialAgent, ParallelAgent and LoopAgent."""

import asyncio
import operator

import pytest

from tests.graphs.kit import Hold, answer, launch, moment, statuses, until
from waypost import (
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
    ValidationError,
    WorkflowStep,
    cancel_workflow,
    fork_workflow,
)


def loop(steps, laps=3, **options):
    return LoopAgent(name="loop", steps=steps, max_iterations=laps, **options)


async def test_a_sequence_passes_its_state_along(step, store):
    steps = [step("a"), step("b", lambda ctx: ctx.input, input_template="after {a}")]
    result = await SequentialAgent(name="chain", steps=steps, checkpoint_store=store).run()
    assert (result.state, result.text) == ({"a": "a", "b": "after a"}, "after a")


async def test_parallel_steps_are_at_work_together(step, store):
    together = asyncio.Barrier(3)
    steps = [step(name, lambda ctx: together.wait()) for name in "abc"]
    result = await ParallelAgent(name="fan", steps=steps, checkpoint_store=store).run()
    assert sorted(result.state.values()) == [0, 1, 2]


def test_parallel_steps_that_share_a_key_are_refused_when_built(step):
    nested = WorkflowStep("b", SequentialAgent(name="inner", steps=[step("deep", output_key="a")]))
    for other in step("b", output_key="a"), step("b", metadata_key="a"), nested:
        with pytest.raises(ValidationError, match=r"'a' and 'b'.*both write 'a'"):
            ParallelAgent(name="fan", steps=[step("a"), other])


async def test_a_loop_lists_its_steps_once_per_lap(step, store):
    steps = [step("a", lambda ctx: [ctx.iteration], output_key="log"), step("b")]
    result = await loop(steps, 2, reducers={"log": operator.add}, checkpoint_store=store).run()
    assert [(each.name, each.iteration) for each in result.step_results] == [("a", 1), ("b", 1), ("a", 2), ("b", 2)]
    assert (result.status, result.stop_reason, result.state["log"]) == ("completed", "max_iterations", [1, 2])
    assert len({ctx.idempotency_key for ctx in step.calls("a") + step.calls("b")}) == 4


@pytest.mark.parametrize("on_exhausted", ["complete", "fail"])
async def test_a_stop_condition_sees_the_result_so_far_after_each_lap(step, on_exhausted):
    seen = []

    async def enough(result):
        seen.append((len(result.step_results), result.text, result.state["a"]))
        return result.state["a"] == 2

    steps = [step("a", lambda ctx: ctx.iteration), step("b")]
    result = await loop(steps, 2, stop_condition=enough, on_exhausted=on_exhausted).run()
    assert (result.status, result.stop_reason, seen) == ("completed", "stop_condition", [(2, "b", 1), (4, "b", 2)])


async def test_an_exhausted_loop_can_fail(step):
    result = await loop([step("a")], stop_condition=lambda result: False, on_exhausted="fail").run()
    assert (result.status, result.stop_reason, step.ran) == ("failed", "max_iterations", ["a"] * 3)
    assert "all 3 laps" in str(result.error)


async def test_a_stop_condition_that_raises_fails_the_run(step):
    result = await loop([step("a")], stop_condition=lambda result: 1 / 0).run()
    assert (result.status, type(result.error), step.ran) == ("failed", ZeroDivisionError, ["a"])


@pytest.mark.parametrize("wrong", [{"laps": 0}, {"stop_condition": True}, {"on_exhausted": "stop"}])
def test_a_malformed_loop_is_refused(step, wrong):
    with pytest.raises(ValidationError, match=next(iter(wrong)).replace("laps", "max_iterations")):
        loop([step("a")], **wrong)


async def test_each_lap_needs_its_own_approval(step, store):
    flow = loop([step("pay")], interrupt_before=["pay"], checkpoint_store=store)
    second = await answer(flow, await flow.run())
    assert (second.interrupts[0].node_name, step.ran) == ("[2]/pay", ["pay"])
    assert ((await answer(flow, second, approved=False)).status, step.ran) == ("cancelled", ["pay"])


async def test_a_fork_goes_on_from_its_lap(step, store):
    steps = [step("a", lambda ctx: [ctx.state["by"] * ctx.iteration], output_key="log")]
    flow = loop(steps, reducers={"log": operator.add}, checkpoint_store=store)
    source = await flow.run(state={"by": 1})
    at = await moment(flow, source, "step-finish", "[2]/a")
    fork = await fork_workflow(flow, source.run_id, checkpoint_id=at, state_updates={"by": 10})
    assert (source.state["log"], fork.state["log"]) == ([1, 2, 3], [1, 2, 30])


@pytest.mark.parametrize(
    ("kind", "options"), [(SequentialAgent, {}), (ParallelAgent, {}), (LoopAgent, {"max_iterations": 2})]
)
async def test_each_kind_can_be_cancelled(step, kind, options):
    hold = Hold()
    flow = kind(name="flow", steps=[step("slow", hold)], **options)
    task, run_id = await launch(flow)
    await until(lambda: hold.entered)
    await cancel_workflow(flow, run_id)
    assert (statuses(await task), hold.cancelled) == ({"slow": "cancelled"}, 1)
