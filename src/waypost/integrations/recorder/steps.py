"""What an agent step begins and ends with, whatever its library."""

from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.recording import Recording
from waypost.calls.returns import Replace
from waypost.definition.state_type import stored_state
from waypost.definition.steps import WorkflowStep
from waypost.definition.typed_state import StepTypes
from waypost.errors import ValidationError
from waypost.history.records import Reply
from waypost.history.values import JsonValue, printable, to_json
from waypost.integrations.recorder.files import without_bytes
from waypost.scheduler.jobs import Completed

STEP_AGENT = "agent"  # In the names of its records. Not the agent's own name, since a new one would disown them.
LIMIT_NOTE = "In a workflow with a budget=WorkflowBudget(...), an agent step has no limit on its requests."


def kept_history(step: WorkflowStep, context: WorkflowFunctionContext, whose: str) -> list[JsonValue]:
    kept = stored_state(context.state).get(step.history_key) if step.history_key else None
    if kept is not None and not (isinstance(kept, list) and all(isinstance(each, dict) for each in kept)):
        raise unfit_history(step, whose, f"It is {printable(repr(kept))[:60]}")
    return kept or []


def unfit_history(step: WorkflowStep, whose: str, problem: str) -> ValidationError:
    return ValidationError(
        f"Step {step.name!r} cannot continue {step.history_key!r}, which must be a list of {whose} messages "
        f"or of {{'role': ..., 'content': ...}}. {problem}."
    )


def completed(step: WorkflowStep, types: StepTypes | None, output: object, agent_name: str | None) -> Completed:
    what = f"The output of step {step.name!r}"
    return Completed(
        types.output(output, what) if types else to_json(output, what),
        reply=Reply(printable(agent_name)) if agent_name else None,
        usage=Recording().unsaved_usage,
    )


def keep_messages(step: WorkflowStep, result: Completed, messages: object, *, replace: bool = False) -> None:
    """Append them to the history. An agent that has rewritten that, as with a summary, must `replace` it."""
    assert step.history_key
    stored = to_json(without_bytes(messages), f"The messages of step {step.name!r}")
    if replace:
        result.writes = {step.history_key: Replace(stored)}
    else:
        result.messages = stored
