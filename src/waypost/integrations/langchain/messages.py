"""LangChain's messages as JSON, and back."""

from collections.abc import Iterable
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages, messages_from_dict

from waypost.history.attachments import Attachment
from waypost.history.values import JsonObject, JsonValue, to_json
from waypost.integrations.recorder import files

_PARTS = frozenset({"image", "image_url", "file", "audio", "video", "text-plain"})


def dump(message: BaseMessage) -> JsonObject:
    """In the form of `message_to_dict`, without the fields that are empty."""
    data = {key: value for key, value in message if key == "content" or (value and key != "type")}
    return {"type": message.type, "data": files.without_bytes(to_json(data, f"A {message.type} message"))}


async def load(stored: Iterable[JsonValue]) -> list[BaseMessage]:
    return [
        (convert_to_messages if "role" in each else messages_from_dict)([each])[0]
        for each in await files.with_bytes(list(stored))
    ]


def content_of(given: JsonValue) -> Any:
    """A message's content, in its stored form."""
    parts = files.as_parts(given, _is_part)
    return parts if isinstance(parts, str) else [_part(each) for each in parts]


def _is_part(part: JsonObject) -> bool:
    match part:
        case {"type": "text", "text": str()}:
            return True
        case {"type": str(kind)} if kind in _PARTS:
            return not {"base64", "url", "file_id", "image_url", "source", "file", "text"}.isdisjoint(part)
    return False


def _part(part: str | Attachment | JsonObject) -> JsonValue:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Attachment):
        return files.without_bytes(part)
    kind = part.media_type.partition("/")[0]
    block = {"type": kind, "base64": files.as_base64(part), "mime_type": part.media_type}
    if kind in ("image", "audio", "video"):
        return block
    return block | {"type": "file", "extras": {"filename": part.name or "file"}}
