"""Tools whose calls are recorded, and whose approvals are questions of the step."""

import json
from typing import Any

from agents import (
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    ItemHelpers,
    LocalShellTool,
    ShellTool,
    Tool,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
)
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval
from openai.types.responses import ResponseFunctionToolCall

from waypost.errors import ValidationError, WorkflowRejectedError
from waypost.history.attachments import Attachment
from waypost.history.values import JsonObject, JsonValue, to_json
from waypost.integrations.recorder import files
from waypost.integrations.recorder.approvals import PendingCall, refusal_text
from waypost.integrations.recorder.dialogue import Dialogue
from waypost.integrations.recorder.records import Spot

_RUN_BY_THE_SDK = (ApplyPatchTool, ComputerTool, CustomTool, LocalShellTool, ShellTool)
_PARTS = frozenset({"input_text", "input_image", "input_file", "input_audio"})


def recorded_tools(dialogue: Dialogue, tools: list[Tool]) -> list[Tool]:
    """For the next turn. A hosted tool runs inside the request, and so is recorded with that."""
    for tool in tools:
        if isinstance(tool, _RUN_BY_THE_SDK) and not (isinstance(tool, ShellTool) and tool.executor is None):
            raise ValidationError(
                f"The calls of a {type(tool).__name__} cannot be recorded, so a crash or a wait would repeat them. "
                "Give the agent a function tool that does the same."
            )
    turn, offered = dialogue.turn + 1, {tool.name for tool in tools}
    gone = [FunctionTool(name, "", {}, _never_called) for name in dialogue.finished_tools(turn) if name not in offered]
    return [_recorded(dialogue, turn, tool) if isinstance(tool, FunctionTool) else tool for tool in [*tools, *gone]]


async def _never_called(context: ToolContext[Any], arguments: str) -> str:
    return "This tool is no longer offered."


def _recorded(dialogue: Dialogue, turn: int, tool: FunctionTool) -> FunctionTool:
    """The SDK's own approvals cannot correct a call. So the question is asked by the first of the tool's guardrails,
    which runs where the SDK would have asked: before the other guardrails, the hooks and the timeout.
    """

    async def ask(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        context = data.context
        call_id, arguments = context.tool_call_id, context.tool_arguments
        spot = Spot(turn, tool.name, call_id)
        if not dialogue.was_asked(spot):
            if dialogue.has_result(spot):
                return ToolGuardrailFunctionOutput.allow()
            if (await evaluate_function_tool_approval(tool, context, arguments, call_id)).outcome == "invoke":
                return ToolGuardrailFunctionOutput.allow()
        await dialogue.keep_conversation()
        pending = PendingCall(dialogue.place(spot), tool.name, call_id, _parsed(arguments))
        try:
            corrected = await pending.approval(tool.params_json_schema)
        except WorkflowRejectedError as refusal:
            return ToolGuardrailFunctionOutput.reject_content(refusal_text(refusal.reason))
        if corrected:
            context.tool_arguments = json.dumps(corrected)
        return ToolGuardrailFunctionOutput.allow()

    async def invoke(context: ToolContext[Any], _: str) -> Any:
        async def perform() -> JsonObject:
            return _record_of(tool, context, await tool.on_invoke_tool(context, context.tool_arguments))

        spot = Spot(turn, tool.name, context.tool_call_id)
        return await _output_of(await dialogue.call_tool(spot, context.tool_arguments, perform))

    twin = object.__new__(type(tool))  # `copy` would check the schema again, on every turn.
    vars(twin).update(vars(tool), on_invoke_tool=invoke, needs_approval=False)
    if tool.needs_approval or dialogue.was_asked(Spot(turn)):
        twin.tool_input_guardrails = [ToolInputGuardrail(ask, "approval"), *(tool.tool_input_guardrails or ())]
    return twin


def _parsed(arguments: str) -> JsonValue:
    try:
        return to_json(json.loads(arguments or "{}"))
    except (ValueError, ValidationError):
        return arguments


def _record_of(tool: FunctionTool, context: ToolContext[Any], output: object) -> JsonObject:
    """The model is given `str(output)`, which JSON would not always spell the same. Then the record has both."""
    record: JsonObject = {"kind": "tool_return", "result": output}
    if isinstance(output, str):
        return record
    if files.holds_file(output):
        return record | {"result": content_of(to_json(output)), "is_content": True}
    call = context.tool_call or ResponseFunctionToolCall(type="function_call", call_id="", name="", arguments="")
    told = ItemHelpers.tool_call_output_item(call, output, output_json_schema=tool.output_json_schema)["output"]
    if not isinstance(told, str):
        return record | {"result": files.without_bytes(told), "is_content": True}
    try:
        result = to_json(output)
    except ValidationError:
        return record | {"result": told}
    return record | {"result": result} | ({} if str(result) == told else {"text": told})


class _Told(dict[str, Any]):
    """A result as JSON, for hooks and for the agent's output, that the model reads as it did the original."""

    text = ""

    def __str__(self) -> str:
        return self.text


async def _output_of(record: JsonObject) -> object:
    result = record["result"]
    if record.get("is_content"):
        return [{**part, "type": part["type"].removeprefix("input_")} for part in await files.with_bytes(result)]
    if "text" in record and type(result) is dict:
        told = _Told(result)
        told.text = record["text"]
        return told
    return record.get("text", result)


def told_of(record: JsonObject) -> JsonValue:
    """A result as it stands in a stored history."""
    return record["result"] if record.get("is_content") else record.get("text", str(record["result"]))


def content_of(given: JsonValue) -> JsonValue:
    """A message's content, in its stored form."""
    parts = files.as_parts(given, lambda part: isinstance(part.get("type"), str) and part["type"] in _PARTS)
    return parts if isinstance(parts, str) else [_part(each) for each in parts]


def _part(part: str | Attachment | JsonObject) -> JsonValue:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if not isinstance(part, Attachment):
        return files.without_bytes(part)
    if part.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": files.as_data_url(part), "detail": "auto"}
    return {"type": "input_file", "file_data": files.as_data_url(part), "filename": part.name or "file"}
