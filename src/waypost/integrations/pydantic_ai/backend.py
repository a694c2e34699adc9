"""Pydantic AI's durable operations as the calls of a `Recorder`."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai import ModelResponse, RunContext
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BoundDurableOperation,
    CapabilityOperationId,
    DurableOperation,
    DurableOperationBackend,
    EventStreamHandlerId,
    ModelCompactMessagesId,
    ModelRequestId,
    ModelRequestParams,
    ToolsetCallToolId,
    durable_unit_scope,
    record_durable_unit,
)

from waypost.calls.context import current_step
from waypost.calls.recording import Appraisal
from waypost.history.usage import WorkflowUsage, checked_usage
from waypost.integrations.pydantic_ai import contents, outputs, requests
from waypost.integrations.recorder import files
from waypost.integrations.recorder.records import REQUEST, Recorder, Spot

Operation = DurableOperation[Any, Any, Any]


class Backend(DurableOperationBackend[None]):
    def __init__(self, *, ends_step: bool = False) -> None:
        self.recorder = Recorder()
        self._ends_step = ends_step  # Nothing comes between the final response and the step's result.

    def bind(self, operation: Operation) -> BoundDurableOperation[Any, Any, Any]:
        return _Bound(self, operation)

    def config_for_tool(self, operation: Operation, *, tool: object | None, tool_name: str) -> None:
        return None

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        return current_step().attempt

    async def perform(self, operation: Operation, params: Any) -> Any:
        kind = operation.operation_id
        if isinstance(kind, EventStreamHandlerId):
            return None  # Only tokens are emitted, and those come from inside their request.
        asks_model = isinstance(kind, ModelRequestId | ModelCompactMessagesId)
        response: ModelResponse | None = None

        async def perform() -> object:
            nonlocal response
            result = await operation.handler(params)
            if isinstance(kind, ToolsetCallToolId):
                return await contents.stored_result(result)
            if asks_model:
                response = getattr(result, "response", result)
            stored = files.without_bytes(operation.result_codec.dump(result))
            told = requests.summary_of(params.messages) if isinstance(kind, ModelRequestId) else None
            return {**stored, "request": told} if told else stored

        def appraise() -> Appraisal:
            if isinstance(kind, ToolsetCallToolId):
                return Appraisal(per_attempt=False)
            final = isinstance(kind, ModelRequestId) and response is not None and not _goes_on(response, params)
            usage = None if response is None else _usage(response)
            return self.recorder.appraisal(usage, final=final, ends_step=self._ends_step)

        ctx = getattr(params, "run_context", None) or params.ctx
        estimate = functools.partial(requests.estimate, params) if asks_model else None
        value = await files.with_bytes(await self._effect(ctx, _suffix(kind), perform, appraise, estimate))
        if isinstance(kind, ModelRequestId) and not kind.streaming:
            return JSON_CODEC.load(ModelResponse, value.get("response", value))  # It may have been streamed before.
        return operation.result_codec.load(value)

    async def call_output_function(self, ctx: RunContext[Any], process: Callable[[], Awaitable[Any]]) -> Any:
        """It can act on the world, as a tool can."""
        types = list(outputs.types_of(ctx.agent.output_type)) if ctx.agent else []
        await self.recorder.keep_conversation()
        return outputs.result_of(await self._effect(ctx, "/output", lambda: outputs.record_of(process(), types)), types)

    async def _effect(
        self,
        ctx: RunContext[Any],
        suffix: str,
        perform: Callable[[], Awaitable[object]],
        appraise: Callable[[], Appraisal] | None = None,
        estimate: Callable[[], int] | None = None,
    ) -> Any:
        live = False

        async def as_unit() -> object:
            nonlocal live
            live = True
            with durable_unit_scope():
                return await perform()

        spot = Spot(ctx.run_step, ctx.tool_name, ctx.tool_call_id)
        try:
            return await self.recorder.effect(spot, suffix, as_unit, appraise, estimate=estimate)
        finally:
            record_durable_unit(executed=live)


@dataclass(frozen=True)
class _Bound(BoundDurableOperation[Any, Any, Any]):
    _backend: Backend
    _operation: Operation

    @property
    def operation(self) -> Operation:
        return self._operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        return await self._backend.perform(self._operation, params)


def _suffix(kind: object) -> str:
    """These are stored. A request's is the same whether or not it streams, and whichever model it goes to."""
    match kind:
        case ToolsetCallToolId():
            return ""
        case ModelRequestId():
            return REQUEST
        case CapabilityOperationId():
            return f"/{kind.capability_id}.{kind.operation}"
    return f"/{type(kind).__name__.removesuffix('Id')}"


def _goes_on(response: ModelResponse, params: ModelRequestParams) -> bool:
    called = {call.tool_name for call in response.tool_calls}
    return bool(called) and called <= {tool.name for tool in params.model_request_parameters.function_tools}


def _usage(response: ModelResponse) -> WorkflowUsage:
    usage, cost = response.usage, response.usage.cost
    if cost is None and response.model_name:
        with contextlib.suppress(LookupError, ValueError):  # The price is unknown.
            cost = response.cost().total_price
    counted = WorkflowUsage(1, usage.input_tokens, usage.output_tokens, None if cost is None else float(cost))
    return checked_usage(counted, f"The response of model {response.model_name!r}")
