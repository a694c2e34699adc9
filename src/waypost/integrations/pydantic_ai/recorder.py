"""One run of an agent as the effects of a step.

A record is named by its place in the conversation, such as `agent#1/3/request`, and never by the messages before it:
those hold times and ids, and instructions that may be edited while a run waits.

The step's next attempt replays as far as its last tool call or other lasting effect, so that none runs twice. That
includes the replies of the step's earlier agents, of which this one's prompt may be made. Whatever a model said after
that is asked for again, since it may be why the attempt failed.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from waypost.calls.recording import AgentCall, Appraisal, Recording
from waypost.history.usage import WorkflowUsage, checked_usage
from waypost.history.values import fingerprint
from waypost.integrations.pydantic_ai import outputs, requests

Operation = DurableOperation[Any, Any, Any]


class _Origin(NamedTuple):
    turn: int
    call_id: str | None


class Recorder(DurableOperationBackend[None]):
    def __init__(self, *, ends_step: bool = False) -> None:
        self.name = ""
        self._ends_step = ends_step  # Nothing comes between the final response and the step's result.
        self._made: list[str] = []
        self._setbacks: list[str] = []  # Failures, which are part of the conversation once the agent gets over them.
        self._fruitless: dict[str, _Origin] = {}  # Records since a tool last returned.

    def bind(self, operation: Operation) -> BoundDurableOperation[Any, Any, Any]:
        return _Bound(self, operation)

    def config_for_tool(self, operation: Operation, *, tool: object | None, tool_name: str) -> None:
        return None

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        return current_step().attempt

    @contextlib.contextmanager
    def recording(self, name: str) -> Iterator[None]:
        recording = Recording()
        with recording.running(name) as self.name:
            # If the code runs an agent again after it failed, that failure is part of how the conversation went.
            line = Recorder, recording.line_of(name)
            self._setbacks = recording.notes.pop(line, [])
            self._made = self._setbacks.copy()
            try:
                yield
            except Exception:
                recording.drop_provisional(self._made)
                recording.notes[line] = [record for record in self._made if not recording.lasts(record)]
                raise

    def place(self, turn: int, tool_name: str | None = None, call_id: str | None = None) -> str:
        # Some providers' ids are too long for a name.
        return f"{self.name}/{turn}" + ("" if call_id is None else f"/{tool_name}-{fingerprint(call_id)[:12]}")

    async def perform(self, operation: Operation, params: Any) -> Any:
        kind = operation.operation_id
        if isinstance(kind, EventStreamHandlerId):
            return None  # Only tokens are emitted, and those come from inside their request.
        recording = Recording()
        asks_model = isinstance(kind, ModelRequestId | ModelCompactMessagesId)
        response: ModelResponse | None = None

        async def perform() -> object:
            nonlocal response
            result = await operation.handler(params)
            if asks_model:
                response = getattr(result, "response", result)
            stored: Any = operation.result_codec.dump(result)
            told = requests.summary_of(params.messages) if isinstance(kind, ModelRequestId) else None
            return {**stored, "request": told} if told else stored

        def appraise() -> Appraisal:
            if isinstance(kind, ToolsetCallToolId):
                return Appraisal(per_attempt=False)
            final = isinstance(kind, ModelRequestId) and response is not None and not _goes_on(response, params)
            usage = None if response is None else _usage(response)
            provisional = final or recording.has_provisional or bool(self._setbacks)
            return Appraisal(provisional, usage, last=final and self._ends_step)

        ctx = getattr(params, "run_context", None) or params.ctx
        value = await self._effect(
            ctx, _suffix(kind), perform, appraise, asks_model=asks_model, estimate=lambda: requests.estimate(params)
        )
        if isinstance(kind, ModelRequestId) and not kind.streaming:
            return JSON_CODEC.load(ModelResponse, value.get("response", value))  # It may have been streamed before.
        return operation.result_codec.load(value)

    async def call_output_function(self, ctx: RunContext[Any], process: Callable[[], Awaitable[Any]]) -> Any:
        """It can act on the world, as a tool can."""
        types = list(outputs.types_of(ctx.agent.output_type)) if ctx.agent else []
        await self.keep_conversation()
        return outputs.result_of(await self._effect(ctx, "/output", lambda: outputs.record_of(process(), types)), types)

    async def _effect(
        self,
        ctx: RunContext[Any],
        suffix: str,
        perform: Callable[[], Awaitable[object]],
        appraise: Callable[[], Appraisal] | None = None,
        *,
        asks_model: bool = False,
        estimate: Callable[[], int] = int,
    ) -> Any:
        recording, live = Recording(), False
        name = self.place(ctx.run_step, ctx.tool_name, ctx.tool_call_id) + suffix
        origin = _Origin(ctx.run_step, ctx.tool_call_id)

        async def as_unit() -> object:
            nonlocal live
            live = True
            with durable_unit_scope():
                return await perform()

        call = AgentCall(name, as_unit, asks_model=asks_model, appraise=appraise, estimate=estimate)
        try:
            value = await recording.make(call)
        except Exception:
            if record := call.recorded:
                self._made.append(record)
                if asks_model:
                    self._fruitless[record] = origin
                    self._setbacks.append(record)
            raise
        finally:
            record_durable_unit(executed=live)
        if record := call.recorded:
            self._made.append(record)
            self._fruitless[record] = origin
            said, self._setbacks = [*self._setbacks, record], []
            recording.add_provisional(said)
        return value

    async def keep_conversation(self) -> None:
        """A tool is about to act on what was said, so every later attempt must hear the same."""
        await Recording().keep_provisional()

    def tool_returned(self, turn: int, call_id: str) -> None:
        self._fruitless = {
            record: origin
            for record, origin in self._fruitless.items()
            if origin.turn > turn or (origin.turn == turn and origin.call_id not in (None, call_id))
        }

    async def discard_fruitless(self) -> None:
        """The agent gave up on the model's answers. Replayed, they would only make it give up again."""
        await Recording().discard(reversed(self._fruitless))


@dataclass(frozen=True)
class _Bound(BoundDurableOperation[Any, Any, Any]):
    _recorder: Recorder
    _operation: Operation

    @property
    def operation(self) -> Operation:
        return self._operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        return await self._recorder.perform(self._operation, params)


def _suffix(kind: object) -> str:
    """These are stored. A request's is the same whether or not it streams, and whichever model it goes to."""
    match kind:
        case ToolsetCallToolId():
            return ""
        case ModelRequestId():
            return "/request"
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
