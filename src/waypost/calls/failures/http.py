"""What Waypost reads of an HTTP client's error, whichever client raised it: the status, and when to try again."""

import contextlib
import datetime
import email.utils
import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from waypost import clock
from waypost.history.failure import WorkflowFailure, cause_of

RETRY_HEADERS = ("retry-after-ms", "retry-after", "x-should-retry")

_MAX_HEADER_CHARS = 100
_LONGEST_WAIT_MS = 2**40  # Decades. A time must still fit its column.


def peek(thing: object, name: str) -> Any:
    """An attribute, or None. A library's error may raise anything when asked for one that it lacks."""
    try:
        return getattr(thing, name)
    except Exception:
        return None


def retry_headers(headers: Any) -> dict[str, str] | None:
    """Those of the headers that say whether and when to try again. None if these are no headers."""
    try:
        found = {name: headers.get(name) or headers.get(name.title()) for name in RETRY_HEADERS}
    except Exception:
        return None
    texts = {name: str(value) for name, value in found.items() if value is not None}
    return {name: text for name, text in texts.items() if len(text) <= _MAX_HEADER_CHARS and text.isprintable()}


def _wait_ms(headers: dict[str, str]) -> int | None:
    """`Retry-After` holds seconds or a date (RFC 9110). OpenAI and Anthropic may send milliseconds beside it."""
    for name, unit_ms in zip(RETRY_HEADERS, (1, 1000), strict=False):
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            return max(0, math.ceil(float(headers[name]) * unit_ms))
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(headers["retry-after"])
        return max(0, round(date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp() * 1000) - clock.now_ms())
    return None


def _replies(error: BaseException) -> Iterator[object]:
    """Whatever may hold a status or headers, in the error, its causes and its members."""
    seen, unread = set(), [error]
    while unread:
        if id(each := unread.pop()) in seen:
            continue
        seen.add(id(each))
        yield from (peek(each, "response"), each)
        if (cause := cause_of(each)) is not None:
            unread.append(cause)
        if isinstance(each, BaseExceptionGroup):
            unread += each.exceptions


def retry_after_ms(error: BaseException) -> int | None:
    """The longest wait that the error, its causes or its members ask for. A replayed error does as its original."""
    waits = (_wait_ms(retry_headers(peek(reply, "headers")) or {}) for reply in _replies(error))
    return max((min(wait, _LONGEST_WAIT_MS) for wait in waits if wait is not None), default=None)


def with_pushback(failure: WorkflowFailure, error: BaseException) -> WorkflowFailure:
    """The error's failure, with what a server has said about trying again."""
    statuses = (peek(reply, name) for reply in _replies(error) for name in ("status_code", "status"))
    rate_limited = any(isinstance(status, int) and status == 429 for status in statuses)
    return replace(failure, retry_after_ms=retry_after_ms(error), rate_limited=rate_limited)
