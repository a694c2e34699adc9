"""A tool's calls as records."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command, interrupt

from waypost.errors import ValidationError
from waypost.history.values import JsonObject, JsonValue, to_json
from waypost.integrations.langchain import messages
from waypost.integrations.langchain.conversation import current_conversation
from waypost.integrations.recorder import files

_MESSAGE = "$message"


async def execute(node: ToolNode, original: Callable[..., Awaitable[Any]], request: ToolCallRequest, *args: Any) -> Any:
    conversation, call = current_conversation(in_graph=True), request.tool_call
    if conversation is None:
        return await original(node, request, *args)

    async def perform() -> JsonObject:
        given = request.override(tool=_giving_files(request.tool)) if request.tool else request
        try:
            return _record_of(await original(node, given, *args), call["name"])
        except GraphInterrupt as raised:
            return {"kind": "call_deferred", "question": to_json(raised.args[0][0].value, "An interrupt's value")}

    record = await conversation.call_tool(conversation.spot_of(call), call["args"], perform)
    while record["kind"] == "call_deferred":
        # Raised anew, since an interrupt's id differs in each pass. The graph then calls the tool again.
        interrupt(record["question"])
    return await _result_of(record)


def _giving_files(tool: BaseTool) -> BaseTool:
    """LangChain would turn an attachment that a tool returns into the text of its reference."""

    def as_content(result: object) -> object:
        is_plain = not isinstance(result, Command | ToolMessage)
        return messages.content_of(to_json(result)) if is_plain and files.holds_file(result) else result

    def converted(result: Any) -> object:
        if tool.response_format == "content_and_artifact" and isinstance(result, tuple) and len(result) == 2:
            return as_content(result[0]), result[1]
        return as_content(result)

    function: Any = getattr(tool, "func", None)
    coroutine: Any = getattr(tool, "coroutine", None)

    async def awaited(*args: Any, **kwargs: Any) -> object:
        return converted(await coroutine(*args, **kwargs))

    def called(*args: Any, **kwargs: Any) -> object:
        return converted(function(*args, **kwargs))

    pairs = {"func": (function, called), "coroutine": (coroutine, awaited)}
    return tool.model_copy(update={key: functools.wraps(own)(new) for key, (own, new) in pairs.items() if own})


def _record_of(result: object, tool: str) -> JsonObject:
    if isinstance(result, ToolMessage):
        data = messages.dump(result)["data"]
        content = data.pop("content")
        if result.status == "error":
            return {"kind": "tool_failed", "message": content, "fields": data}
        return {"kind": "tool_return", "result": content, "fields": data}
    listed = result if isinstance(result, list) else [result]
    return {"kind": "commands", "result": [_stored_command(each, tool) for each in listed]}


def _stored_command(command: object, tool: str) -> JsonValue:
    if not isinstance(command, Command):
        return _with_plain_messages(command)
    targets = command.goto if isinstance(command.goto, list | tuple) else [command.goto]
    if command.resume is not None or not all(isinstance(each, str) for each in targets):
        raise ValidationError(f"Tool {tool!r} returned a Command with a Send or a resume, which cannot be stored.")
    return {"update": _with_plain_messages(command.update), "goto": command.goto, "graph": command.graph}


def _with_plain_messages(value: object) -> object:
    if isinstance(value, BaseMessage):
        return {_MESSAGE: messages.dump(value)}
    if type(value) is dict:
        return {key: _with_plain_messages(member) for key, member in value.items()}
    return [_with_plain_messages(each) for each in value] if isinstance(value, list | tuple) else value


async def _result_of(record: JsonObject) -> object:
    if record["kind"] != "commands":
        return (await messages.load(told_of(record)))[0]
    loaded = [await _with_messages(each) for each in record["result"]]
    results = [each if isinstance(each, BaseMessage) else Command(**each) for each in loaded]
    return results if len(results) > 1 else results[0]


async def _with_messages(value: JsonValue) -> Any:
    if type(value) is dict and _MESSAGE in value:
        return (await messages.load([value[_MESSAGE]]))[0]
    if type(value) is dict:
        return {key: await _with_messages(member) for key, member in value.items()}
    return [await _with_messages(each) for each in value] if type(value) is list else value


def told_of(record: JsonObject) -> list[JsonValue]:
    """The messages of a result, as they stand in a stored history."""
    if record["kind"] != "commands":
        return [{"type": "tool", "data": {"content": record.get("result", record.get("message")), **record["fields"]}}]
    updates = [each.get("update") or {"messages": [each]} for each in record["result"]]
    added = [each for update in updates if isinstance(update, dict) for each in update.get("messages", ())]
    return [each[_MESSAGE] for each in added if _MESSAGE in each and each[_MESSAGE]["type"] == "tool"]
