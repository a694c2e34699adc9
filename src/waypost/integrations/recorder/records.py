"""One run of an agent as the effects of a step.

A record is named by its place in the conversation, such as `agent#1/3/request`, and never by the messages before it:
those hold times and ids, and instructions that may be edited while a run waits.

The step's next attempt replays as far as its last tool call or other lasting effect, so that none runs twice. That
includes the replies of the step's earlier agents, of which this one's prompt may be made. Whatever a model said after
that is asked for again, since it may be why the attempt failed.
"""

import contextlib
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from waypost.calls.recording import AgentCall, Appraisal, Recording
from waypost.history.usage import WorkflowUsage
from waypost.history.values import fingerprint

REQUEST = "/request"
WAITING = ("approval_required", "call_deferred")  # The kinds of a tool's result that only ask for a person.

_TOOL_CALL = re.compile(r"[^/]+-[0-9a-f]{12}")


class Spot(NamedTuple):
    """A turn, which is one request and the tool calls of its response, or one of those calls."""

    turn: int
    tool: str | None = None
    call_id: str | None = None

    def within(self, run: str) -> str:
        # Some providers' ids are too long for a name.
        call = "" if self.call_id is None else f"/{self.tool}-{fingerprint(self.call_id)[:12]}"
        return f"{run}/{self.turn}{call}"


class Recorder:
    def __init__(self) -> None:
        self.name = ""
        self._made: list[str] = []
        # What earlier passes left, by place: the kinds of each tool call's results, and the questions.
        self._results: dict[str, list[str]] = {}
        self._asked: set[str] = set()
        self._by_turn: dict[int, list[str]] = {}
        self._replayed = 0
        self._setbacks: list[str] = []  # Failures, which are part of the conversation once the agent gets over them.
        self._fruitless: dict[str, Spot] = {}  # Records since a tool last returned.

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        recording = Recording()
        with recording.running(name) as self.name:
            # If the code runs an agent again after it failed, that failure is part of how the conversation went.
            line = Recorder, recording.line_of(name)
            self._setbacks = recording.notes.pop(line, [])
            self._made = self._setbacks.copy()
            self._read_earlier_passes(recording)
            try:
                yield
            except Exception:
                recording.drop_provisional(self._made)
                recording.notes[line] = [record for record in self._made if not recording.lasts(record)]
                raise

    def _read_earlier_passes(self, recording: Recording) -> None:
        for kind, place, record in recording.records_of(self.name):
            turn, _, what = place.removeprefix(f"{self.name}/").partition("/")
            if kind == "ask":
                self._asked |= {place, f"{self.name}/{turn}"}
            elif not record.open and turn.isdecimal():
                self._by_turn.setdefault(int(turn), []).append(what)
                if _TOOL_CALL.fullmatch(what) and isinstance(record.value, dict) and not record.failure:
                    self._results.setdefault(place, []).append(record.value.get("kind", ""))

    def place(self, spot: Spot) -> str:
        return spot.within(self.name)

    def has_result(self, spot: Spot) -> bool:
        """Whether that tool call is sure to be replayed."""
        return self._is_finished(self.place(spot))

    def _is_finished(self, place: str) -> bool:
        return any(kind not in WAITING for kind in self._results.get(place, ()))

    def was_asked(self, spot: Spot) -> bool:
        """Whether an earlier pass asked a person about that call, or about any of that turn."""
        return self.place(spot) in self._asked

    def finished_tools(self, turn: int) -> dict[str, bool]:
        """The tools with a call in that turn that is sure to be replayed, and whether it was approved beforehand.

        Such a call happened, whether or not the agent would still offer the tool.
        """
        places = {f"{self.name}/{turn}/{what}": what.rpartition("-")[0] for what in self._by_turn.get(turn, ())}
        return {
            tool: place in self._asked and self._results[place][0] not in WAITING
            for place, tool in places.items()
            if self._is_finished(place)
        }

    @property
    def is_replaying(self) -> bool:
        """Whether an earlier pass got further than this one has."""
        return self._replayed < sum(map(len, self._by_turn.values()))

    def appraisal(self, usage: WorkflowUsage | None, *, final: bool, ends_step: bool = False) -> Appraisal:
        """Of anything but a tool's result. A reply is `final` unless it only calls tools that the agent has."""
        provisional = final or Recording().has_provisional or bool(self._setbacks)
        return Appraisal(provisional, usage, last=final and ends_step)

    async def effect(
        self,
        spot: Spot,
        suffix: str,
        perform: Callable[[], Awaitable[object]],
        appraise: Callable[[], Appraisal] | None = None,
        *,
        estimate: Callable[[], int] | None = None,
    ) -> Any:
        """Make a call, or replay it. One with an `estimate` of its tokens is a model request."""
        recording, asks_model = Recording(), estimate is not None
        place = self.place(spot) + suffix
        call = AgentCall(place, perform, asks_model=asks_model, appraise=appraise, estimate=estimate or int)
        self._replayed += 1
        try:
            value = await recording.make(call)
        except Exception:
            if record := call.recorded:
                self._made.append(record)
                if asks_model:
                    self._fruitless[record] = spot
                    self._setbacks.append(record)
            raise
        if record := call.recorded:
            self._made.append(record)
            self._fruitless[record] = spot
            said, self._setbacks = [*self._setbacks, record], []
            recording.add_provisional(said)
        return value

    async def keep_conversation(self) -> None:
        """A tool is about to act on what was said, so every later attempt must hear the same."""
        await Recording().keep_provisional()

    def tool_returned(self, call: Spot) -> None:
        self._fruitless = {
            record: spot
            for record, spot in self._fruitless.items()
            if spot.turn > call.turn or (spot.turn == call.turn and spot.call_id not in (None, call.call_id))
        }

    async def discard_fruitless(self) -> None:
        """The agent gave up on the model's answers. Replayed, they would only make it give up again."""
        await Recording().discard(reversed(self._fruitless))
