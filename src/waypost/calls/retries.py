"""When a failed step or task is tried again."""

import logging
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias

from waypost.calls.user_code import call, check_callable
from waypost.errors import ValidationError
from waypost.history.failure import WorkflowFailure
from waypost.history.values import check_count

logger = logging.getLogger("waypost")

WorkflowRetryPredicate: TypeAlias = Callable[[Exception], bool | Awaitable[bool]]


@dataclass(frozen=True, slots=True)
class WorkflowRetryPolicy:
    max_attempts: int = 1
    backoff_ms: int = 250
    max_backoff_ms: int = 5000
    retry_if: WorkflowRetryPredicate | None = None

    def __post_init__(self) -> None:
        check_count(self.max_attempts, "max_attempts")
        check_count(self.backoff_ms, "backoff_ms", least=0)
        check_count(self.max_backoff_ms, "max_backoff_ms", least=0)
        check_callable(self.retry_if, "retry_if")
        if isinstance(self.retry_if, type) and issubclass(self.retry_if, BaseException):
            name = self.retry_if.__name__
            raise ValidationError(f"retry_if must be a function. Use: lambda error: isinstance(error, {name}).")


def backoff_ms(policy: WorkflowRetryPolicy, key: str | None, attempt: int, failure: WorkflowFailure | None) -> int:
    """It doubles, with up to a quarter on top. That comes of the key, so that it needs no source of chance."""
    jitter = 1 + zlib.crc32(f"{key}{attempt}".encode()) / 2**34
    own_ms = min(int(policy.backoff_ms * 2 ** min(attempt - 1, 40) * jitter), policy.max_backoff_ms)
    return max(own_ms, (failure and failure.retry_after_ms) or 0)


def has_attempts_left(policy: WorkflowRetryPolicy | None, attempt: int, failure: WorkflowFailure) -> bool:
    return policy is not None and attempt < policy.max_attempts and not (failure.permanent or failure.dead_end)


async def should_retry(
    policy: WorkflowRetryPolicy | None, attempt: int, error: Exception, failure: WorkflowFailure, what: str
) -> bool:
    if policy is None or not has_attempts_left(policy, attempt, failure):
        return False
    if isinstance(error, ExceptionGroup) and error.subgroup(ValidationError):
        return False
    try:
        return policy.retry_if is None or bool(await call(policy.retry_if, error))
    except Exception:
        logger.exception("The retry_if of %s raised, so it is not retried.", what)
        return False
