"""Asking for a higher budget before a model request."""

import msgspec

from waypost.calls.frame import Frame
from waypost.calls.waits import Pause
from waypost.history.calls import Ask
from waypost.history.records import Wait
from waypost.history.values import JsonObject

_SCHEMA: JsonObject = {
    "type": ["object", "null"],
    "properties": {
        "max_tokens": {"type": ["integer", "null"], "minimum": 1},
        "max_cost_usd": {"type": ["number", "null"], "exclusiveMinimum": 0},
    },
    "additionalProperties": False,
}


async def check_budget(frame: Frame) -> None:
    """Call it in the frame's own task."""
    while (budget := frame.journal.host.budget) and (reason := budget.reached(usage := frame.journal.host.usage)):
        payload = msgspec.to_builtins({"usage": usage, "budget": budget, "proposed": budget.raised(usage)})
        ask = Ask(Wait("budget", "", budget.hash), None, f"{reason} Raise it?", payload, {"schema": _SCHEMA})
        await frame.make(Pause("budget", "A higher budget", ask))


async def check_budget_if_spender(frame: Frame, label: str) -> None:
    """A task or a `once` is taken for a model request from the time that a call of its name has reported usage."""
    if frame.journal.host.budget and label in frame.journal.host.spenders:
        await check_budget(frame)
