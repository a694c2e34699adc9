"""`step_idempotency_key` through retries, upgrades and forks."""

import pytest

from waypost import (
    CallbackWorkflowAdapter,
    SequentialAgent,
    WorkflowStep,
    WorkflowStepExecutorRegistry,
    WorkflowStepOutcome,
    WorkflowStepRequest,
    fork_workflow,
    resume_workflow,
    retry_workflow,
    upgrade_workflow,
)
from waypost.engines.calling import _key_of
from waypost.runtime.jobs.step_host import StepHost


def keys(requests):
    """How many keys the user's code sees, and how many an engine does."""
    return len({each.step_idempotency_key for each in requests}), len(set(map(_key_of, requests)))


def over_the_wire(requests, dispatch):
    async def send(request):
        requests.append(WorkflowStepRequest.from_json(request.to_json()))
        return await dispatch(requests[-1])

    return CallbackWorkflowAdapter("mine", send)


async def test_the_key_stays_through_retries_and_a_fork_has_its_own(store):
    requests, run_ids = [], []

    def pay(ctx):
        run_ids.append(ctx.run_id)
        raise ConnectionError("Charged, but the reply was lost.")

    workflow = SequentialAgent(name="w", steps=[WorkflowStep("pay", pay, executor_ref="pay")], checkpoint_store=store)
    workflow = workflow.with_adapter(over_the_wire(requests, StepHost([workflow]).dispatch))
    results = [await workflow.run()]
    for _ in range(2):
        results.append(await retry_workflow(workflow, results[-1].run_id))
    assert keys(requests) == (1, 3)
    assert run_ids == [each.current.workflow_run_id for each in requests] == [each.run_id for each in results]
    await fork_workflow(workflow, results[-1].run_id)
    assert keys(requests) == (2, 4)


@pytest.mark.parametrize("name", ["pay", "charge"])
async def test_the_key_stays_through_an_upgrade_and_the_new_definitions_executor_runs(store, name):
    requests, registry = [], WorkflowStepExecutorRegistry()

    def version(number, step, **outcome):
        steps = [WorkflowStep(step, executor_ref="pay")]
        adapter = over_the_wire(requests, registry.dispatch)
        flow = SequentialAgent(
            name="w", steps=steps, definition_version=number, checkpoint_store=store, adapter=adapter
        )
        registry.register(
            executor_ref="pay",
            definition_digest=flow.definition_digest,
            executor=lambda request: WorkflowStepOutcome.for_request(request, **outcome),
        )
        return flow

    old, new = version("1", "pay", status="suspended", suspension={}), version("2", name, status="completed")
    run_id = (await old.run()).run_id
    await upgrade_workflow(new, run_id, renamed={"pay": name} if name != "pay" else {})
    assert (await resume_workflow(new, run_id, node_name=name)).status == "completed"
    assert keys(requests) == (1, 2)
    assert requests[-1].current == (new.definition_digest, run_id, name)
