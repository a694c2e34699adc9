"""Calling one step alone, with no run and no store."""

import asyncio
from collections.abc import Mapping
from typing import Any, Self

from waypost.calls.context import WorkflowFunctionContext, running_step
from waypost.calls.execution import EmissionKind, Execution
from waypost.calls.views import StateView
from waypost.definition.plan import Plan
from waypost.definition.steps import WorkflowStep
from waypost.errors import ValidationError
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.failure import WorkflowFailure
from waypost.history.records import Effect
from waypost.history.usage import NO_USAGE
from waypost.history.values import JsonObject, JsonValue, to_json, to_json_object
from waypost.scheduler.corrections import corrected
from waypost.testing.replies import reply
from waypost.threads import in_background


class StepContext(WorkflowFunctionContext):
    """A step's context that notes what the step does. Inside `with`, it is also `current_step()`."""

    effects: list[tuple[str, JsonValue]]  # The name and result of each `once` that returned.
    questions: list[tuple[str, JsonValue]]  # The name and payload of each.
    emitted: list[JsonValue]
    slept_ms: int

    def __enter__(self) -> Self:
        self._token = running_step.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        running_step.reset(self._token)


class _Host:
    usage, budget = NO_USAGE, None

    def __init__(self, context: StepContext) -> None:
        self._context = context

    async def save(self, execution: Execution, effect: Effect) -> None:
        """There is no run to save it in."""

    def emit(self, execution: Execution, kind: EmissionKind, data: JsonValue) -> None:
        self._context.emitted.append(data)


class _Rehearsal(Execution):
    """Effects are performed as in a run. Waits end at once."""

    def __init__(self, context: StepContext, answers: Mapping[str, object], signals: Mapping[str, object]) -> None:
        super().__init__(_Host(context), context.step_name, context.idempotency_key, context.attempt, 0, {})
        self._context, self._answers, self._signals = context, answers, signals

    async def effect(self, name: str, *args: Any, **options: Any) -> JsonValue:
        result = await super().effect(name, *args, **options)
        self._context.effects.append((name, to_json(result)))
        return result

    async def question(
        self,
        name: str,
        payload: JsonValue,
        *,
        reason: str | None = None,
        schema: JsonObject | None = None,
        metadata: JsonObject | None = None,
        **_: Any,
    ) -> JsonValue:
        import jsonschema  # Slow to import, and every pytest session loads this module.

        name = (metadata or {}).get("name", name)  # A tool's approval goes by the tool.
        questions = self._context.questions
        if questions.count((name, payload)) >= 100:  # As when a type is stricter than its JSON Schema.
            raise ValidationError(f"The step keeps asking {name!r}, whatever it is answered. {reason or ''}".strip())
        questions.append((name, payload))
        answer = reply(self._answers, "answers", name, payload)
        try:
            jsonschema.validate(answer, schema or {})
        except jsonschema.ValidationError as error:
            raise ValidationError(f"answers[{name!r}] does not fit at {error.json_path}: {error.message}") from None
        asked = WorkflowInterrupt(name, "step", reason, payload, metadata=metadata or {})
        return corrected(asked, answer, f"Question {name!r}")

    async def sleep(self, name: str, duration_ms: int) -> None:
        self._context.slept_ms += duration_ms

    async def signal(self, name: str, timeout_ms: int | None) -> JsonValue:
        return reply(self._signals, "signals", name)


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
    context.effects, context.questions, context.emitted, context.slept_ms = [], [], [], 0

    async def rehearsal() -> Execution:
        return _Rehearsal(context, answers or {}, signals or {})

    try:
        asyncio.get_running_loop()
    except RuntimeError:  # A plain function's calls block, as in a run, while another thread's loop serves them.
        context._execution = in_background(rehearsal()).result()
    else:
        context._execution = _Rehearsal(context, answers or {}, signals or {})
    return context
