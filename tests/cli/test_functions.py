"""The command line, with workflow functions."""

import re
import sqlite3
from pathlib import Path

import pytest

from tests.cli.kit import at_a_terminal

SHOP = """
from dataclasses import dataclass
from pathlib import Path
from waypost import Context, SequentialAgent, task, workflow

def note(what):
    with open("calls.txt", "a") as file:
        print(what, file=file)

@dataclass
class Receipt:
    cents: int

@task
def charge(cents: int) -> Receipt:
    note("charge")
    return Receipt(cents)

@task
def check_fraud(cents: int) -> None:
    note("check_fraud")

@task
def ship() -> None:
    note("ship")
    if Path("strike").exists():
        raise ConnectionError("no truck")

@task
def refund() -> None:
    note("refund")

@workflow
async def pay(ctx: Context, cents: int) -> Receipt:
    receipt = await charge(cents)
    await ctx.interrupt("ship?")
    return receipt

@workflow
async def checkout(ctx: Context, cents: int) -> int:
    print("checking out")
    receipt = await pay(cents)
    try:
        await ship()
    except ConnectionError:
        await refund()
        raise
    return receipt.cents

graph = SequentialAgent(name="graph", steps=[checkout])
"""
FRAUD = "    receipt = await charge(cents)", "    await check_fraud(cents)\n    receipt = await charge(cents)"
PATCHED = FRAUD[0], "    if await ctx.patched('fraud'):\n        await check_fraud(cents)\n" + FRAUD[0]


def deploy(name, *edit):
    assert not edit or edit[0] in SHOP
    Path(f"{name}.py").write_text(SHOP.replace(*edit) if edit else SHOP)
    return f"{name}.py"


def calls():
    return Path("calls.txt").read_text().split()


def stored():
    [path] = Path().rglob("*.db")
    with sqlite3.connect(path) as database:
        return list(database.iterdump())


@pytest.mark.parametrize("flow", ["checkout", "graph"])
@pytest.mark.parametrize(
    ("edit", "verdict", "words"),
    [
        ((), None, ""),
        (PATCHED, None, ""),
        (("    return receipt\n", "    await check_fraud(cents)\n    return receipt\n"), None, ""),
        (FRAUD, "changed", "check_fraud(cents=40)"),
        (("    cents: int\n\n", "    cents: int\n    tax: int\n\n"), "fails", "tax"),
        (('    print("checking out")', "    raise KeyError('typo')"), "fails", "typo"),
        (("checkout", "sale"), "stranded", ""),
    ],
    ids=["same", "patched", "later", "inserted", "retyped", "broken", "renamed"],
)
def test_check_tells_what_a_deploy_would_do_and_does_nothing(waypost, flow, edit, verdict, words):
    run_id = waypost.json("run", f"{deploy('old')}:{flow}", "--set", "cents=40")["run_id"]
    before = stored()
    report = waypost("check", deploy("new", *edit), "--json", code=1 if verdict else 0).json
    assert report["checked"] == 1
    assert [(each["run_id"], each["verdict"]) for each in report["findings"]] == [(run_id, verdict)] * bool(verdict)
    assert all(words in each["reason"] for each in report["findings"])
    assert (calls(), stored()) == (["charge"], before)


def test_follow_names_calls_as_the_code_does(waypost):
    run_id = waypost.json("run", f"{deploy('old')}:checkout", "--set", "cents=40")["run_id"]
    waypost.ok("signal", run_id, "stock:back#2")
    followed = waypost("follow", run_id).out
    assert "charge(cents=40)" in followed and "task:" not in followed
    assert "stock:back#2" in followed


def test_check_starts_no_queued_run_and_passes_over_finished_ones(waypost):
    run_id = waypost.json("run", f"{deploy('old')}:checkout", "--set", "cents=40")["run_id"]
    waypost.ok("answer", run_id, "true", "--continue", "old.py")
    waypost.ok("start", "old.py:checkout", "--set", "cents=50")
    assert "runs: 1. This code can go on with all of them." in waypost.ok("check", deploy("new", *FRAUD))
    assert calls() == ["charge", "ship"]


def test_retry_names_the_option_that_tries_a_standing_failure_again(waypost):
    run_id = waypost.json("run", f"{deploy('shop')}:checkout", "--set", "cents=40")["run_id"]
    Path("strike").touch()
    waypost("answer", run_id, "true", "--continue", "shop.py", code=1)
    Path("strike").unlink()
    assert waypost.mistake("retry", run_id, "shop.py").endswith("add --again ship")
    waypost.ok("retry", run_id, "shop.py", "--again", "ship")
    assert calls() == ["charge", "ship", "refund", "ship"]


SAGA = """
from waypost import WorkflowRetryPolicy, current_step, task, workflow

@task
async def count(n: int) -> None: ...

@task(retry_policy=WorkflowRetryPolicy(2, 0))
async def charge(cents: int) -> None:
    if current_step().attempt == 1:
        raise ConnectionError("reset")

@charge.undo
async def refund(result: None, cents: int) -> None: ...

@task
def ship() -> None:
    raise LookupError("no carrier")

@workflow
async def order(ctx) -> None:
    for n in range(30):
        await count(n)
    await charge(40)
    await ctx.interrupt("ship?")
    await ship()
"""


def progress(printed):
    return [re.sub(r" +", " ", re.sub(r"  [\d.]+ m?s\b", "", line)).strip() for line in printed.splitlines()]


def test_progress_has_a_functions_calls_and_their_undos(waypost):
    Path("saga.py").write_text(SAGA)
    first = waypost("run", "saga.py")
    lines = progress(first.out)
    assert lines[2:4] == ["order count(n=0) started", "order count(n=0) completed"]
    assert lines[21:26] == [
        "order count(n=9) completed",
        "order count 25 times",
        "order charge(cents=40) started",
        "order charge(cents=40) failed, and is tried again: reset",
        "order charge(cents=40) completed",
    ]
    assert "Traceback" not in first.out + first.err
    lines = progress(waypost("answer", "wf_", "true", "--continue", "saga.py", code=1).out)
    assert {"order count 30 times finished earlier", "order ship() failed no carrier", "undo charge completed"} < {
        *lines
    }


def test_a_fork_does_not_show_an_undone_call_as_finished(waypost):
    Path("saga.py").write_text(SAGA)
    waypost("run", "saga.py")
    waypost("answer", "wf_", "true", "--continue", "saga.py", code=1)
    lines = progress(waypost("fork", "wf_", "saga.py").out)
    assert [line for line in lines if "finished earlier" in line] == ["order count 30 times finished earlier"]
    assert "order charge(cents=40) completed" in lines


def test_a_terminal_has_a_row_for_each_task(waypost):
    Path("saga.py").write_text(SAGA)
    with at_a_terminal("run", "saga.py") as screen:
        screen.expect("30 times")
        screen.expect("✓   charge")


FAMILY = """
from waypost import workflow

@workflow
async def part(ctx, n: int) -> None:
    await ctx.interrupt("go")

@workflow
async def whole(ctx) -> None:
    await (await ctx.start(part.with_args(1))).result()
"""


def test_check_replays_a_parent_and_starts_no_child(waypost):
    Path("old.py").write_text(FAMILY)
    Path("new.py").write_text(FAMILY.replace("(1)", "(2)"))
    waypost("run", "old.py:whole")
    before = stored()
    assert waypost.json("check", "old.py") == {"checked": 2, "findings": []}
    assert [each["verdict"] for each in waypost("check", "new.py", "--json", code=1).json["findings"]] == ["changed"]
    assert stored() == before


ROUNDS = """
from waypost import task, workflow

@task
def count(n: int) -> None: ...

@workflow
async def rounds(ctx, n: int = 0) -> None:
    await count(n)
    if n < 1:
        await ctx.continue_as_new(n + 1)
"""


@pytest.mark.parametrize("options", [(), ("--step", "rounds")])
def test_show_tells_where_a_function_continued_as_new(waypost, options):
    Path("rounds.py").write_text(ROUNDS)
    waypost("run", "rounds.py")
    assert re.search(r"count\(n=0\).*\n +continued as new\n.*count\(n=1\)", waypost("show", "wf_", *options).out)
