"""An agent as a whole step: from the step's input and history to its output and new messages."""

from collections.abc import Mapping
from typing import Any, cast

from pydantic_ai import ModelSettings, UsageLimitExceeded, UsageLimits
from pydantic_ai.agent import AbstractAgent

from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.recording import Recording
from waypost.definition.steps import WorkflowStep
from waypost.definition.typed_state import StepTypes
from waypost.history.records import Record
from waypost.history.values import JsonObject, JsonValue
from waypost.integrations.pydantic_ai import contents
from waypost.integrations.pydantic_ai.durability import LastWord, WaypostDurability
from waypost.integrations.pydantic_ai.history import History
from waypost.integrations.recorder import steps, stopped
from waypost.scheduler.jobs import Completed

_IN_EVERY_AGENT = ("ToolSearch", "PendingMessageDrainCapability")


async def run_step(step: WorkflowStep, context: WorkflowFunctionContext, types: StepTypes | None) -> Completed:
    agent = cast(AbstractAgent[Any, Any], step.agent)
    durability = LastWord() if step.history_key and _ends_at_once(agent) else WaypostDurability()
    prompt, history = await contents.prompt_of(context.input), History(step)
    try:
        result = await agent.run(
            prompt,
            message_history=await history.load(agent, context, prompt),
            deps=context.deps,
            model_settings=None if step.max_retries is None else ModelSettings(max_retries=step.max_retries),
            # A budget asks before it stops an agent, so it takes the place of the limit that would fail one.
            usage_limits=UsageLimits(request_limit=None) if Recording().has_budget else None,
            capabilities=None if WaypostDurability.from_agent(agent) else [durability],
            infer_name=False,
        )
    except UsageLimitExceeded as error:
        error.add_note(steps.LIMIT_NOTE)
        raise
    completed = steps.completed(step, types, result.output, str(agent.name or ""))
    completed.child_run_id = result.run_id
    if step.history_key:
        history.keep(completed, result.all_messages())
    return completed


def _ends_at_once(agent: AbstractAgent[Any, Any]) -> bool:
    """Whether no output function, validator or hook of the user's runs after the final response."""
    return (
        isinstance(agent.output_type, type)
        and not getattr(agent, "_output_validators", True)  # Pydantic AI has no public way to ask.
        and all(type(each).__name__ in _IN_EVERY_AGENT for each in agent.root_capability.capabilities)
    )


def stopped_turn(given: JsonValue, records: Mapping[str, Record]) -> list[JsonValue]:
    asked = [{"part_kind": "user-prompt", "content": contents.content_of(given)}]
    kept: list[JsonValue] = [] if given is None else [{"kind": "request", "parts": asked}]
    for exchange in stopped.exchanges(records):
        response = dict(exchange.response.get("response", exchange.response))  # One that was streamed is wrapped.
        response.pop("request", None)
        if calls := [part for part in response["parts"] if part["part_kind"] == "tool-call"]:
            kept += [response, {"kind": "request", "parts": [_closed(exchange, call) for call in calls]}]
    return kept


def _closed(exchange: stopped.Exchange, call: JsonObject) -> JsonObject:
    match outcome := exchange.outcome(call["tool_name"], call["tool_call_id"]):
        case {"result": {"kind": "tool-return", "return_value": content}} | {"result": content} | {"message": content}:
            pass
        case _:
            content = outcome
    named = {key: call[key] for key in ("tool_name", "tool_call_id")}
    return {"part_kind": "tool-return", "content": content, **named}
