"""What Waypost asks of an engine's API, seen by a proxy in front of the real server."""

import asyncio
import contextlib
import http.server
import threading
import uuid
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest

from tests.engines import servers
from tests.engines.cluster import until
from tests.engines.flows import WORKFLOWS, notes
from waypost import WorkflowStepRequest
from waypost.engines import open_adapter
from waypost.errors import WorkflowEngineError

pytestmark = pytest.mark.timeout(2 * servers.PATIENCE_S)


@contextlib.contextmanager
def proxy(target, seen, key=None):
    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            seen.append(self.path)
            reply = httpx.Response(401)
            if key is None or self.headers["authorization"] == f"Bearer {key}":
                url, headers = f"http://{target}{self.path}", dict(self.headers)
                reply = httpx.request(self.command, url, content=body, headers=headers, timeout=60, trust_env=False)
            self.send_response(reply.status_code)
            self.send_header("content-type", reply.headers.get("content-type", "text/plain"))
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = do_PATCH = forward

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 100

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def held_step(folder):
    digest, state = WORKFLOWS["hold"].definition_digest, {"folder": str(folder)}
    return WorkflowStepRequest("hold", "1", digest, uuid.uuid4().hex, "step", "step", state=state)


async def test_restate_gets_the_api_key_at_its_ingress_and_its_admin_api(cluster, tmp_path, monkeypatch):
    with servers.restate() as server, contextlib.ExitStack() as stack:
        parts = urlsplit(server)
        targets = parts.netloc, parse_qs(parts.query)["admin"][0]
        ingress, admin = (stack.enter_context(proxy(target, [], key="key_right")) for target in targets)
        url = f"restate://{ingress}?admin={admin}&listen=127.0.0.1:0"
        for key, advice in ("", "set RESTATE_AUTH_TOKEN"), ("key_wrong", "refused the key"):
            monkeypatch.setenv("RESTATE_AUTH_TOKEN", key)
            with pytest.raises(WorkflowEngineError, match=advice) as refusal:
                await open_adapter(url).dispatch(held_step(tmp_path))
            assert "key_wrong" not in str(refusal.value)
        monkeypatch.setenv("RESTATE_AUTH_TOKEN", "key_right\n")
        cluster.start("serve", url).until_serving()
        (tmp_path / "go").touch()
        assert (await open_adapter(url).dispatch(held_step(tmp_path))).status == "completed"


async def test_ten_running_steps_and_their_worker_stay_within_prefects_smallest_plan(cluster, tmp_path):
    seen = []
    with servers.prefect() as server, proxy(urlsplit(server).netloc, seen) as address:
        cluster.start("serve", url := f"prefect://{address}/api").until_serving()
        adapter = open_adapter(url)
        steps = asyncio.gather(*(adapter.dispatch(held_step(tmp_path)) for _ in range(10)))
        await until(lambda: len(notes(tmp_path, "charge")) == 10)
        await asyncio.sleep(5)
        seen.clear()
        await asyncio.sleep(12)
        quiet = seen.copy()
        (tmp_path / "go").touch()
        assert {outcome.status for outcome in await steps} == {"completed"}
    print(f"{len(quiet) * 5} requests a minute")
    assert 0 < len(quiet) * 5 <= 250
