"""What an integration needs to make an agent durable: recording its model requests and tool calls, and asking people.

An agent's calls are named by their place in its conversation, so they need no arguments and no saved start.

A model's reply may be *provisional*: the step's next attempt asks for it again, since it may be why this one failed.
It lasts once any lasting call has followed it, for that call may have been made of it.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from waypost.calls import waits
from waypost.calls.budgets import check_budget
from waypost.calls.call import Call, Progress
from waypost.calls.context import current_step
from waypost.calls.frame import Frame, Stage
from waypost.calls.pending import submit
from waypost.calls.places import Place, counts_tokens, estimate_tokens, is_in_place, report_usage
from waypost.calls.step_frame import StepFrame, call_guard
from waypost.calls.work import Work
from waypost.history.paths import check_label, numbered, record_base, record_kind, record_label
from waypost.history.records import Effect, Mark, Record
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonObject, JsonValue, fingerprint, to_json

T = TypeVar("T")

_NO_ARGUMENTS = fingerprint(None)


class Appraisal(NamedTuple):
    """What is known of a call only once it has been made."""

    per_attempt: bool
    usage: WorkflowUsage | None = None
    last: bool = False  # The step's result will say the same at once, so it is saved only if something else follows.


class AgentCall(Work):
    """A model request, a tool call or the like. Once it is over, `recorded` has its record's name."""

    outlives_interest = True

    def __init__(
        self,
        place: str,
        perform: Callable[[], Awaitable[object]],
        *,
        asks_model: bool = False,
        appraise: Callable[[], Appraisal] | None = None,
        estimate: Callable[[], int] = lambda: estimate_tokens(None),
    ) -> None:
        """`estimate` gives the tokens of a model request, for a limit to reserve."""
        super().__init__("once", check_label(place, "The name of an effect"), _NO_ARGUMENTS, per_attempt=False)
        self._function, self._estimate = perform, estimate
        self.lasting, self._appraise = not asks_model, appraise

    async def _perform(self, frame: StepFrame) -> JsonValue:
        result = await (self._function() if self.lasting else self._ask_model(frame))
        return to_json(result, f"The result of effect {self.label!r} in step {frame.journal.path!r}")

    async def _ask_model(self, frame: StepFrame) -> object:
        await check_budget(frame)
        limits = () if is_in_place(frame.journal) else frame.journal.model_limits
        tokens = self._estimate() if counts_tokens(limits) else 0
        async with Place(frame, limits).held(tokens) if limits else contextlib.nullcontext():
            result = await self._function()
            if self._appraise and call_guard.get():
                report_usage(self._appraise().usage)
            return result

    @property
    def recorded(self) -> str | None:
        return self.name if self.record and not self.record.open and self.progress is Progress.OVER else None

    def _save_start(self, effect: Effect) -> None:
        self._launch()

    def _succeeded(self, value: JsonValue) -> None:
        appraisal = self._appraise() if self._appraise else Appraisal(per_attempt=False)
        record = Record(self.digest, value, per_attempt=appraisal.per_attempt)
        self._finish(Effect(self.name, record, appraisal.usage), defer=appraisal.last)

    def _finish(self, effect: Effect, *, defer: bool = False) -> None:
        super()._finish(replace(effect, record=replace(effect.record, start=self.describe_start())), defer=defer)


@dataclass(slots=True)
class _Conversation:
    frame: Frame
    holds_code: bool  # The frame's own task awaits the agent.
    has_begun: bool = False


_conversation: contextvars.ContextVar[_Conversation | None] = contextvars.ContextVar("waypost_agent", default=None)


class Recording:
    """The step or the call that the caller is in. Make one wherever it is needed: it holds nothing of its own."""

    def __init__(self) -> None:
        self._context = current_step()
        self._frame = self._context._frame
        self._journal = self._frame.journal

    @property
    def is_streamed(self) -> bool:
        return self._journal.host.is_streamed

    @property
    def has_budget(self) -> bool:
        return self._journal.host.budget is not None

    @property
    def is_suspending(self) -> bool:
        return self._frame.stage is Stage.DENYING

    @property
    def notes(self) -> dict[object, Any]:
        """For an integration's own use. It lasts for this pass through the step."""
        return self._journal.notes

    @property
    def has_records(self) -> bool:
        return bool(self._journal.records)

    @property
    def caller(self) -> object:
        """It differs inside each call."""
        return self._frame

    def records_of(self, run: str) -> Iterator[tuple[str, str, Record]]:
        """What earlier passes recorded of that run of an agent: each record's kind, its place, and the record."""
        for name, record in self._journal.made_in(self._frame.name).items():
            if (place := record_label(name)).startswith(f"{run}/"):
                yield record_kind(name), place, record

    def check_place(self) -> None:
        if not self._frame.has_effects:
            raise self._journal.refuse(
                "An agent cannot run directly in a workflow function, which only orchestrates. "
                "Run it in a @task, and await that: its requests and tool calls are still recorded one by one."
            )

    def begin(self, agent: str) -> str:
        """Call it in the task that runs the agent. It returns an id for that run, the same on every replay."""
        self.check_place()
        frame = self._frame
        frame.clashes.claim("run", agent, "")
        _conversation.set(_Conversation(frame, frame.strand.current() is frame.strand))
        counted = numbered(record_base("id", agent, frame.name or None), frame.clashes.count("id", agent))
        return f"agent_{fingerprint([self._journal.key, counted])[:16]}"

    @contextlib.contextmanager
    def running(self, agent: str) -> Iterator[str]:
        """It yields a name, such as `agent#2`, for the places of this run's calls to begin with."""
        self._frame.check_open()
        clashes = self._frame.clashes
        with clashes.alone("run", check_label(agent, "The name of an agent"), ""):
            yield numbered(agent, clashes.count("run", agent))

    def line_of(self, agent: str) -> str:
        """What the runs of one agent in one function have in common."""
        return record_base("run", agent, self._frame.name or None)

    async def make(self, call: Call) -> Any:
        """Make the call, or replay it."""
        conversation = _conversation.get()
        call.by_library, call.aside, call.among_others = True, True, True
        if conversation and conversation.frame is self._frame:
            call.holds_code, call.aside = conversation.holds_code, not conversation.holds_code
            call.among_others, conversation.has_begun = conversation.has_begun, True
        return await self._context._site().make(call)

    async def ask(
        self, place: str, payload: JsonValue, *, reason: str, schema: JsonObject | None, metadata: JsonObject
    ) -> JsonValue:
        return await self.make(waits.question(place, payload, reason=reason, schema=schema, metadata=metadata))

    def in_thread(self, function: Callable[[], Any]) -> "concurrent.futures.Future[Any]":
        """Run a plain tool on a thread of the step's, so that a retry waits for one that has outlived its timeout."""
        frame = self._frame
        assert isinstance(frame, StepFrame)
        return submit(frame, frame.on_thread(function))

    def wait_for(self, making: Awaitable[T]) -> T:
        """From a thread: make calls on the step's loop, and wait for them."""

        async def awaited() -> T:
            return await making

        return submit(self._frame, awaited()).result()

    # Provisional records

    def lasts(self, record_name: str) -> bool:
        return not self._journal.records[record_name].per_attempt

    @property
    def has_provisional(self) -> bool:
        return bool(self._journal.provisional)

    def add_provisional(self, record_names: Iterable[str]) -> None:
        self._journal.provisional.update({name: None for name in record_names if not self.lasts(name)})

    def drop_provisional(self, record_names: Iterable[str]) -> None:
        for name in record_names:
            self._journal.provisional.pop(name, None)

    async def keep_provisional(self) -> None:
        """Something is about to act on what was said, so every later attempt must hear the same."""
        provisional, self._journal.provisional = self._journal.provisional, {}
        await self._mark([Mark(name, per_attempt=False) for name in provisional])

    async def discard(self, record_names: Iterable[str]) -> None:
        """The step's next attempt makes these calls again."""
        await self._mark([Mark(name, per_attempt=True) for name in record_names if self.lasts(name)])

    async def _mark(self, marks: list[Mark]) -> None:
        if marks and asyncio.get_running_loop() is self._journal.loop:
            await self._journal.saved(*marks)
        elif marks:
            await asyncio.wrap_future(submit(self._frame, self._journal.saved(*marks)))

    @property
    def unsaved_usage(self) -> WorkflowUsage | None:
        """Of the call that was appraised as the last, for the step's result to carry."""
        return self._journal.deferred.usage if self._journal.deferred else None
