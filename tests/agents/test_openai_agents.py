"""What only the OpenAI Agents SDK has."""

import json

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, Runner, function_tool, handoff, input_guardrail
from agents.sandbox import SandboxAgent
from pydantic import BaseModel

from tests.agents.every_library.desk import Desk
from tests.agents.libraries import LIBRARIES, comparable, data_url
from tests.agents.model_server import calls, in_turn, one_by_one
from tests.agents.shop import tool_results
from tests.inside_steps.flows import alone, answer, error, output
from waypost import Attachment, stream_events
from waypost.history.values import to_json
from waypost.integrations.openai_agents import recorded

library = LIBRARIES["openai_agents"]


@pytest.mark.parametrize("wrap", [lambda agent: agent, handoff], ids=["agent", "handoff"])
async def test_a_handoff_is_replayed(server, wrap):
    desk = Desk()
    clerk = desk.clerk(library, server)
    triage = library.agent(server.url, name="triage", handoffs=[wrap(clerk)])
    clerk.handoffs.append(triage)
    server.script = in_turn(
        calls(transfer_to_clerk={}), calls(look_up={"order": 1}), calls(refund={"amount": 4}), "Done."
    )
    await library.talk(triage, "Help.")
    plain, server.requests, desk.calls = server.requests, [], []

    flow = alone(triage)
    done = await answer(flow, await flow.run(prompt="Help."))
    assert (output(done), desk.calls) == ("Done.", [("look_up", 1), ("refund", 4)])
    assert comparable(server.requests) == comparable(plain)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_named_model_gets_the_same_requests_through_the_responses_api(server, monkeypatch, streamed):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    desk, replies = Desk(), [calls(look_up={"order": 1}), calls(refund={"amount": 4}), "Done.", "Bye."]
    agent = Agent("clerk", model="gpt-5", tools=desk.clerk(library, server).tools)
    server.script = one_by_one(*replies, *replies)
    await library.talk(agent, "Thanks.", (await library.talk(agent, "Help."))[1])
    plain, server.requests = server.requests, []

    flow = alone(agent, history_key="messages")
    first = flow.run(prompt="Help.", thread_id="t")
    done = await answer(flow, await (stream_events(first).result() if streamed else first))
    output(await flow.run(prompt="Thanks.", thread_id="t"))
    assert [each | {"stream": None} for each in server.requests] == [each | {"stream": None} for each in plain]
    assert done.usage.cost_usd > 0


async def test_a_guardrails_agent_is_recorded_too(server):
    judge = library.agent(server.url, name="judge", instructions="Judge.")

    @input_guardrail
    async def polite(context, agent, given):
        return GuardrailFunctionOutput((await Runner.run(judge, given)).final_output, tripwire_triggered=False)

    serve = in_turn(calls(refund={"amount": 4}), "Done.")
    server.script = lambda request: "Fine." if request["messages"][0]["content"] == "Judge." else serve(request)
    flow = alone(Desk().clerk(library, server, input_guardrails=[polite]))
    stream = flow.stream(prompt="Help.")
    assert [event.data async for event in stream if event.kind == "token"] == []
    done = await answer(flow, await stream.result())
    assert (output(done), done.usage.requests, len(server.requests)) == ("Done.", 3, 3)


async def test_a_run_is_streamed_by_hand(server):
    server.script, desk, deltas = in_turn(calls(refund={"amount": 4}), "All done."), Desk(), []

    async def work(ctx):
        with recorded():
            run = Runner.run_streamed(desk.clerk(library, server), "Help.")
        async for event in run.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                deltas.append(event.data.delta)
        return run.final_output

    flow = alone(work)
    done = await answer(flow, await flow.run())
    assert (output(done), deltas, len(server.requests), done.usage.total_tokens) == (
        "All done.",
        ["All ", "done."],
        2,
        220,
    )


async def test_a_condition_decides_which_calls_are_asked_about(server):
    async def is_large(context, arguments, call_id):
        return arguments["amount"] > 10

    async def pay(context, arguments):
        refunded.append(json.loads(arguments)["amount"])

    # Where a plugin of Pydantic's is installed, the SDK asks about every call of a `function_tool` with a condition.
    refund = agents.FunctionTool("refund", "", {"type": "object", "properties": {}}, pay, needs_approval=is_large)
    server.script, refunded = in_turn(calls(refund={"amount": 5}), calls(refund={"amount": 50}), "Done."), []
    waiting = await alone(library.agent(server.url, [refund])).run(prompt="Go.")
    assert (waiting.interrupts[0].payload["arguments"], refunded) == ({"amount": 50}, [5])


async def test_a_request_that_the_sdk_tried_again_is_not_made_again(server):
    again = agents.ModelRetrySettings(max_retries=1, policy=agents.retry_policies.http_status([503]))
    server.script = one_by_one(503, calls(refund={"amount": 4}), "Done.")
    flow = alone(Desk().clerk(library, server, model_settings=agents.ModelSettings(retry=again)))
    assert (output(await answer(flow, await flow.run(prompt="Go."))), len(server.requests)) == ("Done.", 3)


async def test_a_finished_call_replays_when_its_tool_is_no_longer_enabled(server):
    desk = Desk()
    once = function_tool(desk.refund, name_override="pay", needs_approval=True, is_enabled=lambda *_: not desk.calls)
    server.script = in_turn(calls(pay={"amount": 1}), calls(refund={"amount": 2}), "Done.")
    flow = alone(library.agent(server.url, [once], guarded=[desk.refund]))
    assert output(await answer(flow, await answer(flow, await flow.run(prompt="Go.")))) == "Done."
    assert tool_results(server.requests[-1]) == ["Refunded 1.", "Refunded 2."]
    assert [tool["function"]["name"] for tool in server.requests[-1]["tools"]] == ["refund"]


async def test_a_tools_result_can_be_the_output(server):
    class Receipt(BaseModel):
        cents: int

    def charge() -> Receipt:
        return Receipt(cents=5)

    server.script = in_turn(calls(charge={}))
    agent = library.agent(server.url, [charge], output=Receipt, tool_use_behavior="stop_on_first_tool")
    assert output(await alone(agent).run(prompt="Go.")) == {"cents": 5}


async def test_a_tool_that_cannot_be_recorded_is_refused_before_any_request(server):
    agent = library.agent(server.url)
    agent.tools.append(agents.ShellTool(executor=lambda request: ""))
    assert ("cannot be recorded" in str(error(await alone(agent).run(prompt="Go."))), server.requests) == (True, [])


async def test_a_sandbox_agent_is_refused_before_any_request(server):
    agent = library.agent(server.url, handoffs=[SandboxAgent("coder")])
    assert ("cannot be recorded" in str(error(await alone(agent).run(prompt="Go."))), server.requests) == (True, [])


async def test_an_image_that_the_model_draws_is_the_output():
    from openai.types.responses import ResponseOutputMessage
    from openai.types.responses.response_output_item import ImageGenerationCall

    class Painter(agents.Model):
        async def get_response(self, *args, **kwargs):
            drawn = ImageGenerationCall(id="i", result="UE5H", status="completed", type="image_generation_call")
            text = [{"type": "output_text", "text": "Here.", "annotations": []}]
            said = ResponseOutputMessage(id="m", content=text, role="assistant", status="completed", type="message")
            return agents.ModelResponse([drawn, said], agents.Usage(), None)

        def stream_response(self, *args, **kwargs):
            raise NotImplementedError

    result = await alone(Agent("painter", model=Painter())).stream(prompt="Draw.").result()
    assert output(result) == ["Here.", Attachment(b"PNG", "image/png")]


def test_its_own_image_type_is_an_attachment():
    assert to_json(agents.ToolOutputImage(image_url=data_url(b"PNG"))) == Attachment(b"PNG", "image/png")


def test_the_names_that_are_not_public_are_still_there():
    """The extra in pyproject.toml bounds the version for their sake."""
    from agents.run import AgentRunner, get_default_agent_runner
    from agents.util._approvals import evaluate_function_tool_approval

    assert isinstance(get_default_agent_runner(), AgentRunner) and callable(evaluate_function_tool_approval)
