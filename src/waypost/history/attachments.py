"""Files as values.

An attachment is a small JSON object, its reference, that also knows where its bytes are. So it stands in any value as
a string would, and all that copies, compares or encodes values sees only the reference. A commit stores the bytes of
the attachments in its changes, and reading a log turns references back into attachments.
"""

import base64
import binascii
import dataclasses
import hashlib
import mimetypes
import os
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import GeneratorType
from typing import Any, NoReturn, Protocol, Self

import msgspec

from waypost.errors import ValidationError

MAX_ATTACHMENT_BYTES = 256 * 1024 * 1024
KEY = "$attachment"
MARK = b'"$attachment"'  # JSON text without this holds no reference.

_MAX_NAME_BYTES = 512
_UNKNOWN_TYPE = "application/octet-stream"
_DIGEST = re.compile(r"[0-9a-f]{64}")
_MEDIA_TYPE = re.compile(r"[\w!#$&^.+-]{1,127}/[\w!#$&^.+-]{1,127}( *;[ -~]{0,255})?", re.ASCII)

JSON_SCHEMA = {
    "title": "Attachment",
    "type": "object",
    "properties": {
        KEY: {"type": "string", "pattern": f"^{_DIGEST.pattern}$"},
        "size": {"type": "integer"},
        "media_type": {"type": "string"},
        "name": {"type": ["string", "null"]},
    },
    "required": [KEY, "size", "media_type", "name"],
    "additionalProperties": False,
}


# `dataclasses.asdict` copies a dict's subclass by calling it with a generator over the original's `items()`. Those are
# only the reference, so the copy finds the bytes through this.
_last_listed: "ContextVar[Callable[[], Attachment | None]]" = ContextVar("waypost_attachment", default=lambda: None)


class Source(Protocol):
    """A store that has the bytes of attachments."""

    async def read(self, attachment: "Attachment") -> bytes: ...

    def read_sync(self, attachment: "Attachment") -> bytes: ...


Content = bytes | Source | None  # None: it came as JSON, and has not been in a store since.


class Attachment(dict[str, Any]):
    """A file or an image as a value. Its bytes are stored once, outside the run's log, and are read only on request."""

    __slots__ = ("__weakref__", "content")
    content: Content

    def __init__(
        self, data: bytes | bytearray | memoryview, media_type: str | None = None, name: str | None = None
    ) -> None:
        """Without a `media_type`, it is taken from the ending of `name`."""
        if isinstance(data, GeneratorType) and (original := _last_listed.get()()) and dict(data) == original:
            super().__init__(original)
            self.content = original.content
            return
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ValidationError(
                f"An Attachment takes bytes; got {type(data).__name__}. "
                "For a file, use Attachment.from_file(path), and for text, text.encode()."
            )
        _check_size(memoryview(data).nbytes, "The attachment")
        if not _is_name(name):
            raise ValidationError(f"An attachment's name must be text of at most {_MAX_NAME_BYTES} bytes.")
        if media_type is None:
            guessed, compression = mimetypes.guess_type(f"file{Path(name or '').suffix}", strict=False)
            media_type = guessed if guessed and not compression else _UNKNOWN_TYPE
        if not _is_media_type(media_type):
            raise ValidationError(f"An attachment's media_type looks like 'image/png'; got {media_type!r}.")
        self.content = data = bytes(data)
        super().__init__({KEY: digest_of(data), "size": len(data), "media_type": media_type, "name": name})

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], media_type: str | None = None, name: str | None = None) -> Self:
        """Read a file now. Its name is the default `name`."""
        with Path(path).open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, f"The file {os.fspath(path)!r}")
            data = bytearray()
            while len(data) <= MAX_ATTACHMENT_BYTES and (more := file.read(1 << 20)):  # A pipe has no size.
                data += more
        return cls(data, media_type, name or os.fsencode(Path(path).name).decode(errors="replace"))

    @property
    def digest(self) -> str:
        """The SHA-256 of its bytes, in hex."""
        return str(self[KEY])

    @property
    def size(self) -> int:
        return int(self["size"])

    @property
    def media_type(self) -> str:
        return str(self["media_type"])

    @property
    def name(self) -> str | None:
        name: str | None = self["name"]
        return name

    async def read(self) -> bytes:
        content = self._located()
        return content if isinstance(content, bytes) else await content.read(self)

    def read_sync(self) -> bytes:
        """`read`, for a plain function."""
        content = self._located()
        return content if isinstance(content, bytes) else content.read_sync(self)

    def _located(self) -> bytes | Source:
        if self.content is None:
            raise ValidationError(
                f"{self!r} came as JSON, so it does not know its store. Use client.attachment(reference).read()."
            )
        return self.content

    def items(self) -> Any:
        _last_listed.set(weakref.ref(self))
        return super().items()

    def __repr__(self) -> str:
        return f"Attachment(name={self.name!r}, media_type={self.media_type!r}, size={self.size})"

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self[KEY])

    def __copy__(self) -> "Attachment":
        return from_reference(self, self.content)

    def __deepcopy__(self, memo: object) -> "Attachment":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return from_reference, (dict(self), self.content if isinstance(self.content, bytes) else None)

    def _refuse_change(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("An Attachment cannot be changed. Make a new one.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_change

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        from pydantic_core import core_schema  # Only Pydantic calls this.

        def validate(value: object) -> Attachment:
            if found := as_attachment(value):
                return found
            raise ValueError("expected an Attachment")

        as_reference = core_schema.plain_serializer_function_ser_schema(dict, when_used="json")
        return core_schema.no_info_plain_validator_function(validate, serialization=as_reference)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: object) -> Any:
        return msgspec.to_builtins(JSON_SCHEMA)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _check_size(size: int, what: str) -> None:
    if size > MAX_ATTACHMENT_BYTES:
        raise ValidationError(
            f"{what} is over the limit of {MAX_ATTACHMENT_BYTES >> 20} MiB. Keep it in a bucket, and store where it is."
        )


def _is_name(name: object) -> bool:
    if not isinstance(name, str):
        return name is None
    encoded = name.encode(errors="replace")
    return len(encoded) <= _MAX_NAME_BYTES and encoded.decode() == name


def _is_media_type(media_type: object) -> bool:
    return isinstance(media_type, str) and _MEDIA_TYPE.fullmatch(media_type) is not None


def is_reference(members: Mapping[str, Any]) -> bool:
    """Any other object that has the key is left as the JSON that it is."""
    digest, size = members.get(KEY), members.get("size")
    return (
        len(members) == 4
        and isinstance(digest, str)
        and _DIGEST.fullmatch(digest) is not None
        and type(size) is int
        and 0 <= size <= MAX_ATTACHMENT_BYTES
        and _is_media_type(members.get("media_type"))
        and _is_name(members.get("name", 0))
    )


def from_reference(reference: Mapping[str, Any], content: Content) -> Attachment:
    attachment = Attachment.__new__(Attachment)
    dict.update(attachment, reference)
    attachment.content = content
    return attachment


def as_attachment(value: Any) -> Attachment | None:
    """A new attachment for another, for a reference, or for a library's own file type. None for anything else.

    A commit makes its attachments let go of their bytes. That is why it must not be given the caller's own.
    """
    if isinstance(value, Attachment):
        return from_reference(value, value.content)
    if isinstance(value, dict):
        return from_reference(value, None) if is_reference(value) else None
    # Libraries' types are known by their modules and attributes, so that none is imported.
    if type(value).__module__.startswith("pydantic_ai.") and isinstance(getattr(value, "data", None), bytes):
        return Attachment(value.data, value.media_type)
    if type(value).__module__.startswith("agents.") and getattr(value, "type", None) in ("image", "file"):
        return from_part({**{key: each for key, each in vars(value).items() if each}, "type": f"input_{value.type}"})
    return None


def from_part(part: object) -> Attachment | None:
    """For a part of a prompt, of the OpenAI Agents SDK or of LangChain, that holds a file and says nothing else."""
    match part:
        case {"type": "input_image", "image_url": str(url), **rest} if rest in ({}, {"detail": "auto"}):
            name = None
        case {"type": "image_url", "image_url": {"url": str(url), **inner}, **rest} if not (inner or rest):
            name = None
        case {"type": "input_file", "file_data": str(url), "filename": str(name), **rest} if not rest:
            pass
        case {"type": "image", "base64": str(text), "mime_type": str(kind), **rest} if rest.keys() <= {"id"}:
            url, name = f"data:{kind};base64,{text}", None
        case _:
            return None
    head, _, text = url.partition(";base64,")
    try:
        return Attachment(base64.b64decode(text, validate=True), head[5:], name) if head.startswith("data:") else None
    except binascii.Error:
        return None


def revive(root: object, content_of: Callable[[str], Content] = lambda digest: None) -> list[Attachment]:
    """Return every attachment inside `root`, a container or a struct. Bare references in it become attachments.

    Those with no content yet get theirs from `content_of`, by digest.
    """
    found: list[Attachment] = []

    def visit(value: Any) -> Any:
        kind = type(value)
        if kind is dict and KEY in value and is_reference(value):
            value, kind = from_reference(value, None), Attachment
        if kind is Attachment:
            if value.content is None:
                value.content = content_of(value.digest)
            found.append(value)
        elif kind is dict or kind is list:
            for key, member in value.items() if kind is dict else enumerate(value):
                if type(member) is not str and (revived := visit(member)) is not member:
                    value[key] = revived
        elif kind is tuple:
            for member in value:
                visit(member)
        elif isinstance(value, msgspec.Struct):
            visit_fields(value, value.__struct_fields__, msgspec.structs.force_setattr)
        elif dataclasses.is_dataclass(value):
            visit_fields(value, kind.__dataclass_fields__, object.__setattr__)
        return value

    def visit_fields(value: Any, names: Any, assign: Callable[[Any, str, Any], None]) -> None:
        for name in names:
            if (member := getattr(value, name)) and (revived := visit(member)) is not member:
                assign(value, name, revived)

    visit(root)
    return found


def in_hand(attachments: Iterable[Attachment]) -> dict[str, bytes]:
    """By digest, the bytes that are in memory."""
    return {each.digest: each.content for each in attachments if isinstance(each.content, bytes)}


def to_builtins(struct: object) -> Any:
    """A struct or a dataclass as JSON values. Its attachments still know where their bytes are."""
    text = msgspec.json.encode(struct)
    plain = msgspec.json.decode(text)
    if MARK in text:
        revive(plain, {each.digest: each.content for each in revive(struct) if each.content is not None}.get)
    return plain
