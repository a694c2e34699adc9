import asyncio
import signal
import sys
import threading
from pathlib import Path

import pytest

from tests.agents.model_server import INPUT_TOKENS, calls, in_turn
from tests.agents.shop import called, clerk, notes, serve, tool_results
from tests.inside_steps.flows import alone, output
from tests.servers.tether import Tethered
from waypost import WorkflowClient, open_store, resume_workflow
from waypost.testing import SkippingClock

WEEK_MS = 7 * 86_400_000


@pytest.fixture
def start(server, store_url, tmp_path):
    command = [sys.executable, "-m", "tests.agents.shop", store_url, tmp_path, server.url]
    return lambda: Tethered(command, cwd=Path(__file__).parents[2])


async def kill_when(process, condition):
    while not condition():
        assert process.poll() is None
        await asyncio.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL


async def test_after_a_kill_only_the_call_in_flight_is_made_again(server, start, store_url, tmp_path):
    script = in_turn(*(calls(look_up={"order": order}) for order in (1, 2, 3)), "All three have shipped.")
    third_request, killed = threading.Event(), threading.Event()

    def stall_the_third(request):
        if len(tool_results(request)) == 2:
            third_request.set()
            killed.wait(60)
        return script(request)

    server.script = stall_the_third
    (tmp_path / "hold-2").touch()
    with start() as process:
        await kill_when(process, lambda: ("look_up", 2) in called(tmp_path))
    (tmp_path / "hold-2").unlink()
    with start() as process:
        await kill_when(process, third_request.is_set)
    killed.set()

    async with open_store(store_url) as store:
        result = await serve(store, tmp_path, server.url)
    assert output(result) == "All three have shipped."
    assert [len(tool_results(request)) for request in server.requests] == [0, 1, 2, 2, 3]
    assert [order for _, order in called(tmp_path)] == [1, 2, 2, 3]
    first, second, second_again, third = [key for _, _, key in notes(tmp_path)]
    assert second == second_again and len({first, second, third}) == 3
    assert (result.usage.requests, result.usage.input_tokens) == (4, 4 * INPUT_TOKENS)


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
async def test_a_call_is_approved_a_week_later_from_another_process(server, start, store_url, tmp_path):
    server.script = in_turn(calls(look_up={"order": 7}), calls(refund={"amount": 40}), "It is on its way back.")
    with start() as process:
        assert process.wait() == 0

    async with open_store(store_url) as store:
        [waiting] = await WorkflowClient(store).runs()
        [question] = (await WorkflowClient(store).get(waiting.run_id)).interrupts
        assert question.payload == {"tool": "refund", "arguments": {"amount": 40}}
        assert called(tmp_path) == [("look_up", 7)]
        with SkippingClock(auto=False) as clock:
            clock.advance(WEEK_MS)
            workflow = alone(clerk(server.model()), store)
            result = await resume_workflow(workflow, waiting.run_id, approval_id=question.interrupt_id, deps=tmp_path)
    assert output(result) == "It is on its way back."
    assert (called(tmp_path), len(server.requests)) == ([("look_up", 7), ("refund", 40)], 3)
