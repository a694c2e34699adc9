"""Calling one step alone, with no run and no store."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Self

from waypost.calls.call import Call
from waypost.calls.context import WorkflowFunctionContext, running_step
from waypost.calls.frame import Frame, Origin
from waypost.calls.journal import EmissionKind, Journal
from waypost.calls.step_frame import StepFrame
from waypost.calls.views import StateView
from waypost.calls.waits import Waiting
from waypost.definition.plan import Plan
from waypost.definition.steps import WorkflowStep
from waypost.errors import ValidationError
from waypost.history.calls import Ask, Entry
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.failure import WorkflowFailure
from waypost.history.records import Record
from waypost.history.usage import NO_USAGE
from waypost.history.values import JsonValue, copy, to_json, to_json_object
from waypost.scheduler.corrections import corrected
from waypost.testing.replies import reply
from waypost.threads import in_background


class StepContext(WorkflowFunctionContext[Any, Any]):
    """A step's context that notes what the step does. Inside `with`, it is also `current_step()`."""

    effects: list[tuple[str, JsonValue]]  # The name and result of each task or `once` that returned.
    questions: list[tuple[str, JsonValue]]  # The name and payload of each.
    emitted: list[JsonValue]
    _rehearsal: "_Rehearsal"

    @property
    def slept_ms(self) -> int:
        return self._rehearsal.slept_ms

    def __enter__(self) -> Self:
        self._token = running_step.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        running_step.reset(self._token)

    async def _make(self, frame: Frame, call: Call) -> Any:
        """Calls are made as in a run. Waits end at once."""
        if isinstance(call, Waiting):
            return self._rehearsal.end(call)
        result = await frame.make(call)
        self.effects.append((call.label, copy(call.record.value) if call.record else None))
        return result


class _NoLimits:
    async def take(self, *_: object) -> object:
        return self

    wait = take

    def release(self, *_: object) -> None:
        pass

    def settle(self, *_: object) -> None:
        pass


class _Rehearsal:
    """The host of a step that belongs to no run."""

    usage, budget, children = NO_USAGE, None, None
    is_streamed = is_stopping = False
    spenders = ()
    turnstile: Any = _NoLimits()

    def __init__(self, context: StepContext, answers: Mapping[str, object], signals: Mapping[str, object]) -> None:
        self.slept_ms = 0
        self._context, self._answers, self._signals = context, answers, signals

    def begin(self) -> Frame:
        context = self._context
        self._journal = Journal(self, context.step_name, context.idempotency_key, context.attempt, 0, None)
        return StepFrame(self._journal, lambda _: self._journal.send_waits(), Origin())

    def save(self, journal: Journal, entry: Entry, then: Callable[[], None] | None) -> None:
        """There is no run to save it in. A task's backoff passes at once, and a timeout never."""
        if isinstance(entry, list):
            over = {ask.wait.name: Record() for ask in entry if ask.wait.kind == "sleep"}
            journal.loop.call_soon(journal.take_outcomes, over)
        if then:
            journal.loop.call_soon(then)

    def emit(self, journal: Journal, kind: EmissionKind, data: JsonValue) -> None:
        self._context.emitted.append(data)

    def span(self, journal: Journal, call: str, attempt: int) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def end(self, wait: Waiting) -> JsonValue:
        if wait.kind == "ask":
            return self._answer(wait.ask)
        if wait.kind == "signal":
            return reply(self._signals, "signals", wait.label)
        self.slept_ms += wait.ask.timeout_ms or 0
        return None

    def _answer(self, ask: Ask) -> JsonValue:
        import jsonschema  # Slow to import, and every pytest session loads this module.

        name, payload, reason = ask.metadata["name"], ask.payload, ask.reason  # A tool's approval goes by the tool.
        questions = self._context.questions
        if questions.count((name, payload)) >= 100:  # As when a type is stricter than its JSON Schema.
            raise ValidationError(f"The step keeps asking {name!r}, whatever it is answered. {reason or ''}".strip())
        questions.append((name, payload))
        answer = reply(self._answers, "answers", name, payload)
        try:
            jsonschema.validate(answer, ask.metadata.get("schema", {}))
        except jsonschema.ValidationError as error:
            raise ValidationError(f"answers[{name!r}] does not fit at {error.json_path}: {error.message}") from None
        asked = WorkflowInterrupt(name, "step", reason, payload, metadata=ask.metadata)
        return corrected(asked, answer, f"Question {name!r}")


def _typed(state: object, state_type: type) -> Any:
    steps = [WorkflowStep("step", executor_ref="step")]
    types = Plan("test", steps, (), version="1", before={}, after={}, reducers={}, state_type=state_type).types
    assert types is not None
    return types.scope.view(types.accept(state, "state"))


def step_context(
    *,
    state: object = None,
    input: object = None,
    deps: Any = None,
    answers: Mapping[str, object] | None = None,
    signals: Mapping[str, object] | None = None,
    attempt: int = 1,
    resume_values: Mapping[str, object] | None = None,
    iteration: int | None = None,
    item_index: int | None = None,
    errors: Mapping[str, Exception] | None = None,
    state_type: type | None = None,
) -> StepContext:
    """A context to call a step with. `answers` and `signals` go by name; an exception among them is raised."""
    context = StepContext(
        "wf_test",
        "test",
        "step",
        attempt,
        "wfs_test",
        to_json(input, "input"),
        _typed(state or {}, state_type) if state_type else StateView(to_json_object(state or {}, "state")),
        StateView(to_json_object(resume_values or {}, "resume_values")),
        deps,
        iteration,
        item_index,
        {name: WorkflowFailure.of(error) for name, error in (errors or {}).items()},
    )
    context.effects, context.questions, context.emitted = [], [], []
    rehearsal = context._rehearsal = _Rehearsal(context, answers or {}, signals or {})

    async def begin() -> Frame:
        return rehearsal.begin()

    # A plain function's calls block, as in a run, while another thread's loop serves them.
    context._own_frame = rehearsal.begin() if asyncio._get_running_loop() else in_background(begin()).result()
    return context
