"""An effect's error as a record, and back: a replay must take the same `except` branch as the first pass did."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from waypost.errors import ValidationError, WorkflowStepError
from waypost.history.records import Record, WorkflowFailure
from waypost.history.values import JsonObject, to_json

_MAX_ATTRIBUTE_BYTES = 4096


def record_of(error: Exception, digest: str) -> Record:
    classes = " ".join(dict.fromkeys(_findable(type(error))))
    return Record(digest, _attributes(error), WorkflowFailure.of(error), classes, per_attempt=True)


def error_of(record: Record) -> Exception:
    failure = record.failure
    assert failure is not None
    classes = [found for name in (record.raised or "").split() if (found := _find(name))]
    members = {"__str__": lambda _: failure.message, "__repr__": Exception.__repr__}
    try:
        replayed: Any = type(failure.type, (WorkflowStepError, *classes), members)
        error: Exception = replayed.__new__(replayed)
    except TypeError:  # A class that cannot be extended.
        return failure.to_exception()
    error.args = (failure.message,)
    vars(error).update(vars(failure.to_exception()) | (record.value or {}))
    if isinstance(error, OSError):
        error.errno = vars(error).pop("errno", None)
    return error


def _findable(kind: type) -> Iterator[str]:
    """Its name, or its bases' names if it was made in a function or cannot be reached by its own."""
    name = f"{kind.__module__}:{kind.__qualname__}"
    if _find(name) is kind:
        yield name
    else:
        for base in kind.__bases__:
            yield from _findable(base)


def _find(name: str) -> type[Exception] | None:
    """It imports nothing."""
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, Exception) else None


def _attributes(error: Exception) -> JsonObject | None:
    """What an `except` clause may branch on, such as a status code. Richer values can hold secrets, and become None."""
    found = vars(error) | ({"errno": error.errno} if isinstance(error, OSError) else {})
    kept: JsonObject = {name: None for name in found if name.isidentifier() and not name.startswith("_")}
    for name in kept:
        if isinstance(found[name], str | int | float):
            with contextlib.suppress(ValidationError):
                kept[name] = to_json(found[name], max_bytes=_MAX_ATTRIBUTE_BYTES)
    return kept or None
