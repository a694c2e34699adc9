"""A call of a task that has an undo. Once it has begun, only its own timeout cuts it off.

Whoever lets go of it, by a cancel, a lost race or an end of their own, leaves it to finish its attempt. It stops early
only where it can do nothing but wait.
"""

import asyncio
import itertools
from typing import Any

from msgspec.structs import replace

from waypost.calls.call import Call, Progress
from waypost.calls.frame import Frame
from waypost.calls.journal import Journal
from waypost.calls.places import Place, estimate_tokens
from waypost.calls.step_frame import StepFrame
from waypost.calls.typed_calls import TaskCall
from waypost.calls.undos import storing_result
from waypost.history.failure import WorkflowFailure
from waypost.history.paths import is_undo
from waypost.history.records import Effect, Record, Start, Undoable
from waypost.history.undos import Undo
from waypost.history.values import JsonValue

_STOPPED = WorkflowFailure("The call was cancelled before it had finished.", "Cancelled")


class UndoableCall(TaskCall):
    undoable: Undoable
    task: Any
    is_left = False
    _is_new = False  # No earlier pass may have had this attempt take effect.

    def describe_start(self) -> Start:
        """Nothing undoes an undo, nor the calls that it makes."""
        return replace(super().describe_start(), undo=None if is_undo(self.journal.path) else self.undoable)

    def start(self) -> None:
        """Each pass saves that the call is at work again, since one that waits is not."""
        shield = self.journal.shield
        if shield.objection:
            raise self.journal.refuse(shield.objection.format(task=repr(self.label)))
        self._is_new = shield.orphans.pop(self.name, None) is None
        self.over: asyncio.Future[None] = self.journal.loop.create_future()
        shield.calls[self.name], shield.tasks[self.label] = self, self.task
        if self.record and not (self.record.tries or self.limits):  # With limits, once it has its place.
            self.record = replace(self.record, start=None)
        super().start()

    def _save_start(self, effect: Effect) -> None:
        if self.is_left:  # It is an orphan, whose record says all that there is to say.
            self._launch()
        else:
            super()._save_start(effect)

    def _launch(self) -> None:
        super()._launch()
        if self._task:
            self._task.add_done_callback(lambda _: self.journal.shield.release(self.name, self))

    async def _back_off(self) -> None:
        if self.is_left and self.journal.records[self.name].failure:
            self._on_blocked(True)
            raise asyncio.CancelledError
        if self.journal.records[self.name].failure:
            self._is_new = True
        await super()._back_off()
        await self._save_at_work()

    async def _run_in_place(self, frame: StepFrame) -> JsonValue:
        tokens = estimate_tokens(self.arguments)
        async with Place(frame, self.limits).held(tokens, must_finish=not self._is_new) as place:
            if place.has_waited or self.record:  # It was at rest while it stood in line.
                await self._save_at_work()
            return await self._run_or_send(frame)

    async def _save_at_work(self) -> None:
        await self.journal.saved(Effect(self.name, replace(self.journal.records[self.name], failure=None)))

    def dump(self, result: object) -> JsonValue:
        with storing_result():
            return super().dump(result)

    def _finish(self, effect: Effect, *, defer: bool = False) -> None:
        has_calls = bool(self.journal.made_in(self.name))
        super()._finish(replace(effect, record=replace(effect.record, has_calls=has_calls)), defer=defer)
        self._disown_if_unwanted()

    def _disown_if_unwanted(self) -> None:
        """Now it is known whether its own undo stands for those of the calls inside it."""
        if self.journal.records[self.name].undone:
            self.journal.disown(self.name)

    async def _failed(self, error: Exception, frame: Frame) -> bool:
        if self.is_left:
            self.retry_policy = None
        return await super()._failed(error, frame)

    # Being let go of

    @property
    def _only_waits(self) -> bool:
        return self._task is not None and (self.frame.is_blocked if self.frame else self.progress is Progress.WAITING)

    def _leave(self) -> bool:
        """Return whether it goes on."""
        shield = self.journal.shield
        if shield.calls.get(self.name) is not self or self._is_stopped:
            return False
        self.is_left = True
        return not (self._only_waits or (self._task is None and self._is_new and shield.is_halted))

    def _stop(self, *, questions: bool) -> None:
        if self.frame:
            self.frame.give_up(questions=questions)
        record = self.journal.records.get(self.name)
        if self.name in self.journal.shield.calls and record and record.open:
            stopped = Record(
                self.digest, failure=_STOPPED, per_attempt=True, abandoned=self.abandoned or record.abandoned
            )
            self.journal.save(Effect(self.name, stopped))
            self._disown_if_unwanted()
        self.cut_off()

    def _on_blocked(self, blocked: bool) -> None:
        if blocked and self.is_left:
            self._stop(questions=True)
            self.caller.leave(self, questions=True)
        else:
            super()._on_blocked(blocked)

    def give_up(self, *, questions: bool) -> bool:
        if self._leave():
            return False
        if not self._is_stopped:
            self._stop(questions=questions)
        return True

    def deny(self) -> None:
        pass

    def unwind(self) -> None:
        if not self.journal.shield.is_halted and self._only_waits:  # The step suspends, and will come back to it.
            super().unwind()
        else:
            self.give_up(questions=False)

    def close(self) -> None:
        if not self._leave():
            self.cut_off()

    def cut_off(self) -> None:
        super().close()
        self.journal.shield.release(self.name, self)


class _Guardian:
    """Stands in for the function that had made the calls."""

    depth = 0
    is_heard = False

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.error: BaseException | None = None

    def move(self, call: Call, progress: Progress) -> None:
        call.progress = progress

    def line_up(self, call: Call, in_line: bool) -> None:
        pass

    def arrive(self, call: Call, record: Record) -> None:
        raise AssertionError("Only a wait arrives.")

    def finish(self, call: Call, effect: Effect, *, defer: bool = False) -> None:
        abandoned = self.journal.records[call.name].abandoned
        self.journal.save(replace(effect, record=replace(effect.record, abandoned=abandoned)))

    def abort(self, call: Call, error: BaseException) -> None:
        self.error = error

    def leave(self, call: Call, *, questions: bool) -> None:
        pass


async def finish_calls(journal: Journal, calls: list[tuple[Undo, UndoableCall]]) -> None:
    """Make calls again that a dead owner had begun, under the same keys, without the code around them.

    The innermost go first, so that a call around them replays their results.
    """
    guardian = _Guardian(journal)

    def depth(each: tuple[Undo, UndoableCall]) -> int:
        return each[0].call.count("/")

    for _, group in itertools.groupby(sorted(calls, key=depth, reverse=True), depth):
        begun = []
        for undo, call in group:
            record = journal.records[undo.call]
            assert record.start is not None
            call.caller, call.name, call.record, call.digest = guardian, undo.call, record, record.hash
            call.follows, call.aside = record.start.follows, record.start.aside
            call.abandoned, call.is_left = record.abandoned, True
            call.start()
            begun.append(call.over)
        await asyncio.wait(begun)
        if guardian.error:
            raise guardian.error
