import asyncio
import contextlib
import json
import re
import runpy
import sqlite3
import sys
from pathlib import Path

import pytest

from tests.agents.model_server import calls, in_turn, one_by_one
from tests.agents.shop import tool_results
from tests.workers.kit import until
from waypost import Worker, WorkflowClient

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(server, tmp_path, monkeypatch, capsys):
    """Each call runs the script anew, so all that it knows of the last is in the store."""
    monkeypatch.chdir(tmp_path)
    for name, value in {**server.environment, "WAYPOST_STORE": str(tmp_path / "store.db")}.items():
        monkeypatch.setenv(name, value)

    def run(script, *words):
        monkeypatch.setattr(sys, "argv", [script, "--model", server.name, *words])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr()

    return run


def test_the_support_agent_remembers_and_refunds_only_what_is_approved_and_was_paid(server, run):
    def refund_and(verdict, *more):
        [approval_id] = re.findall(r"--approve (\S+)", run("support_agent.py", "Refund it.").out)
        with pytest.raises(SystemExit, match="busy"):
            run("support_agent.py", "Hello?")
        assert approval_id in run("support_agent.py").out
        assert run("support_agent.py", verdict, approval_id, *more).out == "So be it.\n"

    refund = [calls(refund={"number": 1042, "cents": 4900}), "So be it."]
    server.script = in_turn(calls(look_up_order={"number": 1042}), "Sorry about the kettle.", *refund * 3)
    assert run("support_agent.py", "Order 1042 leaks.").out == "Sorry about the kettle.\n"
    refund_and("--reject", "--reason", "Send a photo.")
    refund_and("--approve")
    refund_and("--approve")

    assert len(server.requests) == 8
    assert tool_results(server.requests[-1]) == [
        '{"item":"kettle","paid_cents":4900,"status":"delivered"}',
        "The call was refused: Send a photo.",
        "Refunded 4900 cents.",
        "Not refunded: that is more than was paid.",
    ]
    with contextlib.closing(sqlite3.connect("refunds.db")) as ledger:
        assert ledger.execute("SELECT number, cents FROM refunds").fetchall() == [(1042, 4900)]


def test_the_research_workflow_rewrites_until_its_review_passes(server, run):
    def script(request):
        role, prompt = (message["content"] for message in request["messages"])
        match role.split()[0]:
            case "List":
                return json.dumps({"questions": ["Why?", "When?"]})
            case "Answer":
                return f"On {prompt}"
            case "Write":
                assert '["On Why?", "On When?"]' in prompt
                return "Second draft." if "Too thin." in prompt else "First draft."
        return json.dumps({"feedback": "Too thin.", "approved": "Second draft." in prompt})

    server.script = script
    out, err = run("research.py", "Bees")
    assert (out, "7 requests, 770 tokens" in err) == ("Second draft.\n", True)
    assert run("research.py", "--resume", re.findall(r"wf_\w+", err)[0]).out == out
    assert len(server.requests) == 7


async def test_the_nightly_batch_summarises_each_tenants_documents(server, run, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL", server.name)
    for tenant in "acme", "zeta":
        (folder := tmp_path / "documents" / tenant).mkdir(parents=True)
        (folder / "report.txt").write_text(f"The report of {tenant}.")
    example, client = runpy.run_path(str(EXAMPLES / "nightly_batch.py")), WorkflowClient()
    async with client, Worker([example["summarise"]], schedules=[example["nightly"]]):
        await client.schedules.trigger("nightly")
        [batch] = await until(lambda: client.runs(workflow="batch"))
        assert (await client.wait(batch.run_id)).text == "Queued 2 documents."
        for summary in await client.runs(metadata={"document": "report.txt"}):
            assert (await client.wait(summary.run_id)).text == "Hello."
        assert [(each.tenant, each.usage.requests) for each in await client.spending()] == [("acme", 1), ("zeta", 1)]


def test_the_triage_agent_hands_over_and_refunds_once_approved(server, run):
    replies = calls(transfer_to_billing={}), calls(refund={"order": 1042, "cents": 4900}), "It is on its way."
    server.script = one_by_one(*replies)
    [approval_id] = re.findall(r"--approve (\S+)", run("openai_triage.py", "--model", "gpt-5", "It leaks.").out)
    paid, reply = run("openai_triage.py", "--model", "gpt-5", "--approve", approval_id).out.splitlines()
    assert (paid.startswith("Paying 4900 cents"), reply, len(server.requests)) == (True, "It is on its way.", 3)


def test_the_receipt_reader_books_what_is_approved(server, run, tmp_path):
    server.script = in_turn(calls(book={"shop": "Deli", "cents": 900}), "Booked lunch.")
    (tmp_path / "lunch.png").write_bytes(b"PNG")
    read = ["langchain_receipts.py", "--model", "openai:gpt-4o"]
    [(run_id, question_id)] = re.findall(r"(\S+) waits for (\S+):", run(*read, "lunch.png").out)
    asyncio.run(WorkflowClient(str(tmp_path / "store.db")).answer(run_id, question_id))
    booked, note = run(*read, "--resume", run_id).out.splitlines()
    assert (booked.startswith("Booking 900 cents at Deli"), note) == (True, "Booked lunch.")
    assert server.requests[0]["messages"][1]["content"][0]["image_url"] == {"url": "data:image/png;base64,UE5H"}
