"""One run of an agent whose tools note their calls in a file, for a test to kill.

python -m tests.agents.every_library.program LIBRARY STORE FOLDER MODEL_URL
"""

import asyncio
import contextlib
import sys
from pathlib import Path

from tests.agents.libraries import LIBRARIES
from waypost import WorkflowGraph, WorkflowStep


def called(folder):
    return sorted((folder / "notes").read_text().split()) if (folder / "notes").exists() else []


async def front_desk(library, folder, url, stack):
    """It hands over to a boss, who has an MCP server, a tool of its own, and a clerk as a tool."""

    async def look_up(order: int) -> str:
        with (folder / "notes").open("a") as notes:
            print(order, file=notes)
        while (folder / f"hold-{order}").exists():
            await asyncio.sleep(0.01)
        return f"Order {order} has shipped."

    clerk = library.agent(url, [look_up], instructions="Clerk.")
    command = [sys.executable, str(Path(__file__).parents[1] / "mcp_server.py"), str(folder / "notes")]
    tools = await library.with_mcp(command, stack, [look_up, library.as_tool(clerk)])
    return library.handing_over(url, instructions="Boss.", **tools)


async def serve(library, store, folder, url):
    """Start the one run, or continue it, with someone reading its tokens."""
    async with contextlib.AsyncExitStack() as stack:
        step = WorkflowStep("work", await front_desk(LIBRARIES[library], Path(folder), url, stack), output_key="out")
        workflow = WorkflowGraph(name="flow", steps=[step], edges=[], checkpoint_store=store)
        return await workflow.stream(prompt="Help.", idempotency_key="ticket").result()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
