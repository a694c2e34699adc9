import operator

import pytest

from tests.graphs.kit import Hold, answer, flaky, graph, history, launch, moment, statuses, until
from waypost import (
    WorkflowClient,
    WorkflowConflictError,
    WorkflowEdge,
    WorkflowInterruptError,
    WorkflowRunNotFoundError,
    cancel_workflow,
    fork_workflow,
    resume_workflow,
)


async def test_a_fork_keeps_finished_steps_and_records_its_lineage(step, store):
    flow = graph([step("a"), step("b", lambda ctx: [ctx.input, ctx.state["n"]])], "a>b", checkpoint_store=store)
    source = await flow.run(prompt="go", state={"n": 1}, idempotency_key="key")
    before, at = await history(flow, source), await moment(flow, source, "step-start", "b")
    fork = await fork_workflow(flow, source.run_id, checkpoint_id=at, state_updates={"n": 2})
    assert (fork.state, step.ran) == ({"n": 2, "a": "a", "b": ["go", 2]}, ["a", "b", "b"])
    assert len({ctx.idempotency_key for ctx in step.calls("b")}) == 2
    first = (await history(flow, fork))[0]
    assert (first.sequence, first.transition.type, first.forked_from_checkpoint_id) == (0, "workflow-fork", at)
    assert fork.run_id != fork.forked_from_run_id == first.forked_from_run_id == source.run_id
    assert await history(flow, source) == before


async def test_every_checkpoint_can_be_forked(step, store):
    steps = [step(name, [name], output_key="log") for name in "abcd"]
    flow = graph(steps, "a>b>d", "a>c>d", reducers={"log": operator.add}, checkpoint_store=store)
    source = await flow.run()
    for checkpoint in await history(flow, source):
        step.ran.clear()
        fork = await fork_workflow(flow, source.run_id, checkpoint_id=checkpoint.checkpoint_id)
        assert sorted(fork.state["log"]) == sorted(checkpoint.state.get("log", []) + step.ran) == [*"abcd"]


async def test_forks_of_one_checkpoint_see_neither_each_other_nor_the_end_of_their_source(step, store):
    steps = [step("a", ["a"], output_key="log"), step("b", lambda ctx: [ctx.state["who"]], output_key="log")]
    flow = graph(steps, "a>b", reducers={"log": operator.add}, interrupt_before=["b"], checkpoint_store=store)
    source = await flow.run()
    forks = [await fork_workflow(flow, source.run_id, state_updates={"who": who}) for who in "xy"]
    await cancel_workflow(flow, source.run_id)
    await WorkflowClient(store).delete(source.run_id)
    assert [(await answer(flow, fork)).state["log"] for fork in forks] == [["a", "x"], ["a", "y"]]


async def test_a_failed_step_starts_afresh_and_what_it_skipped_is_decided_again(step):
    edge = WorkflowEdge("a", "b", lambda ctx: ctx.source_status == "completed")
    flow = graph([step("a", flaky(1), error_policy="capture"), *step.each("bc")], edge, "b>c")
    failed = await flow.run()
    fork = await fork_workflow(flow, failed.run_id)
    assert (statuses(failed)["c"], fork.status, fork.state) == ("skipped", "completed", {"a": "ok", "b": "b", "c": "c"})
    assert [ctx.attempt for ctx in step.calls("a")] == [1, 1]
    assert len({ctx.idempotency_key for ctx in step.calls("a")}) == 2


async def test_completed_steps_behind_a_failure_stay(step):
    flow = graph([step("a", flaky(1), error_policy="continue"), step("b")], "a>b")
    fork = await fork_workflow(flow, (await flow.run()).run_id)
    assert (fork.status, step.ran) == ("completed", ["a", "b", "a"])


async def test_a_handled_failure_stays(step):
    steps = [step("a", flaky(1)), step("next"), step("mend", flaky(1))]
    flow = graph(steps, "a>next", WorkflowEdge("a", "mend", on_error=True))
    fork = await fork_workflow(flow, (await flow.run()).run_id)
    assert (fork.status, step.ran) == ("completed", ["a", "mend", "mend"])


async def test_a_condition_that_raised_is_asked_again(step):
    flow = graph(step.each("ab"), WorkflowEdge("a", "b", flaky(1)))
    fork = await fork_workflow(flow, (await flow.run()).run_id)
    assert (fork.status, step.ran) == ("completed", ["a", "b"])


@pytest.mark.parametrize("gate", [{"interrupt_before": ["check"]}, {"interrupt_after": ["check"]}], ids=str)
async def test_a_fork_between_an_approval_and_its_payment_asks_again(step, store, gate):
    steps = [step("check"), step("pay", lambda ctx: ctx.state["amount"])]
    flow = graph(steps, "check>pay", checkpoint_store=store, **gate)
    waiting = await flow.run(state={"amount": 5})
    await answer(flow, waiting, resume_value="five is fine")
    for each in await history(flow, waiting):
        if each.resume_values and each.nodes["pay"].status != "completed":
            more = {"checkpoint_id": each.checkpoint_id, "state_updates": {"amount": 500}}
            fork = await fork_workflow(flow, waiting.run_id, **more)
            assert (fork.status, fork.checkpoint.resume_values, step.ran.count("pay")) == ("suspended", {}, 1)
    with pytest.raises(WorkflowInterruptError):
        await resume_workflow(flow, fork.run_id, interrupt_id=waiting.interrupts[0].interrupt_id)
    assert (await answer(flow, fork)).state["pay"] == 500


async def test_a_gate_that_guards_nothing_more_does_not_ask_again(step):
    flow = graph(step.each("ab"), "a>b", interrupt_before=["a"], interrupt_after=["a"])
    done = await answer(flow, await answer(flow, await flow.run()))
    assert ((await fork_workflow(flow, done.run_id)).status, step.ran) == ("completed", ["a", "b"])


@pytest.mark.parametrize("gate", [{"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}, {"interrupt_after": ["b"]}])
@pytest.mark.parametrize("ending", ["refused", "cancelled", "waiting"])
async def test_a_fork_gets_past_no_gate_that_was_never_approved(step, gate, ending):
    flow = graph(step.each("ab"), "a>b", **gate)
    waiting = await flow.run()
    if ending != "waiting":
        await (answer(flow, waiting, approved=False) if ending == "refused" else cancel_workflow(flow, waiting.run_id))
    fork = await fork_workflow(flow, waiting.run_id)
    assert fork.status == "suspended"
    assert ((await answer(flow, fork)).status, step.ran) == ("completed", ["a", "b"])


async def test_a_live_run_can_be_forked(step):
    hold = Hold()
    flow = graph([step("a", lambda ctx: ctx.state.get("quick") or hold(ctx))])
    task, run_id = await launch(flow)
    await until(lambda: hold.entered)
    assert (await fork_workflow(flow, run_id, state_updates={"quick": "forked"})).text == "forked"
    hold.release()
    assert (await task).state == {"a": "released"}


async def test_a_fork_with_a_key_is_made_once(step):
    flow = graph([step("a", flaky(1))])
    run_id = (await flow.run(idempotency_key="source")).run_id
    forks = [await fork_workflow(flow, run_id, idempotency_key="fork") for _ in range(2)]
    assert (forks[0].run_id, step.ran) == (forks[1].run_id, ["a", "a"])
    for other in {"idempotency_key": "source"}, {"idempotency_key": "fork", "state_updates": {"n": 1}}:
        with pytest.raises(WorkflowConflictError):
            await fork_workflow(flow, run_id, **other)


async def test_a_fork_needs_a_checkpoint_of_its_own_run(step, store):
    flow = graph([step("a")], checkpoint_store=store)
    one, other = await flow.run(), await flow.run()
    for run_id, at in ("wf_unknown", None), (one.run_id, "unknown"), (one.run_id, other.checkpoint.checkpoint_id):
        with pytest.raises(WorkflowRunNotFoundError, match=at or run_id):
            await fork_workflow(flow, run_id, checkpoint_id=at)
