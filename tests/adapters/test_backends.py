"""A run stays with the backend that it has sent a step to."""

import asyncio

import pytest

from tests.workers.kit import chain, until
from waypost import (
    CallbackWorkflowAdapter,
    Worker,
    WorkflowClient,
    WorkflowDefinitionMismatchError,
    WorkflowStep,
    fork_workflow,
    resume_workflow,
    retry_workflow,
    start_workflow,
    upgrade_workflow,
)
from waypost.errors import WorkflowEngineError
from waypost.runtime.jobs.step_host import StepHost


async def where(ctx):
    if ctx.input == "ask":
        await ctx.interrupt("go?")
    return 1 / 0 if ctx.input == "fail" else ctx.deps or "here"


class Engine:
    takes_every_step = True

    def __init__(self, workflow, backend="engine", *, up=True):
        self.backend, self.up, self.host = backend, up, StepHost([workflow], deps=backend)

    async def dispatch(self, request):
        if not self.up:
            raise WorkflowEngineError("No word from the step.")
        return await self.host.dispatch(request)


def remote(workflow, *backend):
    return workflow.with_adapter(Engine(workflow, *backend))


async def left_in_flight(workflow, key="key"):
    with pytest.raises(WorkflowEngineError):
        await workflow.with_adapter(Engine(workflow, up=False)).run(idempotency_key=key)
    return (await workflow.checkpoint_store.find_by_idempotency_key(key)).run_id


async def test_only_the_same_backend_continues_a_run_but_a_fork_goes_anywhere(store):
    local = chain(store, where)
    run_id = await left_in_flight(local)
    before = await store.load_latest(run_id)
    for unfit, instead in (local, "run locally"), (remote(local, "other"), "go to other"):
        for call in resume_workflow(unfit, run_id), unfit.run(idempotency_key="key"):
            with pytest.raises(WorkflowDefinitionMismatchError, match=f"to engine, and here they would {instead}"):
                await call
    assert await store.load_latest(run_id) == before
    assert (await fork_workflow(local, run_id)).text == "here"
    assert (await resume_workflow(remote(local), run_id)).text == "engine"
    assert (await resume_workflow(local, run_id)).status == "completed"


async def test_an_answer_a_retry_and_an_upgrade_keep_the_run_on_its_backend(store):
    local, newer = chain(store, where), chain(store, where, definition_version="2")
    asking, failed = await remote(local).run(prompt="ask"), await remote(local).run(prompt="fail")
    with pytest.raises(WorkflowDefinitionMismatchError, match=f"{failed.run_id} sends its steps"):
        await retry_workflow(local, failed.run_id)
    with pytest.raises(WorkflowDefinitionMismatchError, match="sends its steps"):
        await resume_workflow(local, asking.run_id, interrupt_id=asking.interrupts[0].interrupt_id)
    assert len(await WorkflowClient(store).inbox()) == 1
    await upgrade_workflow(newer, asking.run_id)
    with pytest.raises(WorkflowDefinitionMismatchError, match="sends its steps"):
        await resume_workflow(newer, asking.run_id)


async def test_a_run_that_has_sent_no_step_is_bound_to_nothing(store):
    local = chain(store, where, WorkflowStep("later", executor=where, executor_ref="later"))
    asking = await local.with_adapter(CallbackWorkflowAdapter("engine", pytest.fail)).run(prompt="ask")
    assert (await store.journal.load(asking.run_id)).backend is None


async def test_a_worker_without_the_backend_looks_once_and_leaves_the_run_to_one_with_it(store, caplog):
    local, client = chain(store, where), WorkflowClient(store)
    run_ids = [await left_in_flight(local, key) for key in "abc"]
    async with Worker(local, concurrency=1):
        for _ in range(3):  # They are ahead of each of these in the queue.
            assert (await client.wait(await start_workflow(local))).text == "here"
        assert [caplog.text.count(f"Run {run_id} sends its steps to engine") for run_id in run_ids] == [1, 1, 1]
        assert [await store.leases.get(run_id) for run_id in run_ids] == [None, None, None]
        assert await client.is_stranded(run_ids[0])
        async with Worker(remote(local)):
            assert not await client.is_stranded(run_ids[0])
            assert [(await client.wait(run_id)).text for run_id in run_ids] == ["engine"] * 3


async def test_reaching_past_such_runs_takes_no_more_than_the_workers_concurrency(store, caplog):
    running, most = [], []

    async def count(ctx):
        running.append(ctx.run_id)
        await asyncio.sleep(0.01)
        most.append(len(running))
        running.remove(ctx.run_id)

    local, other = chain(store, where), chain(store, count, name="other")
    for key in "abc":
        await left_in_flight(local, key)
    async with Worker([local, other], concurrency=1):
        await until(lambda: caplog.text.count("sends its steps") == 3)
        await asyncio.gather(*(start_workflow(other) for _ in range(5)))
        await until(lambda: len(most) == 5)
    assert most == [1] * 5
