"""For each agent library: an agent whose model answers at once, and where Waypost takes over its calls."""

import contextlib
import copy
import dataclasses
import json
import os
import random
from unittest import mock

_chance = random.Random(0)


def text(size):
    """Postgres would compress a text that repeats itself."""
    return _chance.randbytes(size // 2).hex()


async def read(page: int) -> str:
    """Read a page."""
    return text(500)


class PydanticAI:
    title = "Pydantic AI"

    def agent(self, calls_tools=0):
        from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
        from pydantic_ai.models.function import FunctionModel

        async def model(messages, info):
            page = len(messages) // 2
            part = ToolCallPart("read", {"page": page}) if page < calls_tools else TextPart(text(2_000))
            return ModelResponse([part], usage=RequestUsage(input_tokens=100, output_tokens=10))

        return Agent(FunctionModel(model), tools=[read])

    async def run_alone(self, agent):
        from pydantic_ai import UsageLimits

        await agent.run("Read.", usage_limits=UsageLimits(request_limit=None))

    def timing(self, watch):
        from waypost.integrations.pydantic_ai.backend import Backend

        perform = watch.timed(Backend.perform)

        async def timed(backend, operation, params):
            return await perform(
                backend, dataclasses.replace(operation, handler=watch.excluded(operation.handler)), params
            )

        return mock.patch.object(Backend, "perform", timed)


class OpenAIAgents:
    title = "The OpenAI Agents SDK"

    def agent(self, calls_tools=0):
        import agents
        from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

        class Instant(agents.Model):
            model, stream_response = "gpt-4o", None

            async def get_response(self, system_instructions, input, *args, **kwargs):
                if (page := len(input) // 2) < calls_tools:
                    call = {"call_id": f"call_{text(24)}", "name": "read", "arguments": json.dumps({"page": page})}
                    item = ResponseFunctionToolCall(type="function_call", **call)
                else:
                    said = {
                        "id": f"msg_{text(24)}",
                        "content": [{"type": "output_text", "text": text(2_000), "annotations": []}],
                    }
                    item = ResponseOutputMessage(type="message", role="assistant", status="completed", **said)
                return agents.ModelResponse([item], agents.Usage(1, input_tokens=100, output_tokens=10), None)

        agents.set_tracing_disabled(True)
        self._model = Instant
        return agents.Agent("reader", model=Instant(), tools=[agents.function_tool(read)])

    async def run_alone(self, agent):
        from agents import Runner

        await Runner.run(agent, "Read.", max_turns=None)

    @contextlib.contextmanager
    def timing(self, watch):
        from waypost.integrations.openai_agents import models, tools

        recorded, recording_model = tools._recorded, models._RecordedModel

        def timed_tool(dialogue, turn, tool):
            tool = copy.copy(tool)
            tool.on_invoke_tool = watch.excluded(tool.on_invoke_tool)
            twin = recorded(dialogue, turn, tool)
            twin.on_invoke_tool = watch.timed(twin.on_invoke_tool)
            return twin

        with (
            mock.patch.object(tools, "_recorded", timed_tool),
            mock.patch.object(recording_model, "get_response", watch.timed(recording_model.get_response)),
            mock.patch.object(self._model, "get_response", watch.excluded(self._model.get_response)),
        ):
            yield


class LangChain:
    title = "LangChain"

    def agent(self, calls_tools=0):
        from langchain.agents import create_agent
        from langchain.messages import AIMessage
        from langchain_core.language_models import BaseChatModel
        from langchain_core.outputs import ChatGeneration, ChatResult

        class Instant(BaseChatModel):
            model_name: str = "gpt-4o"

            @property
            def _llm_type(self):
                return "instant"

            def bind_tools(self, tools, **options):
                return self

            def _generate(self, messages, *args, **options):
                page, usage = len(messages) // 2, {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
                calls = [{"name": "read", "args": {"page": page}, "id": f"call_{text(24)}"}] * (page < calls_tools)
                message = AIMessage("" if calls else text(2_000), tool_calls=calls, usage_metadata=usage)
                return ChatResult(generations=[ChatGeneration(message=message)])

            async def _agenerate(self, messages, *args, **options):
                return self._generate(messages)

        os.environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
        return create_agent(Instant(), [read])

    async def run_alone(self, agent):
        await agent.ainvoke({"messages": ["Read."]})

    @contextlib.contextmanager
    def timing(self, watch):
        from waypost.integrations.langchain import hooks

        with contextlib.ExitStack() as stack:
            for owner, name, _, hook in hooks._HOOKS[1:]:
                timed = hooks._async(watch.excluded(getattr(owner, name).__wrapped__), watch.timed(hook))
                stack.enter_context(mock.patch.object(owner, name, timed))
            yield


LIBRARIES = {"pydantic-ai": PydanticAI(), "openai-agents": OpenAIAgents(), "langchain": LangChain()}
