"""What a request told the model: its size, and its summary for the inspector."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai import (
    BinaryContent,
    FileUrl,
    ModelMessage,
    ModelRequest,
    RetryFeedbackPart,
    SystemPromptPart,
    ToolReturnPart,
    UserPromptPart,
)

from waypost.calls.places import estimate_tokens
from waypost.history.values import JsonObject, printable
from waypost.integrations.recorder.summaries import preview


def summary_of(messages: Sequence[ModelMessage]) -> JsonObject:
    """The last request, in the form of Pydantic AI's messages, with instructions only if they are new."""
    requests = (message for message in reversed(messages) if isinstance(message, ModelRequest))
    latest, earlier = next(requests, None), next(requests, None)
    if latest is None:
        return {}
    summary: JsonObject = {}
    is_repeat = earlier and (earlier.run_id, earlier.instructions) == (latest.run_id, latest.instructions)
    if latest.instructions and not is_repeat:
        summary["instructions"] = preview(latest.instructions)
    for part in latest.parts:
        if isinstance(part, ToolReturnPart) and part.outcome == "retried":  # Arguments that do not fit leave no record.
            call = {"tool_name": part.tool_name, "tool_call_id": part.tool_call_id, "outcome": part.outcome}
            told = {"content": _complaint(part.content), **call}
        elif isinstance(part, RetryFeedbackPart):
            told = {"content": _complaint(part.content)}
        elif isinstance(part, SystemPromptPart | UserPromptPart):
            pieces = [part.content] if isinstance(part.content, str) else part.content
            texts = (each if isinstance(each, str) else f"[{type(each).__name__}]" for each in pieces)
            told = {"content": preview("\n".join(texts))}
        else:
            continue
        summary.setdefault("parts", []).append({"part_kind": part.part_kind, **told})
    return summary


def _complaint(content: object) -> str:
    """It is a text, or a list of Pydantic's errors."""
    lines = []
    for each in content if isinstance(content, list) else [content]:
        match each:
            case {"loc": place, "msg": message}:
                lines.append(f"{'.'.join(map(str, place))}: {message}")
            case _:
                lines.append(str(each))
    return preview("\n".join(lines))


def estimate(params: Any) -> int:
    """The tokens that a model request may come to, with its reply."""
    request = getattr(params, "request_context", params)  # A request to compact has its parts there.
    texts: list[object] = []
    files = 0
    for message in request.messages:
        for part in message.parts:
            content = getattr(part, "content", None) or getattr(part, "args", None)
            for piece in content if isinstance(content, list | tuple) else [content]:
                if isinstance(piece, BinaryContent | FileUrl):
                    files += 1
                else:
                    texts.append(printable(piece if isinstance(piece, str) else str(piece)))
            texts.append(part.part_kind)  # For what the provider puts around it.
    given = request.model_request_parameters
    tools = [*given.function_tools, *given.output_tools]
    texts += [[tool.name, tool.description, tool.parameters_json_schema] for tool in tools]
    texts += [given.output_object and given.output_object.json_schema]
    texts += [printable(getattr(message, "instructions", None) or "") for message in request.messages[-1:]]
    return estimate_tokens(texts, max_tokens=(request.model_settings or {}).get("max_tokens"), files=files)
