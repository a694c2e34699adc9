"""Forks, retries and upgrades of composite workflows: what runs again, and who is asked again."""

import pytest

from tests.graphs.kit import Hold, answer, attempts, flaky, graph, launch, moment, reaches, writes
from waypost import (
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
    WorkflowClient,
    WorkflowGate,
    WorkflowStep,
    fork_workflow,
    open_store,
    resume_workflow,
    retry_workflow,
    upgrade_workflow,
)

SHOWS_AMOUNT = WorkflowGate(show=["amount"])


def review(step):
    return graph([step("sign")], name="review", interrupt_before={"sign": SHOWS_AMOUNT})


def pay(step):
    return step("pay", lambda ctx: ctx.state["amount"])


async def test_no_error_policy_leads_past_a_gate_that_was_refused_deep_inside(step):
    hold = Hold()

    async def fail_later(ctx):
        await hold(ctx)
        raise OSError("down")

    inner = graph([step("sign"), step("slow", Hold())], name="inner", interrupt_before=["sign"])
    stage = ParallelAgent(name="stage", steps=[inner, step("bad", fail_later)])
    flow = graph([WorkflowStep("stage", stage, error_policy="continue"), step("ship")], "stage>ship")
    task, run_id = await launch(flow)
    asked = (await flow.checkpoint_store.load_latest(run_id)).pending_interrupt
    await WorkflowClient(flow.checkpoint_store).answer(run_id, asked.interrupt_id, approved=False)
    await reaches(flow, run_id, "stage/inner/sign", "cancelled")
    hold.release()
    assert ((await task).status, step.calls("ship")) == ("cancelled", [])


@pytest.mark.parametrize(
    ("for_each", "finished"), [(None, "review/sign"), (None, "review"), ("items", "review[0]"), ("items", "review")]
)
async def test_a_fork_asks_again_for_the_gates_in_finished_work(step, store, for_each, finished):
    steps = [WorkflowStep("review", review(step), for_each=for_each), pay(step)]
    flow = graph(steps, "review>pay", checkpoint_store=store)
    done = await answer(flow, await flow.run(state={"items": [1], "amount": 10}))
    at = await moment(flow, done, "step-finish", finished)
    fork = await fork_workflow(flow, done.run_id, checkpoint_id=at, state_updates={"amount": 9999})
    assert ([each.payload for each in fork.interrupts], step.ran) == ([{"amount": 9999}], ["sign", "pay"])
    assert (await answer(flow, fork)).state["pay"] == 9999


async def test_a_fork_of_a_loop_with_no_lap_left_asks_nothing(step):
    flow = LoopAgent(name="loop", steps=[step("a")], max_iterations=1, interrupt_before=["a"])
    done = await answer(flow, await flow.run())
    assert (await fork_workflow(flow, done.run_id)).status == "completed"


async def test_an_upgrade_that_changes_what_a_finished_inner_gate_showed_asks_again(step):
    steps, store = (
        [review(step), step("wait", lambda ctx: ctx.wait_for_signal("go")), pay(step)],
        open_store("memory://"),
    )
    old, new = (SequentialAgent(name="flow", steps=steps, definition_version=v, checkpoint_store=store) for v in "12")
    run_id = (await answer(old, await old.run(state={"amount": 10}))).run_id
    await upgrade_workflow(new, run_id, state_updates={"amount": 9999})
    await WorkflowClient(store).signal(run_id, "go")
    waiting = await resume_workflow(new, run_id)
    assert ([each.payload for each in waiting.interrupts], step.calls("pay")) == ([{"amount": 9999}], [])


@pytest.mark.parametrize("nested", [False, True])
async def test_an_approval_behind_a_step_that_runs_again_is_asked_for_again(step, store, nested):
    connect = flaky(1)
    quote = step("quote", lambda ctx: connect(ctx) and 9999, output_key="amount", error_policy="continue")
    flow = graph([quote, step("pay", flaky(1))], "quote>pay", interrupt_before={"pay": SHOWS_AMOUNT})
    flow = (graph([WorkflowStep("inner", flow, retry_policy=attempts(2))]) if nested else flow).with_store(store)
    result = await answer(flow, await flow.run(state={"amount": 10}))
    waiting = result if nested else await retry_workflow(flow, result.run_id)
    assert ([each.payload for each in waiting.interrupts], len(step.calls("pay"))) == ([{"amount": 9999}], 1)
    assert (await answer(flow, waiting)).status == "completed"


@pytest.mark.parametrize("again", [retry_workflow, fork_workflow])
async def test_a_loop_that_pays_until_paid_pays_once_when_it_is_mended(step, store, again):
    steps = [step("pay", flaky(5), error_policy="continue")]
    flow = LoopAgent(name="loop", steps=steps, max_iterations=5, stop_condition=lambda so_far: "pay" in so_far.state)
    flow = flow.with_store(store)
    result = await again(flow, (await flow.run()).run_id)
    assert (result.status, result.stop_reason, len(step.ran)) == ("completed", "stop_condition", 6)


async def test_a_loop_without_a_stop_condition_mends_every_lap_that_failed(step):
    flow = LoopAgent(name="loop", steps=[step("send", flaky(2), error_policy="continue")], max_iterations=3)
    result = await retry_workflow(flow, (await flow.run()).run_id)
    assert (result.status, [ctx.iteration for ctx in step.calls("send")]) == ("completed", [1, 2, 3, 1, 2])


async def test_failures_that_come_together_use_up_one_attempt(step):
    fan = ParallelAgent(name="fan", steps=[step(name, flaky(1)) for name in "abc"])
    result = await graph([WorkflowStep("fan", fan, retry_policy=attempts(2))]).run()
    assert (result.status, sorted(step.ran)) == ("completed", [*"aabbcc"])


async def test_a_retry_keeps_a_nested_workflows_input(step):
    inner = SequentialAgent(name="inner", steps=[step("a", writes(topic="changed")), step("b", flaky(1))])
    flow = graph([WorkflowStep("inner", inner, input_template="{topic}")])
    await retry_workflow(flow, (await flow.run(state={"topic": "first"})).run_id)
    assert [ctx.input for ctx in step.calls("b")] == ["first", "first"]


async def test_a_fork_takes_a_signal_that_its_source_consumed(step):
    flow = graph([step("a", lambda ctx: ctx.wait_for_signal("paid"))])
    client, run_id = WorkflowClient(flow.checkpoint_store), (await flow.run()).run_id
    await client.signal(run_id, "paid", 1, idempotency_key="event")
    at = await moment(flow, await resume_workflow(flow, run_id), "signal-received", "a")
    fork = await fork_workflow(flow, run_id, checkpoint_id=at)
    assert await client.signal(fork.run_id, "paid", 2, idempotency_key="event")
    assert (await resume_workflow(flow, fork.run_id)).state == {"a": 2}
