import asyncio
import re
import signal
import socket
import sys

import httpx
import pytest

from tests.ui import flows
from tests.ui.browsing import served
from tests.ui.calling import approval
from waypost import ValidationError, WorkflowClient, open_store
from waypost.ui import serve


async def test_the_command_prints_a_loopback_link_continues_runs_and_stops_on_ctrl_c(tmp_path):
    url = str(tmp_path / "waypost.db")
    async with open_store(url) as store:
        waiting = await flows.run(flows.gated, store)
        command = [sys.executable, "-m", "waypost", "ui", flows.__file__, "--port", "0", "--store", url]
        process = await asyncio.create_subprocess_exec(*command, stdout=-1, stderr=-1)
        try:
            line = (await process.stdout.readline()).decode()
            base, token = re.fullmatch(r"Waypost inspector: (http://127\.0\.0\.1:\d+)/#token=(\S+)\n", line).groups()
            async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
                path, headers = f"{base}/api/runs/{waiting.run_id}/answer", {"Authorization": f"Bearer {token}"}
                assert (await http.post(path, json=approval(waiting), headers=headers)).status_code == 200
            assert (await WorkflowClient(store).wait(waiting.run_id, until_finished=True)).text == "paid 42"
        finally:
            process.send_signal(signal.SIGINT)
            _, errors = await process.communicate()
        assert b"Traceback" not in errors
        assert not await WorkflowClient(store).is_served(flows.gated.definition_digest)


@pytest.mark.parametrize("read_only", [False, True])
async def test_it_runs_a_worker_unless_it_is_read_only(read_only):
    async with open_store("memory://") as store, served(store, workflows=flows.gated, read_only=read_only):
        assert await WorkflowClient(store).is_served(flows.gated.definition_digest) != read_only


async def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ValidationError, match=f"port {port}.*Choose another"):
            await serve(port=port)
