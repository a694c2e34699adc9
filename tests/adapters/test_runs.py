"""Real runs whose steps go through an adapter."""

import asyncio
import threading
from dataclasses import replace

import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from waypost import (
    CallbackWorkflowAdapter,
    LoopAgent,
    SequentialAgent,
    ValidationError,
    WorkflowAdapterCapabilities,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowRetryPolicy,
    WorkflowStep,
    WorkflowStepExecutorRegistry,
    WorkflowStepOutcome,
    WorkflowStepRequest,
    cancel_workflow,
    resume_workflow,
    retry_workflow,
)
from waypost.errors import WorkflowEngineError
from waypost.history.checkpoint import RESERVED
from waypost.runtime.jobs.step_host import StepHost

THRICE = WorkflowRetryPolicy(max_attempts=3, backoff_ms=1)
answer = WorkflowStepOutcome.for_request


def refund(callback, **options):
    steps = [
        WorkflowStep("quote", executor=lambda ctx: 180, output_key="amount"),
        WorkflowStep("pay", executor_ref="payments.pay", output_key="paid", **options),
        WorkflowStep("thank", executor=lambda ctx: f"Thanks for {ctx.state.get('paid')}", output_key="letter"),
    ]
    adapter = callback if hasattr(callback, "dispatch") else CallbackWorkflowAdapter("mine", callback)
    return SequentialAgent(name="refund", steps=steps, adapter=adapter)


def statuses(result):
    return {step.name: step.status for step in result.step_results}


async def test_only_steps_with_an_executor_ref_go_to_a_callback(store):
    requests = []

    def pay(request):
        requests.append(request)
        return answer(request, status="completed", output=request.state["amount"], state_patch={"bank": "ok"})

    workflow = refund(pay, input_template="Pay {amount}", metadata={"team": "billing"}).with_store(store)
    result = await workflow.run()
    assert result.state == {"amount": 180, "paid": 180, "bank": "ok", "letter": "Thanks for 180"}
    [request] = requests
    assert (request.node_id, request.executor_ref, request.input) == ("pay", "payments.pay", "Pay 180")
    assert (request.workflow_run_id, request.definition_digest) == (result.run_id, workflow.definition_digest)
    assert request.metadata["team"] == "billing"
    assert request.metadata["workflow_idempotency_key"] == result.checkpoint.nodes["pay"].idempotency_key
    assert (await store.load_checkpoint(request.checkpoint_id)).nodes["pay"].status == "running"


async def test_a_callback_cannot_change_the_run_through_its_request():
    def meddle(request):
        request.state["basket"].append("caviar")
        return answer(request, status="completed")

    assert (await refund(meddle).run(state={"basket": []})).state["basket"] == []


async def test_a_registry_is_a_callback_and_refuses_another_definition():
    registry = WorkflowStepExecutorRegistry()
    workflow = refund(registry.dispatch)
    registry.register(
        executor_ref="payments.pay",
        definition_digest=workflow.definition_digest,
        executor=lambda request: answer(request, status="completed", output=1),
    )
    assert (await workflow.run()).state["paid"] == 1
    other = await refund(registry.dispatch, definition_revision="2", retry_policy=THRICE).run()
    assert (other.status, other.step_results[1].attempts) == ("failed", 1)


async def test_a_suspended_step_is_dispatched_again_with_the_resume_value(store):
    requests = []

    def pay(request):
        requests.append(request)
        if (code := request.metadata["workflow_resume_values"].get("step:pay")) is None:
            return answer(request, status="suspended", suspension={"reason": "Enter the code"})
        return answer(request, status="completed", output=code)

    workflow = refund(pay).with_store(store)
    waiting = await workflow.run()
    assert (waiting.status, waiting.checkpoint.nodes["pay"].suspension) == ("suspended", {"reason": "Enter the code"})
    done = await resume_workflow(workflow, waiting.run_id, node_name="pay", resume_value=4711)
    assert done.state["letter"] == "Thanks for 4711"
    first, second = requests
    assert (first.step_idempotency_key, first.attempt) == (second.step_idempotency_key, second.attempt)
    assert first.metadata["workflow_turn"] != second.metadata["workflow_turn"]


async def test_a_step_can_suspend_twice():
    def pay(request):
        if request.metadata["workflow_resume_values"].get("step:pay") != "right":
            return answer(request, status="suspended", suspension={})
        return answer(request, status="completed")

    workflow = refund(pay)
    run_id = (await workflow.run()).run_id
    for value, status in ("wrong", "suspended"), ("right", "completed"):
        assert (await resume_workflow(workflow, run_id, node_name="pay", resume_value=value)).status == status


@pytest.mark.parametrize(("status", "ending"), [("cancelled", "cancelled"), ("skipped", "completed")])
async def test_nothing_follows_a_step_that_its_engine_cancelled_or_skipped(status, ending):
    result = await refund(lambda request: answer(request, status=status)).run()
    assert (result.status, statuses(result)["pay"], "letter" in result.state) == (ending, status, False)


@pytest.mark.parametrize(("error", "attempts"), [({}, 3), ({"retryable": False}, 1)])
async def test_a_failed_outcome_is_retried_unless_it_says_not_to(error, attempts, store):
    def pay(request):
        return answer(request, status="failed", error={"message": "no\0 \ud800", "traceback": "\ud800", **error})

    result = await refund(pay, retry_policy=THRICE).with_store(store).run()
    assert (result.status, result.step_results[1].attempts) == ("failed", attempts)
    assert result.checkpoint.nodes["pay"].error == "no\0 \\ud800"


@pytest.mark.parametrize(
    ("callback", "named"),
    [
        (lambda request: answer(replace(request, node_id="other"), status="completed"), "another step"),
        (lambda request: answer(request, status="completed", output={1}), "set is not JSON"),
        (lambda request: answer(request, status="completed", metadata={RESERVED: {"effects": 1}}), "malformed"),
    ],
)
async def test_a_wrong_outcome_fails_the_step_once(callback, named):
    failed = (await refund(callback, retry_policy=THRICE).run()).step_results[1]
    assert (failed.status, failed.attempts) == ("failed", 1)
    assert named in str(failed.error)


async def test_an_unreachable_engine_uses_no_attempt_and_keeps_the_request():
    requests = []

    def pay(request):
        requests.append(request)
        if len(requests) == 1:
            raise WorkflowEngineError("down")
        return answer(request, status="completed")

    workflow = refund(pay)
    with pytest.raises(WorkflowEngineError, match="down"):
        await workflow.run(idempotency_key="key")
    assert (await workflow.run(idempotency_key="key")).status == "completed"
    assert requests[0] == requests[1]


class Silent:
    """An adapter that never answers, and notes what it is asked to cancel."""

    backend, capabilities = "silent", WorkflowAdapterCapabilities(cancellation=True)

    def __init__(self):
        self.requests, self.cancelled = asyncio.Queue(), []

    async def dispatch(self, request):
        self.requests.put_nowait(request)
        await asyncio.Future()

    async def cancel(self, request):
        self.cancelled.append(request)


async def test_a_cancelled_run_cancels_its_step_on_the_engine(store):
    workflow = refund(adapter := Silent()).with_store(store)
    running = asyncio.create_task(workflow.run())
    request = await adapter.requests.get()
    await cancel_workflow(workflow, request.workflow_run_id)
    assert ((await running).status, adapter.cancelled) == ("cancelled", [request])


async def test_each_attempt_that_times_out_is_cancelled_on_the_engine():
    await refund(adapter := Silent(), timeout_ms=10, retry_policy=THRICE).run()
    assert [request.attempt for request in adapter.cancelled] == [1, 2, 3]


async def test_handing_a_run_back_leaves_its_step_on_the_engine():
    running = asyncio.create_task(refund(adapter := Silent()).run())
    await adapter.requests.get()
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    assert (running.cancelled(), adapter.cancelled) == (True, [])


def hosted(workflow, *others):
    """The workflow with its steps on a `StepHost`, to which they travel as JSON."""
    host = StepHost([workflow, *others])

    async def carry(request):
        outcome = await host.dispatch(WorkflowStepRequest.from_json(request.to_json()))
        return WorkflowStepOutcome.from_json(outcome.to_json())

    return workflow.with_adapter(CallbackWorkflowAdapter("host", carry))


def alone(function, name="alone", **options):
    step = WorkflowStep("step", executor=function, executor_ref="step", output_key="out", **options)
    return SequentialAgent(name=name, steps=[step])


async def test_a_host_tells_two_workflows_of_one_shape_apart():
    first, second = alone(lambda ctx: 1, "first"), alone(lambda ctx: 2, "second")
    assert (await hosted(first, second).run()).state == {"out": 1}


async def test_a_hosted_step_has_the_context_that_it_would_have_locally():
    def look(ctx):
        errors = {name: error.message for name, error in ctx.errors.items()}
        return [ctx.workflow_name, ctx.step_name, ctx.attempt, ctx.input, ctx.iteration, ctx.item_index, errors]

    step = WorkflowStep("look", executor=look, executor_ref="look", for_each="items", output_key="seen")
    workflow = (
        WorkflowBuilder("outer")
        .add_step(WorkflowStep("divide", executor=lambda ctx: 1 / 0, executor_ref="divide"))
        .add_step(WorkflowStep("mend", LoopAgent(name="inner", steps=[step], max_iterations=2)))
        .add_edge("divide", "mend", on_error=True)
        .build()
    )
    for flow in workflow, hosted(workflow):
        seen = (await flow.run(state={"items": ["a"]})).state["seen"]
        assert seen == [["inner", "look", 1, "a", 2, 0, {"divide": "division by zero"}]]


async def test_a_hosted_pydantic_ai_agent_continues_its_conversation_and_counts_its_usage():
    def count(messages, info):
        return ModelResponse([TextPart(f"{len(messages)} messages")])

    step = WorkflowStep("chat", Agent(FunctionModel(count)), executor_ref="chat", history_key="chat", output_key="out")
    workflow = LoopAgent(name="chat", steps=[step], max_iterations=2)
    local, remote = await workflow.run(prompt="hello"), await hosted(workflow).run(prompt="hello")
    assert (remote.state["out"], remote.usage) == ("3 messages", local.usage)
    assert remote.usage.output_tokens > 0


async def test_a_hosted_step_waits_for_a_signal():
    async def wait(ctx):
        return await ctx.wait_for_signal("paid")

    workflow = hosted(alone(wait))
    waiting = await workflow.run()
    await WorkflowClient(workflow.checkpoint_store).signal(waiting.run_id, "paid", 180)
    assert (await resume_workflow(workflow, waiting.run_id)).state == {"out": 180}


@pytest.mark.parametrize(
    ("retry_if", "attempts"),
    [(lambda error: isinstance(error, ConnectionError), 3), (lambda error: not isinstance(error, ConnectionError), 1)],
)
async def test_retry_if_sees_the_exception_that_the_hosted_step_raised(retry_if, attempts):
    def fail(ctx):
        raise ConnectionError("closed")

    [failed] = (await hosted(alone(fail, retry_policy=replace(THRICE, retry_if=retry_if))).run()).step_results
    assert (failed.status, failed.attempts, str(failed.error)) == ("failed", attempts, "closed")


async def test_a_nested_workflow_is_retried_when_its_hosted_step_fails():
    calls = []

    def flaky(ctx):
        calls.append(ctx)
        return 1 / (len(calls) - 1)

    outer = SequentialAgent(name="outer", steps=[WorkflowStep("inner", alone(flaky), retry_policy=THRICE)])
    assert (await hosted(outer).run()).state["out"] == 1.0


async def test_retrying_a_run_keeps_the_effects_of_its_hosted_step():
    charges, faults = [], [ConnectionError()]

    def pay(ctx):
        ctx.once("charge", lambda: charges.append(1))
        if faults:
            raise faults.pop()

    workflow = hosted(alone(pay))
    assert (await retry_workflow(workflow, (await workflow.run()).run_id)).status == "completed"
    assert charges == [1]


async def test_a_hosted_step_can_sleep_and_be_refused():
    async def ask(ctx):
        await ctx.sleep("nap", 5)
        await ctx.interrupt("go")

    workflow = hosted(alone(ask))
    waiting = await workflow.run()
    refused = await resume_workflow(
        workflow, waiting.run_id, interrupt_id=waiting.interrupts[0].interrupt_id, approved=False
    )
    assert refused.status == "cancelled"


async def test_a_hosted_step_that_raises_cancelled_error_fails():
    async def confused(ctx):
        raise asyncio.CancelledError

    workflow = alone(confused)
    outcome = await StepHost([workflow]).dispatch(request_for(workflow))
    assert (outcome.status, outcome.error["type"]) == ("failed", "StrayCancellation")


def request_for(workflow, **more):
    return WorkflowStepRequest(workflow.name, "1", workflow.definition_digest, "run", "step", "step", **more)


async def test_a_host_reports_a_cancelled_step_ended_only_when_its_thread_has():
    started, release = threading.Event(), threading.Event()
    workflow = alone(lambda ctx: started.set() or release.wait(60))
    dispatch = asyncio.create_task(StepHost([workflow]).dispatch(request_for(workflow)))
    await asyncio.to_thread(started.wait)
    dispatch.cancel()
    done, _ = await asyncio.wait([dispatch], timeout=0.05)
    release.set()
    await asyncio.wait([dispatch])
    assert not done and dispatch.cancelled()


async def test_a_host_refuses_a_request_that_it_cannot_read():
    workflow = alone(lambda ctx: 1)
    outcome = await StepHost([workflow]).dispatch(request_for(workflow, metadata={RESERVED: {"records": 1}}))
    assert outcome.error["retryable"] is False and "same Waypost" in outcome.error["message"]


@pytest.mark.parametrize(("given", "named"), [(alone(print), "brackets"), ([print], "built workflows")])
def test_a_host_takes_a_list_of_workflows(given, named):
    with pytest.raises(ValidationError, match=named):
        StepHost(given)
