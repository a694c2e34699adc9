"""`ctx.timeout`, the durable `asyncio.timeout`."""

import asyncio
from typing import Self

from waypost.calls.dead_ends import trace_to
from waypost.calls.frame import DeadlineMessage, Frame
from waypost.calls.waits import Timer
from waypost.errors import ValidationError, WorkflowTimeoutError


class DeadlinePassed(WorkflowTimeoutError, TimeoutError):
    """Both `except WorkflowTimeoutError` and `except TimeoutError` catch it."""


DeadlinePassed.__name__ = WorkflowTimeoutError.__name__  # A stored failure's `type`, which handlers branch on.


class Deadline:
    def __init__(self, frame: Frame, name: str, duration_ms: int) -> None:
        self._frame, self._duration_ms = frame, duration_ms
        self._timer = Timer(name, duration_ms, self._expire)
        self._message = DeadlineMessage(f"Timeout {name!r} has passed.")
        self._withdrawn_before: int | None = None  # The step's count of withdrawn questions, when the time ran out.

    def __enter__(self) -> Self:
        raise ValidationError("ctx.timeout needs `async with`. In a plain function, give each wait a timeout_ms.")

    def __exit__(self, *_: object) -> None:
        """Python looks for it before it calls `__enter__`."""

    async def __aenter__(self) -> None:
        task = asyncio.current_task()
        if task is None or task.get_loop() is not self._frame.loop:
            raise ValidationError("ctx.timeout works only on the step's own event loop. Make the step async.")
        self._task, self._cancelling = task, task.cancelling()
        self._timer.aside = self._frame.strand.current() is not self._frame.strand
        self._frame.begin(self._timer)

    def _expire(self) -> None:
        self._withdrawn_before = self._frame.journal.withdrawn_questions
        self._task.cancel(self._message)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        journal, timer = self._frame.journal, self._timer
        if self._withdrawn_before is None:
            self._frame.abandon(timer)
            return
        # The count alone will not do: before Python 3.13, a task group that fails can leave it too high.
        is_last = self._task.uncancel() <= self._cancelling
        if isinstance(error, asyncio.CancelledError) and (is_last or any(each is self._message for each in error.args)):
            passed = DeadlinePassed(f"Timeout {timer.label!r} of step {journal.path!r} passed its deadline.")
            trace_to(passed, journal, timer.name)
            raise journal.as_refusal(passed) if journal.withdrawn_questions > self._withdrawn_before else passed
