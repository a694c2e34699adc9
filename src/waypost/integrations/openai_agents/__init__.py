"""Agents of the OpenAI Agents SDK in workflows, with each model request and tool call recorded.

An agent is a step as it is: `WorkflowStep("triage", agent)`. A step or a task that calls `Runner` by hand does so
inside `with recorded():`.
"""

from waypost.integrations.openai_agents.runner import install
from waypost.integrations.openai_agents.step import run_step, stopped_turn
from waypost.integrations.recorder.dialogue import recorded

__all__ = ["recorded", "run_step", "stopped_turn"]

install()
