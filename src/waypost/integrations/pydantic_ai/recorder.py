"""One run of an agent as the effects of a step.

A record is named by its place in the conversation, such as `agent#1/3/request`, and never by the messages before it:
those hold times and ids, and instructions that may be edited while a run waits.

The step's next attempt replays as far as the last tool call, so that no tool runs twice. That includes the replies of
the step's earlier agents, of which this one's prompt may be made. Whatever a model said after the last call is asked
for again, since it may be why the attempt failed.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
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

from waypost.history.usage import WorkflowUsage, checked_usage
from waypost.history.values import fingerprint
from waypost.runtime.context import current_step
from waypost.runtime.execution import Appraisal, Execution

Operation = DurableOperation[Any, Any, Any]

# For each pass through a step, the provisional records of the agents that have finished in it.
_said: "weakref.WeakKeyDictionary[Execution, dict[str, None]]" = weakref.WeakKeyDictionary()


class _Origin(NamedTuple):
    turn: int
    call_id: str | None


class Recorder(DurableOperationBackend[None]):
    def __init__(self, *, ends_step: bool = False) -> None:
        self.name = ""
        self._ends_step = ends_step  # Nothing comes between the final response and the step's result.
        self._provisional: list[str] = []  # Records that the next attempt will not have, unless a tool follows.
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
        execution = current_step().execution
        with execution.named("run", name) as numbered:
            said = _said.setdefault(execution, {})
            self.name = numbered.rpartition("run:")[2]
            self._provisional = [record for record in said if not execution.outlives_attempt(record)]
            yield
            said.update(dict.fromkeys(self._provisional))

    def place(self, turn: int, tool_name: str | None = None, call_id: str | None = None) -> str:
        # Some providers' ids are too long for a name.
        return f"{self.name}/{turn}" + ("" if call_id is None else f"/{tool_name}-{fingerprint(call_id)[:12]}")

    async def perform(self, operation: Operation, params: Any) -> Any:
        kind = operation.operation_id
        if isinstance(kind, EventStreamHandlerId):
            return None  # Only tokens are emitted, and those come from inside their request.
        execution = current_step().execution
        ctx: RunContext[Any] = getattr(params, "run_context", None) or params.ctx
        name = self.place(ctx.run_step, ctx.tool_name, ctx.tool_call_id) + _suffix(kind)
        asks_model = isinstance(kind, ModelRequestId | ModelCompactMessagesId)
        live = False
        response: ModelResponse | None = None

        async def perform() -> object:
            nonlocal live, response
            live = True
            with durable_unit_scope():
                result = await operation.handler(params)
            if asks_model:
                response = getattr(result, "response", result)
            return operation.result_codec.dump(result)

        def appraise() -> Appraisal:
            final = isinstance(kind, ModelRequestId) and response is not None and not _goes_on(response, params)
            usage = None if response is None else _usage(response)
            return Appraisal(final or bool(self._provisional), usage, last=final and self._ends_step)

        def note() -> None:
            if record := execution.latest(name):
                self._fruitless[record] = _Origin(ctx.run_step, ctx.tool_call_id)
                if not execution.outlives_attempt(record):
                    self._provisional.append(record)

        try:
            before = execution.check_budget if asks_model else None
            value = await execution.on_loop(execution.effect(name, perform, None, appraise=appraise, before=before))
        except Exception:
            if asks_model:  # If the agent gets over it, the failure is part of the conversation.
                note()
            raise
        finally:
            record_durable_unit(executed=live)
        note()
        if isinstance(kind, ModelRequestId) and not kind.streaming:
            return JSON_CODEC.load(ModelResponse, value.get("response", value))  # It may have been streamed before.
        return operation.result_codec.load(value)

    async def keep_conversation(self) -> None:
        """A tool is about to act on what was said, so every later attempt must hear the same."""
        await _reappraise(self._provisional, per_attempt=False)
        self._provisional = []

    def tool_returned(self, turn: int, call_id: str) -> None:
        self._fruitless = {
            record: origin
            for record, origin in self._fruitless.items()
            if origin.turn > turn or (origin.turn == turn and origin.call_id not in (None, call_id))
        }

    async def discard_fruitless(self) -> None:
        """The agent gave up on the model's answers. Replayed, they would only make it give up again."""
        await _reappraise(reversed(self._fruitless), per_attempt=True)


async def _reappraise(records: Iterable[str], *, per_attempt: bool) -> None:
    execution = current_step().execution
    for record in records:
        await execution.on_loop(execution.reappraise(record, per_attempt=per_attempt))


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
