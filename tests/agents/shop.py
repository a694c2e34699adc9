"""An agent whose tools note their calls in a file, so that any process can run it and a test can count them.

python -m tests.agents.shop STORE FOLDER MODEL_URL
"""

import asyncio
import contextlib
import json
import sys
import time
from pathlib import Path

from pydantic_ai import Agent, RunContext

from tests.agents.model_server import model_at
from waypost import WorkflowConflictError, WorkflowGraph, WorkflowStep, current_step


def note(ctx, argument):
    with (ctx.deps / "notes").open("a") as notes:
        print(json.dumps([ctx.tool_name, argument, current_step().effect_key]), file=notes)


def notes(folder):
    """The name, argument and idempotency key of each call."""
    path = folder / "notes"
    return [tuple(json.loads(line)) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def called(folder):
    return [(name, argument) for name, argument, _ in notes(folder)]


def clerk(model, **options):
    agent = Agent(model, name="clerk", deps_type=Path, **options)

    @agent.tool
    def look_up(ctx: RunContext[Path], order: int) -> str:
        note(ctx, order)
        while (ctx.deps / f"hold-{order}").exists():
            time.sleep(0.005)
        return f"Order {order} has shipped."

    @agent.tool(requires_approval=True)
    async def refund(ctx: RunContext[Path], amount: int) -> str:
        note(ctx, amount)
        return f"Refunded {amount}."

    return agent


def tool_results(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


async def serve(store, folder, url):
    """Start the one run, or continue it."""
    step = WorkflowStep("work", clerk(model_at(url)), output_key="out")
    workflow = WorkflowGraph(name="flow", steps=[step], edges=[], checkpoint_store=store, lease_ttl_ms=2000)
    while True:
        with contextlib.suppress(WorkflowConflictError):  # On Postgres, until a dead owner's lease has expired.
            return await workflow.run(prompt="Help.", deps=Path(folder), idempotency_key="ticket")
        await asyncio.sleep(0.05)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
