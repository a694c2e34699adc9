"""Choosing what to keep of an error: what an `except` clause may branch on, and nothing that could be a secret.

Numbers are kept. Text is kept only if the message, which is stored anyway, has it too, or if its name says that it is
a code. Anything richer, such as a request with its `Authorization` header, is withheld.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from waypost.calls.failures.http import peek, retry_headers
from waypost.calls.failures.stored import KEY, Replayed, StoredError, StoredResponse, class_named, name_of
from waypost.errors import ValidationError
from waypost.history.failure import WorkflowFailure, cause_of, message_of
from waypost.history.records import Record
from waypost.history.values import JsonObject, JsonValue, to_json

_CODE_NAMES = frozenset({"code", "type", "status", "sqlstate"})
_HEADER_NAMES = frozenset({"headers", "hdrs"})
_MAX_ATTRIBUTE_BYTES = 4096
_MAX_DEPTH = 30
_MAX_CAUSES = 1000


def record_of(error: Exception, digest: str) -> Record:
    failure = WorkflowFailure.of(error)
    stored = _stored(error, (), itertools.count())
    rest = replace(stored, type="", classes="", message=None if stored.message == failure.message else stored.message)
    return Record(digest, to_json({KEY: msgspec.to_builtins(rest)}), failure, stored.classes, per_attempt=True)


def _stored(error: BaseException, above: tuple[int, ...], causes: Iterator[int]) -> StoredError:
    if isinstance(error, Replayed):
        return error.__stored__
    stored = _alone(error)
    if len(above := (*above, id(error))) > _MAX_DEPTH:
        return stored
    cause = cause_of(error)
    if cause is not None and id(cause) not in above and next(causes) < _MAX_CAUSES:
        stored = replace(stored, cause=_stored(cause, above, causes), implicit=error.__cause__ is None)
    if isinstance(error, BaseExceptionGroup):
        stored = replace(stored, members=[_stored(member, above, causes) for member in error.exceptions])
    return stored


def _alone(error: BaseException) -> StoredError:
    """Without its cause and members."""
    message = message_of(error)
    attributes: JsonObject = {}
    withheld: list[str] = []
    headers: dict[str, dict[str, str]] = {}
    response = None
    for name, value in _attributes(error).items():
        try:
            attributes[name] = _harmless(value, message, name)
        except ValidationError:
            if name == "response" and isinstance(status := peek(value, "status_code"), int):
                response = StoredResponse(int(status), retry_headers(peek(value, "headers")) or {}, bool(value))
            elif name in _HEADER_NAMES and (found := retry_headers(value)) is not None:
                headers[name] = found
            else:
                withheld.append(name)
    args: list[JsonValue] = [message] * len(error.args)
    for index, value in enumerate(error.args):
        with contextlib.suppress(ValidationError):
            args[index] = _harmless(value, message)
    # All of them, since a replay may not have imported the module of the most specific.
    classes = [name_of(kind) for kind in type(error).__mro__ if class_named(name_of(kind)) is kind]
    return StoredError(
        type(error).__name__,
        " ".join(classes),
        message,
        None if args == [message] else args,
        attributes,
        withheld,
        headers,
        response,
    )


def _attributes(error: BaseException) -> dict[str, object]:
    """Private ones too, which public properties read, and those in slots, such as an OSError's `errno`."""
    found: dict[str, object] = {}
    for kind in type(error).__mro__:
        for name, member in vars(kind).items():
            if inspect.ismemberdescriptor(member) and kind is not BaseExceptionGroup:
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(error)
    found |= vars(error)
    return {name: value for name, value in found.items() if name.isidentifier() and not name.startswith("__")}


def _harmless(value: object, message: str, name: str = "") -> JsonValue:
    if isinstance(value, str | int | float | None):
        plain = to_json(value, max_bytes=_MAX_ATTRIBUTE_BYTES)
        if not isinstance(plain, str) or plain in message or name.lstrip("_") in _CODE_NAMES:
            return plain
    raise ValidationError("It may hold a secret.")
