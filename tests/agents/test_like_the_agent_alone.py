"""Pydantic AI's own features, which a step must not change."""

import pytest
from pydantic_ai import (
    Agent,
    BinaryImage,
    FilePart,
    FunctionToolset,
    ImageUrl,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    Tool,
)
from pydantic_ai.capabilities import ModelFallback, ProcessHistory, RetryOnModelErrors
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from tests.agents.every_library.desk import Desk, heard
from tests.agents.libraries import comparable
from tests.agents.model_server import calls, in_turn, one_by_one
from tests.agents.shop import tool_results
from tests.inside_steps.flows import alone, answer, output
from waypost import Attachment, SequentialAgent, WorkflowStep


def whole(messages, info):
    return ModelResponse([TextPart("Whole.")])


async def test_the_next_turn_starts_from_a_processors_result(server):
    summaries = []

    def summarise(messages):
        if len(messages) < 5:
            return messages
        summaries.append(len(messages))
        return [ModelRequest([messages[0].parts[0], SystemPromptPart(f"Summary {len(summaries)}")]), *messages[-1:]]

    agent, history = Agent(server.model(), system_prompt="Own.", capabilities=[ProcessHistory(summarise)]), None
    for text in "abcdefg":
        history = (await agent.run(text, message_history=history)).all_messages()
    plain, expected, server.requests, summaries[:] = server.requests, summaries.copy(), [], []

    flow = alone(agent, history_key="messages")
    for text in "abcdefg":
        output(await flow.run(prompt=text, thread_id="t"))
    assert (summaries, comparable(server.requests)) == (expected, comparable(plain))


async def test_agents_that_take_turns_each_have_their_own_system_prompt_or_none(server):
    prompts = {"writer": "Write.", "critic": "Judge.", "reader": ()}
    steps = [
        WorkflowStep(name, Agent(server.model(), system_prompt=own), history_key="m") for name, own in prompts.items()
    ]
    flow = SequentialAgent(name="three", steps=steps)
    for _ in range(2):
        await flow.run(prompt="Go.", thread_id="t")
    systems = [
        [each["content"] for each in request["messages"] if each["role"] == "system"] for request in server.requests
    ]
    assert systems == [["Write."], ["Judge."], []] * 2


async def test_a_transcripts_system_message_stays_beside_the_agents_own(server):
    seed = [
        {"role": "system", "content": "Ann is new."},
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
    ]
    await alone(Agent(server.model(), system_prompt="Own."), history_key="m").run(prompt="c", state={"m": seed})
    assert heard(server.requests[0]) == ["Own.", "Ann is new.", "a", "b", "c"]


@pytest.mark.parametrize("guarded", [False, True])
async def test_a_finished_call_replays_when_its_tool_is_no_longer_offered(server, guarded):
    desk = Desk()
    agent = Agent(server.model(), tools=[Tool(desk.refund, requires_approval=True)])
    agent.toolset(
        lambda ctx: FunctionToolset([] if desk.calls else [Tool(desk.refund, name="pay", requires_approval=guarded)])
    )
    server.script = in_turn(calls(pay={"amount": 1}), calls(refund={"amount": 2}), "Done.")
    flow = alone(agent)
    result = await flow.run(prompt="Go.")
    for _ in range(1 + guarded):
        result = await answer(flow, result)
    assert (output(result), tool_results(server.requests[-1])) == ("Done.", ["Refunded 1.", "Refunded 2."])
    assert [tool["function"]["name"] for tool in server.requests[-1]["tools"]] == ["refund"]


async def test_a_fallback_is_replayed(server):
    replies = in_turn(calls(refund={"amount": 4}), "Done.")
    server.script = lambda request: 503 if request["model"] == "down" else replies(request)
    tools = [Tool(Desk().refund, requires_approval=True)]
    flow = alone(Agent(server.model("down"), tools=tools, capabilities=[ModelFallback(server.model())]), max_retries=0)
    assert output(await answer(flow, await flow.run(prompt="Go."))) == "Done."
    assert [request["model"] for request in server.requests][:2] == ["down", "gpt-4o"]
    assert sum(not tool_results(request) for request in server.requests) == 2


async def test_a_wait_that_was_served_is_not_slept_again(server, monkeypatch):
    slept = []

    async def sleep(self, seconds):
        slept.append(seconds)

    monkeypatch.setattr("pydantic_ai.durable_exec.BaseDurabilityCapability.durable_sleep", sleep)
    server.script = one_by_one(503, calls(refund={"amount": 4}), 503, "Done.")
    agent = Agent(
        server.model(), tools=[Tool(Desk().refund, requires_approval=True)], capabilities=[RetryOnModelErrors()]
    )
    flow = alone(agent, max_retries=0)
    assert (output(await answer(flow, await flow.run(prompt="Go."))), len(slept)) == ("Done.", 2)


@pytest.mark.parametrize("how", ["wrapped", "FallbackModel", "ModelFallback"])
async def test_streaming_does_not_break_a_model_that_cannot_stream(server, how):
    server.script, plain = lambda request: 503, FunctionModel(whole)
    agent = {
        "wrapped": Agent(WrapperModel(plain)),
        "FallbackModel": Agent(FallbackModel(server.model(), plain)),
        "ModelFallback": Agent(server.model(), capabilities=[ModelFallback(plain)]),
    }[how]
    assert output(await alone(agent, max_retries=0).stream(prompt="Hi.").result()) == "Whole."


async def test_a_prompt_may_name_an_image_by_its_address(server):
    output(await alone(Agent(server.model())).run(prompt=["Look.", ImageUrl("https://example.com/a.png")]))
    assert heard(server.requests[0])[0][1] == {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}


async def test_an_image_that_the_model_draws_is_the_output():
    def draw(messages, info):
        return ModelResponse([FilePart(BinaryImage(b"PNG\xff\xfe", media_type="image/png"))])

    agent = Agent(FunctionModel(draw, profile={"supports_image_output": True}), output_type=BinaryImage)
    result = await alone(agent, history_key="messages").run(prompt="Draw.")
    picture = Attachment(b"PNG\xff\xfe", "image/png")
    assert (output(result), result.state["messages"][-1]["parts"][0]["content"]["data"]) == (
        picture,
        {"$base64url": picture},
    )
