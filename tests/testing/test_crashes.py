import uuid

import pytest

from tests.workers.kit import WEEK_MS, chain, gated
from waypost import (
    ParallelAgent,
    ValidationError,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowRejectedError,
    WorkflowRetryPolicy,
    WorkflowStep,
    WorkflowTimeoutError,
)
from waypost.testing import crash_at_every_commit, note_effect


async def safe(ctx):
    await ctx.once("charge", lambda: note_effect("charge", key=ctx.effect_key))


async def bare(ctx):
    note_effect("email")


def plain(ctx):
    note_effect("email")


async def fresh_key(ctx):
    await ctx.once("email", lambda: note_effect("email", key=uuid.uuid4()))


async def keyless(ctx):
    await ctx.once("email", lambda: note_effect("email"))


async def faults(workflow, **options):
    with pytest.raises(AssertionError, match="is not safe from crashes") as raised:
        await crash_at_every_commit(workflow, **options)
    return str(raised.value).splitlines()[1:]


async def test_a_safe_workflow_is_recovered_from_every_commit_and_its_own_store_is_left_alone(store):
    workflow = chain(store, safe, WorkflowStep("total", lambda ctx: ctx.state["amount"] * ctx.deps))
    results = await crash_at_every_commit(workflow, state={"amount": 4}, deps=2)
    assert [result.text for result in results] == ["8"] * 6  # Unharmed; the start, two for the call, two finishes.
    assert await WorkflowClient(store).runs() == []


@pytest.mark.parametrize(
    ("step", "advice"),
    [(bare, "Put it in ctx.once"), (plain, "Put it in ctx.once"), (fresh_key, "key changes"), (keyless, "trust_once")],
)
async def test_the_step_whose_effect_repeats_is_named_and_no_other(step, advice):
    [fault] = await faults(chain(None, safe, step, WorkflowStep("last", safe)))
    assert f"step {step.__name__!r} repeated 'email' (2 times in all)" in fault and advice in fault


async def test_a_step_in_a_nested_workflow_a_map_or_a_branch_is_named_by_its_path():
    each = WorkflowStep("each", chain(None, bare, name="inner"), for_each="list")
    found = await faults(ParallelAgent(name="fan", steps=[safe, each]), state={"list": [1, 2]})
    assert sorted(fault.split("'")[1] for fault in found) == ["each[0]/bare", "each[1]/bare"]


async def test_a_condition_with_an_effect_is_found():
    builder = WorkflowBuilder("flow").add_step(safe).add_step(WorkflowStep("next", safe))
    [fault] = await faults(builder.add_edge("safe", "next", condition=lambda ctx: not note_effect("ping")).build())
    assert "a condition repeated 'ping'" in fault


async def test_trust_once_excuses_only_what_is_inside_once():
    assert len(await crash_at_every_commit(chain(None, keyless), trust_once=True)) == 5
    [fault] = await faults(chain(None, keyless, bare), trust_once=True)
    assert "step 'bare'" in fault


async def test_of_two_like_effects_the_advice_is_for_the_one_without_a_key():
    async def twice(ctx):
        note_effect("email", key="same")
        note_effect("email")

    [fault] = await faults(chain(None, twice))
    assert "Put it in ctx.once" in fault


async def test_a_run_that_ends_otherwise_after_a_crash_is_a_fault():
    async def careless(ctx):
        await ctx.once("charge", lambda reference: note_effect("charge", key=ctx.effect_key), str(uuid.uuid4()))

    [fault] = await faults(chain(None, careless))
    assert "ended suspended, not completed" in fault and "charge" in fault


async def test_gates_questions_signals_sleeps_and_backoffs_are_all_served():
    async def patient(ctx):
        await ctx.sleep("week", WEEK_MS)
        assert ctx.attempt == 2
        return [await ctx.interrupt("double?", 21), await ctx.wait_for_signal("news")]

    retried = WorkflowStep("patient", patient, retry_policy=WorkflowRetryPolicy(2, WEEK_MS, WEEK_MS))
    workflow = chain(None, safe, retried, interrupt_before=["patient"])
    results = await crash_at_every_commit(workflow, answers={"double?": lambda n: 2 * n}, signals={"news": "good"})
    assert {result.text for result in results} == {'[42, "good"]'}


@pytest.mark.parametrize("reply", [WorkflowRejectedError("no"), WorkflowTimeoutError("late")])
async def test_a_gate_can_be_refused_or_left_to_expire(reply):
    results = await crash_at_every_commit(gated(None, safe, bare, timeout_ms=WEEK_MS), answers={"bare": reply})
    assert {result.status for result in results} == {"cancelled"}


async def test_a_reply_that_is_missing_or_cannot_happen_is_named():
    async def ask(ctx):
        await ctx.interrupt("sure?")

    with pytest.raises(ValidationError, match=r"answers=\{'sure\?'"):
        await crash_at_every_commit(chain(None, safe, ask))
    with pytest.raises(ValidationError, match="has no timeout_ms"):
        await crash_at_every_commit(chain(None, safe, ask), answers={"sure?": WorkflowTimeoutError("late")})


async def test_a_check_that_could_see_nothing_does_not_pass():
    with pytest.raises(ValidationError, match="without a call of note_effect"):
        await crash_at_every_commit(chain(None, WorkflowStep("quiet", lambda ctx: 1)))


async def test_a_workflow_that_fails_unharmed_does_not_pass_with_its_later_steps_untried():
    workflow = chain(None, safe, WorkflowStep("broken", lambda ctx: ctx.state["forgotten"]), bare)
    with pytest.raises(ValidationError, match=r"fails without any crash.*forgotten"):
        await crash_at_every_commit(workflow)
    assert {result.status for result in await crash_at_every_commit(workflow, may_fail=True)} == {"failed"}


async def test_outside_a_check_a_note_does_nothing():
    assert (await chain(None, bare).run()).status == "completed"
