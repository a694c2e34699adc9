"""Summarise a folder of documents each night, within a provider's limits, while people's own requests go first.

    waypost worker examples/nightly_batch.py                  # on as many machines as you like
    waypost schedules trigger nightly                         # or wait until two in the morning
    waypost start examples/nightly_batch.py:summarise --prompt "Some text" --priority 10
    waypost status

It reads `documents/TENANT/*.txt`, and names the model in MODEL. It needs `waypost[pydantic-ai]`.
"""

import os
from pathlib import Path

from pydantic_ai import Agent

from waypost import Limit, Schedule, SequentialAgent, WorkflowRetryPolicy, WorkflowStep, start_workflow

HOUR_MS = 3_600_000

provider = Limit("provider", requests_per_minute=500, tokens_per_minute=200_000)
fair_share = Limit("summaries", concurrency=10, per_tenant=True)

writer = Agent(
    os.environ.get("MODEL", "openai:gpt-5"),
    instructions="Summarise the document in three sentences.",
    model_settings={"max_tokens": 400},
    defer_model_check=True,
)
summarise = SequentialAgent(
    name="summarise",
    steps=[WorkflowStep("summary", writer, limit=[provider, fair_share], retry_policy=WorkflowRetryPolicy(5))],
)


async def queue_documents(ctx):
    """The keys make it safe to run this again after a crash."""
    paths = sorted(Path("documents").glob("*/*.txt"))
    for path in paths:
        await start_workflow(
            summarise,
            prompt=path.read_text("utf-8"),
            tenant=path.parent.name,
            priority=-1,
            timeout_ms=20 * HOUR_MS,  # Tomorrow's batch has the document again.
            idempotency_key=f"{ctx.state['tick']} {path}",
            metadata={"document": path.name, "night": ctx.state["tick"][:10]},
        )
    return f"Queued {len(paths)} documents."


batch = SequentialAgent(name="batch", steps=[queue_documents])
nightly = Schedule("nightly", batch, "0 2 * * *", timezone="Europe/Berlin")
