"""An error as it is stored, for a step, a call or a run."""

import os
import traceback
from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct

from waypost.errors import RecordedValidationError, ValidationError, WorkflowStepError
from waypost.history.values import printable

_MAX_ERROR_CHARS = 20_000
_MAX_NAMED_MEMBERS = 5
_OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class WorkflowFailure(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An error as it is stored."""

    message: str
    type: str = "Exception"
    traceback: str | None = None
    permanent: bool = False  # Another attempt would fail in the same way.
    dead_end: str | None = None  # Why a retry could only replay it, and what to do instead.
    reason: str | None = None  # If it is a refusal: why, and who refused.
    by: str | None = None
    in_doubt: bool = False  # Work with an undo had finished, and its result could not be stored.
    retry_after_ms: int | None = None  # As a server asked.
    rate_limited: bool = False  # It answered 429.

    def __str__(self) -> str:
        return self.message

    @classmethod
    def of(cls, error: BaseException) -> "WorkflowFailure":
        if isinstance(error, ReplayedError):
            return error.__failure__
        if isinstance(error, WorkflowStepError):
            given = None if error.traceback is None else _storable(str(error.traceback))
            return cls(message_of(error), _storable(str(error.type)), given, bool(error.permanent))
        name = type(error).__name__
        message = _summary(error) if isinstance(error, BaseExceptionGroup) else message_of(error)
        return cls(message or name, name, _traceback(error), isinstance(error, ValidationError))

    def to_exception(self) -> WorkflowStepError:
        kind = RecordedValidationError if self.type == "ValidationError" and self.permanent else WorkflowStepError
        return kind(self.message, type=self.type, traceback=self.traceback, permanent=self.permanent)


class ReplayedError(BaseException):
    """A base of the errors that a replay makes. One that ends a step is stored as its original was."""

    __failure__: ClassVar[WorkflowFailure]


def message_of(error: BaseException) -> str:
    try:
        return _storable(str(error))
    except Exception:
        return "<exception str() failed>"


def cause_of(error: BaseException) -> BaseException | None:
    """The one that a traceback shows above it."""
    if error.__cause__ is not None or error.__suppress_context__:
        return error.__cause__
    return error.__context__


def _summary(group: BaseExceptionGroup[BaseException]) -> str:
    """A group's own message only counts its members, so this names them."""
    texts = (f"{type(each).__name__}: {message_of(each)}".removesuffix(": ") for each in _leaves(group))
    distinct = list(dict.fromkeys(texts))
    if (unnamed := len(distinct) - _MAX_NAMED_MEMBERS) > 0:
        distinct[_MAX_NAMED_MEMBERS:] = [f"and {unnamed} more"]
    return _storable(f"{group.message}: {'; '.join(distinct)}".removeprefix(": "))


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _leaves(member)
    else:
        yield error


def _traceback(error: BaseException) -> str | None:
    if error.__traceback__ is None:
        return None
    described = traceback.TracebackException.from_exception(error)
    # How Waypost came to call a step or a task is of no help to its author. Where Waypost itself raised may be.
    stack = described.stack
    theirs = [index for index, frame in enumerate(stack) if not frame.filename.startswith(_OWN_CODE)]
    stack[:] = [stack[index] for index in theirs] + stack[theirs[-1] + 1 :] if theirs else []
    return _storable("".join(described.format()))


def _storable(text: str) -> str:
    if len(text) > _MAX_ERROR_CHARS:
        text = f"{text[: _MAX_ERROR_CHARS // 2]} [...] {text[-_MAX_ERROR_CHARS // 2 :]}"
    return printable(text)
