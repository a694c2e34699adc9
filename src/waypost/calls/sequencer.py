"""When each of a function's calls may start, and in which order their outcomes reach its code.

Outcomes are handed over one at a time. The first pass notes their order, and a replay keeps it, so a race always has
the same winner. While the code has not reached every record of its earlier passes, a new call is held. If the replay
then runs out, the code has changed, and a person is asked before anything is called.
"""

import collections
import math
from typing import Protocol

from msgspec.structs import replace

from waypost.calls import changes
from waypost.calls.call import Call, Progress
from waypost.calls.journal import Journal
from waypost.calls.playback import Playback
from waypost.calls.waits import Pause
from waypost.history.calls import WAIT_KINDS
from waypost.history.paths import numbered, record_base, record_kind
from waypost.history.records import Effect, Mark, Record

_CATCH_UP_SECONDS = 1
# Tuples, since an enum is slow to hash.
_AT_WORK = (Progress.RUNNING, Progress.SAVING, Progress.ARRIVED)
_STALLED = (Progress.REPLAYING, Progress.HELD, Progress.WITHHELD)


class Code(Protocol):
    """What must be known of the function. A workflow function's answers are exact, and a step's are estimates."""

    name: str  # Of its call's record.
    depth: int
    has_effects: bool  # It may act on an outcome, so it gets one only once that is on disk.

    def stir(self) -> None:
        """Something has moved, and `next` is worth asking once the code is idle."""

    def check_line(self) -> None:
        """`is_in_line` may have changed."""

    def abort(self, call: Call, error: BaseException) -> None: ...

    def has_caught_up(self, stalled: list[Call], awaited: list[Record]) -> bool:
        """Whether the idle code will not reach these records by itself."""

    def has_surely_changed(self, new: list[Call], passed_over: list[Record]) -> bool: ...

    def has_outwaited(self, withheld: Call) -> bool:
        """Whether it has plainly not given up on the call this time."""


class Sequencer:
    def __init__(self, journal: Journal, code: Code) -> None:
        self.journal = journal
        self.code = code
        self.depth = code.depth
        self.playback = Playback(journal.made_in(code.name))
        self.calls: dict[str, Call] = {}  # Those that are not over, by their records' names.
        self.at_work = 0
        self.awaited = 0  # How many waits keep the code from going on.
        self.stalled: dict[str, Call] = {}
        self.is_heard = True  # The code is still there to get outcomes.
        self._in_line: set[str] = set()  # The running calls that only wait at limits.
        self._unordered: list[Call] = []  # With an outcome that has no place in the order yet.
        self._arrived: collections.deque[Call] = collections.deque()
        self._redoing: set[str] = set()  # Calls that are made again, and that later records may depend on.
        self._passed: set[str] = set()  # Records whose turn has gone by.
        self._woken: dict[str, float] = {}  # The running calls that have been begun before, and since when they run.
        self._handed_order = 0
        self._tentative: list[Effect | Mark] = []  # Saved only if the code turns out not to have changed.
        self._is_confirmed = False
        self._change_question: Pause | None = None

    @property
    def asks_about_change(self) -> bool:
        return self._change_question is not None

    @property
    def is_in_line(self) -> bool:
        return 0 < len(self._in_line) == self.at_work

    # Taking calls

    def begin(self, call: Call) -> None:
        call.caller, call.base = self, record_base(call.kind, call.label, self.code.name or None)
        if isinstance(call, Pause):
            self._begin_pause(call)
            return
        playback = self.playback
        call.name, call.record = playback.claim(call.base, call.digest)
        record = call.record
        self.calls[call.name] = call
        if record and record.abandoned:
            self.move(call, Progress.WITHHELD)
        elif record and not record.open:
            self._replay(call, record)
        else:
            self.move(call, Progress.HELD)

    def start_if_free(self, call: Call) -> None:
        """Call it after `begin`, once the call knows what it follows."""
        if call.progress is not Progress.HELD:
            return
        if call.record and call.record.is_redo:
            self._redo(call, call.record)
        elif not self.playback.unreached and (call.record or not self.playback.outdated(call.base)):
            self._start(call)

    def _begin_pause(self, pause: Pause) -> None:
        pause.name = numbered(pause.base, 1)
        self.calls[pause.name] = pause
        record = self.journal.records.get(pause.name)
        if record and not record.open and record.hash == pause.digest:
            self.arrive(pause, record)
        else:
            pause.start()

    def _replay(self, call: Call, record: Record) -> None:
        self.move(call, Progress.REPLAYING)
        if not record.order or record.abandoned or call.name in self._passed:
            self._unordered.append(call)

    def _redo(self, call: Call, earlier: Record) -> None:
        if earlier.order:
            self._redoing.add(call.name)
        call.start()

    def _start(self, call: Call) -> None:
        self.confirm()
        if call.record and call.record.abandoned and call.record.undone:  # This time the code wants it, so it is new.
            del self.calls[call.name], self.stalled[call.name]
            call.name, call.record = self.playback.new_name(call.base), None
            self.calls[call.name] = call
        if call.record and not call.record.open:  # Its result came after an earlier pass had given up on it.
            self.journal.save(Mark(call.name, abandoned=False))
            self._replay(call, call.record)
        else:
            call.start()

    def abandon(self, call: Call, waited_ms: int | None) -> None:
        if call.progress is Progress.HELD and call.record is None:  # So that later equal calls count as they did.
            record = Record(call.digest, start=call.describe_start(), open=True, abandoned=True)
            self._tentative.append(Effect(call.name, record))
        elif call.progress is not Progress.WITHHELD:
            self._tentative.append(Mark(call.name, abandoned=True, waited_ms=waited_ms))
            self._tentative += self.journal.disowning(call.name)
        if call.give_up(questions=True):
            self._withdraw_inside(call, questions=True)
            self.move(call, Progress.OVER)

    def leave(self, call: Call, *, questions: bool) -> None:
        """Its function is gone. Without `questions`, those stay open, and so guard what follows the step."""
        call.give_up(questions=questions)
        self._withdraw_inside(call, questions=questions)
        if call.kind in WAIT_KINDS and (questions or call.kind != "ask") and not call.abandoned:
            self._tentative.append(Mark(call.name, abandoned=True))
        self.move(call, Progress.OVER)

    def disown(self, call: Call) -> None:
        """Its function has returned without its result. One that is held may have begun in an earlier pass."""
        if call.progress is not Progress.WITHHELD:
            self._tentative += self.journal.disowning(call.name)

    def _withdraw_inside(self, call: Call, *, questions: bool) -> None:
        """A call may be given up before its function has got back to the waits that it opened in an earlier pass."""
        for name, record in self.journal.waits_in(call.name):
            self.journal.close_wait(name)
            is_question = record_kind(name) == "ask"
            if (record.open or record.abandoned) and (questions or not is_question):
                self.journal.withdrawn_questions += is_question
                if not record.abandoned:
                    self._tentative.append(Mark(name, abandoned=True))

    def confirm(self) -> None:
        """The code is going on from its records, so what it did during the replay counts."""
        self._is_confirmed = True
        if self._tentative:
            tentative, self._tentative = self._tentative, []
            for entry in tentative:
                self.journal.save(entry)
        if self.playback.unclaimed and self._change_question is None:
            self._withdraw(changes.question_name(self.code.name))

    def confirm_if_sure(self) -> None:
        if self._change_question is None and (self._is_confirmed or not self.playback.unreached):
            self.confirm()

    def withdraw_passed_waits(self) -> None:
        """Those that the code is allowed to pass over, and that it has not come back to."""
        for name, record in list(self.playback.unclaimed.items()):
            if record.may_be_passed and record_kind(name) in WAIT_KINDS:
                self._withdraw(name)

    def _withdraw(self, name: str) -> None:
        record = self.playback.unclaimed.get(name)
        if record and record.open and not record.abandoned:
            self.playback.unclaimed[name] = replace(record, abandoned=True)
            self.journal.save(Mark(name, abandoned=True))

    # What calls report

    def move(self, call: Call, progress: Progress) -> None:
        before, call.progress = call.progress, progress
        if progress is Progress.RUNNING and (before is Progress.WAITING or call.record):
            self._woken[call.name] = self.journal.loop.time()
        elif self._woken:
            self._woken.pop(call.name, None)
        self.at_work += (progress in _AT_WORK) - (before in _AT_WORK)
        if not call.in_background:
            self.awaited += (progress is Progress.WAITING) - (before is Progress.WAITING)
        if progress in _STALLED:
            self.stalled[call.name] = call
        else:
            self.stalled.pop(call.name, None)
        if progress is Progress.OVER:
            self.calls.pop(call.name, None)
            self._redoing.discard(call.name)
        if self._in_line:
            self.line_up(call, call.name in self._in_line)
        self.code.stir()

    def line_up(self, call: Call, in_line: bool) -> None:
        (self._in_line.add if in_line and call.progress is Progress.RUNNING else self._in_line.discard)(call.name)
        self.code.check_line()

    def arrive(self, call: Call, record: Record) -> None:
        call.record = record
        self.move(call, Progress.ARRIVED)
        (self._arrived if isinstance(call, Pause) else self._unordered).append(call)

    def finish(self, call: Call, effect: Effect, *, defer: bool = False) -> None:
        self.confirm()
        if call.abandoned or call.progress is Progress.OVER or not self.is_heard:
            self.journal.save(replace(effect, record=replace(effect.record, abandoned=call.abandoned)))
            if call.abandoned:
                self.journal.disown(call.name)
            self.move(call, Progress.OVER)
            return
        if self._unordered:
            ended = [record.at_ms for _, record in self.journal.waits_in(call.name) if not record.open]
            self._order_until(max(ended) if ended and call.name in self._woken else math.inf)
        call.record = replace(effect.record, order=self.playback.next_order())
        effect = replace(effect, record=call.record)
        if defer:
            self.journal.defer(effect)
        self._line_up(call, None if defer else effect)

    def abort(self, call: Call, error: BaseException) -> None:
        self.move(call, Progress.OVER)
        self.code.abort(call, error)

    def _line_up(self, call: Call, entry: Effect | Mark | None) -> None:
        self._arrived.append(call)
        if entry and self.code.has_effects:
            self.move(call, Progress.SAVING)
            self.journal.save(entry, lambda: self._saved(call))
        else:
            self.move(call, Progress.ARRIVED)  # First, so that the code's next calls are in time for the same commit.
            if entry:
                self.journal.save(entry)

    def _saved(self, call: Call) -> None:
        if call.progress is Progress.SAVING:
            self.move(call, Progress.ARRIVED)

    # Handing over

    def next(self) -> Call | None:
        """Call it when the code is idle. It returns the call whose outcome the code gets now, which is then over."""
        while True:
            call = self._next_in_turn() or self._next_arrived()
            if call is not None and call is self._change_question:
                self._accept_change()
            elif call is not None:
                self._keep_order(call)
                self.move(call, Progress.OVER)
                return call
            elif self._arrived or self._unordered or not self.stalled or not self._unstall():
                self.confirm_if_sure()
                return None

    def _next_in_turn(self) -> Call | None:
        playback = self.playback
        while (name := playback.turn) and name not in playback.unclaimed and name not in self._redoing:
            playback.end_turn()
            if (call := self.calls.get(name)) and call.progress is Progress.REPLAYING:
                return call
        return None

    def _next_arrived(self) -> Call | None:
        if self._unordered and not self._awaits_earlier_news():
            self._order_until(math.inf)
        arrived = self._arrived
        while arrived and arrived[0].progress is Progress.OVER:
            arrived.popleft()
        return arrived.popleft() if arrived and arrived[0].progress is Progress.ARRIVED else None

    def _order_until(self, at_ms: float) -> None:
        """Line up the outcomes that came by that time."""
        unordered, self._unordered = sorted(self._unordered, key=_age), []
        for call in unordered:
            if call.record and call.record.at_ms > at_ms:
                self._unordered.append(call)
            elif call.progress is not Progress.OVER:
                self._give_order(call)

    def _awaits_earlier_news(self) -> bool:
        """Say a question inside a call was answered, and later a timeout around that call passed, while nobody ran the
        step. The answer came first, so the call gets a moment to finish before the timeout is handed over.
        """
        earliest = min(call.record.at_ms for call in self._unordered if call.record)
        loop = self.journal.loop
        for name, since in self._woken.items():
            if loop.time() < since + _CATCH_UP_SECONDS and any(
                not record.open and record.at_ms < earliest for _, record in self.journal.waits_in(name)
            ):
                loop.call_at(since + _CATCH_UP_SECONDS, self.code.stir)
                return True
        return False

    def _give_order(self, call: Call) -> None:
        assert call.record is not None
        if len(self.calls) == 1 and not call.record.order:  # With no rival, it cannot come out of turn.
            self._line_up(call, None)
            return
        call.record = replace(call.record, order=self.playback.next_order())
        mark = Mark(call.name, order=call.record.order)
        if self.playback.unreached:
            self._tentative.append(mark)
        self._line_up(call, None if self.playback.unreached else mark)

    def _keep_order(self, call: Call) -> None:
        """After an outcome that came out of turn, as on a retry, the later ones get new places too."""
        assert call.record is not None
        if order := call.record.order:
            if order <= self._handed_order:
                order = self.playback.next_order()
                self._tentative.append(Mark(call.name, order=order))
            self._handed_order = order

    # When the replay cannot go on

    def _unstall(self) -> bool:
        """No outcome can be handed over, yet calls are stalled. Return whether that has changed."""
        playback, stalled = self.playback, list(self.stalled.values())
        if self._change_question:
            return False
        held = [call for call in stalled if _is_only_held(call)]
        stand_ins = [call for call in held if call.record is None and playback.outdated(call.base)]
        if not playback.unreached and len(held) > len(stand_ins):
            return self._start_all([call for call in held if call not in stand_ins])
        out_of_turn = any(call.progress is Progress.REPLAYING for call in stalled)
        awaited = playback.awaited(stand_ins[0].base if stand_ins else None)
        if (held or out_of_turn) and not self.code.has_caught_up(stalled, awaited):
            return False
        if stand_ins:
            self._stand_in(stand_ins[0])
            return True
        if self._redoing:
            return False
        if out_of_turn:
            while (name := playback.turn) in playback.unclaimed:
                self._passed.add(name or "")
                playback.end_turn()
            return True
        outwaited = [call for call in stalled if not _is_only_held(call) and self.code.has_outwaited(call)]
        new = [call for call in held if call.record is None] + outwaited
        if new and playback.unreached and self.code.has_surely_changed(new, list(playback.unreached.values())):
            self._change_question = changes.question(self.journal.path, playback.unreached, new)
            self.begin(self._change_question)
            return True
        return self._start_all(held + outwaited)

    def _start_all(self, calls: list[Call]) -> bool:
        for call in calls:
            self._start(call)
        return bool(calls)

    def _stand_in(self, call: Call) -> None:
        """The earlier record stays, so an answer to it still holds if the old code comes back."""
        name = self.playback.outdated(call.base) or ""
        earlier = self.playback.take(name)
        if call.kind == "ask":
            call.anew = True
            self.journal.save(Mark(name, optional=True, abandoned=earlier.open or None, caught=True))
        self._redo(call, earlier)

    def _accept_change(self) -> None:
        """Only an approval gets here: a refusal cancels the run."""
        question, self._change_question = self._change_question, None
        assert question is not None
        self.move(question, Progress.OVER)
        self._tentative += [Mark(name, optional=True) for name in self.playback.excuse_all()]
        self._tentative.append(Effect(question.name, Record()))  # It covers this one change.


def _is_only_held(call: Call) -> bool:
    """After a retry, a call that was given up gets another chance as soon as the replay is over."""
    return call.progress is Progress.HELD or (
        call.progress is Progress.WITHHELD and call.record is not None and call.record.optional
    )


def _age(call: Call) -> tuple[bool, int, int]:
    assert call.record is not None
    return not call.record.order, call.record.order, call.record.at_ms
