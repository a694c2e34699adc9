"""Prompts and tools' results, with attachments as Pydantic AI's own files."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import pydantic
from pydantic_ai import BinaryContent, ToolReturn, UserContent

from waypost.errors import ValidationError
from waypost.history.attachments import Attachment
from waypost.history.values import JsonObject, JsonValue, to_json
from waypost.integrations.recorder import files

_PARTS = frozenset(
    {"image-url", "audio-url", "video-url", "document-url", "uploaded-file", "cache-point", "text-content"}
)

_adapter: Callable[[Any], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)


def content_of(given: JsonValue) -> JsonValue:
    """A prompt's content, in its stored form."""
    parts = files.as_parts(given, _is_part)
    return parts if isinstance(parts, str) else [_part(each) for each in parts]


def _is_part(part: JsonObject) -> bool:
    return isinstance(part.get("kind"), str) and part["kind"] in _PARTS


def _part(part: str | Attachment | JsonObject) -> JsonValue:
    if isinstance(part, Attachment):
        return {"kind": "binary", "data": files.as_base64(part, url_safe=True), "media_type": part.media_type}
    if isinstance(part, dict):  # It is a dataclass as JSON, some of whose fields are private.
        return {key.lstrip("_"): value for key, value in part.items() if value is not None}
    return part


async def prompt_of(given: JsonValue) -> str | list[UserContent] | None:
    content = None if given is None else content_of(given)
    if not isinstance(content, list):
        return content
    return [await _loaded(part) for part in content]


async def _loaded(part: JsonValue) -> Any:
    if isinstance(part, dict) and (file := files.file_in(part.get("data"))):
        return await _with_files(file)
    return _adapter(UserContent).validate_python(part)


async def _with_files(value: Any) -> Any:
    if isinstance(value, Attachment):
        return BinaryContent.narrow_type(BinaryContent(await value.read(), media_type=value.media_type))
    if isinstance(value, ToolReturn):
        inner = {name: await _with_files(getattr(value, name)) for name in ("return_value", "content")}
        return dataclasses.replace(value, **inner)
    if not files.holds_file(value):
        return value
    # Pydantic AI looks for files only in a list, and would spell any other in JSON.
    return [await _loaded(part) for part in content_of(to_json(value, "A tool's result"))]


async def stored_result(outcome: Any) -> JsonValue:
    """By its aliases, as a model gets it from the agent alone."""
    if hasattr(outcome, "result") and (result := await _with_files(outcome.result)) is not outcome.result:
        outcome = dataclasses.replace(outcome, result=result)
    try:
        return files.without_bytes(_adapter(type(outcome)).dump_python(outcome, mode="json", by_alias=True))
    except ValueError as error:
        raise ValidationError(f"A tool's result cannot be stored as JSON: {error}") from error
