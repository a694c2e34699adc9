"""What only LangChain has."""

import inspect

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
    after_model,
    wrap_model_call,
)
from langchain.messages import AIMessage, ToolMessage
from langchain.tools import ToolRuntime
from langchain_core.language_models import GenericFakeChatModel
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from tests.agents.every_library.desk import Desk, heard
from tests.agents.libraries import LIBRARIES, comparable
from tests.agents.model_server import calls, in_turn, one_by_one
from tests.agents.shop import tool_results
from tests.inside_steps.flows import alone, answer, error, output
from waypost import Attachment
from waypost.integrations.langchain import recorded

library = LIBRARIES["langchain"]


async def test_a_summary_is_paid_for_as_often_as_by_the_agent_alone(server):
    summarise = SummarizationMiddleware(library.model(server.url), trigger=("messages", 5), keep=("messages", 2))
    agent, history = library.agent(server.url, middleware=[summarise]), None
    for text in "abcdef":
        _, history = await library.talk(agent, text, history)
    plain, server.requests = server.requests, []

    flow = alone(agent, history_key="messages")
    results = [await flow.run(prompt=text, thread_id="t") for text in "abcdef"]
    assert comparable(server.requests) == comparable(plain)
    assert sum(result.usage.requests for result in results) == len(plain) > 6


async def test_a_handoff_by_a_command_is_replayed(server):
    class State(AgentState):
        desk: str

    transfers = []

    def transfer(runtime: ToolRuntime) -> Command:
        transfers.append(1)
        return Command(
            update={"desk": "Refunds.", "messages": [ToolMessage("Over.", tool_call_id=runtime.tool_call_id)]}
        )

    @wrap_model_call
    async def by_desk(request, handler):
        return await handler(request.override(system_prompt=request.state.get("desk", "Triage.")))

    server.script = in_turn(calls(transfer={}), calls(refund={"amount": 4}), "Done.")
    agent = library.agent(server.url, [transfer], guarded=[Desk().refund], middleware=[by_desk], state_schema=State)
    flow = alone(agent)
    assert (output(await answer(flow, await flow.run(prompt="Go."))), transfers) == ("Done.", [1])
    assert [heard(request)[0] for request in server.requests] == ["Triage.", "Refunds.", "Refunds."]


async def test_middleware_that_is_only_plain_works(server):
    @wrap_model_call
    def shout(request, handler):
        return handler(request.override(system_prompt="SHOUT."))

    server.script = in_turn(calls(refund={"amount": 4}), "Done.")
    flow = alone(Desk().clerk(library, server, middleware=[shout]))
    assert output(await answer(flow, await flow.run(prompt="Go."))) == "Done."
    assert [heard(request)[:2] for request in server.requests] == [["SHOUT.", "Go."]] * 2


async def test_a_request_that_middleware_tried_again_is_not_made_again(server):
    server.script = one_by_one(400, calls(refund={"amount": 4}), "Done.")
    again = ModelRetryMiddleware(initial_delay=0, retry_on=lambda error: True)
    flow = alone(Desk().clerk(library, server, middleware=[again]))
    assert (output(await answer(flow, await flow.run(prompt="Go."))), len(server.requests)) == ("Done.", 3)


async def test_a_failed_turn_keeps_a_call_that_a_model_had_checked(server):
    @after_model
    async def check(state, runtime):
        await library.model(server.url).ainvoke("Is that safe?")

    server.script = one_by_one(calls(refund={"amount": 4}), "Safe.", 400, "It went.", "Safe.")
    flow = alone(library.agent(server.url, [Desk().refund], middleware=[check]), history_key="messages")
    assert [(await flow.run(prompt=text, thread_id="t")).status for text in "12"] == ["failed", "completed"]
    assert tool_results(server.requests[-2]) == ["Refunded 4."]


async def test_each_call_can_be_asked_about_by_itself(server):
    desk, asking = Desk(), HumanInTheLoopMiddleware({"refund": True}, interrupt_mode="per_call")
    server.script = in_turn(calls(refund={"amount": 4}, look_up={"order": 1}), "Done.")
    flow = alone(library.agent(server.url, [desk.refund, desk.look_up], middleware=[asking]))
    assert output(await answer(flow, await flow.run(prompt="Go."), {"amount": 3})) == "Done."
    assert desk.calls == [("look_up", 1), ("refund", 3)]


async def test_a_tools_own_interrupts_are_questions(server):
    def order() -> str:
        return f"{interrupt('Which size?')} {interrupt('Which colour?')}"

    server.script = in_turn(calls(order={}), "Done.")
    flow = alone(library.agent(server.url, [order]))
    size = await flow.run(prompt="Go.")
    colour = await answer(flow, size, "big")
    assert [each.interrupts[0].reason for each in (size, colour)] == ["Which size?", "Which colour?"]
    assert (output(await answer(flow, colour, "red")), tool_results(server.requests[-1])) == ("Done.", ["big red"])


async def test_a_model_that_a_tool_asks_is_counted(server):
    def translate() -> str:
        return library.model(server.url).invoke("Hallo.").text

    server.script = one_by_one(calls(translate={}), "Hello.", "Done.")
    assert (await alone(library.agent(server.url, [translate])).run(prompt="Go.")).usage.requests == 3


async def test_plain_calls_in_an_async_tool_do_not_wait_for_the_loop_that_they_hold(server):
    inner = library.agent(server.url, [Desk().look_up], instructions="Inner.")

    async def delegate() -> str:
        library.model(server.url).batch(["a", "b"])
        return inner.invoke({"messages": ["Go."]})["messages"][-1].text

    server.script = one_by_one(calls(delegate={}), "A.", "B.", calls(look_up={"order": 1}), "Sent.", "Done.")
    assert (await alone(library.agent(server.url, [delegate])).run(prompt="Go.")).usage.requests == 6


async def test_an_image_that_the_model_draws_is_the_output():
    drawn = AIMessage([{"type": "image", "base64": "UE5H", "mime_type": "image/png"}])
    agent = create_agent(GenericFakeChatModel(messages=iter([drawn])))
    assert output(await alone(agent).run(prompt="Draw.")) == Attachment(b"PNG", "image/png")


async def test_what_cannot_be_recorded_is_refused_before_any_request(server):
    async def streams(ctx):
        with recorded():
            return [chunk async for chunk in library.agent(server.url).astream({"messages": ["Hi."]})]

    graph = StateGraph(MessagesState).add_node("model", lambda state: {}).set_entry_point("model").compile()
    assert "no agent of create_agent" in str(error(await alone(graph).run(prompt="Hi.")))
    assert ("only through ainvoke" in str(error(await alone(streams).run())), server.requests) == (True, [])


def test_the_names_that_are_not_public_are_still_there():
    """The extra in pyproject.toml bounds the version for their sake."""
    for method in (ToolNode._execute_tool_async, ToolNode._execute_tool_sync):
        assert list(inspect.signature(method).parameters)[:2] == ["self", "request"]
