"""One run of an agent's graph. The graph is checkpointed in memory only, so that it can go on after an interrupt."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from langchain.agents.structured_output import StructuredOutputError
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config, var_child_runnable_config
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command

from waypost.calls.context import current_step
from waypost.calls.recording import Recording
from waypost.integrations.langchain import approvals
from waypost.integrations.langchain.conversation import Conversation
from waypost.integrations.recorder.dialogue import Scope, current_scope, within

Invoke = Callable[..., Awaitable[Any]]

_RUNTIME = "__pregel_runtime"
# Such a checkpoint is never stored, and only this pass reads it. So the graph's state may hold objects of any class.
_IN_MEMORY = JsonPlusSerializer(pickle_fallback=True, allowed_msgpack_modules=True)


def is_agent(graph: object) -> bool:
    """Any other graph may ask models from several nodes at once, in an order that no replay is sure to repeat."""
    return isinstance(graph, Pregel) and "model" in graph.nodes and "structured_response" in graph.channels


@dataclass(frozen=True)
class OnThread:
    """A plain function as an async one."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        return asyncio.wrap_future(Recording().in_thread(functools.partial(self.function, *args, **kwargs)))


async def invoke(agent: Pregel[Any], original: Invoke, input: Any, config: Any = None, **options: Any) -> Any:
    scope = current_scope()
    if scope is None or not is_agent(agent):
        return await original(agent, input, config, **options)
    node = agent.nodes["tools"].bound if "tools" in agent.nodes else None
    conversation = Conversation(node.tools_by_name if isinstance(node, ToolNode) else {})
    own, config = agent.copy({"checkpointer": InMemorySaver(serde=_IN_MEMORY)}), _on_its_own(config)
    options["durability"] = "exit"
    outer = var_child_runnable_config.set(None)
    try:
        with conversation.begun(scope.name, agent.name or "agent"), within(Scope(None, conversation)):
            while True:
                conversation.is_on_threads = isinstance(original, OnThread)
                try:
                    result = await original(own, input, config, **options)
                except NotImplementedError as error:
                    if conversation.is_on_threads or not str(error).startswith("Asynchronous implementation of"):
                        raise
                    # Some middleware is only plain. The graph goes on from where it stopped.
                    original, input = OnThread(inspect.unwrap(Pregel.invoke)), None
                    continue
                except StructuredOutputError:
                    await conversation.discard_fruitless()
                    raise
                found = result.get("__interrupt__") if isinstance(result, dict) else getattr(result, "interrupts", ())
                if not found:
                    return result
                input = Command(resume=await approvals.answers(conversation, found))
    finally:
        var_child_runnable_config.reset(outer)


def _on_its_own(given: RunnableConfig | None) -> RunnableConfig:
    """An agent inside a tool would pass its interrupts to the outer graph, and leave the tool's call unfinished.

    Of the outer graph, it keeps the runtime, which has the `context`.
    """
    config = ensure_config(given)
    configurable = {
        key: value
        for key, value in config["configurable"].items()
        if key == _RUNTIME or not key.startswith(("__pregel_", "checkpoint_"))
    }
    config["configurable"] = {"thread_id": current_step().run_id, **configurable}
    if not (given or {}).get("recursion_limit"):
        config.pop("recursion_limit", None)  # The agent has its own.
    return config
