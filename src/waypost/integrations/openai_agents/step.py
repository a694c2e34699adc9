"""An agent as a whole step: from the step's input and history to its output and new items."""

from collections.abc import Mapping
from typing import Any, cast

from agents import Agent, MaxTurnsExceeded, Runner, RunResult

from waypost.calls.context import WorkflowFunctionContext
from waypost.calls.recording import Recording
from waypost.definition.steps import WorkflowStep
from waypost.definition.typed_state import StepTypes
from waypost.history.records import Record
from waypost.history.values import JsonValue
from waypost.integrations.openai_agents.runner import install
from waypost.integrations.openai_agents.tools import content_of, told_of
from waypost.integrations.recorder import files, steps, stopped
from waypost.integrations.recorder.dialogue import recorded
from waypost.scheduler.jobs import Completed

_WHOSE = "OpenAI Agents SDK"


async def run_step(step: WorkflowStep, context: WorkflowFunctionContext, types: StepTypes | None) -> Completed:
    agent, history = cast(Agent[Any], step.agent), steps.kept_history(step, context, _WHOSE)
    for index, item in enumerate(history):
        if not ("type" in item or {"role", "content"} <= item.keys()):
            raise steps.unfit_history(step, _WHOSE, f"The item at {index} is neither")
    items = await files.with_bytes([*history, *_asked(context.input)])
    # A budget asks before it stops an agent, so it takes the place of the limit that would fail one.
    limits: dict[str, Any] = {"max_turns": None} if Recording().has_budget else {}
    install()
    try:
        with recorded(steps.STEP_AGENT):
            result = await Runner.run(agent, items, context=context.deps, **limits)
    except MaxTurnsExceeded as error:
        error.add_note(steps.LIMIT_NOTE)
        raise
    completed = steps.completed(step, types, _output(result), result.last_agent.name)
    if step.history_key:
        everything = result.to_input_list()
        is_continued = everything[: len(history)] == items[: len(history)]
        steps.keep_messages(step, completed, everything[len(history) * is_continued :], replace=not is_continued)
    return completed


def _asked(given: JsonValue) -> list[JsonValue]:
    return [] if given is None else [{"role": "user", "content": content_of(given)}]


def _output(result: RunResult) -> object:
    if not isinstance(result.final_output, str):
        return result.final_output
    drawn = [item.to_input_item() for item in result.new_items if _type_of(item.raw_item) == "image_generation_call"]
    images = [files.file_in(item.get("result")) for item in files.without_bytes(drawn)]
    return files.with_text(result.final_output, list(filter(None, images)))


def _type_of(item: object) -> object:
    return item.get("type") if isinstance(item, dict) else getattr(item, "type", None)


def stopped_turn(given: JsonValue, records: Mapping[str, Record]) -> list[JsonValue]:
    items = _asked(given)
    for exchange in stopped.exchanges(records):
        output = exchange.response["output"]
        calls = [item for item in output if item.get("type") == "function_call"]
        items += output if calls else []
        for call in calls:
            outcome = exchange.outcome(call["name"], call["call_id"])
            told = outcome if isinstance(outcome, str) else told_of(outcome)
            items.append({"call_id": call["call_id"], "output": told, "type": "function_call_output"})
    return items
