"""The calls that do something: `ctx.once`, tasks, called workflows and agents' calls.

Such a call's start is saved, then its function runs in a task and a frame of its own, and then its outcome is saved.
"""

import asyncio
import contextlib
import contextvars
import hashlib
import logging
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from waypost.calls import failures, retries
from waypost.calls.call import Call, Progress
from waypost.calls.dead_ends import dead_end
from waypost.calls.frame import Frame, Origin, Timeout
from waypost.calls.journal import Journal
from waypost.calls.retries import WorkflowRetryPolicy
from waypost.calls.step_frame import StepFrame
from waypost.calls.undos import has_lost_result
from waypost.calls.unmet_questions import passed_over_questions, raise_unmet_refusal
from waypost.calls.user_code import PassThrough
from waypost.errors import WorkflowRejectedError
from waypost.history.calls import Ask
from waypost.history.paths import made_within, numbered, record_base
from waypost.history.records import Effect, Mark, Record, Wait
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonValue, copy
from waypost.threads import settle

logger = logging.getLogger("waypost")

MAX_DEPTH = 50
_NO_SPAN = contextlib.nullcontext()  # An agent library has spans of its own.
_PREVIEW_CHARS = 160
_LAST_STRETCH_SECONDS = 1  # For a late call to get from its thread's end to its record.


class Work(Call):
    frame_type: ClassVar[type[Frame]] = StepFrame
    retry_policy: WorkflowRetryPolicy | None = None
    timeout_ms: int | None = None

    def __init__(self, kind: str, label: str, digest: str, *, per_attempt: bool) -> None:
        super().__init__(kind, label, digest)
        self.per_attempt, self.lasting = per_attempt, not per_attempt
        self.attempt = 1
        self.usage: WorkflowUsage | None = None  # That its result reports.
        self.frame: Frame | None = None  # While an attempt runs.
        self._context = contextvars.copy_context()
        self._task: asyncio.Task[None] | None = None
        self._is_stopped = False

    @property
    def key(self) -> str:
        journal = self.journal
        identity = f"{journal.key}\0{self.name}\0{journal.attempt if self.per_attempt else ''}"
        return f"wfe_{hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()}"

    async def _perform(self, frame: Any) -> JsonValue:
        """One attempt, in a frame of `frame_type`."""
        raise NotImplementedError

    def start(self) -> None:
        if self.caller.depth >= MAX_DEPTH:
            self.journal.refuse(
                f"The call {self.label!r} is nested {MAX_DEPTH} calls deep. To repeat something, use a loop."
            )
        self.caller.move(self, Progress.RUNNING)
        before, start = self.record, self.describe_start()
        self.attempt = before.tries + 1 if before else 1
        if before and before.start == start and not before.abandoned:
            self._launch()
            return
        redone = before is not None and before.is_redo
        begun = Record(self.digest, start=start, open=True, optional=redone, tries=self.attempt - 1)
        self._save_start(Effect(self.name, begun))

    def _save_start(self, effect: Effect) -> None:
        self.journal.save(effect, self._launch)

    def _launch(self) -> None:
        if not self._is_stopped:
            self._task = self.journal.loop.create_task(self._run(), context=self._context)
            self.journal.performing.add(self._task)
            self._task.add_done_callback(self.journal.performing.discard)

    async def _run(self) -> None:
        try:
            while not await self._try():
                self.attempt += 1
        except asyncio.CancelledError:
            if not self._is_stopped:
                raise
        except KeyboardInterrupt:
            raise
        except SystemExit as error:  # A task that ends in it would stop the whole event loop.
            self.caller.abort(self, PassThrough.of(error))
        except BaseException as error:
            if not self._is_stopped:
                self.caller.abort(self, error)

    async def _try(self) -> bool:
        """Return whether that was the last attempt."""
        journal = self.journal
        if self.attempt > 1:
            await self._back_off()
        if journal.misuse:
            raise journal.misuse
        origin = Origin(self.name, self.key, self.caller.depth + 1, () if self.lasting else self.follows)
        frame = self.frame = self.frame_type(journal, self._on_blocked, origin)
        frame.on_in_line = self._on_in_line
        timeout = None
        if self.timeout_ms is not None:
            timeout = Timeout(self.timeout_ms, f"The call {self.label!r} timed out after {self.timeout_ms} ms.")
        try:
            with _NO_SPAN if self.by_library else journal.host.span(journal, self.name, self.attempt):
                value = await frame.run(self._perform, timeout)
        except Exception as error:
            if error is journal.misuse:
                raise
            return await self._failed(error, frame)
        finally:
            self.frame = None
        await self._await_passed_questions(frame)
        self._succeeded(value)
        return True

    async def _await_passed_questions(self, frame: Frame) -> None:
        for ask in passed_over_questions(frame):
            if not (self._is_stopped or self.abandoned):
                self.frame = None  # Its function has ended, so whoever stops the call must cancel this wait.
                await self._pause(ask)

    def _on_blocked(self, blocked: bool) -> None:
        if self.progress is Progress.OVER:
            return
        self.caller.move(self, Progress.WAITING if blocked else Progress.RUNNING)
        if blocked and self.abandoned:
            self.caller.leave(self, questions=True)

    def _on_in_line(self, in_line: bool) -> None:
        if self.progress is not Progress.OVER:
            self.caller.line_up(self, in_line)

    def _succeeded(self, value: JsonValue) -> None:
        self._finish(Effect(self.name, Record(self.digest, value, per_attempt=self.per_attempt), self.usage))

    def _finish(self, effect: Effect, *, defer: bool = False) -> None:
        journal = self.journal
        if journal.provisional and not effect.record.per_attempt:
            for inner in [name for name in journal.provisional if made_within(name, self.name)]:
                del journal.provisional[inner]  # Nothing inside it runs again.
            journal.keep_provisional()
        self.caller.finish(self, effect, defer=defer)

    async def _failed(self, error: Exception, frame: Frame) -> bool:
        journal, record = self.journal, record_of_error(self.journal, error, self.name, self.digest)
        failure = record.failure
        assert failure is not None
        if not record.refusal:
            what = f"the call {self.label!r}"
            if not self.abandoned and await retries.should_retry(self.retry_policy, self.attempt, error, failure, what):
                logger.warning("The call %r failed on attempt %d.", self.label, self.attempt, exc_info=error)
                if threads := _threads(frame):  # It has timed out, and must not run twice at once.
                    await asyncio.wait(threads)
                await journal.shield.outlast(self.name)
                again = Record(self.digest, failure=record.failure, open=True, tries=self.attempt)
                await journal.saved(Effect(self.name, again, tries_again=True))
                return False
        await self._clear_up(frame, record)
        self.error = error
        self._finish(Effect(self.name, record))
        return True

    async def _clear_up(self, frame: Frame, record: Record) -> None:
        """Its last attempt has failed, and its caller has yet to learn of that."""
        if not record.refusal:
            await self._await_passed_questions(frame)

    async def _back_off(self) -> None:
        name = numbered(record_base("pause", "backoff", self.name), self.attempt - 1)
        if delay_ms := self._backoff_ms():
            await self._pause(Ask(Wait("sleep", name), delay_ms))

    async def _pause(self, ask: Ask) -> None:
        """Wait outside the call's function."""
        journal, name = self.journal, ask.wait.name
        if (record := journal.records.get(name)) and not record.open:
            return
        over = journal.loop.create_future()

        def go_on(_: Record) -> None:
            self._on_blocked(False)
            settle(over, None, None)

        journal.open_wait(ask, go_on)
        self._on_blocked(True)
        try:
            await over
        finally:
            if over.cancelled() and self.abandoned:
                journal.close_wait(name)
                journal.save(Mark(name, abandoned=True))

    def _backoff_ms(self) -> int:
        failure = self.journal.records[self.name].failure
        return retries.backoff_ms(self.retry_policy, self.key, self.attempt - 1, failure) if self.retry_policy else 0

    def result(self, record: Record) -> Any:
        if not record.refusal:
            raise_unmet_refusal(self.journal, self.name)
        if record.failure is None:
            return self.load(record.value)
        raise self.error or error_from(self.journal, record)

    def load(self, value: JsonValue) -> Any:
        return copy(value)

    # Being stopped

    @property
    def is_on_thread(self) -> bool:
        frame = self.frame
        return frame is not None and (bool(_threads(frame)) or any(call.is_on_thread for call in frame.calls))

    def give_up(self, *, questions: bool) -> bool:
        at_work = self.progress is Progress.RUNNING
        if at_work and self.abandoned and self.caller.is_heard and (self.outlives_interest or _threads(self.frame)):
            return False
        if self.frame:
            self.frame.give_up(questions=questions)
        self.close()
        return True

    def must_finish(self, *, failing: bool) -> bool:
        return failing and self.progress is Progress.RUNNING and (self.outlives_interest or not self.abandoned)

    @property
    def can_park(self) -> bool:
        return self.frame is None or self.frame.can_park

    def deny(self) -> None:
        if self.frame:
            self.frame.deny()

    def unwind(self) -> None:
        self._is_stopped = True
        if self.frame:
            self.frame.unwind()
        elif self._task:
            self._task.cancel()

    def close(self) -> None:
        """A thread cannot be stopped, so a call that is on one is left to finish, and is still recorded."""
        if self._is_stopped:
            return
        self._is_stopped, frame, task = True, self.frame, self._task
        if frame:
            frame.close()
        if task and (threads := _threads(frame)):
            self.journal.late.add(task)
            ended = asyncio.gather(*threads, return_exceptions=True)
            ended.add_done_callback(lambda _: self.journal.loop.call_later(_LAST_STRETCH_SECONDS, task.cancel))
        elif task:
            task.cancel()


def record_of_error(journal: Journal, error: Exception, call: str, digest: str) -> Record:
    record = failures.record_of(error, digest)
    assert record.failure is not None
    if journal.is_refusal(error):
        return _as_refusal(record, error)
    failure = failures.with_pushback(record.failure, error)
    failure = replace(failure, dead_end=dead_end(error, journal, call), in_doubt=has_lost_result(error))
    return replace(record, failure=failure)


def error_from(journal: Journal, record: Record) -> BaseException:
    error = failures.error_of(record)
    if record.refusal:
        vars(error).update(reason=record.reason, by=record.by)
        journal.as_refusal(error)
    return error


def _as_refusal(record: Record, error: BaseException) -> Record:
    """A refusal is no failure of the call's, and no retry tries it again."""
    while isinstance(error, BaseExceptionGroup):
        error = (error.subgroup(WorkflowRejectedError) or error).exceptions[0]
    if isinstance(error, WorkflowRejectedError):
        return replace(record, per_attempt=False, refusal="rejected", reason=error.reason, by=error.by)
    return replace(record, per_attempt=False, refusal="expired")


def _threads(frame: Frame | None) -> "set[asyncio.Future[Any]]":
    return frame.threads if isinstance(frame, StepFrame) else set()


def preview(args: Iterable[JsonValue], kwargs: Mapping[str, JsonValue]) -> str:
    """Arguments as they would be written in the call, cut short. Each gets an equal share of the room."""
    parts = [("", each) for each in args] + [(f"{name}=", each) for name, each in kwargs.items()]
    room = max(20, _PREVIEW_CHARS // (len(parts) or 1))
    shown = []
    for label, value in parts[:8]:
        text = msgspec.json.encode(value)[: 4 * room + 4].decode(errors="ignore")
        shown.append(label + (text if len(text) <= room else f"{text[:room]}…"))
    return ", ".join(shown + ["…"] * (len(parts) > 8))
