"""A recorder for a library that has no hooks for durability: this one counts the turns and makes the spans.

Such a library's hooks are set once for the process, and do nothing outside `recorded`.
"""

import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from waypost.calls.context import running_step
from waypost.calls.recording import Appraisal, Recording
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonObject
from waypost.integrations.recorder import spans
from waypost.integrations.recorder.records import REQUEST, Recorder, Spot


class Scope(NamedTuple):
    name: str | None  # For the next agent that is run. Without one, it goes by its own.
    dialogue: "Dialogue | None" = None  # Of the agent that the code runs inside.


_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("waypost_recorded", default=None)


def current_scope() -> Scope | None:
    return _scope.get() if running_step.get() else None


@contextlib.contextmanager
def within(scope: Scope) -> Iterator[None]:
    outer = _scope.set(scope)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # A coroutine that is collected is closed in another context.
            _scope.reset(outer)


@contextlib.contextmanager
def recorded(name: str | None = None) -> Iterator[None]:
    """Record the agents that a step or a task runs by hand inside this block. Outside a run it does nothing.

    Runs at the same time each need their own `name`, which is by default the agent's.
    """
    if running_step.get():
        Recording().check_place()
    with within(Scope(name)):
        yield


class Request(NamedTuple):
    model: str
    provider: str
    summary: Callable[[], JsonObject]
    estimate: Callable[[], int]


class Reply(NamedTuple):
    stored: JsonObject
    usage: WorkflowUsage
    goes_on: bool  # It only calls tools that the agent has.


class Dialogue(Recorder):
    def __init__(self) -> None:
        super().__init__()
        self.turn = 0  # How many responses it has had.
        self._caller = Recording().caller
        # What an agent in a tool or a guardrail says is not meant for whoever reads the run's tokens.
        self.emits_tokens = Recording().is_streamed and not ((scope := current_scope()) and scope.dialogue)

    @property
    def is_here(self) -> bool:
        """False inside one of its own calls."""
        return Recording().caller is self._caller

    @contextlib.contextmanager
    def begun(self, name: str | None, agent_name: str) -> Iterator[None]:
        """Enter it in the task that runs the agent."""
        name = name or agent_name
        Recording().begin(name)
        with self.running(name), spans.agent(agent_name):
            yield

    async def ask_model(self, request: Request, perform: Callable[[], Awaitable[Reply]]) -> JsonObject:
        reply: Reply | None = None

        async def ask() -> JsonObject:
            nonlocal reply
            with spans.chat(request.model, request.provider) as span:
                reply = await perform()
                span.used(reply.usage)
                span.content("waypost.response", reply.stored)
            return {**reply.stored, "request": told} if (told := request.summary()) else reply.stored

        def appraise() -> Appraisal:
            assert reply is not None
            return self.appraisal(reply.usage, final=not reply.goes_on)

        stored: JsonObject = await self.effect(Spot(self.turn + 1), REQUEST, ask, appraise, estimate=request.estimate)
        self.turn += 1
        return stored

    async def call_tool(
        self, call: Spot, arguments: object, perform: Callable[[], Awaitable[JsonObject]]
    ) -> JsonObject:
        async def traced() -> JsonObject:
            with spans.tool(call.tool or "", call.call_id or "") as span:
                span.content("gen_ai.tool.call.arguments", arguments)
                stored = await perform()
                span.content("gen_ai.tool.call.result", stored.get("result"))
            return stored

        await self.keep_conversation()
        stored: JsonObject = await self.effect(call, "", traced)
        self.tool_returned(call)
        return stored
