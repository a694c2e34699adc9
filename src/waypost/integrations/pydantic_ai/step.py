"""An agent as a whole step: from the step's input and history to its output and new messages."""

from typing import Any, cast

import msgspec
import pydantic
from pydantic_ai import ModelMessage, ModelMessagesTypeAdapter, ModelSettings, UsageLimitExceeded, UsageLimits
from pydantic_ai.agent import AbstractAgent

from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.recording import Recording
from waypost.definition.state_type import stored_state
from waypost.definition.steps import WorkflowStep
from waypost.definition.typed_state import StepTypes
from waypost.errors import ValidationError
from waypost.history.records import Reply
from waypost.history.values import JsonValue, as_text, printable, to_json
from waypost.integrations.pydantic_ai.durability import LastWord, WaypostDurability
from waypost.scheduler.jobs import Completed

_IN_EVERY_AGENT = ("ToolSearch", "PendingMessageDrainCapability")


async def run_step(step: WorkflowStep, context: WorkflowFunctionContext, types: StepTypes | None) -> Completed:
    agent = cast(AbstractAgent[Any, Any], step.agent)
    recording = Recording()
    durability = LastWord() if step.history_key and _ends_at_once(agent) else WaypostDurability()
    try:
        result = await agent.run(
            None if context.input is None else as_text(context.input),
            message_history=_history(step, context),
            deps=context.deps,
            model_settings=None if step.max_retries is None else ModelSettings(max_retries=step.max_retries),
            # A budget asks before it stops an agent, so it takes the place of the limit that would fail one.
            usage_limits=UsageLimits(request_limit=None) if recording.has_budget else None,
            capabilities=None if WaypostDurability.from_agent(agent) else [durability],
            infer_name=False,
        )
    except UsageLimitExceeded as error:
        error.add_note("In a workflow with a budget=WorkflowBudget(...), an agent step has no limit on its requests.")
        raise
    what = f"The output of step {step.name!r}"
    return Completed(
        types.output(result.output, what) if types else to_json(result.output, what),
        messages=to_json(msgspec.json.decode(result.new_messages_json()), what) if step.history_key else None,
        child_run_id=result.run_id,
        reply=Reply(printable(str(agent.name))) if agent.name else None,
        usage=recording.unsaved_usage,
    )


def _ends_at_once(agent: AbstractAgent[Any, Any]) -> bool:
    """Whether no output function, validator or hook of the user's runs after the final response."""
    return (
        isinstance(agent.output_type, type)
        and not getattr(agent, "_output_validators", True)  # Pydantic AI has no public way to ask.
        and all(type(each).__name__ in _IN_EVERY_AGENT for each in agent.root_capability.capabilities)
    )


def _history(step: WorkflowStep, context: WorkflowFunctionContext) -> list[ModelMessage] | None:
    kept = stored_state(context.state).get(step.history_key) if step.history_key else None
    if kept is None:
        return None
    try:
        messages = list(map(_as_message, kept)) if isinstance(kept, list) else kept
        return ModelMessagesTypeAdapter.validate_json(msgspec.json.encode(messages))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValidationError(
            f"Step {step.name!r} cannot continue {step.history_key!r}, which must be a list of Pydantic AI messages "
            f"or of {{'role': ..., 'content': ...}}. At {list(first['loc'])}: {first['msg']}."
        ) from None


def _as_message(kept: JsonValue) -> JsonValue:
    """Other kinds of agent keep a role and a content."""
    match kept:
        case {"role": "user" | "system" as role, "content": content}:
            return {"kind": "request", "parts": [{"part_kind": f"{role}-prompt", "content": as_text(content)}]}
        case {"role": "assistant", "content": content}:
            return {"kind": "response", "parts": [{"part_kind": "text", "content": as_text(content)}]}
    return kept
