"""--attach, and the worker's hooks with examples/chat_approvals.py."""

import json
import os
import queue
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from tests.cli.kit import PATIENCE_S, process
from waypost import open_store, run_sync

EXAMPLE = Path(__file__).parents[2] / "examples/chat_approvals.py"
READER = """
from waypost import SequentialAgent

def read(ctx):
    return [it if isinstance(it, str) else [it.name, it.media_type, it.read_sync().hex()] for it in ctx.input]

reader = SequentialAgent(name="reader", steps=[read])
"""


def test_attached_files_join_the_prompt(waypost):
    Path("reader.py").write_text(READER)
    Path("a cat.png").write_bytes(b"\x89PNG")
    Path("notes").write_bytes(b"")
    run = waypost.json("run", "reader.py", "--prompt", "Compare", "--attach", "a cat.png", "--attach", "notes")
    assert json.loads(run["text"]) == [
        "Compare",
        ["a cat.png", "image/png", "89504e47"],
        ["notes", "application/octet-stream", ""],
    ]
    assert "a cat.png" in waypost.ok("show", run["run_id"])

    queued = waypost.ok("start", "reader.py", "--attach", "a cat.png").strip()
    waypost.ok("export", queued, "--output", "runs.jsonl")
    waypost.ok("import", "runs.jsonl", "--store", "other.db")
    assert "89504e47" in waypost.json("resume", queued, "reader.py", "--store", "other.db")["text"]

    assert "dog.png: No such file" in waypost.mistake("run", "reader.py", "--attach", "dog.png")
    assert "Is a directory" in waypost.mistake("start", "reader.py", "--attach", ".")


def test_a_parameter_that_is_an_attachment_takes_a_path(waypost):
    Path("sizes.py").write_text(
        "from waypost import Attachment, workflow\n"
        "@workflow\n"
        "async def size(ctx, scan: Attachment, label: str) -> str:\n"
        "    return f'{label} {scan.size}'\n"
    )
    Path("a.txt").write_text("four")
    assert waypost.json("run", "sizes.py", "--set", "scan=a.txt", "--set", "label=1.10")["text"] == "1.10 4"


def test_a_hook_that_is_not_in_the_files_is_a_mistake(waypost):
    assert "no function ask at their top level" in waypost.mistake("worker", EXAMPLE, "--on-question", "ask")


@pytest.fixture
def chat():
    """A webhook that fails until `up` is set. Each request's key, text and status go into `heard`."""

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
            status = 200 if server.up.is_set() else 503
            self.send_response(status)
            self.end_headers()
            server.heard.put((self.headers["Idempotency-Key"], text, status))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.up, server.heard = threading.Event(), queue.Queue()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def lapse_holds():
    """If the worker died holding the notice, Postgres would make the test wait for half a minute."""
    store = open_store(os.environ["WAYPOST_STORE"])
    sql = "UPDATE waypost_notices SET held_until_ms = 0 WHERE namespace = $1"

    async def lapse():
        async with store:
            await store.database.write(lambda tx: tx.execute(sql, store.namespace))

    if "postgres" in store.database.label:
        run_sync(lapse())


def test_the_link_reaches_a_chat_that_was_down_though_the_worker_is_killed(waypost, each_store, chat):
    worker = "worker", EXAMPLE, "--on-question", "ask_in_chat", "--on-finish", "report_in_chat"
    run_id = waypost.ok("start", EXAMPLE, "--set", "customer=<!channel>", "--set", "amount=120").strip()
    with process("links", "--port", 0) as links:
        base_url = links.stdout.readline().split()[-1]
        hook = f"http://127.0.0.1:{chat.server_port}"
        environment = os.environ | {"CHAT_WEBHOOK_URL": hook, "LINKS_URL": base_url, "no_proxy": "*"}
        with process(*worker, env=environment) as first:
            key, _, _ = chat.heard.get(timeout=PATIENCE_S)
            assert any("on attempt 2" in line for line in first.stdout)
            assert chat.heard.get(timeout=PATIENCE_S)[::2] == (key, 503)
        assert first.returncode == -signal.SIGKILL
        lapse_holds()
        chat.up.set()
        with process(*worker, env=environment):
            while (heard := chat.heard.get(timeout=PATIENCE_S))[2] != 200:
                pass
            assert heard[0] == key
            page, token = re.fullmatch(r"Approve this refund\? (\S+)#(\S+)", heard[1]).groups()
            with httpx.Client(base_url=page, headers={"Authorization": f"Bearer {token}"}, trust_env=False) as phone:
                assert phone.get(f"{base_url}/api/runs").status_code == 404
                question = phone.get("api/question").json()["question"]
                assert question["payload"] == {"customer": "<!channel>", "amount": 120}
                phone.post("api/answer", json={"interrupt_id": question["interrupt_id"], "approved": True})
            assert chat.heard.get(timeout=PATIENCE_S) == (f"finish:{run_id}", "Refunded 120 to &lt;!channel&gt;.", 200)
