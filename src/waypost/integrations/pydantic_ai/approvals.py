"""Tool calls that wait for a person, as questions of the step."""

import asyncio
from collections.abc import Callable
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

from waypost.calls.recording import Recording
from waypost.errors import WorkflowRejectedError
from waypost.history.values import JsonObject, JsonValue, copy, printable, to_json_object

# Stored questions are matched by a hash that includes this. Were it changed, approved calls would be asked again.
_APPROVAL_SCHEMA: JsonObject = {
    "description": "Other arguments for the call, or nothing to approve it as it is.",
    "type": ["object", "boolean", "null"],
}
_THROUGH_A_GATE_TOOL = "pydantic_ai.gated_invocation"  # Pydantic AI takes no correction to such a call.


async def ask(
    ctx: RunContext[Any], requests: DeferredToolRequests, name: Callable[[str, str], str]
) -> DeferredToolResults:
    """All of a response's calls are asked about together, and can be answered in any order."""
    recording, results = Recording(), DeferredToolResults()
    tools = (ctx.tool_manager.tools if ctx.tool_manager else None) or {}

    async def question(call: ToolCallPart, reason: str, schema: JsonObject | None, about: JsonObject) -> JsonValue:
        shown: JsonObject = {"tool": call.tool_name, "arguments": call.args_as_dict()}
        if details := requests.metadata.get(call.tool_call_id):
            shown["details"] = details
        # It is answered by the interrupt's id and not the call's, since some providers reuse theirs.
        return await recording.ask(
            name(call.tool_name, call.tool_call_id),
            to_json_object(shown, f"The call of tool {call.tool_name!r}"),
            reason=reason,
            schema=schema,
            metadata={"name": call.tool_name, "tool_call_id": call.tool_call_id, **about},
        )

    async def approve(call: ToolCallPart) -> None:
        is_fixed = _THROUGH_A_GATE_TOOL in (requests.metadata.get(call.tool_call_id) or {})
        tool = None if is_fixed else tools.get(call.tool_name)
        schema = tool.tool_def.parameters_json_schema if tool else {"properties": {}}
        about = {"approval": True, "tool_schema": to_json_object(schema, f"The schema of tool {call.tool_name!r}")}
        reason = f"May the agent call {call.tool_name}?"
        try:
            while True:
                # A correction was merged into the model's arguments when it was given, so the answer has them all.
                answer = await question(call, reason, _APPROVAL_SCHEMA, about)
                arguments = answer if isinstance(answer, dict) and answer else None
                if arguments is None or not (problems := _problems(ctx, tool, arguments)):
                    break
                about = {**about, "refused": {"value": arguments, "problems": problems}}
        except WorkflowRejectedError as refusal:
            results.approvals[call.tool_call_id] = ToolDenied(_told(refusal))
        else:
            results.approvals[call.tool_call_id] = ToolApproved(override_args=arguments)

    async def supply(call: ToolCallPart) -> None:
        try:
            answer = await question(call, f"What does {call.tool_name} return?", None, {"approval": False})
        except WorkflowRejectedError as refusal:
            results.calls[call.tool_call_id] = ToolFailed(_told(refusal))
        else:
            results.calls[call.tool_call_id] = ToolReturn(answer)

    await asyncio.gather(*map(approve, requests.approvals), *map(supply, requests.calls))
    return requests.build_results(approvals=results.approvals, calls=results.calls)


def _problems(ctx: RunContext[Any], tool: ToolsetTool[Any] | None, arguments: JsonObject) -> list[JsonObject]:
    """The check that JSON Schema cannot express, such as that of a field's own validator."""
    if tool is None:
        return [{"path": [], "message": "Its arguments cannot be changed."}]
    try:
        tool.args_validator.validate_python(copy(arguments), context=ctx.validation_context)
    except pydantic.ValidationError as error:
        return [{"path": list(each["loc"]), "message": printable(each["msg"])} for each in error.errors()]
    return []


def _told(refusal: WorkflowRejectedError) -> str:
    return f"The call was refused: {refusal.reason}" if refusal.reason else "The call was refused."
