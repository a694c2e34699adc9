"""The capability that ties one run of an agent to the step which it runs in."""

import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from opentelemetry.trace import NoOpTracer, StatusCode, get_current_span
from pydantic_ai import (
    AbstractToolset,
    AgentRunResult,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    FunctionToolset,
    InstrumentationSettings,
    ModelResponse,
    RunContext,
    ToolCallPart,
    ToolDefinition,
    UnexpectedModelBehavior,
)
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    CombinedCapability,
    Instrumentation,
    ValidatedToolArgs,
    WrapModelRequestHandler,
    WrapOutputProcessHandler,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import DynamicToolset

from waypost.calls.call import Suspended
from waypost.calls.context import running_step
from waypost.calls.recording import Recording
from waypost.errors import ValidationError
from waypost.integrations.opentelemetry import current_observer, current_thread_id
from waypost.integrations.pydantic_ai import approvals
from waypost.integrations.pydantic_ai.backend import Backend
from waypost.integrations.pydantic_ai.finished_tools import with_finished_tools
from waypost.integrations.pydantic_ai.streaming import InOnePiece, can_stream, emit_tokens
from waypost.integrations.recorder.records import Spot


class WaypostDurability(BaseDurabilityCapability[Any]):
    """Makes an agent durable where a step calls it: `agent.run(prompt, capabilities=[WaypostDurability()])`.

    Agents that run at the same time in one step each need their own `name`. Outside a step it does nothing.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="Waypost",
        durable_unit_noun="effect",
        durable_container_noun="step",
        codec=JSON_CODEC,
        serialization_failure=lambda error: ValidationError(f"A tool's result cannot be stored as JSON: {error}"),
        control_flow_error_types=(Suspended,),
        journal_discovery=False,  # It would store every tool's schema again before each request.
    )

    # Not the agent's own name: without one it is named after a variable, and a new name would disown its records.
    def __init__(self, name: str = "agent") -> None:
        super().__init__(name=name)
        self._backend = Backend()

    @property
    def in_durable_context(self) -> bool:
        return running_step.get() is not None

    def get_durable_operation_backend(self) -> Backend:
        return self._backend

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        return super().for_agent(_WithToolsets(agent))

    def get_default_run_id(self) -> str | None:
        # Of all the hooks, only this one is called in the task that runs the agent.
        return Recording().begin(self.name) if self.in_durable_context else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return current_thread_id() or conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        """Many runs share an agent, so each gets a capability of its own, with the very model that it was given."""
        if not self.in_durable_context:
            return self
        model = cast(Model, ctx.model)
        streams = Recording().is_streamed and can_stream(model)
        backend = Backend(ends_step=isinstance(self, LastWord))
        own = _InStep(self.name, {ctx.model_id or "given": model}, backend, streams=streams).bound_to(self.agent)
        instrumented = not isinstance(ctx.tracer, NoOpTracer)
        if instrumented or (observer := current_observer()) is None:
            return own
        settings = InstrumentationSettings(
            tracer_provider=observer.tracer_provider, include_content=observer.include_content
        )
        return CombinedCapability([await Instrumentation(settings=settings).for_run(ctx), own])


class LastWord(WaypostDurability):
    """For an agent whose final response goes straight into its step's result, and so needs no record of its own."""


class _InStep(WaypostDurability):
    def __init__(self, name: str, models: dict[str, Model], backend: Backend, *, streams: bool) -> None:
        BaseDurabilityCapability.__init__(
            self, name=name, models=models, event_stream_handler=emit_tokens if streams else None
        )
        self._backend, self._recorder, self._streams = backend, backend.recorder, streams

    def bound_to(self, agent: Any, *toolsets: AbstractToolset[Any]) -> "_InStep":
        bound = BaseDurabilityCapability.for_agent(self, _WithToolsets(agent, toolsets))
        # Any companions are in the run already, from the binding to the agent.
        return cast(_InStep, bound.capabilities[-1] if isinstance(bound, CombinedCapability) else bound)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        """Pydantic AI records only toolsets that it knows by an id, so the others go behind one that has."""
        numbers = itertools.count(1)

        def recordable(leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
            if isinstance(leaf, ExternalToolset) or (isinstance(leaf, FunctionToolset) and leaf.id):
                return leaf
            return DynamicToolset(lambda _: leaf, per_run_step=False, id=f"waypost-{next(numbers)}")

        toolset = with_finished_tools(toolset, self._recorder).visit_and_replace(recordable)
        return BaseDurabilityCapability.get_wrapper_toolset(self.bound_to(self.agent, toolset), toolset)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        threads = AbstractAgent.using_thread_executor(_StepThreads())
        with self._recorder.running(self.name), replay_scope(), threads, _waits_are_no_errors(ctx):
            try:
                return await super().wrap_run(ctx, handler=handler)
            except UnexpectedModelBehavior:
                await self._recorder.discard_fruitless()
                raise

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        return await super().wrap_model_request(ctx, request_context=self._known(request_context), handler=handler)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return await super().prepare_model_request(ctx, self._known(request_context))

    def _known(self, request: ModelRequestContext) -> ModelRequestContext:
        """Other engines send a model's name to a worker, so Pydantic AI refuses a model that has none, such as a
        fallback. Here the very instance can be used.
        """
        if self._streams and not can_stream(request.model):
            request.model = InOnePiece(request.model)
        self.register_model(f"waypost-{id(request.model)}", request.model)
        return request

    async def durable_sleep(self, seconds: float) -> None:
        """As between two tries of a request. If a later call is on record, the wait has been served."""
        if not self._recorder.is_replaying:
            await super().durable_sleep(seconds)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        await self._recorder.keep_conversation()
        with _waits_are_no_errors(ctx):
            result = await super().wrap_tool_execute(ctx, call=call, tool_def=tool_def, args=args, handler=handler)
        self._recorder.tool_returned(Spot(ctx.run_step, call.tool_name, call.tool_call_id))
        return result

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: WrapOutputProcessHandler
    ) -> Any:
        if not output_context.has_function or ctx.partial_output:
            return await handler(output)
        with _waits_are_no_errors(ctx):
            return await self._backend.call_output_function(ctx, lambda: handler(output))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        return await approvals.ask(ctx, requests, self._recorder)


class _WithToolsets(WrapperAgent[Any, Any]):
    """An agent as the base class gets to see it: with only the toolsets to register."""

    def __init__(self, agent: AbstractAgent[Any, Any], toolsets: Sequence[AbstractToolset[Any]] = ()) -> None:
        super().__init__(agent.wrapped if isinstance(agent, _WithToolsets) else agent)
        self._toolsets = toolsets

    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        return self._toolsets


class _StepThreads(concurrent.futures.Executor):
    """Runs plain tools as the step's own threads, so that a retry waits for one that has outlived its timeout."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "concurrent.futures.Future[Any]":
        return Recording().in_thread(functools.partial(fn, *args, **kwargs))


@contextlib.contextmanager
def _waits_are_no_errors(ctx: RunContext[Any]) -> Iterator[None]:
    """Pydantic AI marks its span as failed whatever unwinds it, but OpenTelemetry lets an OK stand."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and Recording().is_suspending and not isinstance(ctx.tracer, NoOpTracer):
            get_current_span().set_status(StatusCode.OK)
        raise
