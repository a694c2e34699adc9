import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.cli.kit import COMMAND, FLOWS, at_a_terminal, process, until

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\rover [bold red]x[/] [/nope] :smile: \u200f\u202eend"


def latest(waypost):
    return waypost.json("show", waypost.json("runs")[0]["run_id"])


@pytest.mark.parametrize("coloured", [False, True])
def test_stored_text_acts_neither_as_escapes_nor_as_markup(waypost, monkeypatch, coloured):
    monkeypatch.setenv("COLUMNS", "500")
    if coloured:
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TTY_INTERACTIVE", "0")
    results = [waypost("run", f"{FLOWS}:loud", "--set", f"text={HOSTILE}", "--key", HOSTILE, "--prompt", HOSTILE)]
    run_id = latest(waypost)["run_id"]
    results += [
        waypost(*command)
        for command in (
            ["inbox"],
            ["show", run_id],
            ["answer", run_id, HOSTILE, "--by", HOSTILE, "--reason", HOSTILE, "--continue", FLOWS],
            ["show", run_id, "--step", "complain"],
            ["show", run_id, "--step", "repeat"],
            *([each, run_id] for each in ("show", "history", "follow", "diff")),
            ["show", run_id, "--json"],
            ["runs"],
            ["show", HOSTILE],
        )
    ]
    for result in results:
        printed = re.sub(r"\x1b\[([\d;]*m|\?25[lh])" if coloured else "^", "", result.out + result.err)
        assert "[bold red]x[/] [/nope] :smile:" in printed
        assert printed.replace("\n", "").isprintable()


def test_direction_marks_are_spelled_out_too(waypost):
    assert r"1\u200f2\u061c3\u200e" in waypost("run", f"{FLOWS}:loud", "--set", "text=1\u200f2\u061c3\u200e").out


def test_an_export_is_as_harmless_to_a_terminal(waypost):
    waypost.run("echo", "--set", f"text={HOSTILE}")
    exported = waypost.ok("export")
    assert exported.replace("\n", "").isprintable()
    waypost.ok("import", "-", "--store", "copy.db", stdin=exported.encode())
    assert waypost.json("show", "wf_", "--store", "copy.db")["state"]["text"] == HOSTILE


def test_an_approval_is_asked_for_on_the_spot(waypost):
    with at_a_terminal("run", f"{FLOWS}:refund") as screen:
        screen.expect("✓ score")
        screen.answer("Approve?", "maybe")
        screen.answer("Approve?", "y")
        screen.expect("✓ pay")
        assert screen.wait() == 0
    assert "paid 180" in screen.text


def test_a_tool_call_is_corrected_on_the_spot(waypost):
    Path("clerk.py").write_text(
        "from pydantic_ai import Agent, Tool\n"
        "from waypost import SequentialAgent, WorkflowStep\n"
        "def pay(amount: int, to: str): return f'paid {amount} to {to}'\n"
        "agent = Agent('test', tools=[Tool(pay, requires_approval=True)])\n"
        "flow = SequentialAgent(name='clerk', steps=[WorkflowStep('serve', agent, prompt='Pay.')])\n"
    )
    with at_a_terminal("run", "clerk.py") as screen:
        screen.answer("Approve?", "e")
        screen.answer("amount (", "fifty")
        screen.answer("amount (", "50")
        screen.answer("to (", "")
        assert screen.wait() == 0
    assert "paid 50 to a" in screen.text


def test_questions_can_be_left_for_later_or_refused(waypost):
    with at_a_terminal("run", f"{FLOWS}:two") as screen:
        screen.answer("Approve?", "")
        screen.answer("Approve?", "no")
        screen.answer("Why not?", "too much")
        screen.answer("Approve?", "")
        assert screen.wait() == 3
    run = latest(waypost)
    assert [(answer["approved"], answer["reason"]) for answer in run["answers"]] == [(False, "too much")]
    assert len(run["interrupts"]) == 1


@pytest.mark.parametrize(("meaning", "code"), [("r", 4), ("a", 0), ("", 3)])
def test_a_no_to_a_question_without_a_schema_is_not_taken_for_a_yes(waypost, meaning, code):
    with at_a_terminal("run", f"{FLOWS}:book") as screen:
        screen.answer("Answer:", "no")
        screen.answer("Any answer lets the run go on.", meaning)
        if meaning == "r":
            screen.answer("Why not?", "")
        assert screen.wait() == code


def test_an_object_is_asked_for_by_field_and_a_wrong_one_again(waypost):
    with at_a_terminal("run", f"{FLOWS}:ship") as screen:
        screen.answer("city (string):", "1066")
        screen.answer("floor (integer):", "top")
        screen.expect("'top' is not of type 'integer'")
        screen.answer("floor (integer):", "3")
        screen.answer('speed ("fast" | "slow"):', "fast")
        screen.answer("insured (y/n, optional):", "y")
        assert screen.wait() == 0
    assert latest(waypost)["state"]["result"] == {"city": "1066", "floor": 3, "speed": "fast", "insured": True}


def test_an_answer_from_another_process_ends_the_prompt(waypost):
    with at_a_terminal("run", f"{FLOWS}:refund") as screen:
        screen.expect("Approve?")
        waypost.ok("approve", latest(waypost)["run_id"])
        assert screen.wait() == 0
    assert "paid 180" in screen.text


def test_no_input_asks_nothing_and_a_for_each_shows_its_count(waypost):
    with at_a_terminal("run", f"{FLOWS}:refund", "--no-input") as screen:
        assert screen.wait() == 3
    with at_a_terminal("run", f"{FLOWS}:squares", "--set", "numbers=[1,2,3]") as screen:
        screen.expect("✓ square  3/3")
        assert screen.wait() == 0


def test_ctrl_c_leaves_the_run_ready_to_continue(waypost, each_store):
    with process("run", f"{FLOWS}:held") as child:
        until(Path("began").exists)
        run_id = latest(waypost)["run_id"]
        assert "`waypost follow`" in waypost.mistake("resume", run_id, FLOWS)
        child.send_signal(signal.SIGINT)
        assert f"waypost resume {run_id[:11]}" in child.communicate()[0]
        assert child.returncode == 130
    Path("go").touch()
    assert waypost.json("resume", run_id, FLOWS)["text"] == "let go"


def test_a_closed_pipe_ends_it_quietly(waypost):
    waypost.run("echo")
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "runs"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(("typed", "offered"), [("hi", "history"), ("show --st", "--store"), ("show wf_", None)])
def test_the_shell_completes_commands_options_and_run_ids(waypost, monkeypatch, typed, offered):
    run_id = waypost.run("echo")
    monkeypatch.setenv("_WAYPOST_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"waypost {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert (offered or run_id) in subprocess.check_output(COMMAND, text=True).split()


def test_what_was_typed_ahead_answers_no_later_question(waypost):
    with at_a_terminal("run", f"{FLOWS}:gated_twice") as screen:
        screen.answer("Approve?", "y\ny\ny")
        until(Path("began").exists)
        Path("go").touch()
        screen.expect("Second?")
        screen.answer("Approve?", "")
        assert screen.wait() == 3
    assert [each["reason"] for each in latest(waypost)["interrupts"]] == ["Second?"]
