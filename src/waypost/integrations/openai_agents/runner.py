"""The SDK's `Runner` hands every run to one object, also those of agents as tools and in guardrails. This is that."""

import asyncio
import contextlib
import copy
import dataclasses
from typing import Any

from agents import Agent, Handoff, Model, ModelBehaviorError, RunConfig, RunContextWrapper, RunResult, Tool
from agents.result import RunResultStreaming
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.sandbox import SandboxAgent

from waypost.calls.recording import Recording
from waypost.errors import ValidationError
from waypost.integrations.openai_agents.models import Conversation, RecordedProvider, recorded_model
from waypost.integrations.openai_agents.tools import recorded_tools
from waypost.integrations.recorder.dialogue import Scope, current_scope, within

_ORIGINAL = "_waypost_original"


def install() -> None:
    if not isinstance(runner := get_default_agent_runner(), _Runner):
        set_default_agent_runner(_Runner(runner))


class _Runner(AgentRunner):
    def __init__(self, inner: AgentRunner) -> None:
        self._inner = inner

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if (scope := current_scope()) is None:
            return await self._inner.run(starting_agent, input, **options)
        conversation = Conversation()
        config = _config(conversation, options.pop("run_config", None))
        with conversation.begun(scope.name, starting_agent.name), within(Scope(None, conversation)):
            try:
                agent = _Twins(conversation).of(starting_agent)
                result = await self._inner.run(agent, input, run_config=config, **options)
            except ModelBehaviorError:
                await conversation.discard_fruitless()
                raise
            finally:
                await config.model_provider.aclose()
        if result.interruptions:
            raise ValidationError(
                f"Agent {starting_agent.name!r} needs an approval of {result.interruptions[0].name!r}, which is no "
                "function tool. Give a hosted MCP tool an on_approval_request, or use mcp_servers=."
            )
        return result

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if current_scope() is None:
            return self._inner.run_sync(starting_agent, input, **options)
        return super().run_sync(starting_agent, input, **options)  # It calls `run`.

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        if (scope := current_scope()) is None:
            return self._inner.run_streamed(starting_agent, input, **options)
        conversation, name = Conversation(), scope.name or starting_agent.name
        config = _config(conversation, options.pop("run_config", None))
        Recording().begin(name)
        with contextlib.ExitStack() as stack, within(Scope(None, conversation)):
            stack.enter_context(conversation.running(name))
            agent = _Twins(conversation).of(starting_agent)
            result = self._inner.run_streamed(agent, input, run_config=config, **options)
            running = stack.pop_all()

        def end(task: "asyncio.Task[Any]") -> None:
            error = None if task.cancelled() else task.exception()
            running.__exit__(type(error) if error else None, error, None)

        assert result.run_loop_task is not None
        result.run_loop_task.add_done_callback(end)
        return result


def _config(conversation: Conversation, given: RunConfig | dict[str, Any] | None) -> RunConfig:
    config = given if isinstance(given, RunConfig) else RunConfig(**given or {})
    is_own = not isinstance(given, RunConfig) and "model_provider" not in (given or {})
    return dataclasses.replace(
        config,
        model=recorded_model(conversation, config.model) if isinstance(config.model, Model) else config.model,
        model_provider=RecordedProvider(conversation, config.model_provider, is_own=is_own),
    )


class _Twins:
    """Copies of the agents of one run, whose models and tools record. The user's own are shared, and left alone."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._made: dict[int, Agent[Any]] = {}

    def of(self, agent: Agent[Any]) -> Agent[Any]:
        agent = getattr(agent, _ORIGINAL, agent)  # It may be the `last_agent` of an earlier run.
        if id(agent) in self._made:
            return self._made[id(agent)]
        if isinstance(agent, SandboxAgent):  # The SDK runs a clone of it, whose tools would not be these.
            raise ValidationError(
                f"The calls of SandboxAgent {agent.name!r} cannot be recorded, so a crash or a wait would repeat them. "
                "Run it in a task of its own, without recorded(), whose result is recorded as a whole."
            )
        twin = self._made[id(agent)] = copy.copy(agent)

        async def get_all_tools(context: RunContextWrapper[Any]) -> list[Tool]:
            return recorded_tools(self._conversation, await type(agent).get_all_tools(twin, context))

        vars(twin).update({_ORIGINAL: agent, "get_all_tools": get_all_tools, "tools": list(agent.tools)})
        if isinstance(agent.model, Model):
            twin.model = recorded_model(self._conversation, agent.model)
        twin.handoffs = [self._handoff(each) if isinstance(each, Handoff) else self.of(each) for each in agent.handoffs]
        return twin

    def _handoff(self, handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.of(await handoff.on_invoke_handoff(context, arguments))

        twin = copy.copy(handoff)
        twin.on_invoke_handoff = invoke
        return twin
