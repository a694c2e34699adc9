"""Pydantic AI agents in workflows, with each model request and tool call recorded.

An agent is a step as it is: `WorkflowStep("triage", agent)`. One that a function step calls by hand takes
`capabilities=[WaypostDurability()]`.
"""

from waypost.integrations.pydantic_ai.durability import WaypostDurability
from waypost.integrations.pydantic_ai.step import run_step, stopped_turn

__all__ = ["WaypostDurability", "run_step", "stopped_turn"]
