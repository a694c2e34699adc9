import asyncio
import operator
from pathlib import Path

import pytest

from tests.workers.kit import WEEK_MS, approve, chain, draft, gated, send, suspended, types
from waypost import (
    LoopAgent,
    Worker,
    WorkflowBuilder,
    WorkflowConflictError,
    WorkflowDefinitionMismatchError,
    WorkflowInterruptError,
    WorkflowStep,
    fork_workflow,
    resume_workflow,
    start_workflow,
    upgrade_workflow,
    workflow_checkpoint_from_json,
)

ZHIVEX_RUN = (Path(__file__).parents[1] / "samples/run-v2.jsonl").read_text("utf-8").splitlines()


async def compose(ctx):
    raise AssertionError("A finished step ran again.")


async def audit(ctx):
    return "audited"


async def ask(ctx):
    return await ctx.interrupt("go on?")


def reading(key):
    async def send(ctx):
        return ctx.state[key]

    return send


async def answered(workflow, waiting, **answer):
    [question] = waiting.interrupts
    return await resume_workflow(workflow, waiting.run_id, interrupt_id=question.interrupt_id, **answer)


async def test_an_upgraded_run_keeps_its_work_and_its_question_and_runs_the_new_step(store, client):
    old = gated(store, draft, send)
    builder = WorkflowBuilder("gated", definition_version="2").add_step(WorkflowStep("draft", compose))
    builder = builder.add_step(send, after="draft").add_step(audit, after="send")
    new = builder.interrupt_before("send").build(checkpoint_store=store)
    waiting = await old.run(prompt="a letter")
    with pytest.raises(WorkflowDefinitionMismatchError, match=r"step 'audit' was added.*upgrade_workflow"):
        await answered(new, waiting)

    upgraded = await upgrade_workflow(new, waiting.run_id)
    assert (upgraded.checkpoint.definition_version, types(upgraded)[-1]) == ("2", "workflow-upgrade")
    assert [item.interrupt for item in await client.inbox()] == waiting.interrupts
    with pytest.raises(WorkflowDefinitionMismatchError, match="step 'audit' was removed"):
        await answered(old, waiting)
    assert (await answered(new, waiting)).state == {"draft": "draft of a letter", "send": "sent", "audit": "audited"}


async def test_the_checkpoints_before_an_upgrade_stay_and_fork_under_the_old_definition(store):
    old, new = gated(store, draft, send), gated(store, draft, audit, send)
    run_id = (await old.run()).run_id
    before = await store.list_checkpoints(run_id)
    for _ in range(2):
        await upgrade_workflow(new, run_id)
    assert (await store.list_checkpoints(run_id))[:-1] == before
    fork = await fork_workflow(old, run_id, checkpoint_id=before[-1].checkpoint_id)
    assert (await answered(old, fork)).state.keys() == {"draft", "send"}


async def test_a_run_that_no_worker_can_serve_says_so_until_it_is_upgraded(store, client):
    old, new = chain(store, draft, ask), chain(store, draft, ask, audit)
    waiting, queued = (await old.run()).run_id, await start_workflow(old)
    async with Worker(new):
        for run_id in waiting, queued:
            assert await client.is_stranded(run_id)
            await upgrade_workflow(new, run_id)
            assert not await client.is_stranded(run_id)
            await approve(client, run_id)
            assert (await client.wait(run_id)).text == "audited"


async def test_a_step_put_before_a_gate_runs_first_and_the_gate_asks_anew(store, client):
    new = gated(store, draft, audit, send)
    waiting, approved = [await gated(store, draft, send).run() for _ in range(2)]
    await approve(client, approved.run_id)
    for each in waiting, approved:
        await upgrade_workflow(new, each.run_id)
        assert await client.inbox() == []
        with pytest.raises(WorkflowInterruptError):
            await answered(new, each)
        again = await resume_workflow(new, each.run_id)
        assert (again.status, again.text) == ("suspended", "audited")
        assert (await answered(new, again)).text == "sent"


async def test_a_new_gate_holds_and_a_removed_one_leaves_the_inbox(memory):
    free, guarded = chain(memory, draft, send, name="gated"), gated(memory, draft, send)
    run_id = await start_workflow(free)
    await upgrade_workflow(guarded, run_id)
    assert (await resume_workflow(guarded, run_id)).status == "suspended"
    assert (await upgrade_workflow(free, run_id)).interrupts == []
    assert (await resume_workflow(free, run_id)).text == "sent"


async def test_a_renamed_step_does_not_run_again_and_its_output_is_under_its_new_key(store):
    waiting = await gated(store, draft, send).run(prompt="a letter")
    new = gated(store, compose, reading("compose"))
    upgraded = await upgrade_workflow(new, waiting.run_id, renamed={"draft": "compose"})
    assert upgraded.checkpoint.transition.detail["renamed"] == {"draft": "compose"}
    assert (await answered(new, waiting)).text == "draft of a letter"


async def test_a_renamed_key_keeps_what_a_person_has_since_written_to_it(memory):
    old = chain(memory, draft, ask, send, interrupt_before=["send"])
    new = chain(memory, compose, ask, reading("compose"), interrupt_before=["send"])
    waiting = await answered(old, await old.run(), state_updates={"draft": "edited"})
    await upgrade_workflow(new, waiting.run_id, renamed={"draft": "compose"})
    assert (await answered(new, waiting)).text == "edited"


async def test_a_step_that_leaves_a_shared_key_takes_only_its_own_output_along(memory):
    def flow(key):
        steps = WorkflowStep("a", lambda ctx: [1], output_key="all"), WorkflowStep("b", lambda ctx: [2], output_key=key)
        return chain(memory, *steps, ask, reducers={"all": operator.add})

    assert (await upgrade_workflow(flow("own"), (await flow("all").run()).run_id)).state["own"] == [2]


async def test_a_waiting_step_that_is_renamed_keeps_its_key_its_effects_and_its_question(store, client):
    keys, charges = [], []

    async def pay(ctx):
        keys.append(ctx.idempotency_key)
        await ctx.once("charge", lambda: charges.append(1))
        return await ctx.interrupt("receipt?")

    waiting = await chain(store, pay).run()
    new = chain(store, WorkflowStep("settle", pay))
    await upgrade_workflow(new, waiting.run_id, renamed={"pay": "settle"})
    assert [item.interrupt.node_name for item in await client.inbox()] == ["settle"]
    assert (await answered(new, waiting, resume_value="yes")).text == "yes"
    assert (len(set(keys)), charges) == (1, [1])


async def test_a_loop_goes_on_in_its_lap_with_a_renamed_and_a_new_step(memory):
    def flow(*steps):
        return chain(memory, WorkflowStep("review", LoopAgent(name="laps", steps=steps, max_iterations=2)))

    old, new = flow(draft, ask), flow(compose, ask, audit)
    in_lap_two = await answered(old, await old.run())
    await upgrade_workflow(new, in_lap_two.run_id, renamed={"review/draft": "compose"})
    nodes = (await answered(new, in_lap_two)).raise_for_status().checkpoint.nodes
    assert [nodes[f"review[{lap}]/audit"].status for lap in (1, 2)] == ["skipped", "completed"]


async def test_state_updates_reach_new_steps_and_waiting_ones(store):
    async def price(ctx):
        await ctx.interrupt("go on?")
        return ctx.state["currency"]

    waiting = await chain(store, price).run()
    new = chain(store, price, reading("currency"))
    await upgrade_workflow(new, waiting.run_id, state_updates={"currency": "EUR"})
    assert (await answered(new, waiting)).state == {"currency": "EUR", "price": "EUR", "send": "EUR"}


async def test_state_updates_leave_each_item_its_own(memory):
    async def pair(ctx):
        await ctx.interrupt("go on?")
        return [ctx.state["item"], ctx.state["rate"]]

    each = WorkflowStep("each", chain(memory, pair, name="inner"), for_each="list", output_key="pairs")
    waiting, new = await chain(memory, each).run(state={"list": [7]}), chain(memory, each, audit)
    await upgrade_workflow(new, waiting.run_id, state_updates={"item": "of the run", "rate": 2})
    state = (await answered(new, waiting)).state
    assert (state["pairs"], state["item"]) == ([[7, 2]], "of the run")


@pytest.mark.parametrize(("updates", "status"), [({"amount": 900}, "suspended"), ({"note": "x"}, "completed")])
async def test_an_approval_falls_if_what_it_showed_is_updated(store, client, updates, status):
    waiting = await gated(store, draft, send, show=["amount"]).run(state={"amount": 9})
    await approve(client, waiting.run_id)
    builder = WorkflowBuilder("gated", definition_version="2").add_step(draft).add_step(send, after="draft")
    new = builder.interrupt_before("send", show=["amount"]).build(checkpoint_store=store)
    await upgrade_workflow(new, waiting.run_id, state_updates=updates)
    result = await resume_workflow(new, waiting.run_id)
    assert result.status == status
    assert all(question.payload == updates for question in result.interrupts)


async def test_timers_and_early_signals_outlast_an_upgrade(store, client, clock):
    async def nap(ctx):
        await ctx.sleep("week", WEEK_MS)
        return await ctx.wait_for_signal("news")

    old, new = chain(store, nap), chain(store, nap, reading("nap"))
    asleep, later = await old.run(), await start_workflow(old, start_at_ms=clock.now_ms() + 2 * WEEK_MS)
    await client.signal(asleep.run_id, "news", "good")
    starts_at_ms = (await client.summary(later)).due_at_ms
    async with Worker(new):
        for run_id, due_at_ms in (asleep.run_id, asleep.due_at_ms), (later, starts_at_ms):
            await upgrade_workflow(new, run_id)
            assert (await suspended(client, run_id)).due_at_ms == due_at_ms
        clock.advance(WEEK_MS)
        assert (await client.wait(asleep.run_id)).text == "good"


async def test_a_failure_whose_handler_was_removed_fails_the_run(memory):
    def charge(ctx):
        raise ConnectionError("the bank is down")

    steps = WorkflowBuilder("flow").add_step(charge).add_step(send, after="charge")
    old = steps.add_step(audit).add_edge("charge", "audit", on_error=True).interrupt_before("audit")
    waiting, new = await old.build(checkpoint_store=memory).run(), steps.build(checkpoint_store=memory)
    await upgrade_workflow(new, waiting.run_id)
    result = await resume_workflow(new, waiting.run_id)
    assert (result.status, result.state) == ("failed", {})


@pytest.mark.parametrize(
    ("steps", "renamed", "problem"),
    [
        ([compose, ask], {}, r"'draft' has run, and the new .* renamed=\{'draft': 'its new name'\}"),
        ([draft, send], {}, "'ask' has run, and the new definition does not have it"),
        ([audit, draft, ask], {}, "'draft' has run, but now comes after the unfinished 'audit'"),
        ([ask, draft], {}, "'draft' has run, but now comes after the unfinished 'ask'"),
        ([WorkflowStep("draft", draft, for_each="list"), ask], {}, "'draft' has run, and is now another kind"),
        ([compose, ask], {"drift": "compose"}, "'drift', which is no step of its old definition"),
        ([compose, ask], {"draft": "compost"}, "'draft' the name 'compost', which is no step of the new definition"),
        ([draft, ask, audit], {"send": "audti"}, "'send' the name 'audti', which is no step of the new definition"),
        ([compose], {"draft": "compose", "ask": "compose"}, "gives two steps one name"),
        ([compose, ask, draft], {"draft": "compose"}, "new step 'draft' would get the renamed one's idempotency key"),
    ],
)
async def test_an_upgrade_that_does_not_fit_is_refused_and_changes_nothing(memory, steps, renamed, problem):
    old = chain(memory, draft, ask, send)
    waiting = await old.run()
    with pytest.raises(WorkflowDefinitionMismatchError, match=problem):
        await upgrade_workflow(chain(memory, *steps), waiting.run_id, renamed=renamed, state_updates={"new": 1})
    assert await memory.load_latest(waiting.run_id) == waiting.checkpoint
    assert (await answered(old, waiting)).text == "sent"


async def test_no_upgrade_leads_past_a_refusal(store, client):
    waiting = await gated(store, draft, send).run()
    await client.answer(waiting.run_id, waiting.interrupts[0].interrupt_id, approved=False)
    with pytest.raises(WorkflowDefinitionMismatchError, match="gate at 'send' was refused"):
        await upgrade_workflow(chain(store, draft, send, name="gated"), waiting.run_id)


async def test_a_gate_that_stays_keeps_its_deadline(memory, clock):
    waiting = await gated(memory, draft, send, timeout_ms=WEEK_MS).run()
    clock.advance(WEEK_MS)
    new = chain(memory, draft, send, audit, name="gated", interrupt_before=["send"])
    await upgrade_workflow(new, waiting.run_id)
    assert (await resume_workflow(new, waiting.run_id)).status == "cancelled"


async def test_a_run_of_another_name_or_form_is_not_upgraded(memory):
    run_id = (await chain(memory, ask).run()).run_id
    with pytest.raises(WorkflowDefinitionMismatchError, match="belongs to workflow 'flow'"):
        await upgrade_workflow(chain(memory, ask, name="other"), run_id)
    with pytest.raises(WorkflowDefinitionMismatchError, match="is a loop"):
        await upgrade_workflow(LoopAgent(name="flow", steps=[ask], max_iterations=2, checkpoint_store=memory), run_id)


async def test_a_run_that_has_a_live_owner_or_has_finished_is_not_upgraded(store):
    began, go = asyncio.Event(), asyncio.Event()

    async def hold(ctx):
        began.set()
        await go.wait()

    old, new = chain(store, hold), chain(store, hold, audit)
    run_id = await start_workflow(old)
    running = asyncio.create_task(resume_workflow(old, run_id))
    await began.wait()
    with pytest.raises(WorkflowConflictError, match="live owner"):
        await upgrade_workflow(new, run_id)
    go.set()
    await running
    with pytest.raises(WorkflowConflictError, match="is completed"):
        await upgrade_workflow(new, run_id)


async def from_zhivex(store, count):
    for line in ZHIVEX_RUN[:count]:
        await store.save(checkpoint := workflow_checkpoint_from_json(line))
    return checkpoint


def refund(store, scoring):
    async def pay(ctx):
        return [ctx.state[scoring]["risk"], ctx.state.get("currency"), ctx.resume_values.get("pay")]

    builder = WorkflowBuilder("refund").add_step(WorkflowStep(scoring, compose, output_key=scoring))
    return builder.add_step(pay, after=scoring).interrupt_before("pay").build(checkpoint_store=store)


@pytest.mark.parametrize("name", ["score", "rate"])
async def test_a_waiting_zhivex_run_is_upgraded_and_takes_the_answer_to_its_old_question(store, client, name):
    waiting, new = await from_zhivex(store, 5), refund(store, name)
    await upgrade_workflow(new, waiting.run_id, renamed={"score": name}, state_updates={"currency": "EUR"})
    async with Worker(new):
        await client.answer(waiting.run_id, waiting.pending_interrupt.interrupt_id, "fine")
        assert (await client.wait(waiting.run_id)).state["pay"] == [0.42, "EUR", "fine"]
    assert (await store.list_checkpoints(waiting.run_id))[4] == waiting


@pytest.mark.parametrize(("count", "status"), [(3, "suspended"), (4, "suspended"), (6, "completed"), (7, "completed")])
async def test_a_zhivex_run_that_stopped_anywhere_asks_only_for_the_approval_that_it_lacks(memory, count, status):
    stopped, new = await from_zhivex(memory, count), refund(memory, "score")
    await upgrade_workflow(new, stopped.run_id)
    result = await resume_workflow(new, stopped.run_id)
    assert result.status == status
    assert stopped.nodes["pay"].idempotency_key in (None, result.checkpoint.nodes["pay"].idempotency_key)


async def test_a_zhivex_run_that_does_not_fit_is_refused(memory):
    waiting = await from_zhivex(memory, 5)
    with pytest.raises(WorkflowDefinitionMismatchError, match="'score' has run"):
        await upgrade_workflow(refund(memory, "rate"), waiting.run_id)
    assert await memory.load_latest(waiting.run_id) == waiting
