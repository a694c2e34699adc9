"""Operating a fleet from the shell."""

import textwrap
from pathlib import Path

import pytest

from tests.cli.kit import process, until

CODE = """
import os
from waypost import AgentRunResult, Schedule, SequentialAgent, WorkflowUsage

class Writer:
    name = "writer"

    def respond(self, ctx):
        if os.path.exists("down"):
            raise OSError("It is down.")
        return AgentRunResult("text", usage=WorkflowUsage(1, 100, 20, 0.5))

def send(ctx):
    return "sent"

job = SequentialAgent(name="job", steps=[Writer()])
letter = SequentialAgent(name="letter", steps=[Writer(), send], interrupt_before=["send"])
schedules = [Schedule("nightly", job, "0 2 29 2 *", timezone="Europe/Berlin", tenant="acme")]
"""


@pytest.fixture
def flows(waypost, each_store, tmp_path):
    path = Path(f"flows_{abs(hash(tmp_path))}.py")
    path.write_text(textwrap.dedent(CODE))
    return path


def test_start_takes_the_terms_and_status_shows_the_queue(waypost, flows):
    terms = "--tenant", "acme", "--priority", 5, "--timeout", "1h", "--metadata", "order=7"
    first = waypost.json("start", f"{flows}:job", *terms)["run_id"]
    turn = waypost.json("start", f"{flows}:job", "--thread", "chat")["run_id"]
    assert "--if-busy" in waypost.mistake("start", f"{flows}:job", "--thread", "chat", "--if-busy", "reject")
    assert "queued: it waits for its turn on the thread 'chat'" in waypost.ok("show", turn)
    assert "queued: it waits for its turn\n" in waypost.ok("show", first)
    shown = waypost.json("show", first)
    assert (shown["status"], shown["queued"], shown["priority"]) == ("running", True, 5)
    assert shown["deadline_ms"] == shown["created_at_ms"] + 3_600_000
    waypost.json("run", f"{flows}:letter")
    for filters in ("--tenant", "acme"), ("--metadata", "order=7"):
        assert [run["run_id"] for run in waypost.json("runs", *filters)] == [first]
    assert waypost.ok("runs", "--status", "queued").count(" queued ") == 2
    counts = [
        (each["workflow_name"], each["tenant"], each["ready"], each["waiting"], each["stranded"])
        for each in waypost.json("status")["backlogs"]
    ]
    assert counts == [("job", None, 1, 0, 1), ("job", "acme", 1, 0, 1), ("letter", None, 0, 1, 1)]
    assert "0 live workers" in (said := waypost.ok("status")) and "Stranded runs need a worker" in said


def test_a_worker_serves_its_files_schedules(waypost, flows):
    with process("worker", flows) as worker:
        assert "Serving" in worker.stdout.readline()
        assert "0 2 29 2 * Europe/Berlin" in waypost.ok("schedules")
        assert waypost.json("schedules", "pause", "nightly")["paused"]
        assert "nightly is paused here only" in waypost("export", code=0).err
        waypost.ok("schedules", "trigger", "nightly")
        [run] = until(lambda: waypost.json("runs", "--status", "completed"))
        assert f"triggered {run['run_id'][:11]}" in waypost.ok("schedules", "show", "nightly")
        assert waypost.json("schedules", "resume", "nightly")["next_tick_ms"]
        assert [each["pid"] for each in waypost.json("status")["workers"]] == [worker.pid]
        assert "job (version 1), letter (version 1), schedule nightly" in waypost.ok("status")
        worker.terminate()
        worker.wait()
    assert "no worker has it" in waypost.ok("schedules")
    assert "It has: nightly" in waypost.mistake("schedules", "pause", "daily")
    assert waypost.ok("spending", "--by", "tenant").split()[-5:] == ["acme", "1", "100", "20", "$0.5000"]


def test_many_runs_are_retried_upgraded_and_cancelled_with_each_refusal_told(waypost, flows):
    Path("down").touch()
    failed = [waypost.json("run", f"{flows}:job", "--tenant", "acme")["run_id"] for _ in range(2)]
    Path("down").unlink()
    done = waypost.json("run", f"{flows}:job", "--tenant", "acme")["run_id"]
    assert "--workflow" in waypost.mistake("retry", flows)
    assert "retry 2 runs" in waypost.mistake("retry", flows, "--tenant", "acme")
    tried = waypost("retry", flows, "--status", "failed", "--status", "completed", "--dry-run", "--json", code=1).json
    assert (list(tried["done"]), list(tried["refused"]), len(waypost.json("runs"))) == (failed, [done], 3)
    assert waypost.ok("retry", flows, "--tenant", "acme", "--yes").count("queued as") == 2
    assert waypost.ok("retry", flows, "--tenant", "acme", "--yes").count("retried before") == 2

    letters = [waypost.json("run", f"{flows}:letter")["run_id"] for _ in range(2)]
    changed = Path(f"new_{flows}")
    changed.write_text(flows.read_text().replace('name = "writer"', 'name = "author"'))
    refused = waypost("upgrade", changed, "--workflow", "letter", "--dry-run", "--json", code=1).json["refused"]
    assert list(refused) == letters and "'writer'" in refused[letters[0]]
    for flag, told in (
        ("--dry-run", "would be upgraded"),
        ("--yes", "upgraded"),
        ("--yes", "has this definition already"),
    ):
        report = waypost.json("upgrade", changed, "--workflow", "letter", "--rename", "writer=author", flag)
        assert report["done"] == dict.fromkeys(letters, told)

    assert waypost.ok("cancel", "--workflow", "letter", "--dry-run").count("would be cancelled") == 2
    assert len(waypost.json("cancel", "--status", "queued", "--yes")["done"]) == 2
    assert [run["run_id"] for run in waypost.json("runs", "--status", "running", "--status", "suspended")] == letters[
        ::-1
    ]
