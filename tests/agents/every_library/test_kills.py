import asyncio
import signal
import sys
import threading
from pathlib import Path

from tests.agents.every_library.program import boss, called, serve
from tests.agents.libraries import comparable
from tests.agents.model_server import calls, in_turn
from tests.agents.shop import tool_results
from tests.inside_steps.flows import output
from tests.servers.tether import Tethered
from waypost import WorkflowClient, open_store

SCRIPTS = {
    "Boss.": in_turn(
        calls(("look_up", {"order": 1}), ("look_up", {"order": 2}), delegate={"input": "3?"}), "All sent."
    ),
    "Clerk.": in_turn(calls(look_up={"order": 3}), "It has shipped."),
}


def script(request):
    return SCRIPTS[request["messages"][0]["content"]](request)


async def test_after_a_kill_only_the_calls_in_flight_are_made_again(library, server, tmp_path):
    """In flight are one of three parallel tools, and the second request of an agent that is another of them."""
    server.script, folder, store_url = script, tmp_path / "killed", str(tmp_path / "store.db")
    await library.talk(boss(library, tmp_path, server.url), "Help.")
    plain, server.requests = server.requests, []
    stalled, killed = threading.Event(), threading.Event()

    def stall_the_clerks_second(request):
        if len(tool_results(request)) == 1:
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
    assert (output(result), result.usage.requests, called(folder)) == ("All sent.", 4, ["1", "2", "2", "3"])
    assert comparable(server.requests) == comparable([*plain[:3], *plain[2:]])
