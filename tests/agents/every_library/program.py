"""One run of an agent whose tools note their calls in a file, for a test to kill.

python -m tests.agents.every_library.program LIBRARY STORE FOLDER MODEL_URL
"""

import asyncio
import contextlib
import sys
from pathlib import Path

from tests.agents.libraries import LIBRARIES
from waypost import WorkflowConflictError, WorkflowGraph, WorkflowStep


def called(folder):
    return sorted((folder / "notes").read_text().split()) if (folder / "notes").exists() else []


def boss(library, folder, url):
    """It looks orders up itself, and leaves refunds to a clerk."""

    async def look_up(order: int) -> str:
        with (folder / "notes").open("a") as notes:
            print(order, file=notes)
        while (folder / f"hold-{order}").exists():
            await asyncio.sleep(0.01)
        return f"Order {order} has shipped."

    clerk = library.agent(url, [look_up], instructions="Clerk.")
    return library.agent(url, [look_up, library.as_tool(clerk)], instructions="Boss.", name="boss")


async def serve(library, store, folder, url):
    """Start the one run, or continue it, with someone reading its tokens."""
    step = WorkflowStep("work", boss(LIBRARIES[library], Path(folder), url), output_key="out")
    workflow = WorkflowGraph(name="flow", steps=[step], edges=[], checkpoint_store=store, lease_ttl_ms=2000)
    while True:
        with contextlib.suppress(WorkflowConflictError):  # On Postgres, until a dead owner's lease has expired.
            return await workflow.stream(prompt="Help.", idempotency_key="ticket").result()
        await asyncio.sleep(0.05)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
