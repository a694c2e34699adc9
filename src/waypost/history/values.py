"""JSON values. Once a value has passed `to_json` Waypost never changes it, so it can be shared freely."""

import dataclasses
import datetime
import decimal
import enum
import hashlib
import math
import uuid
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import msgspec

from waypost.errors import ValidationError
from waypost.history.attachments import KEY, Attachment, as_attachment
from waypost.history.libraries import SECRET, is_secret, model_as_json, standard_scalar, with_input_keys
from waypost.history.unfit import Unfit

# Not a recursive union, which would make users narrow every `ctx.state["key"]` before use.
JsonValue: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Any]

MAX_BYTES = 64 * 1024 * 1024
MAX_DEPTH = 200
MAX_NAME_BYTES = 512
_MAX_INT_BITS = 14_000  # Python refuses to print an integer of over 4,300 digits.
_SPELLED_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, uuid.UUID, decimal.Decimal)
_ADVICE = {
    "set": "Use a sorted list.",
    "frozenset": "Use a sorted list.",
    "bytes": "Decode it, or make it an Attachment.",
    "ndarray": "Use its tolist().",
    "Series": "Use its tolist().",
    "DataFrame": "Use its to_dict('records').",
}

T = TypeVar("T")


def to_json(value: object, what: str = "value", *, max_bytes: float = MAX_BYTES, depth: int = 0) -> JsonValue:
    """Return a copy of `value` as a reload would give it, or raise with the path to what is not JSON."""
    try:
        return as_json(value, max_bytes, depth)
    except Unfit as unfit:
        raise unfit.error(what, "cannot be stored") from None


def as_json(value: object, max_bytes: float = MAX_BYTES, depth: int = 0) -> JsonValue:
    """`to_json` for a part of a larger value. It raises `Unfit`, so that the caller can add to the path."""
    converter = _Converter(max_bytes)
    converted = converter.convert(value, depth)
    # The converter counts one byte for each character, and an escaped character takes up to six.
    if converter.size * 6 > max_bytes and len(msgspec.json.encode(converted)) > max_bytes:
        raise converter.too_large()
    return converted


def is_json(value: object) -> bool:
    """Whether it is made of JSON's own types, so that storing it changes nothing."""
    try:
        return same(as_json(value), value)
    except Unfit:
        return False


def to_json_object(value: object, what: str) -> JsonObject:
    converted = to_json(value, what)
    if type(converted) is not dict:
        raise ValidationError(f"{what} must be a mapping with string keys, not {type(value).__name__}.")
    return converted


class _Converter:
    def __init__(self, max_bytes: float) -> None:
        self.max_bytes = max_bytes
        self.size = 0

    def too_large(self) -> Unfit:
        return Unfit(
            f"it is over the limit of {self.max_bytes / 2**20:g} MiB. "
            "Make large data an Attachment, or keep it in a bucket and store where it is."
        )

    def convert(self, value: Any, depth: int) -> JsonValue:
        kind = type(value)
        if kind is str:
            self.size += len(value) + 3
            if not value.isascii():
                _check_unicode(value)
        elif kind is dict:
            value = self._object(value, depth + 1)
            if KEY in value:
                value = as_attachment(value) or value
        elif kind is Attachment:
            self._object(value, depth + 1)  # For its size.
            value = as_attachment(value)
        elif kind is list or kind is tuple:
            value = self._array(value, depth + 1)
        elif kind is int:
            self.size += value.bit_length() // 4 + 2
            if value.bit_length() > _MAX_INT_BITS:
                raise Unfit("the integer has over 4,200 digits. Store it as a string.")
        elif kind is float:
            self.size += 5
            if not math.isfinite(value):
                raise Unfit(f"JSON has no {value}. Use None or a string.")
        elif value is None or kind is bool:
            self.size += 5
        else:
            return self.convert(_plain(value), depth)
        if self.size > self.max_bytes:
            raise self.too_large()
        return value

    def _array(self, items: Any, depth: int) -> list[JsonValue]:
        self._enter(depth)
        converted: list[JsonValue] = []
        try:
            for item in items:
                converted.append(self.convert(item, depth))
        except Unfit as unfit:
            unfit.at(len(converted))
            raise
        return converted

    def _object(self, members: dict[Any, Any], depth: int) -> JsonObject:
        self._enter(depth)
        converted = {}
        for key, member in members.items():
            if type(key) is not str:
                if not isinstance(key, str):
                    raise Unfit(f"its key {key!r} is not a string. Use str(key).")
                key = str.__str__(key)
            if not key.isascii():
                _check_unicode(key)
            self.size += len(key) + 3
            try:
                converted[key] = self.convert(member, depth)
            except Unfit as unfit:
                unfit.at(key)
                raise
        return converted

    def _enter(self, depth: int) -> None:
        self.size += 2
        if depth > MAX_DEPTH:
            raise Unfit(f"it is nested over {MAX_DEPTH} deep, or contains itself.")


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Unfit(f"the text has broken Unicode at position {error.start}.") from None


def _plain(value: Any) -> object:
    """One level of a richer type, in its usual JSON form."""
    if isinstance(value, enum.Enum):
        return value.value
    if (standard := standard_scalar(value)) is not value:
        return standard
    if isinstance(value, _SPELLED_AS_TEXT):
        return _spelled(value)
    if attachment := as_attachment(value):
        return attachment
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, msgspec.Struct):
        return {field.encode_name: getattr(value, field.name) for field in msgspec.structs.fields(value)}
    if is_secret(value):
        raise Unfit(SECRET)
    if not isinstance(value, type):
        if dataclasses.is_dataclass(value):
            members = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return with_input_keys(type(value), members)
        if hasattr(value, "__pydantic_serializer__"):
            return model_as_json(value)
    kind = type(value).__name__
    raise Unfit(f"{kind} is not JSON. {_ADVICE.get(kind, 'Use a dict or a dataclass.')}")


def _spelled(value: object) -> object:
    try:
        return msgspec.to_builtins(value)
    except TypeError:
        raise Unfit(f"{type(value).__name__} is not JSON. Use the standard type that it extends.") from None


def copy(value: T) -> T:
    """A deep copy of a JSON value, for code that may change it."""
    kind = type(value)
    if kind is not dict and kind is not list:
        return value
    copied: Any = value.copy()  # type: ignore[attr-defined]
    for key, member in copied.items() if kind is dict else enumerate(copied):
        if type(member) is dict or type(member) is list:
            copied[key] = copy(member)
    return copied  # type: ignore[no-any-return]


def same(a: JsonValue, b: JsonValue) -> bool:
    """Whether two values have the same JSON text. `==` would equate 1, 1.0 and True, and ignore key order."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is dict:
        return list(a) == list(b) and all(map(same, a.values(), b.values()))
    if kind is list:
        return len(a) == len(b) and all(map(same, a, b))
    return repr(a) == repr(b) if kind is float else bool(a == b)


def as_text(value: JsonValue) -> str:
    """A string as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def fingerprint(value: JsonValue) -> str:
    """A short hash of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


def printable(text: str) -> str:
    """`text` with broken Unicode spelled out, so that any error message can be stored."""
    return text.encode(errors="backslashreplace").decode()


def check_name(name: object, what: str) -> str:
    """Names and keys go into indexed text columns, which hold neither NUL nor long values on Postgres."""
    if not isinstance(name, str) or not name.strip():
        raise ValidationError(f"{what} must be a string that is not empty; got {name!r}.")
    if "\0" in name or (not name.isascii() and printable(name) != name):
        raise ValidationError(f"{what} {name!r} contains NUL or broken Unicode. Choose another.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ValidationError(f"{what} {name[:40]!r}... is over {MAX_NAME_BYTES} bytes. Use a hash of it.")
    return str.__str__(name)


def check_count(number: object, what: str, *, least: int = 1) -> None:
    """Counts and durations are whole numbers that fit a database column with room to add them."""
    if not isinstance(number, int) or isinstance(number, bool) or number < least:
        raise ValidationError(f"{what} must be a whole number of at least {least}; got {number!r}.")
    if number >= 2**53:
        raise ValidationError(f"{what} is too large: it must be under 2**53.")
