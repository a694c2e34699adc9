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
from waypost.integrations.langchain import models, runs, tools
from waypost.integrations.recorder.dialogue import current_scope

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
        if current_scope() is None:
            return original(self, *args, **kwargs)
        if asyncio._get_running_loop():  # It blocks the loop, so it cannot wait for a record.
            runs.check_unrecorded(self)
            return models.counted(self, original(self, *args, **kwargs))
        return Recording().wait_for(hook(self, runs.on_thread(original), *args, **kwargs))

    return hooked
