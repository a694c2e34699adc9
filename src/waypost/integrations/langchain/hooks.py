"""Where LangChain's calls are taken over.

An agent that has been built takes no more middleware, and middleware would not see the requests that other middleware
makes, as for a summary. So three methods are wrapped, each with its plain twin: running a graph, asking a chat model,
and calling a tool. Outside `recorded`, each only calls the original.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.language_models import BaseChatModel
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from waypost.calls.recording import Recording
from waypost.errors import ValidationError
from waypost.integrations.langchain import models, runs, tools
from waypost.integrations.langchain.conversation import current_conversation
from waypost.integrations.recorder.dialogue import Scope, current_scope

# Given the object, the original as an async function, and its arguments.
Hook = Callable[..., Awaitable[Any]]

_HOOKS: list[tuple[type, str, str, Hook]] = [
    (Pregel, "ainvoke", "invoke", runs.invoke),
    (BaseChatModel, "agenerate", "generate", models.generate),
    (ToolNode, "_execute_tool_async", "_execute_tool_sync", tools.execute),
]


@functools.cache
def install() -> None:
    for owner, async_name, plain_name, hook in _HOOKS:
        setattr(owner, async_name, _async(getattr(owner, async_name), hook))
        setattr(owner, plain_name, _plain(getattr(owner, plain_name), hook))


def _async(original: Callable[..., Awaitable[Any]], hook: Hook) -> Callable[..., Awaitable[Any]]:
    @functools.wraps(original)
    async def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if current_scope() is None:
            return await original(self, *args, **kwargs)
        return await hook(self, original, *args, **kwargs)

    return hooked


def _plain(original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (scope := current_scope()) is None:
            return original(self, *args, **kwargs)
        if not _can_wait(self, scope):
            return models.counted(self, original(self, *args, **kwargs))
        return Recording().wait_for(hook(self, runs.OnThread(original), *args, **kwargs))

    return hooked


def _can_wait(called: object, scope: Scope) -> bool:
    """Whether a plain call can wait for its record. Async code that makes one holds up the loop which would write it,
    and may do so from a pool of threads, as `batch` does.
    """
    in_tool = scope.dialogue is not None and not scope.dialogue.is_here
    if not runs.is_agent(called):
        conversation = current_conversation(in_graph=isinstance(called, ToolNode))
        return conversation is not None and conversation.is_on_threads
    if asyncio._get_running_loop() and not in_tool:
        raise ValidationError("In async code, use `await agent.ainvoke(...)`. invoke would hold up the whole run.")
    return not asyncio._get_running_loop()
