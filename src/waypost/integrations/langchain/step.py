"""An agent as a whole step: from the step's input and history to its output and new messages."""

import itertools
from collections.abc import Mapping
from typing import Any

from waypost.calls.context import WorkflowFunctionContext
from waypost.definition.steps import WorkflowStep
from waypost.definition.typed_state import StepTypes
from waypost.errors import ValidationError
from waypost.history.records import Record
from waypost.history.values import JsonValue
from waypost.integrations.langchain import messages, runs, tools
from waypost.integrations.recorder import files, steps, stopped
from waypost.integrations.recorder.dialogue import recorded
from waypost.scheduler.jobs import Completed

_WHOSE = "LangChain"


async def run_step(step: WorkflowStep, context: WorkflowFunctionContext, types: StepTypes | None) -> Completed:
    agent: Any = step.agent
    if not runs.is_agent(agent):
        raise ValidationError(
            f"Step {step.name!r} is a LangGraph graph, but no agent of create_agent. Invoke it in a task, whose result "
            "is recorded as a whole, or make steps of its nodes."
        )
    kept = steps.kept_history(step, context, _WHOSE)
    try:
        history = await messages.load(kept)
    except (ValueError, LookupError, TypeError, NotImplementedError) as error:
        raise steps.unfit_history(step, _WHOSE, str(error).splitlines()[0].rstrip(".")) from None
    given = [*(each.model_copy() for each in history), *await messages.load(_asked(context.input))]
    with recorded(steps.STEP_AGENT):
        result = await agent.ainvoke({"messages": given}, context=context.deps)
    everything = result["messages"]
    completed = steps.completed(step, types, _output(result), None if agent.name == "LangGraph" else agent.name)
    if step.history_key:
        # The graph gives an id to each message that has none.
        is_continued = len(everything) >= len(history) and all(
            vars(before) | {"id": after.id} == vars(after) for before, after in zip(history, everything, strict=False)
        )
        new = [messages.dump(each) for each in everything[len(history) * is_continued :]]
        steps.keep_messages(step, completed, new, replace=not is_continued)
    return completed


def _asked(given: JsonValue) -> list[JsonValue]:
    return [] if given is None else [{"type": "human", "data": {"content": messages.content_of(given)}}]


def _output(result: dict[str, Any]) -> object:
    if result.get("structured_response") is not None:
        return result["structured_response"]
    last = result["messages"][-1]
    blocks = [] if isinstance(last.content, str) else files.without_bytes(last.content_blocks)
    return files.with_text(str(last.text), list(filter(None, (files.file_in(each.get("base64")) for each in blocks))))


def stopped_turn(given: JsonValue, records: Mapping[str, Record]) -> list[JsonValue]:
    kept, exchanges = _asked(given), list(stopped.exchanges(records))
    for exchange in filter(_calls_of, exchanges):
        kept.append(exchange.response["message"])
        # Middleware may have asked a model before the tools ran. Their calls are then on record under that turn.
        asides = list(itertools.takewhile(lambda each: not _calls_of(each), exchanges[exchange.turn :]))
        for call in _calls_of(exchange):
            which = call["name"], call["id"] or ""
            outcome = next((each for each in asides if each.has_call(*which)), exchange).outcome(*which)
            told = [] if isinstance(outcome, str) else tools.told_of(outcome)
            data = {"content": outcome if isinstance(outcome, str) else "", "tool_call_id": call["id"]}
            kept += told or [{"type": "tool", "data": data | {"name": call["name"]}}]
    return kept


def _calls_of(exchange: stopped.Exchange) -> list[JsonValue]:
    return list(exchange.response["message"]["data"].get("tool_calls", ()))
