"""Once a question has been asked, what it guards runs only on its approval, however its step ends."""

import contextlib

import pytest

from tests.graphs.kit import Hold, answer, attempts, flaky, graph, statuses
from waypost import (
    CallbackWorkflowAdapter,
    ParallelAgent,
    SequentialAgent,
    WorkflowClient,
    WorkflowEdge,
    WorkflowGate,
    WorkflowRejectedError,
    WorkflowStep,
    WorkflowStepOutcome,
    fork_workflow,
    resume_workflow,
    upgrade_workflow,
)


def failing_review(step, gate=None):
    """Fails while its gate is open."""
    steps = [step("sign"), step("enrich", OSError("down"))]
    return ParallelAgent(name="review", steps=steps, interrupt_before={"sign": gate})


def with_handler(step, review, **options):
    steps = [review, *step.each(["alert", "stock", "pay"])]
    return graph(steps, "review>pay", "stock>pay", WorkflowEdge("review", "alert", on_error=True), **options)


@pytest.mark.parametrize("replay", [OSError("down"), "cached"])
async def test_a_step_that_ends_without_meeting_its_refusal_is_cancelled(step, replay):
    async def review(ctx):
        if len(step.ran) == 1:
            await ctx.interrupt("ok")
        if isinstance(replay, Exception):
            raise replay

    flow = graph([step("review", review, error_policy="continue"), step("pay")], "review>pay")
    result = await answer(flow, await flow.run(), approved=False, by="Ada", reason="too much")
    assert (result.status, step.calls("pay")) == ("cancelled", [])
    assert "refused by Ada: too much" in str(result.step_results[0].error)


async def test_a_step_that_catches_its_refusal_and_then_fails_follows_its_error_policy(step):
    async def review(ctx):
        with contextlib.suppress(WorkflowRejectedError):
            await ctx.interrupt("ok")
        raise OSError("down")

    flow = graph([step("review", review, error_policy="continue"), step("report")], "review>report")
    result = await answer(flow, await flow.run(), approved=False)
    assert statuses(result) == {"review": "failed", "report": "completed"}


async def test_a_gate_after_a_step_that_its_engine_skipped_holds(step):
    adapter = CallbackWorkflowAdapter("b", lambda request: WorkflowStepOutcome.for_request(request, status="skipped"))
    steps = [WorkflowStep("check", executor_ref="check"), *step.each(["stock", "pay"])]
    flow = graph(steps, "check>pay", "stock>pay", interrupt_after=["check"], adapter=adapter)
    result = await answer(flow, await flow.run(), approved=False)
    assert (result.status, step.ran) == ("cancelled", ["stock"])


@pytest.mark.parametrize(("approved", "status"), [(True, "completed"), (False, "cancelled")])
async def test_a_failed_workflow_keeps_asking_and_only_its_handlers_run_meanwhile(step, store, approved, status):
    flow = with_handler(step, failing_review(step), checkpoint_store=store)
    waiting = await flow.run()
    assert ([each.node_name for each in waiting.interrupts], {*step.ran}) == (
        ["review/sign"],
        {"enrich", "alert", "stock"},
    )
    result = await answer(flow, waiting, approved=approved)
    assert (result.status, len(step.calls("pay")), step.calls("sign")) == (status, approved, [])


async def test_the_deadline_of_a_failed_workflows_gate_still_counts(step, skipping_clock):
    flow = with_handler(step, failing_review(step, WorkflowGate(timeout_ms=3_600_000)))
    waiting = await flow.run()
    skipping_clock.advance(3_600_000)
    assert ((await resume_workflow(flow, waiting.run_id)).status, step.calls("pay")) == ("cancelled", [])


async def test_a_failed_item_keeps_asking(step):
    each = WorkflowStep("each", failing_review(step), for_each="items", max_failures=1)
    flow = graph([each, step("pay")], "each>pay")
    waiting = await flow.run(state={"items": [1]})
    assert ([each.node_name for each in waiting.interrupts], step.calls("pay")) == (["each[0]/sign"], [])
    assert (await answer(flow, waiting)).state["pay"] == "pay"


async def test_a_question_that_guards_nothing_ends_with_its_workflow(step):
    result = await graph([WorkflowStep("review", failing_review(step), error_policy="continue")]).run()
    assert (result.status, result.interrupts) == ("failed", [])


async def test_a_question_stays_open_through_a_retry(step):
    steps = [step("ask", lambda ctx: ctx.interrupt("ok")), step("enrich", flaky(1))]
    steps[1:1] = [step("go", lambda ctx: ctx.wait_for_signal("go"))]
    flow = graph([WorkflowStep("review", graph(steps, "go>enrich"), retry_policy=attempts(2))])
    waiting = await flow.run()
    await WorkflowClient(flow.checkpoint_store).signal(waiting.run_id, "go")
    again = await resume_workflow(flow, waiting.run_id)
    assert (again.interrupts, len(step.calls("enrich"))) == (waiting.interrupts, 2)
    assert (await answer(flow, waiting)).status == "completed"


async def test_in_a_fork_one_gate_stands_in_for_a_failed_steps_open_questions(step):
    steps = [step("ask", lambda ctx: ctx.interrupt("ok")), step("go", lambda ctx: ctx.wait_for_signal("go"))]
    flow = with_handler(step, graph([*steps, step("enrich", OSError("down"))], "go>enrich", name="review"))
    run_id = (await flow.run()).run_id
    await WorkflowClient(flow.checkpoint_store).signal(run_id, "go")
    await resume_workflow(flow, run_id)
    fork = await fork_workflow(flow, run_id)
    assert ([each.node_name for each in fork.interrupts], step.calls("pay")) == (["review"], [])
    assert (await answer(flow, fork)).state["pay"] == "pay"


@pytest.mark.parametrize("for_each", [None, "items"])
async def test_a_gate_that_an_upgrade_puts_into_finished_work_asks_after_it(step, store, for_each):
    def version(outer, inner):
        prepare = SequentialAgent(name="prepare", steps=[step("quote")], interrupt_after=inner)
        steps = [WorkflowStep("prepare", prepare, for_each=for_each), step("pay")]
        return graph(steps, "prepare>pay", interrupt_before=outer, checkpoint_store=store)

    run_id = (await version(["pay"], []).run(state={"items": [1]})).run_id
    new = version([], ["quote"])
    await upgrade_workflow(new, run_id)
    waiting = await resume_workflow(new, run_id)
    assert ([each.node_name for each in waiting.interrupts], step.ran) == (["prepare"], ["quote"])
    assert (await answer(new, waiting)).status == "completed"


@pytest.mark.parametrize("nested", [False, True])
async def test_a_step_that_a_siblings_failure_cancels_says_so(step, nested):
    fan = ParallelAgent(name="fan", steps=[step("slow", Hold()), step("bad", OSError("down"))])
    prefix = "fan/" * nested
    slow = (await (graph([fan]) if nested else fan).run()).checkpoint.nodes[f"{prefix}slow"]
    assert (slow.status, slow.error) == ("cancelled", f"Cancelled because step '{prefix}bad' failed.")
