import asyncio

from pydantic_ai import Agent, ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from tests.agents.model_server import calls, in_turn
from tests.agents.shop import called, clerk
from tests.inside_steps.flows import alone, answer, output
from waypost import stream_events
from waypost.integrations.pydantic_ai import WaypostDurability


async def tokens_of(stream):
    return [event.data async for event in stream if event.kind == "token"], await stream.result()


async def test_a_token_arrives_while_the_model_is_still_writing():
    heard = asyncio.Event()

    async def write(messages, info):
        yield "Hel"
        await heard.wait()
        yield "lo"

    stream = alone(Agent(FunctionModel(stream_function=write))).stream(prompt="Hi.")
    async for event in stream:
        if event.kind == "token":
            heard.set()
    assert output(await stream.result()) == "Hello"


async def test_tokens_stream_in_order_and_are_counted(server, store):
    server.script = in_turn("One two three.")
    tokens, result = await tokens_of(alone(Agent(server.model()), store).stream(prompt="Count."))
    assert (tokens, output(result), result.usage.total_tokens) == (["One ", "two ", "three."], "One two three.", 110)


async def test_a_run_may_be_streamed_before_its_approval_or_after(server, tmp_path):
    server.script = in_turn(calls(look_up={"order": 7}), calls(refund={"amount": 40}), "All done.")
    workflow = alone(clerk(server.model()))
    waiting = await workflow.run(prompt="Go.", deps=tmp_path)
    tokens, _ = await tokens_of(stream_events(answer(workflow, waiting, deps=tmp_path)))
    assert tokens == ["All ", "done."]
    _, waiting = await tokens_of(workflow.stream(prompt="Go.", deps=tmp_path))
    assert output(await answer(workflow, waiting, deps=tmp_path)) == "All done."
    assert [bool(request.get("stream")) for request in server.requests] == [False, False, True, True, True, False]
    assert called(tmp_path) == [("look_up", 7), ("refund", 40)] * 2


async def test_a_replayed_reply_is_not_streamed_again(server):
    async def work(ctx):
        await Agent(server.model()).run("Hi.", capabilities=[WaypostDurability()])
        await ctx.interrupt("check")

    workflow = alone(work)
    first, waiting = await tokens_of(workflow.stream())
    second, result = await tokens_of(stream_events(answer(workflow, waiting)))
    assert (first, second, result.status) == (["Hello."], [], "completed")


async def test_a_model_that_cannot_stream_still_answers_a_streamed_run():
    agent = Agent(FunctionModel(lambda messages, info: ModelResponse([TextPart("Whole.")])))
    tokens, result = await tokens_of(alone(agent).stream(prompt="Hi."))
    assert (tokens, output(result)) == ([], "Whole.")
