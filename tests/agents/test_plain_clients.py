import anthropic
import openai
import pytest
from openai.types.chat import ChatCompletion

from tests.inside_steps.flows import TWICE, alone, answer, error, output
from waypost import SequentialAgent, WorkflowBudget, WorkflowUsage, current_step, task, workflow
from waypost.testing import crash_at_every_commit, note_effect

HI = [{"role": "user", "content": "Hi."}]
GPT_4O_USD = (100 * 2.5 + 10 * 10) / 1e6


@pytest.fixture
def chat(server):
    client = openai.AsyncOpenAI(base_url=server.url, api_key="none")

    async def chat(text: str) -> ChatCompletion:
        return await client.chat.completions.create(model="gpt-4o", messages=HI)

    return chat


async def test_the_responses_of_both_clients_are_counted_and_priced(server):
    gpt = openai.OpenAI(base_url=server.url, api_key="none")
    claude = anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key="none")

    def completion(ctx):
        ctx.once("ask", gpt.chat.completions.create, model="gpt-4o", messages=HI)

    def response(ctx):
        ctx.once("ask", gpt.responses.create, model="gpt-4o", input=HI)

    def message(ctx):
        ctx.once("ask", claude.messages.create, model="claude-sonnet-4-5", max_tokens=50, messages=HI)

    result = await SequentialAgent(name="three", steps=[completion, response, message]).run()
    costs = [GPT_4O_USD, GPT_4O_USD, (40 * 3 + 60 * 0.3 + 10 * 15) / 1e6]  # Claude read 60 tokens from its cache.
    assert [step.usage for step in result.step_results] == [WorkflowUsage(1, 100, 10, pytest.approx(c)) for c in costs]


async def test_a_response_counts_once_however_it_is_passed_on_or_replayed(chat):
    ask = task(chat)

    @task
    async def relay() -> ChatCompletion:
        return await ask("a")

    @task
    async def check(reply: ChatCompletion) -> ChatCompletion:
        note_effect("check", key=current_step().effect_key)
        return reply

    @workflow
    async def flow(ctx) -> str:
        return (await check(await relay())).choices[0].message.content

    for result in await crash_at_every_commit(flow):
        assert (result.value, result.usage.requests) == ("Hello.", 1)


async def test_the_budget_is_checked_before_later_calls_of_that_name_in_any_step(server, chat):
    sent = []

    async def first(ctx):
        await ctx.once("chat", chat, "a")
        await ctx.once("mail", sent.append, "a")

    async def second(ctx):
        await task(chat)("b")

    flow = SequentialAgent(name="two", steps=[first, second], budget=WorkflowBudget(max_cost_usd=GPT_4O_USD / 2))
    waiting = await flow.run()
    assert ([each.kind for each in waiting.interrupts], len(server.requests), sent) == (["budget"], 1, ["a"])
    assert ((await answer(flow, waiting)).usage.requests, len(server.requests)) == (2, 2)


async def test_added_usage_counts_once_across_replays():
    @task
    def transcribe() -> None:
        current_step().add_usage(input_tokens=100, output_tokens=10, model="gpt-4o")
        current_step().interrupt("check")
        note_effect("transcribe", key=current_step().effect_key)

    @workflow
    async def flow(ctx) -> None:
        for _ in range(2):
            ctx.add_usage(cost_usd=1.0)
        await transcribe()

    for result in await crash_at_every_commit(flow, answers={"check": True}):
        assert result.usage == WorkflowUsage(3, 100, 10, pytest.approx(2 + GPT_4O_USD))


@pytest.mark.parametrize(("from_a_record", "counted"), [(True, 1), (False, 2)])
async def test_a_retry_counts_added_usage_again_only_if_it_spends_again(from_a_record, counted):
    async def work(ctx):
        ctx.add_usage(input_tokens=await ctx.once("ask", lambda: 5) if from_a_record else 5)
        return 1 / (ctx.attempt - 1)

    result = await alone(work, retry_policy=TWICE).run()
    assert (output(result), result.usage) == (1, WorkflowUsage(counted, 5 * counted, 0, None))


async def test_a_task_that_adds_usage_is_held_to_the_budget():
    @task
    async def draw(number: int) -> None:
        current_step().add_usage(cost_usd=0.6)

    @workflow(budget=WorkflowBudget(max_cost_usd=1))
    async def flow(ctx) -> None:
        for number in range(5):
            await draw(number)

    waiting = await flow.run()
    assert (waiting.interrupts[0].kind, waiting.usage.requests) == ("budget", 2)


@pytest.mark.parametrize("given", [{"input_tokens": -1}, {"cost_usd": "1"}, {"cost_usd": float("nan")}, {"model": 4}])
async def test_usage_that_makes_no_sense_is_refused(given):
    assert "add_usage" in str(error(await alone(lambda ctx: ctx.add_usage(**given)).run()))
