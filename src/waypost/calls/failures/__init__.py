"""A call's error as a record, and back: a replay must take the same `except` branch as the first pass did."""

from waypost.calls.failures.http import retry_after_ms, with_pushback
from waypost.calls.failures.recording import record_of
from waypost.calls.failures.replaying import error_of

__all__ = ["error_of", "record_of", "retry_after_ms", "with_pushback"]
