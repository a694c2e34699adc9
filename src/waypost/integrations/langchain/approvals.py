"""A graph's interrupts as questions of the step: those of `HumanInTheLoopMiddleware`, and any other."""

import asyncio
from collections.abc import Sequence
from typing import Any

import pydantic
from langchain_core.messages import ToolCall
from langgraph.types import Interrupt

from waypost.calls.recording import Recording
from waypost.errors import WorkflowRejectedError
from waypost.history.values import JsonObject, JsonValue, printable, to_json
from waypost.integrations.langchain.conversation import Conversation
from waypost.integrations.recorder.approvals import PendingCall
from waypost.integrations.recorder.records import Spot

_DECISIONS = ("approve", "edit", "reject", "respond")


async def answers(conversation: Conversation, interrupts: Sequence[Interrupt]) -> dict[str, Any]:
    """All of a response's calls are asked about together, and can be answered in any order."""
    await conversation.keep_conversation()
    given = await asyncio.gather(*(_answer(conversation, each) for each in interrupts))
    return {each.id: answer for each, answer in zip(interrupts, given, strict=True)}


async def _answer(conversation: Conversation, interrupt: Interrupt) -> JsonValue:
    match interrupt.value:
        case {"action_requests": actions, "review_configs": reviews}:
            calls = _calls_of(actions, conversation.calls)
            allowed = [review["allowed_decisions"] for review in reviews]
            deciding = (_decision(conversation, *each) for each in zip(calls, allowed, strict=True))
            return {"decisions": await asyncio.gather(*deciding)}
        case {"type": "tool_approval", "name": name, "args": arguments, "tool_call_id": call_id}:
            schema = repr(interrupt.response_schema)
            kinds = [kind for kind in _DECISIONS if f"'const': '{kind}'" in schema]
            return await _decision(conversation, ToolCall(name=name, args=arguments, id=call_id), kinds)
    return await Recording().ask(
        f"{conversation.place(Spot(conversation.turn))}/interrupt",
        to_json(interrupt.value, "An interrupt's value"),
        reason=interrupt.value if isinstance(interrupt.value, str) else "The agent has a question.",
        schema=to_json(interrupt.response_schema) if isinstance(interrupt.response_schema, dict) else None,
        metadata={"name": "interrupt"},
    )


def _calls_of(actions: list[JsonObject], calls: list[ToolCall]) -> list[ToolCall]:
    """The middleware names no ids, but keeps the model's order."""
    remaining, found = list(calls), []
    for index, action in enumerate(actions):
        call = next(
            (each for each in remaining if (each["name"], each["args"]) == (action["name"], action["args"])), None
        )
        if call:
            remaining.remove(call)
        found.append(call or ToolCall(name=action["name"], args=action["args"], id=str(index)))
    return found


async def _decision(conversation: Conversation, call: ToolCall, allowed: Sequence[str]) -> JsonObject:
    name, tool = call["name"], conversation.tools.get(call["name"])
    pending = PendingCall(conversation.place(conversation.spot_of(call)), name, call["id"] or "", call["args"])
    model: Any = tool.tool_call_schema if tool else {"type": "object"}

    def problems_of(arguments: JsonObject) -> list[JsonObject]:
        try:
            if not isinstance(model, dict):
                model.model_validate(arguments)
        except pydantic.ValidationError as error:
            return [{"path": list(each["loc"]), "message": printable(each["msg"])} for each in error.errors()]
        return []

    try:
        if "approve" not in allowed and "edit" not in allowed:
            answer = await pending.result()
            return {"type": "respond", "message": str(answer)} if "respond" in allowed else {"type": "reject"}
        schema = model if isinstance(model, dict) else model.model_json_schema()
        corrected = await pending.approval(schema if "edit" in allowed else None, problems_of)
    except WorkflowRejectedError as refusal:
        if "reject" not in allowed:
            raise
        return {"type": "reject", **({"message": refusal.reason} if refusal.reason else {})}
    if corrected or "approve" not in allowed:
        return {"type": "edit", "edited_action": {"name": name, "args": corrected or call["args"]}}
    return {"type": "approve"}
