import asyncio
import contextlib
import signal
import sys
import threading
from pathlib import Path

from tests.agents.every_library.program import called, front_desk, serve
from tests.agents.libraries import comparable
from tests.agents.model_server import calls
from tests.inside_steps.flows import output
from tests.servers.tether import Tethered
from waypost import WorkflowClient, open_store

REPLIES = {
    "Front.": [calls(transfer_to_boss={})],
    "Boss.": [
        calls(track={"order": 0}),
        calls(("look_up", {"order": 1}), ("look_up", {"order": 2}), delegate={"input": "3?"}),
        "All sent.",
    ],
    "Clerk.": [calls(look_up={"order": 3}), "It has shipped."],
}


def script(request):
    made = [message["tool_calls"][0]["function"]["name"] for message in request["messages"] if "tool_calls" in message]
    return REPLIES[request["messages"][0]["content"]][len(made) - made.count("transfer_to_boss")]


async def test_after_a_kill_only_the_calls_in_flight_are_made_again(library, server, tmp_path):
    """A handoff and an MCP tool's call are done. In flight are one of three parallel tools, and the second request of
    an agent that is another of them.
    """
    server.script, folder, store_url = script, tmp_path / "killed", str(tmp_path / "store.db")
    async with contextlib.AsyncExitStack() as stack:
        await library.talk(await front_desk(library, tmp_path, server.url, stack), "Help.")
    plain, server.requests = server.requests, []
    stalled, killed = threading.Event(), threading.Event()

    def stall_the_clerks_second(request):
        if script(request) == "It has shipped.":
            stalled.set()
            killed.wait(60)
        return script(request)

    server.script = stall_the_clerks_second
    folder.mkdir()
    (folder / "hold-2").touch()
    command = [sys.executable, "-m", "tests.agents.every_library.program", library.name, store_url, folder, server.url]
    with Tethered(command, cwd=Path(__file__).parents[3]) as process:
        while not stalled.is_set():
            assert process.poll() is None
            await asyncio.sleep(0.02)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    killed.set()
    (folder / "hold-2").unlink()

    async with open_store(store_url) as store:
        assert [run.status for run in await WorkflowClient(store).runs()] == ["running"]
        result = await serve(library.name, store, folder, server.url)
    assert (output(result), result.usage.requests, called(folder)) == ("All sent.", 6, ["0", "1", "2", "2", "3"])
    assert comparable(server.requests) == comparable([*plain[:5], *plain[4:]])
