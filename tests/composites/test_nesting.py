import asyncio
import operator

import pytest

from tests.graphs.kit import Hold, abandon, answer, attempts, flaky, graph, launch, moment, statuses, until
from waypost import (
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
    ValidationError,
    WorkflowStep,
    cancel_workflow,
    fork_workflow,
)


def nest(name, *steps, **settings):
    return WorkflowStep(name, SequentialAgent(name=f"{name} flow", steps=steps), **settings)


async def test_a_nested_workflow_lives_in_its_parents_run_and_state(step, store):
    inner = nest("inner", step("b", lambda ctx: f"{ctx.state['a']}, {ctx.input}"), output_key="out", prompt="asked")
    result = await graph([step("a"), inner], "a>inner", checkpoint_store=store).run(prompt="unused")
    assert result.state == {"a": "a", "b": "a, asked", "out": "a, asked"}
    assert (list(result.checkpoint.nodes), step.calls("b")[0].run_id) == (["a", "inner", "inner/b"], result.run_id)


async def test_one_workflow_can_stand_in_two_places(step):
    shared = SequentialAgent(name="shared", steps=[step("a")])
    await SequentialAgent(name="flow", steps=[WorkflowStep("one", shared), WorkflowStep("two", shared)]).run()
    assert len({ctx.idempotency_key for ctx in step.calls("a")}) == 2


async def test_nested_workflows_finish_under_a_concurrency_of_one(step):
    fan = ParallelAgent(name="fan", steps=[nest("deep", *step.each("ab")), step("c")])
    mapped = nest("each", step("d"), for_each="items")
    result = await graph([fan, mapped], max_concurrency=1).run(state={"items": [1, 2]})
    assert (result.status, sorted(step.ran)) == ("completed", [*"abcdd"])


async def test_a_retry_restarts_only_what_failed_or_did_not_finish(step, store):
    inner = nest("inner", step("a"), step("b", flaky(1)), step("c"), retry_policy=attempts(2))
    result = await graph([inner], checkpoint_store=store).run()
    assert (result.status, step.ran, result.step_results[0].attempts) == ("completed", [*"abbc"], 2)
    assert len({ctx.idempotency_key for ctx in step.calls("b")}) == 1


async def test_a_timeout_stops_all_that_is_inside(step):
    hold = Hold()
    result = await graph([nest("inner", step("slow", hold), timeout_ms=20)]).run()
    assert (statuses(result), hold.cancelled) == ({"inner": "failed"}, hold.entered)
    assert "20 ms" in str(result.error)


async def test_waiting_for_a_person_uses_none_of_the_timeout(step, skipping_clock):
    gated = graph([step("a")], name="inner", interrupt_before=["a"])
    flow = graph([WorkflowStep("inner", gated, timeout_ms=60_000)])
    waiting = await flow.run()
    skipping_clock.advance(3_600_000)
    assert (await answer(flow, waiting)).status == "completed"


@pytest.mark.parametrize("policy", ["fail_fast", "continue", "capture"])
async def test_a_refused_inner_gate_holds_all_behind_the_nested_workflow(step, policy):
    gated = graph([step("a")], name="inner", interrupt_before=["a"])
    flow = graph([WorkflowStep("inner", gated, error_policy=policy), step("b")], "inner>b")
    waiting = await flow.run()
    assert waiting.interrupts[0].node_name == "inner/a"
    assert ((await answer(flow, waiting, approved=False)).status, step.ran) == ("cancelled", [])


async def test_a_cancel_reaches_nested_and_mapped_steps(step, store):
    hold = Hold()
    steps = [nest("inner", nest("deep", step("a", hold))), nest("each", step("b", hold), for_each="items")]
    flow = graph(steps, checkpoint_store=store)
    task, run_id = await launch(flow, state={"items": [1, 2]})
    await until(lambda: hold.entered == 3)
    await cancel_workflow(flow, run_id)
    assert ({node.status for node in (await task).checkpoint.nodes.values()}, hold.cancelled) == ({"cancelled"}, 3)


async def test_a_run_left_or_forked_in_a_third_lap_continues_at_that_step(step, store):
    hold = Hold(["held"])
    steps = [
        step("a", lambda ctx: [f"a{ctx.iteration}"], output_key="log"),
        step("b", lambda ctx: hold(ctx) if ctx.iteration == 3 else [], output_key="log"),
    ]
    review = LoopAgent(name="review", steps=steps, max_iterations=4, reducers={"log": operator.add})
    flow = graph([review], checkpoint_store=store)
    task, _ = await launch(flow)
    await until(lambda: hold.entered)
    await abandon(task)
    hold.release()
    step.ran.clear()
    done = await flow.run(idempotency_key="key")
    fork = await fork_workflow(flow, done.run_id, checkpoint_id=await moment(flow, done, "step-start", "review[3]/b"))
    assert done.state["log"] == fork.state["log"] == ["a1", "a2", "a3", "held", "a4"]
    assert step.ran == [*"bab"] * 2


async def test_nested_steps_that_race_for_a_key_fail_the_run(step):
    slow = step("b", lambda ctx: asyncio.sleep(0.01, "b"), output_key="k")
    result = await graph([nest("one", step("a", output_key="k")), nest("two", slow)]).run()
    assert result.status == "failed"
    assert all(part in str(result.error) for part in ("'k'", "one/a", "two/b"))


def test_a_key_has_one_reducer_at_every_level(step):
    inner = graph([step("a")], name="inner", reducers={"log": operator.add})
    with pytest.raises(ValidationError, match="different reducers for 'log'"):
        graph([inner], reducers={"log": operator.or_})
