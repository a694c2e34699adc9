"""examples/web_app.py, under uvicorn on loopback."""

import contextlib
import json
import os
import re
import signal
import sys
from pathlib import Path

import httpx

from tests.servers.tether import Tethered
from tests.workers.kit import until

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "Five things that nobody tells you about bees"


@contextlib.asynccontextmanager
async def serving(store_url, log):
    command = [sys.executable, "-m", "uvicorn", "web_app:app", "--app-dir", EXAMPLES, "--host", "127.0.0.1"]
    command += ["--port", "0", "--timeout-graceful-shutdown", "1"]
    environment = os.environ | {"WAYPOST_STORE": str(store_url)}
    with log.open("w") as output, Tethered(command, env=environment, stdout=output, stderr=output) as server:
        found = await until(lambda: server.poll() or re.search(r"http://127\.0\.0\.1:\d+", log.read_text()))
        assert server.poll() is None, log.read_text()
        async with httpx.AsyncClient(base_url=found[0], timeout=60, trust_env=False) as http:
            yield server, http


async def start(http, topic="bees", key="first"):
    return await http.post("/runs", json={"topic": topic}, headers={"Idempotency-Key": key})


async def events(http, run_id, *, after=None, until_asked=False):
    seen, headers = [], {} if after is None else {"Last-Event-ID": str(after)}
    async with http.stream("GET", f"/runs/{run_id}/events", headers=headers) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: "):
                seen.append(json.loads(line.removeprefix("data: ")))
                if until_asked and seen[-1]["type"] == "workflow-interrupt":
                    break
    return seen


async def answer_url(http):
    [item] = (await http.get("/inbox")).json()["items"]
    assert item["interrupt"]["payload"] == {"write": TEXT}
    return f"/runs/{item['run_id']}/answers/{item['interrupt']['interrupt_id']}"


async def test_a_run_is_started_streamed_and_approved_across_a_killed_server(store_url, tmp_path):
    async with serving(store_url, tmp_path / "log") as (server, http):
        run_id = (await start(http)).json()["run_id"]
        before = await events(http, run_id, until_asked=True)
        assert "".join(event["data"] for event in before if event["kind"] == "token").strip() == TEXT
        server.kill()

    async with serving(store_url, tmp_path / "log") as (server, http):
        assert (await start(http)).json() == {"run_id": run_id}
        assert (await http.post(await answer_url(http), json={"approved": True})).status_code == 204
        after = await events(http, run_id, after=before[-1]["position"])
        positions = [event["position"] for event in before + after if event["kind"] == "transition"]
        assert positions == list(range(len(positions)))
        assert (await http.get(f"/runs/{run_id}")).json()["text"] == f"Published: {TEXT}"
        ended = await http.get(f"/runs/{run_id}/events", headers={"Last-Event-ID": str(positions[-1])})
        assert ended.status_code == 204


async def test_mistakes_get_their_status_a_refusal_holds_and_sigterm_ends_it_with_a_stream_open(tmp_path):
    async with serving(tmp_path / "waypost.db", tmp_path / "log") as (server, http):
        run_id = (await start(http)).json()["run_id"]
        assert (await start(http, topic="moss")).status_code == 409
        assert (await start(http, key="k" * 1000)).status_code == 422
        for path in "/runs/nothing", "/runs/nothing/events":
            missing = await http.get(path)
            assert missing.status_code == 404 and str(tmp_path) not in missing.text
        await events(http, run_id, until_asked=True)
        url = await answer_url(http)
        bodies = {}, {"approved": "no"}, {"approved": False}, {"approved": True}
        assert [(await http.post(url, json=body)).status_code for body in bodies] == [422, 422, 204, 409]
        assert (await events(http, run_id))[-1]["status"] == "cancelled"

        async with http.stream("GET", f"/runs/{(await start(http, key='second')).json()['run_id']}/events"):
            server.send_signal(signal.SIGTERM)
            await until(lambda: server.poll() is not None)
        assert "Application shutdown complete" in (tmp_path / "log").read_text()
