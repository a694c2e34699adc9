import re
import signal
from pathlib import Path

import httpx
import pytest

from tests.cli.kit import FLOWS, process, until


def test_a_worker_takes_queued_and_answered_runs_until_it_is_stopped(waypost, each_store):
    run_id = waypost.ok("start", f"{FLOWS}:refund").strip()
    with process("worker", FLOWS, "--deps", "currency") as worker:
        waypost("follow", run_id, code=3)
        waypost.ok("approve", run_id)
        waypost.ok("follow", run_id, "--until-finished")
        worker.terminate()
        assert f"Run {run_id} of refund is completed" in worker.communicate()[0]
        assert worker.returncode == 0
    assert waypost.json("show", run_id)["text"] == "paid 180 EUR"
    assert Path("closed").exists()


def test_a_second_ctrl_c_hands_a_running_step_back_at_once(waypost):
    run_id = waypost.ok("start", f"{FLOWS}:held").strip()
    with process("worker", f"{FLOWS}:held", "--grace", "1h") as worker, process("follow", run_id) as follower:
        assert any('"waiting"' in line for line in follower.stdout)
        worker.send_signal(signal.SIGINT)
        assert any("A second Ctrl-C" in line for line in worker.stdout)
        worker.send_signal(signal.SIGINT)
        assert worker.wait() == 0
        Path("go").touch()
        waypost.ok("resume", run_id, FLOWS)
        assert follower.wait() == 0


def test_a_worker_for_an_engine_runs_the_steps_that_run_sends_there(waypost, postgres):
    engine = f"dbos+{postgres.create_database()}"
    with process("worker", f"{FLOWS}:refund", "--engine", engine, "--deps", "currency") as worker:
        assert any("Taking steps" in line for line in worker.stdout)
        run_id = waypost.run("refund", "--engine", engine)
        assert "Add --engine" in waypost.mistake("approve", run_id, "--continue", FLOWS)
        assert waypost.json("approve", run_id, "--continue", FLOWS, "--engine", engine)["text"] == "paid 180 EUR"
        worker.terminate()
        assert worker.wait() == 0


def test_the_inspector_prints_its_link_and_continues_runs(waypost):
    run_id = waypost.run("refund")
    waypost.ok("approve", run_id)
    with process("ui", f"{FLOWS}:refund", "--port", 0) as ui:
        link = next(found for line in ui.stdout if (found := re.search(r"http://127.0.0.1:\d+/(?=#token=)", line)))
        assert httpx.get(link[0], trust_env=False, timeout=None).status_code == 200
        until(lambda: waypost.json("show", run_id)["status"] == "completed")
        ui.send_signal(signal.SIGINT)
        assert "Traceback" not in ui.communicate()[0]


def test_an_engines_worker_says_that_it_cancels_its_steps_and_another_takes_them(waypost):
    arguments = f"{FLOWS}:held", "--engine", "dbos+sqlite:///dbos.sqlite?worker_timeout_ms=3000"
    with process("worker", *arguments) as first:
        assert any("Taking steps" in line for line in first.stdout)
        with process("run", *arguments) as caller:
            until(Path("began").exists)
            first.terminate()
            assert "Cancelling the running steps" in first.communicate()[0]
            assert first.returncode == 0
            Path("go").touch()
            with process("worker", *arguments):
                assert "let go" in caller.communicate()[0]


@pytest.mark.parametrize("server", [["worker"], ["ui", "--port", "0"]], ids=lambda server: server[0])
def test_a_killed_callers_run_is_left_to_a_process_that_calls_its_engine(waypost, server):
    held, engine = f"{FLOWS}:held", "dbos+sqlite:///dbos.sqlite"
    with process("worker", held, "--engine", engine) as steps:
        assert any("Taking steps" in line for line in steps.stdout)
        with process("run", held, "--engine", engine):
            until(Path("began").exists)
        Path("began").unlink()
        [run_id] = [run["run_id"] for run in waypost.json("runs")]
        assert "Add --engine with the URL of its dbos" in waypost.mistake("resume", run_id, held)
        with process("worker", held) as plain:
            assert any("--send-to URL" in line for line in plain.stdout)
            assert "No worker is serving it" in waypost.ok("show", run_id)
            with process(*server, held, "--send-to", engine):
                Path("go").touch()
                waypost.ok("follow", run_id)
    assert not Path("began").exists()  # The step began once.
