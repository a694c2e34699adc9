"""What a request told the model, kept beside its response so that people can read the conversation.

No replay uses it. Tools' results are left out, since they have records of their own.
"""

from collections.abc import Sequence

from pydantic_ai import ModelMessage, ModelRequest, RetryFeedbackPart, SystemPromptPart, ToolReturnPart, UserPromptPart

from waypost.history.values import JsonObject, printable

_PREVIEW_CHARS = 2000


def summary_of(messages: Sequence[ModelMessage]) -> JsonObject:
    """The last request, in the form of Pydantic AI's messages, with instructions only if they are new."""
    requests = (message for message in reversed(messages) if isinstance(message, ModelRequest))
    latest, earlier = next(requests, None), next(requests, None)
    if latest is None:
        return {}
    summary: JsonObject = {}
    is_repeat = earlier and (earlier.run_id, earlier.instructions) == (latest.run_id, latest.instructions)
    if latest.instructions and not is_repeat:
        summary["instructions"] = _preview(latest.instructions)
    for part in latest.parts:
        if isinstance(part, ToolReturnPart) and part.outcome == "retried":  # Arguments that do not fit leave no record.
            call = {"tool_name": part.tool_name, "tool_call_id": part.tool_call_id, "outcome": part.outcome}
            told = {"content": _complaint(part.content), **call}
        elif isinstance(part, RetryFeedbackPart):
            told = {"content": _complaint(part.content)}
        elif isinstance(part, SystemPromptPart | UserPromptPart):
            pieces = [part.content] if isinstance(part.content, str) else part.content
            texts = (each if isinstance(each, str) else f"[{type(each).__name__}]" for each in pieces)
            told = {"content": _preview("\n".join(texts))}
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
    return _preview("\n".join(lines))


def _preview(text: str) -> str:
    cut = len(text) > _PREVIEW_CHARS
    return printable(f"{text[:_PREVIEW_CHARS]} [... {len(text):,} characters in all]" if cut else text)
