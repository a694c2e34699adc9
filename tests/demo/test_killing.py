import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.cli.kit import at_a_terminal

COMMITS = 60


def demo(repository, event="", text="", nth=1):
    """Its exit code, and the calls of git that it made."""
    command = [sys.executable, Path(__file__).with_name("dying.py"), event, text, str(nth), "demo", str(repository)]
    code = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
    calls = Path("git.log").read_text()
    Path("git.log").unlink()
    return code, calls


def test_killed_again_and_again_it_repeats_no_finished_step_and_writes_one_whole_file(waypost, repository, notes):
    repository.commit_many(COMMITS)
    hashes = repository.git("rev-list", "HEAD").split()
    expected = waypost.json("demo", repository, "--store", "memory://")["state"]["draft"]
    read = []

    def attempt(*moment):
        code, calls = demo(repository, *moment)
        assert code == (-signal.SIGKILL if moment else 0)
        reading = "".join(line for line in calls.splitlines() if "diff-tree" in line)
        assert [each for each in read if each in reading] == []
        [run] = waypost.json("runs")
        steps = waypost.json("show", run["run_id"])["steps"]
        read[:] = [
            each for n, each in enumerate(hashes) if steps.get(f"classify[{n}]", {}).get("status") == "completed"
        ]
        return run

    attempt("subprocess.Popen", "--max-count=101")  # In the first step.
    attempt("subprocess.Popen", "diff-tree")  # In the first of the parallel branches.
    attempt("subprocess.Popen", "diff-tree", 30)
    assert 0 < len(read) < COMMITS
    run_id = attempt()["run_id"]

    waypost.ok("approve", run_id)
    attempt("os.link", "")  # The file is staged.
    assert not notes.exists()
    attempt("os.remove", ".tmp", 2)  # It is in place, and the store does not know.
    assert notes.read_text() == expected
    assert attempt()["status"] == "completed"

    assert notes.read_text() == expected
    assert sorted(os.listdir()) == [".waypost", notes.name]
    assert list(Path(".waypost").glob("*.tmp")) == []
    finished = [event["path"] for event in waypost.json("history", run_id) if event["type"] == "workflow-step-finish"]
    assert len(finished) == len(set(finished)) == COMMITS + 7


def test_killed_while_it_asks_it_asks_the_same_again(waypost, repository):
    repository.commit("Add a wick")
    with at_a_terminal("demo", repository) as screen:
        screen.expect("Approve?")
        screen.child.kill()
        assert screen.wait() == -signal.SIGKILL
    [asked] = waypost.json("inbox")
    assert waypost.json("demo", repository)["interrupts"] == [asked["interrupt"]]
