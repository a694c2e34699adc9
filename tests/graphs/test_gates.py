import asyncio

import pytest

from tests.graphs.kit import Hold, answer, graph, history, launch, never, reaches, statuses, until
from waypost import (
    ValidationError,
    WorkflowBuilder,
    WorkflowEdge,
    WorkflowInterruptError,
    WorkflowRunNotFoundError,
    resume_workflow,
)

EITHER_GATE = pytest.mark.parametrize("gate", [{"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}], ids=str)


@pytest.mark.parametrize(("phase", "ran"), [("before", ["a"]), ("after", ["a", "b"])])
async def test_a_gate_suspends_the_run_until_it_is_approved(step, store, phase, ran):
    flow = graph(step.each("abc"), "a>b>c", checkpoint_store=store, **{f"interrupt_{phase}": {"b": "Sure?"}})
    waiting = await flow.run()
    [interrupt] = waiting.interrupts
    assert (waiting.status, step.ran) == ("suspended", ran)
    assert (interrupt.node_name, interrupt.phase, interrupt.reason) == ("b", phase, "Sure?")
    assert (await store.load_latest(waiting.run_id)).pending_interrupt == interrupt
    done = await answer(flow, waiting)
    assert (done.run_id, done.status, done.interrupts, step.ran) == (waiting.run_id, "completed", [], ["a", "b", "c"])


async def test_a_suspended_run_holds_no_task_or_lease(step, store):
    flow = graph([step("a")], interrupt_before=["a"], checkpoint_store=store)
    before = asyncio.all_tasks()
    waiting = await flow.run()
    await until(lambda: asyncio.all_tasks() <= before)
    assert await flow.lease_manager.acquire(waiting.run_id, owner_id="next", ttl_ms=1000)


async def test_a_gate_after_the_last_step_holds_the_finish(step):
    flow = graph([step("a")], interrupt_after=["a"])
    assert (await answer(flow, await flow.run())).status == "completed"
    assert (await answer(flow, await flow.run(), approved=False)).status == "cancelled"


async def test_a_skipped_step_asks_nothing(step):
    flow = graph(step.each("ab"), never("a", "b"), interrupt_before=["b"], interrupt_after=["b"])
    assert (await flow.run()).status == "completed"


@EITHER_GATE
async def test_resuming_without_an_answer_approves_nothing(step, gate):
    flow = graph(step.each("ab"), "a>b", **gate)
    waiting = await flow.run(idempotency_key="key")
    for again in await resume_workflow(flow, waiting.run_id), await flow.run(idempotency_key="key"):
        assert (again.status, again.interrupts, step.ran) == ("suspended", waiting.interrupts, ["a"])


@pytest.mark.parametrize("value", [{"note": "fine"}, None, 0, ""])
async def test_an_answer_is_kept_under_its_id_and_its_step_with_who_gave_it(step, store, value):
    flow = graph([step("a")], interrupt_before=["a"], checkpoint_store=store)
    waiting = await flow.run()
    done = await answer(flow, waiting, resume_value=value, by="ana", reason="checked")
    expected = {waiting.interrupts[0].interrupt_id: value, "a": value}
    assert dict(step.calls("a")[0].resume_values) == done.checkpoint.resume_values == expected
    [resumed] = [each.transition for each in await history(flow, done) if each.transition.type == "workflow-resume"]
    assert (resumed.detail["by"], resumed.detail["reason"]) == ("ana", "checked")


async def test_conditions_behind_a_gate_see_its_answer_and_updates(step):
    edge = WorkflowEdge("a", "b", lambda ctx: ctx.resume_values["a"] == "go" and ctx.state["a"] == "edited")
    flow = graph([step("a"), step("b", lambda ctx: ctx.state["a"])], edge, interrupt_after=["a"])
    assert (await answer(flow, await flow.run(), resume_value="go", state_updates={"a": "edited"})).text == "edited"


@pytest.mark.parametrize("method", ["interrupt_before", "interrupt_after"])
async def test_show_puts_the_named_keys_in_the_interrupt(step, method):
    builder = WorkflowBuilder("flow").add_step(step("a")).add_step(step("b"), after="a")
    result = await getattr(builder, method)("b", show=["a", "amount"]).build().run(state={"amount": 5, "secret": 1})
    assert result.interrupts[0].payload == {"a": "a", "amount": 5}


@pytest.mark.parametrize("order", ["ab", "ba"])
async def test_parallel_gates_each_need_their_own_answer(step, store, order):
    steps = [*(step(name, lambda ctx: ctx.resume_values[ctx.step_name]) for name in "ab"), *step.each("jxy")]
    flow = graph(steps, "a>j", "b>j", "x>y", interrupt_before=["a", "b"], checkpoint_store=store)
    waiting = await flow.run()
    assert step.ran == ["x", "y"]
    assert waiting.checkpoint.pending_interrupts == waiting.interrupts
    assert waiting.checkpoint.pending_interrupt == waiting.interrupts[0]
    half = await answer(flow, waiting, order[0], resume_value=f"for {order[0]}")
    assert (half.status, [each.node_name for each in half.interrupts]) == ("suspended", [order[1]])
    done = await answer(flow, waiting, order[1], resume_value=f"for {order[1]}")
    assert (step.ran[2:], done.state["a"], done.state["b"]) == ([*order, "j"], "for a", "for b")


async def test_a_gate_is_answered_while_another_branch_runs(step, store):
    hold = Hold()
    flow = graph([step("slow", hold), step("a")], interrupt_before=["a"], checkpoint_store=store)
    owner, run_id = await launch(flow)
    asking = await store.load_latest(run_id)
    assert asking.status == "running"
    answering = asyncio.create_task(resume_workflow(flow, run_id, interrupt_id=asking.pending_interrupt.interrupt_id))
    await reaches(flow, run_id, "a")
    assert not answering.done()
    hold.release()
    assert [(await task).status for task in (owner, answering)] == ["completed"] * 2
    assert step.ran == ["slow", "a"]


@pytest.mark.parametrize("turns", [0, 3, 10])
async def test_an_answer_that_races_the_suspension_is_not_lost(step, store, turns):
    hold = Hold()
    flow = graph([step("slow", hold), step("a")], interrupt_before=["a"], checkpoint_store=store)
    owner, run_id = await launch(flow)
    answering = asyncio.create_task(resume_workflow(flow, run_id, node_name="a"))
    for _ in range(turns):
        await asyncio.sleep(0)
    hold.release()
    await owner
    assert ((await answering).status, sorted(step.ran)) == ("completed", ["a", "slow"])


async def test_of_callers_that_answer_together_one_wins(step, store):
    flow = graph([step("a", lambda ctx: ctx.resume_values["a"])], interrupt_before=["a"], checkpoint_store=store)
    waiting = await flow.run()
    results = await asyncio.gather(*(answer(flow, waiting, resume_value=n) for n in range(5)), return_exceptions=True)
    [winner] = [number for number, each in enumerate(results) if not isinstance(each, WorkflowInterruptError)]
    assert (step.ran, results[winner].state) == (["a"], {"a": winner})


async def test_callers_that_answer_different_gates_together_all_succeed(step, store):
    flow = graph(step.each("abcd"), interrupt_before=[*"abcd"], checkpoint_store=store)
    waiting = await flow.run()
    await asyncio.gather(*(answer(flow, waiting, name) for name in "abcd"))
    assert (sorted(step.ran), (await store.load_latest(waiting.run_id)).status) == ([*"abcd"], "completed")


@pytest.mark.parametrize("approved", [True, False])
async def test_a_second_answer_is_told_so_and_opens_no_later_gate(step, approved):
    flow = graph(step.each("ab"), "a>b", interrupt_before=["a", "b"])
    waiting = await flow.run()
    await answer(flow, waiting, approved=approved, by="ana")
    with pytest.raises(WorkflowInterruptError, match=f"already {'approved' if approved else 'refused'} by ana"):
        await answer(flow, waiting)
    assert "b" not in step.ran


@pytest.mark.parametrize(
    ("reply", "error", "cause"),
    [
        ({"interrupt_id": "wfi_wrong"}, WorkflowInterruptError, "wfi_wrong.*Open: wfi_"),
        ({"interrupt_id": ""}, WorkflowInterruptError, "interrupt"),
        ({"node_name": "other"}, WorkflowInterruptError, "other"),
        ({"resume_value": "yes"}, WorkflowInterruptError, "must name"),
        ({"approved": False}, WorkflowInterruptError, "must name"),
        ({"node_name": "a", "resume_value": False}, WorkflowInterruptError, "approved=False"),
        ({"node_name": "a", "approved": "no"}, ValidationError, "True or False"),
        ({"node_name": "a", "resume_value": {1}}, ValidationError, "set"),
        ({"node_name": "a", "state_updates": {"k": b""}}, ValidationError, "state_updates"),
        ({"node_name": "a", "state_updates": []}, ValidationError, "state_updates"),
    ],
)
async def test_a_bad_answer_changes_nothing(step, reply, error, cause):
    flow = graph([step("a")], interrupt_before=["a"])
    waiting = await flow.run()
    with pytest.raises(error, match=cause):
        await resume_workflow(flow, waiting.run_id, **reply)
    assert ((await history(flow, waiting))[-1], step.ran) == (waiting.checkpoint, [])
    assert (await answer(flow, waiting)).status == "completed"


async def test_an_answer_fits_only_its_own_run(step, store):
    flow = graph([step("a")], interrupt_before=["a"], checkpoint_store=store)
    one, other = await flow.run(), await flow.run()
    with pytest.raises(WorkflowInterruptError):
        await resume_workflow(flow, other.run_id, interrupt_id=one.interrupts[0].interrupt_id)
    for unknown, error in ("wf_unknown", WorkflowRunNotFoundError), ("a\0b", ValidationError):
        with pytest.raises(error):
            await resume_workflow(flow, unknown, interrupt_id=one.interrupts[0].interrupt_id)


@EITHER_GATE
async def test_a_refusal_cancels_all_that_the_gate_guards_and_nothing_else(step, store, gate):
    steps = [step("a"), step("b", error_policy="continue"), *step.each("jzhxy")]
    edges = "a>b>j>z", WorkflowEdge("b", "h", on_error=True), "x>j", "x>y"
    gates = {"interrupt_before": ["x", *gate.get("interrupt_before", [])]}
    flow = graph(steps, *edges, checkpoint_store=store, **gate | gates)
    refused = await answer(flow, await flow.run(), *next(iter(gate.values())), approved=False, reason="no")
    assert refused.status == "suspended"
    result = await answer(flow, refused)
    assert (result.status, step.ran) == ("cancelled", ["a", "x", "y"])
    assert {statuses(result)[name] for name in "bjzh"} == {"cancelled"}


async def test_an_expired_deadline_refuses_the_gate(step, store):
    builder = WorkflowBuilder("flow").add_step(step("a")).interrupt_before("a", timeout_ms=20)
    flow = builder.build(checkpoint_store=store)
    waiting = await flow.run()
    await asyncio.sleep(0.03)
    asked = next(each.pending_interrupt for each in await history(flow, waiting) if each.pending_interrupt)
    with pytest.raises(WorkflowInterruptError, match="expired"):
        await resume_workflow(flow, waiting.run_id, interrupt_id=asked.interrupt_id)
    assert ((await resume_workflow(flow, waiting.run_id)).status, step.ran) == ("cancelled", [])
