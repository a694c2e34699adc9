import json
import shlex
from pathlib import Path

import pytest

from tests.cli.kit import FLOWS


def suggested(output, verb):
    """The arguments of a command that the output tells the person to run."""
    [line] = [line for line in output.splitlines() if f"waypost {verb} " in line]
    return shlex.split(line[line.index(f"waypost {verb} ") :])[1:]


def test_a_run_prints_plain_lines_and_then_its_result(waypost, each_store):
    lines = waypost.ok("run", f"{FLOWS}:echo", "--prompt", "hello").splitlines()
    assert lines[0].startswith("Running echo as wf_")
    assert [line.split()[:2] for line in lines if line.startswith("  ")] == [["echo", "started"], ["echo", "completed"]]
    assert json.loads(lines[-1]) == {"input": "hello", "state": {}}


def test_with_json_nothing_else_reaches_standard_output(waypost):
    result = waypost("run", f"{FLOWS}:echo", "--json", code=0)
    assert result.json["steps"]["echo"]["status"] == "completed"
    assert "a step prints" in result.err


def test_exit_codes_tell_how_the_run_stands(waypost):
    waypost("run", f"{FLOWS}:echo", code=0)
    waypost("run", f"{FLOWS}:brittle", code=1)
    run_id = waypost("run", f"{FLOWS}:refund", "--json", code=3).json["run_id"]
    waypost("follow", run_id, code=3)
    waypost("reject", run_id, "--continue", FLOWS, code=4)
    waypost("follow", run_id, code=4)


@pytest.mark.parametrize(
    ("arguments", "state"),
    [
        (["--state", '{"a": [1]}'], {"a": [1]}),
        (["--state", '{"a": 1, "b": 1}', "--set", "b=2"], {"a": 1, "b": 2}),
        (
            ["--set", "a=text", "--set", 'b="1"', "--set", "c=x=y", "--set", "d="],
            {"a": "text", "b": "1", "c": "x=y", "d": ""},
        ),
        (["--set", "a=NaN", "--set", "b=007", "--set", "c=null"], {"a": "NaN", "b": "007", "c": None}),
    ],
)
def test_the_first_state_is_given_as_json_or_key_by_key(waypost, arguments, state):
    assert waypost.json("run", f"{FLOWS}:echo", *arguments)["state"]["result"]["state"] == state


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_state_saved_on_windows_reads_the_same(waypost, encoding):
    Path("state.json").write_bytes(content := '\r\n{"name":\r\n "Zoë"}\r\n\r\n'.encode(encoding))
    for given in "@state.json", "-":
        assert waypost.json("run", f"{FLOWS}:echo", "--state", given, stdin=content)["state"]["name"] == "Zoë"


def test_the_same_key_continues_the_same_run(waypost, each_store):
    run_id = waypost.run("refund", "--key", "k")
    waypost.ok("approve", run_id)
    output = waypost.ok("run", f"{FLOWS}:refund", "--key", "k")
    assert "score  finished earlier" in output
    assert output.endswith("paid 180\n")
    assert [run["run_id"] for run in waypost.json("runs")] == [run_id]


def test_a_thread_carries_its_state_on(waypost):
    waypost.run("echo", "--thread", "t", "--set", "a=1")
    assert waypost.json("run", f"{FLOWS}:echo", "--thread", "t")["state"]["a"] == 1


def test_the_commands_that_it_prints_work_from_another_folder(waypost, monkeypatch, tmp_path):
    output = waypost("run", f"{FLOWS}:refund", "--store", "my store.db", "--deps", "currency", code=3).out
    monkeypatch.chdir(tmp_path)
    assert waypost.ok(*suggested(output, "approve")).endswith("paid 180 EUR\n")
    assert Path("closed").exists()


def test_a_for_each_counts_its_items(waypost):
    output = waypost.ok("run", f"{FLOWS}:squares", "--set", f"numbers={list(range(60))}")
    for line in "square[13]  failed  division by zero", "square  50/60, 1 failed", "completed  60/60, 1 failed":
        assert line in output


def test_a_retried_attempt_is_told_with_its_lap(waypost):
    assert "review[2]/shaky  attempt 1 failed" in waypost("run", f"{FLOWS}:nested", code=3).out


def test_a_failed_run_shows_why_and_is_retried_as_it_suggests(waypost, each_store):
    output = waypost("run", f"{FLOWS}:brittle", code=1).out
    assert "failed: step brittle raised FileNotFoundError" in output
    assert 'Path("needed.txt").read_text()' in output
    Path("needed.txt").write_text("mended")
    retried = waypost.ok(*suggested(output, "retry"))
    assert retried.startswith("Retrying brittle")
    assert retried.endswith("mended\n")


def test_start_prints_only_the_id_and_runs_nothing(waypost, each_store):
    result = waypost("start", f"{FLOWS}:echo", "--set", "a=1", code=0)
    assert waypost.json("show", result.out.strip())["steps"] == {}
    assert waypost.json(*suggested(result.err, "resume"))["state"]["result"]["state"] == {"a": 1}


def test_start_can_wait_for_a_time(waypost):
    run = waypost.json("show", waypost.json("start", f"{FLOWS}:echo", "--at", "2099-01-01T00:00Z")["run_id"])
    assert (run["status"], run["due_at_ms"]) == ("suspended", 4_070_908_800_000)
    run = waypost.json("show", waypost.json("start", f"{FLOWS}:echo", "--at", "2d")["run_id"])
    assert round((run["due_at_ms"] - run["created_at_ms"]) / 86_400_000) == 2


def test_a_long_sleep_says_what_will_end_it(waypost):
    assert suggested(waypost("run", f"{FLOWS}:nap", code=3).out, "worker") == ["worker", f"{FLOWS}:nap"]


def test_a_fork_starts_from_a_checkpoint_with_other_state(waypost, each_store):
    source = waypost.run("refund")
    fork = waypost.json("fork", f"{source[:9]}@0", FLOWS, "--set", "amount=90")
    assert fork["forked_from_run_id"] == source
    assert fork["interrupts"][0]["payload"]["score"]["amount"] == 90
    assert "~ state.score.amount  180 → 90" in waypost.ok("diff", source, fork["run_id"])


def test_a_changed_workflow_is_refused_until_the_run_is_upgraded(waypost, each_store):
    run_id = waypost.run("refund")
    Path("second.py").write_text(
        "from waypost import WorkflowBuilder\n"
        "def rate(ctx): raise AssertionError('It ran again.')\n"
        "def pay(ctx): return 'paid anew'\n"
        "flow = WorkflowBuilder('refund').add_step(rate).add_step(pay, after='rate').interrupt_before('pay').build()\n"
    )
    assert waypost.mistake("approve", run_id, "--continue", "second.py").endswith("run with: waypost upgrade")
    assert len(waypost.json("inbox")) == 1
    assert waypost.mistake("upgrade", run_id, "second.py").endswith("add: --rename score=NEW")
    assert "now follows" in waypost.ok("upgrade", run_id, "second.py", "--rename", "score=rate")
    assert "nothing was changed" in waypost.ok("upgrade", run_id, "second.py")
    waypost("resume", run_id, "second.py", code=3)
    assert waypost.json("approve", run_id, "--continue", "second.py")["text"] == "paid anew"


def test_a_module_with_one_workflow_needs_no_name_and_keeps_its_own_store(waypost):
    Path("own_store.py").write_text(
        "from waypost import SQLiteWorkflowCheckpointStore, WorkflowBuilder\n"
        "def step(ctx): return 1\n"
        "store = SQLiteWorkflowCheckpointStore('own.db', namespace='mine')\n"
        "flow = WorkflowBuilder('own').add_step(step).interrupt_before('step').build(checkpoint_store=store)\n"
    )
    waypost.ok(*suggested(waypost("run", "own_store", code=3).out, "approve"))
    assert not Path(".waypost").exists()


@pytest.mark.parametrize("name", ["bank", "Bank", "cached", "partial", "method"])
def test_deps_are_made_by_any_kind_of_factory_and_an_object_is_left_as_it_is(waypost, name):
    assert waypost.json("run", f"{FLOWS}:named_deps", "--deps", name)["text"] == "a bank"


def test_a_step_that_exits_with_0_does_not_make_the_command_do_so(waypost):
    assert waypost("run", f"{FLOWS}:quits", "--json", code=1).json["status"] == "failed"
    assert "called sys.exit(0)" in waypost.mistake("run", f"{FLOWS}:quits_async")


def test_a_failed_step_is_told_of_once_and_not_by_the_log_too(waypost):
    result = waypost("run", f"{FLOWS}:brittle", code=1)
    assert "failed on attempt" not in result.out + result.err
