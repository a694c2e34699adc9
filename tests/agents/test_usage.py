import pytest
from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart
from pydantic_ai.models.function import FunctionModel

from tests.agents.model_server import INPUT_TOKENS, OUTPUT_TOKENS, calls, in_turn, one_by_one
from tests.agents.shop import called, clerk
from tests.graphs import kit
from tests.graphs.kit import graph
from tests.inside_steps.flows import TWICE, alone, answer, error, output
from waypost import (
    AgentRunResult,
    ParallelAgent,
    SequentialAgent,
    ValidationError,
    WorkflowBudget,
    WorkflowClient,
    WorkflowEdge,
    WorkflowInterruptError,
    WorkflowStep,
    WorkflowUsage,
    fork_workflow,
    retry_workflow,
)

TOKENS = INPUT_TOKENS + OUTPUT_TOKENS
PRICE = INPUT_TOKENS * 2.5e-6 + OUTPUT_TOKENS * 10e-6  # GPT-4o's list price.


def of(requests):
    return WorkflowUsage(requests, requests * INPUT_TOKENS, requests * OUTPUT_TOKENS, pytest.approx(requests * PRICE))


def looking_up(times):
    return in_turn(*(calls(look_up={"order": order}) for order in range(times)), "Done.")


@pytest.mark.parametrize("history_key", [None, "messages"])
async def test_usage_adds_up_by_step_and_run_through_a_wait_and_a_retry(server, store, tmp_path, history_key):
    server.script = one_by_one("Hello.", calls(look_up={"order": 7}), calls(refund={"amount": 1}), 400, "Done.")
    serve = WorkflowStep("serve", clerk(server.model()), retry_policy=TWICE, history_key=history_key)
    steps = [WorkflowStep("greet", Agent(server.model())), serve]
    workflow = SequentialAgent(name="flow", steps=steps, checkpoint_store=store)
    waiting = await workflow.run(prompt="Hi.", deps=tmp_path)
    assert waiting.usage == of(3)
    await answer(workflow, waiting, deps=tmp_path)
    loaded = await WorkflowClient(store).get(waiting.run_id)
    assert (loaded.usage, [step.usage for step in loaded.step_results]) == (of(4), [of(1), of(3)])


async def test_a_retried_run_counts_what_its_source_spent_once(server, tmp_path):
    server.script = one_by_one(calls(look_up={"order": 7}), 400, "Done.")
    workflow = alone(clerk(server.model()))
    failed = await workflow.run(prompt="Hi.", deps=tmp_path)
    assert (failed.usage, (await retry_workflow(workflow, failed.run_id, deps=tmp_path)).usage) == (of(1), of(2))


async def test_each_turn_of_a_thread_counts_only_its_own(server):
    workflow = alone(Agent(server.model()), history_key="messages")
    assert [(await workflow.run(prompt="Hi.", thread_id="t")).usage for _ in range(2)] == [of(1), of(1)]


@pytest.mark.parametrize("budget", [WorkflowBudget(max_tokens=2 * TOKENS), WorkflowBudget(max_cost_usd=1.9 * PRICE)])
async def test_a_run_stops_at_its_budget_and_an_approval_grants_as_much_again(server, store, tmp_path, budget):
    server.script = looking_up(4)
    workflow = alone(clerk(server.model()), store, budget=budget)
    result, stops = await workflow.run(prompt="Hi.", deps=tmp_path), []
    while result.interrupts:
        stops.append((result.interrupts[0].kind, len(server.requests)))
        result = await answer(workflow, result, deps=tmp_path)
    assert stops == [("budget", 2), ("budget", 4)]
    assert (output(result), result.usage, len(called(tmp_path))) == ("Done.", of(5), 4)


async def test_an_answer_may_name_a_new_budget_if_that_leaves_room(server, tmp_path):
    server.script = looking_up(4)
    workflow = alone(clerk(server.model()), budget=WorkflowBudget(max_tokens=1))
    waiting = await workflow.run(prompt="Hi.", deps=tmp_path)
    for wrong, reason in [({"max_tokens": TOKENS}, "leaves no room"), ({"tokens": 10_000}, "does not fit")]:
        with pytest.raises(WorkflowInterruptError, match=reason):
            await answer(workflow, waiting, wrong, deps=tmp_path)
    assert output(await answer(workflow, waiting, {"max_tokens": 10_000}, deps=tmp_path)) == "Done."


async def test_a_refused_budget_cancels_the_run(server, tmp_path):
    server.script = looking_up(1)
    workflow = alone(clerk(server.model()), budget=WorkflowBudget(max_tokens=1), retry_policy=TWICE)
    result = await answer(workflow, await workflow.run(prompt="Hi.", deps=tmp_path), approved=False, deps=tmp_path)
    assert (result.status, len(server.requests)) == ("cancelled", 1)


async def test_one_approval_frees_every_step_that_waits_for_the_budget(server):
    agent = Agent(server.model())
    both = ParallelAgent(name="both", steps=[WorkflowStep(name, agent) for name in "ab"])
    steps = [WorkflowStep("first", agent), WorkflowStep("both", both)]
    workflow = SequentialAgent(name="flow", steps=steps, budget=WorkflowBudget(max_tokens=1))
    result = await answer(workflow, await workflow.run(prompt="Hi."), {"max_tokens": 10_000})
    assert (result.status, result.usage) == ("completed", of(3))


async def test_an_unknown_price_is_not_taken_as_zero(server, tmp_path):
    server.script = looking_up(2)
    workflow = alone(clerk(server.model("home-made")), budget=WorkflowBudget(max_cost_usd=100))
    waiting = await workflow.run(prompt="Hi.", deps=tmp_path)
    assert ("price is unknown" in waiting.interrupts[0].reason, len(server.requests)) == (True, 1)
    result = await answer(workflow, waiting, deps=tmp_path)
    assert (output(result), result.usage.cost_usd) == ("Done.", None)


async def test_another_librarys_agent_reports_its_usage_and_is_held_to_the_budget():
    class Other:
        name = "other"

        async def respond(self, context):
            return AgentRunResult("Hello.", usage=WorkflowUsage(1, 7, 3, 0.5))

    steps = [WorkflowStep(name, Other()) for name in "ab"]
    workflow = SequentialAgent(name="flow", steps=steps, budget=WorkflowBudget(max_tokens=10))
    waiting = await workflow.run()
    assert waiting.interrupts[0].node_name == "b"
    assert (await answer(workflow, waiting)).usage == WorkflowUsage(2, 14, 6, 1.0)


@pytest.mark.parametrize(
    "limits",
    [{"max_tokens": 0}, {"max_tokens": 1.5}, *({"max_cost_usd": bad} for bad in (0, "5", True, float("nan"), 10**400))],
)
def test_a_limit_must_be_a_number_above_zero(limits):
    with pytest.raises(ValidationError, match=next(iter(limits))):
        WorkflowBudget(**limits)


class Reporter:
    name = "reporter"

    def __init__(self, **usage):
        self.usage = usage

    async def respond(self, context):
        return AgentRunResult("Hello.", usage=self.usage)


@pytest.mark.parametrize(
    "agent",
    [
        Reporter(requests=-1),
        Reporter(input_tokens=2**64),
        Reporter(cost_usd=-0.5),
        Reporter(cost_usd=1e308),
        Agent(FunctionModel(lambda *_: ModelResponse([TextPart("Hi.")], usage=RequestUsage(output_tokens=-5)))),
    ],
)
async def test_a_usage_that_cannot_be_true_fails_the_step_and_is_not_counted(agent):
    result = await alone(agent).run(prompt="Hi.")
    assert isinstance(error(result), ValidationError)
    assert result.usage == WorkflowUsage(cost_usd=0)


async def test_the_items_of_a_map_share_one_budget_question_and_its_answers(store):
    agent, budget = Reporter(requests=1, input_tokens=10), WorkflowBudget(max_tokens=30)
    workflow = alone(agent, store, for_each="items", max_concurrency=1, budget=budget)
    first = await workflow.run(state={"items": list(range(50))})
    second = await answer(workflow, first)
    assert [(len(each.interrupts), each.usage.requests) for each in (first, second)] == [(1, 3), (1, 6)]
    refused = await answer(workflow, second, approved=False)
    assert (refused.status, refused.usage.requests) == ("cancelled", 6)
    fork = await fork_workflow(workflow, refused.run_id)
    assert len(output(await answer(workflow, fork, {"max_tokens": None}))) == 50


async def test_a_step_that_reaches_a_refused_budget_later_does_not_ask_again():
    steps = [WorkflowStep(name, Reporter(input_tokens=10)) for name in "abc"]
    workflow = graph(steps, "a>b", "a>c", interrupt_before=["c"], budget=WorkflowBudget(max_tokens=1))
    waiting = await kit.answer(workflow, await workflow.run(), "b", approved=False, reason="Too dear.", by="ann")
    result = await answer(workflow, waiting)
    assert (result.status, result.usage.input_tokens) == ("cancelled", 10)


@pytest.mark.parametrize("others", [["b"], []])
async def test_a_budget_question_outlives_the_step_that_opened_it_but_not_its_run(others):
    async def fail(ctx):
        await ctx.interrupt("fail")
        raise OSError

    agent = Reporter(input_tokens=10)
    doomed = ParallelAgent(name="doomed", steps=[WorkflowStep("a", agent), fail])
    steps = [WorkflowStep("first", agent), WorkflowStep("doomed", doomed), WorkflowStep("mend", lambda ctx: None)]
    steps += [WorkflowStep(name, agent) for name in others]
    edges = ["first>doomed", WorkflowEdge("doomed", "mend", on_error=True), *(f"mend>{name}" for name in others)]
    workflow = graph(steps, *edges, budget=WorkflowBudget(max_tokens=1))
    result = await kit.answer(workflow, await workflow.run(), "doomed/fail")
    if others:
        result = await kit.answer(workflow, result, "doomed/a")
    assert (result.status, result.interrupts) == ("completed", [])
