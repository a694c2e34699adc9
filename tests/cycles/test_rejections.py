"""`on_reject`: where a refusal leads, and what it still holds."""

import pytest

from tests.cycles.kit import asked, on_reject, says
from tests.graphs.kit import answer, attempts, graph, statuses
from waypost import (
    CallbackWorkflowAdapter,
    WorkflowGate,
    WorkflowRejectedError,
    WorkflowRoute,
    WorkflowStep,
    resume_workflow,
)
from waypost.runtime.jobs.step_host import StepHost
from waypost.testing import crash_at_every_commit, note_effect

NO = {"approved": False, "reason": "too long", "by": "Ada"}


def drafting(step, publish=None, draft=..., **options):
    steps = [step("draft", draft), publish or step("publish"), step("announce")]
    options = options if publish else {"interrupt_before": ["publish"]} | options
    return graph(steps, "draft>publish>announce", on_reject("publish", "draft"), **options)


@pytest.mark.parametrize("asker", ["before", "after", "step", "nested"])
async def test_a_refusal_sends_the_draft_back_with_its_reason_and_who_gave_it(step, store, asker):
    flow = {
        "before": lambda: drafting(step),
        "after": lambda: drafting(step, step("publish"), interrupt_after=["publish"]),
        "step": lambda: drafting(step, step("publish", lambda ctx: ctx.interrupt("ok"))),
        "nested": lambda: drafting(step, graph([step("sign")], name="publish", interrupt_before=["sign"])),
    }[asker]().with_store(store)
    again = await answer(flow, await flow.run(), **NO)
    assert (asked(again)[0].startswith("publish[2]"), step.calls("announce")) == (True, [])
    first, second = (ctx.errors for ctx in step.calls("draft"))
    assert (first, second["publish"].reason, second["publish"].by) == ({}, "too long", "Ada")
    assert str(second["publish"]) == "Step 'publish' was refused by Ada: too long"
    assert ((await answer(flow, again)).status, len(step.calls("announce"))) == ("completed", 1)


async def test_a_gate_that_expires_takes_the_edge_too(step, skipping_clock):
    flow = drafting(step, interrupt_before={"publish": WorkflowGate(timeout_ms=3_600_000)})
    waiting = await flow.run()
    skipping_clock.advance(3_600_000)
    assert asked(await resume_workflow(flow, waiting.run_id)) == ["publish[2]"]
    assert step.calls("draft")[1].errors["publish"].type == "WorkflowTimeoutError"


@pytest.mark.parametrize("approved", [True, False])
async def test_a_handler_needs_no_cycle(step, approved):
    edges = "sign>pay", "stock>pay", on_reject("sign", "sorry")
    flow = graph(step.each(["sign", "stock", "pay", "sorry"]), *edges, interrupt_before=["sign"])
    result = await answer(flow, await flow.run(), approved=approved)
    assert (result.status, statuses(result)["pay"], statuses(result)["sorry"]) == (
        "completed",
        *(("completed", "skipped") if approved else ("cancelled", "completed")),
    )


async def test_after_a_refusal_no_other_edge_leads_to_what_the_gate_guards_until_it_is_approved(step):
    steps = [step("boss", says("sign", ["pay", "wait"], "sign", "pay", None)), *step.each(["sign", "pay", "wait"])]
    edges = WorkflowRoute("boss", ["sign", "pay", "wait"]), "sign>pay>boss", "wait>boss", on_reject("sign", "boss")
    flow = graph(steps, *edges, interrupt_before=["sign"])
    again = await answer(flow, await flow.run(), **NO)
    assert (again.checkpoint.nodes["pay[1]"].status, step.calls("pay")) == ("cancelled", [])
    assert ((await answer(flow, again)).status, len(step.calls("pay"))) == ("completed", 2)


async def test_a_refusal_that_stands_when_the_cycle_is_left_holds_the_steps_after_it(step):
    steps = [step("draft", says("sign", "give up")), *step.each(["sign", "give up", "pay"])]
    edges = WorkflowRoute("draft", ["sign", "give up"]), "sign>pay", "give up>pay", on_reject("sign", "draft")
    flow = graph(steps, *edges, interrupt_before=["sign"])
    result = await answer(flow, await flow.run(), **NO)
    assert (statuses(result)["give up"], statuses(result)["pay"]) == ("completed", "cancelled")


async def test_a_refusal_in_a_cycle_without_a_handler_cancels_the_run(step):
    flow = graph([step("a", "a"), step("z")], WorkflowRoute("a", ["a", "z"]), interrupt_after=["a"])
    assert ((await answer(flow, await flow.run(), **NO)).status, step.ran) == ("cancelled", ["a"])


async def test_a_workflow_that_fails_after_a_refusal_has_not_made_up_for_it(step):
    inner = drafting(step, draft=lambda ctx: 1 / (2 - ctx.iteration), name="inner")
    flow = graph([WorkflowStep("inner", inner, error_policy="continue"), step("pay")], "inner>pay")
    waiting = await answer(flow, await flow.run(), **NO)
    assert (asked(waiting), step.calls("pay")) == (["inner"], [])


async def test_a_workflow_that_fails_after_a_refusal_can_be_retried(step):
    inner = drafting(step, draft=lambda ctx: 1 / (len(step.ran) - 2), name="inner")
    flow = graph([WorkflowStep("inner", inner, retry_policy=attempts(2)), step("pay")], "inner>pay")
    again = await answer(flow, await flow.run(), **NO)
    assert (asked(again), step.calls("draft")[-1].errors["publish"].by) == (["inner/publish[2]"], "Ada")
    assert (await answer(flow, again)).text == "pay"


async def test_a_crash_test_can_refuse_a_gate_by_its_steps_name(step):
    def editor(shown):
        return WorkflowRejectedError("again") if shown["draft"] < 3 else None

    gates = {"publish": WorkflowGate(show=["draft"])}
    publish = step("publish", lambda ctx: note_effect("post", key=ctx.idempotency_key))
    flow = drafting(step, publish, lambda ctx: ctx.iteration, interrupt_before=gates)
    results = await crash_at_every_commit(flow, answers={"publish": editor})
    assert {(each.status, each.state["draft"]) for each in results} == {("completed", 3)}


async def test_steps_on_an_engine_have_their_visit_their_own_key_and_the_refusal(step):
    requests, local = [], drafting(step)
    host = StepHost([local])

    class Engine(CallbackWorkflowAdapter):
        takes_every_step = True

    flow = local.with_adapter(Engine("engine", lambda request: requests.append(request) or host.dispatch(request)))
    result = await answer(flow, await answer(flow, await flow.run(), **NO))
    assert [each.node_id for each in requests] == ["draft[1]", "draft[2]", "publish[2]", "announce"]
    assert (result.status, len({each.step_idempotency_key for each in requests})) == ("completed", 4)
    assert (step.calls("draft")[1].iteration, step.calls("draft")[1].errors["publish"].by) == (2, "Ada")
