"""Tool calls that wait for a person, as questions of the step."""

import asyncio
from typing import Any

import pydantic
from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolApproved,
    ToolCallPart,
    ToolDenied,
    ToolReturn,
)
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import ToolsetTool

from waypost.errors import WorkflowRejectedError
from waypost.history.values import JsonObject, copy, printable
from waypost.integrations.recorder.approvals import PendingCall, refusal_text
from waypost.integrations.recorder.records import Recorder, Spot

_THROUGH_A_GATE_TOOL = "pydantic_ai.gated_invocation"  # Pydantic AI takes no correction to such a call.


async def ask(ctx: RunContext[Any], requests: DeferredToolRequests, recorder: Recorder) -> DeferredToolResults:
    """All of a response's calls are asked about together, and can be answered in any order."""
    results = DeferredToolResults()
    tools = (ctx.tool_manager.tools if ctx.tool_manager else None) or {}

    def pending(call: ToolCallPart) -> PendingCall:
        name, call_id = call.tool_name, call.tool_call_id
        place = recorder.place(Spot(ctx.run_step, name, call_id))
        return PendingCall(place, name, call_id, call.args_as_dict(), requests.metadata.get(call_id))

    async def approve(call: ToolCallPart) -> None:
        is_fixed = _THROUGH_A_GATE_TOOL in (requests.metadata.get(call.tool_call_id) or {})
        tool = None if is_fixed else tools.get(call.tool_name)
        schema = tool.tool_def.parameters_json_schema if tool else None
        try:
            arguments = await pending(call).approval(schema, lambda given: _problems(ctx, tool, given) if tool else [])
        except WorkflowRejectedError as refusal:
            results.approvals[call.tool_call_id] = ToolDenied(refusal_text(refusal.reason))
        else:
            results.approvals[call.tool_call_id] = ToolApproved(override_args=arguments)

    async def supply(call: ToolCallPart) -> None:
        try:
            results.calls[call.tool_call_id] = ToolReturn(await pending(call).result())
        except WorkflowRejectedError as refusal:
            results.calls[call.tool_call_id] = ToolFailed(refusal_text(refusal.reason))

    await recorder.keep_conversation()
    await asyncio.gather(*map(approve, requests.approvals), *map(supply, requests.calls))
    return requests.build_results(approvals=results.approvals, calls=results.calls)


def _problems(ctx: RunContext[Any], tool: ToolsetTool[Any], arguments: JsonObject) -> list[JsonObject]:
    try:
        tool.args_validator.validate_python(copy(arguments), context=ctx.validation_context)
    except pydantic.ValidationError as error:
        return [{"path": list(each["loc"]), "message": printable(each["msg"])} for each in error.errors()]
    return []
