import datetime

import pydantic
import pytest
from pydantic_ai import Agent, ApprovalRequired, CallDeferred, RunContext

from tests.agents.model_server import calls, in_turn, one_by_one
from tests.agents.shop import called, clerk, tool_results
from tests.inside_steps.flows import TWICE, alone, answer, output
from waypost import WorkflowClient, WorkflowInterruptError, current_step, fork_workflow, resume_workflow


@pytest.fixture
def workflow(server):
    server.script = in_turn(calls(refund={"amount": 40}), "Done.")
    return alone(clerk(server.model()), retry_policy=TWICE)


async def test_a_refusal_goes_back_to_the_model_with_its_reason(server, workflow, tmp_path):
    waiting = await workflow.run(prompt="Help.", deps=tmp_path)
    approval_id = waiting.interrupts[0].interrupt_id
    result = await resume_workflow(
        workflow, waiting.run_id, approval_id=approval_id, approved=False, reason="Out of warranty", deps=tmp_path
    )
    assert (output(result), called(tmp_path)) == ("Done.", [])
    assert tool_results(server.requests[-1]) == ["The call was refused: Out of warranty"]


async def test_an_approver_can_give_other_arguments(workflow, tmp_path):
    output(await answer(workflow, await workflow.run(prompt="Help.", deps=tmp_path), {"amount": 25}, deps=tmp_path))
    assert called(tmp_path) == [("refund", 25)]


class Money(pydantic.BaseModel):
    amount: int = pydantic.Field(gt=0)
    currency: str = "USD"

    @pydantic.field_validator("currency")
    @classmethod
    def in_capitals(cls, currency):
        if not currency.isupper():
            raise ValueError("use capitals")
        return currency


@pytest.fixture
async def credit(server, store):
    """A run that waits for leave to credit 180 EUR. The model has sent `account` as text."""
    arguments = {"account": "7", "money": {"amount": 180, "currency": "EUR"}, "notes": {"a": 1}}
    server.script = in_turn(calls(credit=arguments), "Done.")
    agent, paid = Agent(server.model()), []

    @agent.tool_plain(requires_approval=True)
    def credit(account: int, money: Money, notes: dict[str, int], on: datetime.date | None = None) -> None:
        paid.append((account, money.amount, money.currency, notes))

    workflow = alone(agent, store)
    return workflow, await workflow.run(prompt="Help."), paid


@pytest.mark.parametrize(
    ("correction", "call"),
    [
        ({"account": 8}, (8, 180, "EUR", {"a": 1})),
        ({"money": {"amount": 50}}, (7, 50, "EUR", {"a": 1})),
        ({"notes": {"b": 2}}, (7, 180, "EUR", {"b": 2})),
    ],
)
async def test_a_correction_changes_only_what_it_names(credit, correction, call):
    workflow, waiting, paid = credit
    assert (output(await answer(workflow, waiting, correction)), paid) == ("Done.", [call])


async def test_a_client_without_the_code_refuses_a_misfit_and_the_question_stays_open(credit, store):
    workflow, waiting, paid = credit
    [question] = waiting.interrupts
    assert list(question.tool_schema["properties"]) == [*question.tool_arguments, "on"]
    for misfit, named in [
        ({"account": "eight"}, "account"),
        ({"acount": 8}, "no 'acount'"),
        ({"money": {"amount": -1}}, "money.amount"),
        ({"money": {"amont": 50}}, "no 'amont'"),
        ({"on": "soon"}, "soon"),
    ]:
        with pytest.raises(WorkflowInterruptError, match=f"still open.*{named}"):
            await WorkflowClient(store).answer(waiting.run_id, question.interrupt_id, misfit)
    assert (output(await answer(workflow, waiting)), paid) == ("Done.", [(7, 180, "EUR", {"a": 1})])


async def test_a_correction_that_only_the_tools_validator_refuses_is_asked_for_again(server, credit):
    workflow, waiting, paid = credit
    again = await answer(workflow, waiting, {"money": {"currency": "chf"}})
    (problem,) = again.interrupts[0].metadata["refused"]["problems"]
    assert (problem["path"], "use capitals" in problem["message"]) == (["money", "currency"], True)
    assert (paid, len(server.requests)) == ([], 1)
    output(await answer(workflow, again, {"money": {"currency": "CHF"}}))
    assert paid == [(7, 180, "CHF", {"a": 1})]


@pytest.mark.parametrize("value", [False, "no", 25, [25]])
async def test_an_answer_that_is_neither_a_yes_nor_arguments_approves_nothing(workflow, tmp_path, value):
    waiting = await workflow.run(prompt="Help.", deps=tmp_path)
    with pytest.raises(WorkflowInterruptError):
        await answer(workflow, waiting, value, deps=tmp_path)
    assert called(tmp_path) == []


async def test_the_calls_of_one_response_are_open_together_and_each_runs_once(server, store, tmp_path):
    server.script = in_turn(calls(("refund", {"amount": 1}), ("refund", {"amount": 2}), look_up={"order": 7}), "Done.")
    workflow = alone(clerk(server.model()), store)
    both = await workflow.run(prompt="Help.", deps=tmp_path)
    assert [each.payload["arguments"] for each in both.interrupts] == [{"amount": 1}, {"amount": 2}]
    one = await answer(workflow, both, index=1, deps=tmp_path)
    assert one.interrupts == both.interrupts[:1]
    output(await answer(workflow, one, approved=False, deps=tmp_path))
    assert (called(tmp_path), len(server.requests)) == ([("look_up", 7), ("refund", 2)], 2)


async def test_an_approval_counts_once_even_if_the_provider_repeats_its_ids(server, workflow, tmp_path):
    server.script = in_turn(calls(refund={"amount": 40}), calls(refund={"amount": 4000}), "Done.")
    server.call_id = lambda: "call_0"
    first = await workflow.run(prompt="Help.", deps=tmp_path)
    approval_id = first.interrupts[0].interrupt_id
    second = await resume_workflow(workflow, first.run_id, approval_id=approval_id, deps=tmp_path)
    assert second.interrupts[0].payload["arguments"] == {"amount": 4000}
    with pytest.raises(WorkflowInterruptError, match="already approved"):
        await resume_workflow(workflow, first.run_id, approval_id=approval_id, deps=tmp_path)
    assert called(tmp_path) == [("refund", 40)]


async def test_a_retry_neither_asks_nor_pays_again(server, tmp_path):
    server.script = one_by_one(calls(refund={"amount": 40}), 500, "Done.")
    workflow = alone(clerk(server.model()), retry_policy=TWICE, max_retries=0)
    result = await answer(workflow, await workflow.run(prompt="Help.", deps=tmp_path), deps=tmp_path)
    assert (output(result), result.step_results[0].attempts, called(tmp_path)) == ("Done.", 2, [("refund", 40)])


async def test_a_fork_from_an_approval_asks_again(workflow, tmp_path):
    paid = await answer(workflow, await workflow.run(prompt="Help.", deps=tmp_path), deps=tmp_path)
    history = await workflow.checkpoint_store.list_checkpoints(paid.run_id)
    approved = next(each for each in history if each.transition.type == "workflow-resume")
    fork = await fork_workflow(workflow, paid.run_id, checkpoint_id=approved.checkpoint_id, deps=tmp_path)
    assert (fork.status, called(tmp_path)) == ("suspended", [("refund", 40)])


async def test_a_tool_may_want_approval_for_some_arguments_only(server):
    server.script = in_turn(calls(pay={"amount": 5}), calls(pay={"amount": 500}), "Done.")
    agent, paid = Agent(server.model()), []

    @agent.tool
    def pay(ctx: RunContext, amount: int) -> None:
        if amount > 100 and not ctx.tool_call_approved:
            raise ApprovalRequired({"limit": 100})
        paid.append(amount)

    workflow = alone(agent)
    waiting = await workflow.run(prompt="Help.")
    assert (waiting.interrupts[0].payload["details"], paid) == ({"limit": 100}, [5])
    assert (output(await answer(workflow, waiting)), paid) == ("Done.", [5, 500])


async def test_a_deferred_call_gets_the_answer_as_its_result(server):
    def measure() -> int:
        raise CallDeferred

    server.script = in_turn(calls(measure={}), "Done.")
    workflow = alone(Agent(server.model(), tools=[measure]))
    output(await answer(workflow, await workflow.run(prompt="Help."), {"cm": 80}))
    assert tool_results(server.requests[-1]) == ['{"cm":80}']


@pytest.mark.parametrize("plain", [True, False])
async def test_a_tool_can_ask_a_question_of_its_own(server, tmp_path, plain):
    def in_a_thread() -> str:
        return current_step().interrupt("size", schema=str)

    async def on_the_loop() -> str:
        return await current_step().interrupt("size", schema=str)

    server.script = in_turn(calls(ask={}, look_up={"order": 7}), "Done.")
    agent = clerk(server.model())
    agent.tool_plain(name="ask")(in_a_thread if plain else on_the_loop)
    workflow = alone(agent)
    output(await answer(workflow, await workflow.run(prompt="Help.", deps=tmp_path), "XL", deps=tmp_path))
    assert tool_results(server.requests[-1]) == ["XL", "Order 7 has shipped."]
    assert (called(tmp_path), len(server.requests)) == ([("look_up", 7)], 2)
