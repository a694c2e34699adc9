"""The three agent libraries behind one face, each through its real client, so that one suite can hold them all.

A tool is a plain or async function. It reaches `deps` through `library.deps_tool`, or `current_step()`.
"""

import base64
import json
import os

from tests.agents.model_server import PRICED, model_at

# No library may send traces anywhere.
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}


class PydanticAI:
    name = "pydantic_ai"

    def agent(self, url, tools=(), *, guarded=(), output=str, instructions=None, name="clerk", responses=False, **more):
        from pydantic_ai import Agent, NativeOutput, Tool
        from pydantic_ai.models.openai import OpenAIResponsesModel

        listed = [*tools, *(Tool(each, requires_approval=True) for each in guarded)]
        output = str if output is str else NativeOutput(output)
        model = model_at(url)
        model = OpenAIResponsesModel(PRICED, provider=model.provider) if responses else model
        return Agent(model, name=name, instructions=instructions, tools=listed, output_type=output, **more)

    async def talk(self, agent, prompt, history=None, *, deps=None):
        """Without Waypost, approving every call. It returns the output and the history."""
        from pydantic_ai.capabilities import HandleDeferredToolCalls

        approve = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
        result = await agent.run(prompt, message_history=history, deps=deps, capabilities=[approve])
        return result.output, result.all_messages()

    async def by_hand(self, agent, prompt, name="agent"):
        from waypost.integrations.pydantic_ai import WaypostDurability

        return (await agent.run(prompt, capabilities=[WaypostDurability(name)])).output

    def by_hand_sync(self, agent, prompt):
        from waypost.integrations.pydantic_ai import WaypostDurability

        return agent.run_sync(prompt, capabilities=[WaypostDurability()]).output

    def as_tool(self, agent):
        from waypost.integrations.pydantic_ai import WaypostDurability

        async def delegate(input: str) -> str:
            return (await agent.run(input, capabilities=[WaypostDurability()])).output

        return delegate

    def deps_tool(self):
        from pydantic_ai import RunContext

        def whoami(ctx: RunContext[str]) -> str:
            return ctx.deps

        return whoami

    def image(self, data):
        from pydantic_ai import BinaryContent

        return BinaryContent(data, media_type="image/png")

    async def with_mcp(self, command, stack, tools=()):
        """The options of an agent that has an MCP server's tools beside these."""
        from fastmcp.client.transports import StdioTransport
        from pydantic_ai.mcp import MCPToolset

        return {"tools": tools, "toolsets": [MCPToolset(StdioTransport(command[0], command[1:], keep_alive=False))]}

    def handing_over(self, url, **options):
        """An agent that is told "Front.", and can `transfer_to_boss`, an agent with these options."""
        from pydantic_ai import Agent, ToolOutput

        from waypost.integrations.pydantic_ai import WaypostDurability

        boss = self.agent(url, name="boss", **options)

        async def transfer_to_boss() -> str:
            return (await boss.run("Help.", capabilities=[WaypostDurability()])).output

        return Agent(
            boss.model, instructions="Front.", output_type=ToolOutput(transfer_to_boss, name="transfer_to_boss")
        )


class OpenAIAgents:
    name = "openai_agents"

    def agent(self, url, tools=(), *, guarded=(), output=str, instructions=None, name="clerk", responses=False, **more):
        from agents import Agent, FunctionTool, OpenAIChatCompletionsModel, OpenAIResponsesModel, function_tool
        from openai import AsyncOpenAI

        listed = [
            each if isinstance(each, FunctionTool) else function_tool(each, failure_error_function=None)
            for each in tools
        ]
        listed += [function_tool(each, needs_approval=True) for each in guarded]
        model = (OpenAIResponsesModel if responses else OpenAIChatCompletionsModel)(
            PRICED, AsyncOpenAI(base_url=url, api_key="none")
        )
        return Agent(name, model=model, instructions=instructions, tools=listed, output_type=output, **more)

    async def talk(self, agent, prompt, history=None, *, deps=None):
        from agents import Runner

        result = await Runner.run(agent, [*(history or ()), {"role": "user", "content": prompt}], context=deps)
        while result.interruptions:
            state = result.to_state()
            for call in result.interruptions:
                state.approve(call)
            result = await Runner.run(agent, state)
        return result.final_output, result.to_input_list()

    async def by_hand(self, agent, prompt, name=None):
        from agents import Runner

        from waypost.integrations.openai_agents import recorded

        with recorded(name):
            return (await Runner.run(agent, prompt)).final_output

    def by_hand_sync(self, agent, prompt):
        from agents import Runner

        from waypost.integrations.openai_agents import recorded

        with recorded():
            return Runner.run_sync(agent, prompt).final_output

    def as_tool(self, agent):
        return agent.as_tool("delegate", "Ask a colleague.")

    def deps_tool(self):
        from agents import RunContextWrapper

        def whoami(ctx: RunContextWrapper[str]) -> str:
            return ctx.context

        return whoami

    def image(self, data):
        return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}

    async def with_mcp(self, command, stack, tools=()):
        from agents.mcp import MCPServerStdio

        server = MCPServerStdio({"command": command[0], "args": command[1:]}, client_session_timeout_seconds=60)
        return {"tools": tools, "mcp_servers": [await stack.enter_async_context(server)]}

    def handing_over(self, url, **options):
        return self.agent(url, instructions="Front.", handoffs=[self.agent(url, name="boss", **options)])


class LangChain:
    name = "langchain"

    def model(self, url, responses=False):
        from langchain_openai import ChatOpenAI

        return ChatOpenAI(model=PRICED, base_url=url, api_key="none", use_responses_api=responses)

    def agent(
        self,
        url,
        tools=(),
        *,
        guarded=(),
        output=str,
        instructions=None,
        name="clerk",
        responses=False,
        middleware=(),
        **more,
    ):
        from langchain.agents import create_agent
        from langchain.agents.middleware import HumanInTheLoopMiddleware
        from langchain.tools import BaseTool, tool

        listed = [
            each if isinstance(each, BaseTool) else tool(each, description="A tool.") for each in (*tools, *guarded)
        ]
        asking = [HumanInTheLoopMiddleware({each.__name__: True for each in guarded})] if guarded else []
        return create_agent(
            self.model(url, responses),
            listed,
            name=name,
            system_prompt=instructions,
            middleware=[*asking, *middleware],
            response_format=None if output is str else output,
            **more,
        )

    async def talk(self, agent, prompt, history=None, *, deps=None):
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.types import Command

        agent, config = agent.copy({"checkpointer": InMemorySaver()}), {"configurable": {"thread_id": "t"}}
        result = await agent.ainvoke({"messages": [*(history or ()), ("user", prompt)]}, config, context=deps)
        while waiting := result.get("__interrupt__"):
            decisions = [{"type": "approve"}] * len(waiting[0].value["action_requests"])
            result = await agent.ainvoke(Command(resume={"decisions": decisions}), config, context=deps)
        return result["messages"][-1].text, result["messages"]

    async def by_hand(self, agent, prompt, name=None):
        from waypost.integrations.langchain import recorded

        with recorded(name):
            return (await agent.ainvoke({"messages": [("user", prompt)]}))["messages"][-1].text

    def by_hand_sync(self, agent, prompt):
        from waypost.integrations.langchain import recorded

        with recorded():
            return agent.invoke({"messages": [("user", prompt)]})["messages"][-1].text

    def as_tool(self, agent):
        async def delegate(input: str) -> str:
            return (await agent.ainvoke({"messages": [("user", input)]}))["messages"][-1].text

        return delegate

    def deps_tool(self):
        from langchain.tools import ToolRuntime

        def whoami(runtime: ToolRuntime[str]) -> str:
            return runtime.context

        return whoami

    def image(self, data):
        return {"type": "image", "base64": data_url(data).partition(",")[2], "mime_type": "image/png"}

    async def with_mcp(self, command, stack, tools=()):
        from fastmcp import Client
        from fastmcp.client.transports import StdioTransport
        from langchain.mcp import as_langchain_tool

        client = await stack.enter_async_context(Client(StdioTransport(command[0], command[1:], keep_alive=False)))
        return {"tools": [*tools, *[await as_langchain_tool(each, client) for each in await client.list_tools()]]}

    def handing_over(self, url, tools, instructions):
        from langchain.agents import AgentState
        from langchain.agents.middleware import wrap_model_call
        from langchain.messages import ToolMessage
        from langchain.tools import ToolRuntime
        from langgraph.types import Command

        class State(AgentState):
            desk: str

        def transfer_to_boss(runtime: ToolRuntime) -> Command:
            told = ToolMessage("Over.", tool_call_id=runtime.tool_call_id)
            return Command(update={"desk": instructions, "messages": [told]})

        @wrap_model_call
        async def by_desk(request, handler):
            return await handler(request.override(system_prompt=request.state.get("desk", "Front.")))

        return self.agent(url, [transfer_to_boss, *tools], middleware=[by_desk], state_schema=State)


LIBRARIES = {each.name: each for each in (PydanticAI(), OpenAIAgents(), LangChain())}


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def comparable(requests):
    """Without what differs between any two runs, which is the ids of tool calls, or only says how to answer."""
    text = json.dumps(
        [{key: each[key] for key in each if key not in ("stream", "stream_options")} for each in requests]
    )
    ids = [call["id"] for each in requests for message in each["messages"] for call in message.get("tool_calls") or ()]
    for number, call_id in enumerate(dict.fromkeys(ids)):
        text = text.replace(call_id, f"call_{number}")
    return json.loads(text)
