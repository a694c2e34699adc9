"""What a record keeps of an error, beyond its `WorkflowFailure`. The fields are part of the stored format."""

import sys
from typing import ClassVar

import msgspec
from msgspec import Struct

from waypost.history.failure import ReplayedError
from waypost.history.records import Record
from waypost.history.values import JsonObject, JsonValue

# The one key of such a record's value. In format 1 the value is the attributes, whose names are all identifiers.
KEY = "$error"


class StoredResponse(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    status_code: int
    headers: dict[str, str] = {}
    truthy: bool = True  # A response of `requests` is false if its status is an error.


class StoredError(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    # For the error that the call raised, these three are left out where the record says the same.
    type: str = ""
    classes: str = ""  # As `module:name`, separated by spaces, most specific first.
    message: str | None = None

    args: list[JsonValue] | None = None  # None where the message is the only one.
    attributes: JsonObject = {}
    withheld: list[str] = []  # The attributes that it had, and that are not kept.
    headers: dict[str, dict[str, str]] = {}  # By attribute, for an error that holds a response's headers itself.
    response: StoredResponse | None = None
    cause: "StoredError | None" = None
    implicit: bool = False  # The cause was its `__context__`.
    members: "list[StoredError]" = []


class Replayed(ReplayedError):
    """Remembers its record, since a call that lets it through is recorded as failing with it in turn."""

    __stored__: ClassVar[StoredError]


def stored_in(record: Record) -> StoredError:
    assert record.failure is not None
    value = record.value or {}
    stored = msgspec.convert(value[KEY], StoredError) if KEY in value else StoredError(attributes=value)
    message = record.failure.message if stored.message is None else stored.message
    return msgspec.structs.replace(stored, type=record.failure.type, classes=record.raised or "", message=message)


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def class_named(name: str) -> type[BaseException] | None:
    """It imports nothing."""
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, BaseException) else None
