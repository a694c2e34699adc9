"""Files in prompts and in stored messages.

Libraries spell a file in base64, inside a message. In the store that text is `{"$base64": attachment}` or the like, so
the bytes are kept once however many records and turns have them, and the very same text can be spelled again.
"""

import base64
import binascii
import re
from collections.abc import Callable
from typing import Any

from waypost.errors import ValidationError
from waypost.history.attachments import Attachment, revive
from waypost.history.values import JsonObject, JsonValue, as_text, copy

_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+);base64,", re.ASCII)
_BASE64, _URL_SAFE, _AS_URL = "$base64", "$base64url", "$data_url"


def spelled(file: Attachment, data: bytes, spelling: str) -> str:
    text = (base64.urlsafe_b64encode if spelling == _URL_SAFE else base64.b64encode)(data).decode()
    return f"data:{file.media_type};base64,{text}" if spelling == _AS_URL else text


def as_base64(file: Attachment, *, url_safe: bool = False) -> JsonObject:
    """It stands for that text, in what is given to `with_bytes`."""
    return {_URL_SAFE if url_safe else _BASE64: file}


def as_data_url(file: Attachment) -> JsonObject:
    return {_AS_URL: file}


def _lifted(text: str, media_type: object, spelling: str) -> JsonValue:
    """Text that would not come back the same stays as it is."""
    encoded = text.partition(",")[2] if spelling == _AS_URL else text
    try:
        data = base64.b64decode(encoded, b"-_" if spelling == _URL_SAFE else None)
        file = Attachment(data, media_type if isinstance(media_type, str) else None)
    except (binascii.Error, ValueError, ValidationError):
        return text
    return {spelling: file} if spelled(file, data, spelling) == text else text


def without_bytes(value: Any) -> JsonValue:
    """A copy of a library's JSON, with its files made attachments."""
    if type(value) is str:
        found = value.startswith("data:") and _DATA_URL.match(value)
        return _lifted(value, found[1], _AS_URL) if found else value
    if type(value) is list:
        return [without_bytes(each) for each in value]
    if type(value) is not dict:
        return value
    members = {key: without_bytes(member) for key, member in value.items()}
    match members:
        case {"kind": "binary", "data": str(text), "media_type": media_type}:  # Pydantic AI
            members["data"] = _lifted(text, media_type, _URL_SAFE)
        case {"base64": str(text), "mime_type": media_type}:  # LangChain
            members["base64"] = _lifted(text, media_type, _BASE64)
        case {"type": "base64", "data": str(text), "media_type": media_type}:  # Anthropic
            members["data"] = _lifted(text, media_type, _BASE64)
        case {"type": "image_generation_call", "result": str(text)}:  # OpenAI
            members["result"] = _lifted(text, f"image/{members.get('output_format') or 'png'}", _BASE64)
    return members


def file_in(value: JsonValue) -> Attachment | None:
    """The attachment, if `value` stands for a file's text."""
    if type(value) is dict and len(value) == 1:
        [(spelling, file)] = value.items()
        if spelling in (_BASE64, _URL_SAFE, _AS_URL) and isinstance(file, Attachment):
            return file
    return None


async def with_bytes(value: JsonValue) -> Any:
    """The way back from `without_bytes`. It makes a copy, and reads the files."""
    value, holes = [copy(value)], []
    pending = [value]
    while pending:
        holder = pending.pop()
        for key, member in holder.items() if type(holder) is dict else enumerate(holder):
            if type(member) is dict or type(member) is list:
                if file := file_in(member):
                    holes.append((holder, key, file, next(iter(member))))
                else:
                    pending.append(member)
    for holder, key, file, spelling in holes:
        holder[key] = spelled(file, await file.read(), spelling)
    return value[0]


def as_parts(given: JsonValue, is_part: Callable[[JsonObject], bool]) -> str | list[str | Attachment | JsonObject]:
    """A prompt, an item or a tool's result as a model should get it: text, or texts, files and the library's own parts.

    A value with files deeper inside it is its JSON, and then those files.
    """
    if isinstance(given, str):
        return given
    listed = given if type(given) is list else [given]
    if any(_is_media(each, is_part) for each in listed):
        parts: list[Any] = [
            [each] if _is_media(each, is_part) else [as_text(each), *revive([copy(each)])] for each in listed
        ]
        return [part for some in parts for part in some]
    files = revive([copy(given)])
    return [as_text(given), *files] if files else as_text(given)


def _is_media(value: JsonValue, is_part: Callable[[JsonObject], bool]) -> bool:
    return isinstance(value, Attachment) or (type(value) is dict and is_part(value))


def holds_file(result: object) -> bool:
    """Whether a tool's result is an attachment, or has one inside."""
    if isinstance(result, Attachment):
        return True
    if isinstance(result, dict):
        return any(map(holds_file, result.values()))
    if isinstance(result, list | tuple):
        return any(map(holds_file, result))
    fields = getattr(type(result), "__dataclass_fields__", None) or getattr(type(result), "__pydantic_fields__", ())
    return any(holds_file(getattr(result, name, None)) for name in fields)


def with_text(text: str, files: list[Attachment]) -> object:
    """The output of an agent whose model has answered with files."""
    if not files:
        return text
    return files[0] if len(files) == 1 and not text else [*filter(None, [text]), *files]
