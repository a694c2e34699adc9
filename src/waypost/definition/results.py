"""What a run gives its caller."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from waypost.definition.agents import AgentRunResult, AgentRunState, AgentSession
from waypost.errors import ValidationError, WorkflowRunError
from waypost.history.checkpoint import (
    WorkflowCheckpoint,
    WorkflowInterrupt,
    WorkflowRunStatus,
    WorkflowState,
    WorkflowStepStatus,
)
from waypost.history.failure import WorkflowFailure
from waypost.history.usage import NO_USAGE, WorkflowUsage

if TYPE_CHECKING:
    import typing_extensions

    Value = typing_extensions.TypeVar("Value", default=Any, covariant=True)
else:
    Value = TypeVar("Value", covariant=True)


@dataclass
class WorkflowStepResult:
    name: str
    status: WorkflowStepStatus
    output: AgentRunResult | None = None
    error: Exception | None = None
    iteration: int | None = None
    output_text: str = ""
    agent_run_id: str | None = None
    attempts: int = 1
    usage: WorkflowUsage = NO_USAGE


@dataclass(slots=True)
class WorkflowTraceEvent:
    type: str
    workflow_name: str
    step_name: str | None = None
    status: str | None = None
    iteration: int | None = None
    run_id: str | None = None
    error: str | None = None


@dataclass
class WorkflowRunResult(Generic[Value]):
    run_id: str
    name: str
    session: AgentSession
    state: WorkflowState
    step_results: list[WorkflowStepResult]
    text: str = ""
    status: WorkflowRunStatus = "completed"
    trace: list[WorkflowTraceEvent] = field(default_factory=list)
    state_snapshot: AgentRunState | None = None
    checkpoint: WorkflowCheckpoint | None = None
    forked_from_run_id: str | None = None
    interrupts: list[WorkflowInterrupt] = field(default_factory=list)
    usage: WorkflowUsage = NO_USAGE
    error: Exception | None = None  # Why it failed, or the reason that it was cancelled with.
    due_at_ms: int | None = None  # When a suspended run can move without an answer.
    stop_reason: str | None = None  # Of a loop: "stop_condition" or "max_iterations".

    @property
    def value(self) -> Value:
        """What a workflow function returned, or a graph's last output. It raises unless the run completed."""
        if self.raise_for_status().status != "completed":
            advice = (
                f"It asks: {self.interrupts[0].reason or self.interrupts[0].interrupt_id}" if self.interrupts else ""
            )
            message = f"Run {self.run_id} of {self.name!r} is {self.status}, and has no value yet. {advice}"
            raise WorkflowRunError(message.strip(), run_id=self.run_id, status=self.status)
        value: Value = self._value()
        return value

    def _value(self) -> Any:
        outputs = [step.output for step in self.step_results if step.output]
        return next((each.output for each in reversed(outputs) if each.text == self.text), None)

    def raise_for_status(self) -> Self:
        """Raise `WorkflowRunError` if the run failed or was cancelled; else return this result."""
        if self.status not in ("failed", "cancelled"):
            return self
        suspects = [step for step in self.step_results if step.status == self.status]
        culprit = next((step.name for step in suspects if str(step.error) == str(self.error)), None)
        message = f"Run {self.run_id} of {self.name!r} {'failed' if self.status == 'failed' else 'was cancelled'}"
        message += (f" at step {culprit!r}" if culprit else "") + (
            f": {WorkflowFailure.of(self.error)}" if self.error else "."
        )
        raise WorkflowRunError(message, run_id=self.run_id, status=self.status) from self.error


def validate_workflow_expectations(result: WorkflowRunResult, expectations: object) -> list[str]:
    """One sentence for each way in which `result` misses the expectations."""
    known = ("workflow_steps", "failed_steps", "state_contains", "state_equals")
    if isinstance(expectations, Mapping):
        expected = dict(expectations)
    else:
        expected = {name: getattr(expectations, name) for name in known if hasattr(expectations, name)}
    if expected and not any(name in expected for name in known):
        raise ValidationError(f"None of the expectations {list(expected)} is known. Use {', '.join(known)}.")
    misses = []
    for name, label, actual in (
        ("workflow_steps", "steps", [step.name for step in result.step_results]),
        ("failed_steps", "failed steps", [step.name for step in result.step_results if step.status == "failed"]),
    ):
        if expected.get(name) is not None and list(expected[name]) != actual:
            misses.append(f"Expected the {label} {list(expected[name])}, but got {actual}.")
    for key in expected.get("state_contains") or ():
        if key not in result.state:
            misses.append(f"Expected the state to contain {key!r}.")
    for key, value in (expected.get("state_equals") or {}).items():
        if key not in result.state:
            misses.append(f"Expected state[{key!r}] to be {value!r}, but it is missing.")
        elif result.state[key] != value:
            misses.append(f"Expected state[{key!r}] to be {value!r}, but got {result.state[key]!r}.")
    return misses
