"""The command line, with workflow functions."""

import sqlite3
from pathlib import Path

import pytest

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


def test_check_starts_no_queued_run_and_passes_over_finished_ones(waypost):
    run_id = waypost.json("run", f"{deploy('old')}:checkout", "--set", "cents=40")["run_id"]
    waypost.ok("answer", run_id, "true", "--continue", "old.py")
    waypost.ok("start", "old.py:checkout", "--set", "cents=50")
    assert "Unfinished runs: 1." in waypost.ok("check", deploy("new", *FRAUD))
    assert calls() == ["charge", "ship"]


def test_retry_names_the_option_that_tries_a_standing_failure_again(waypost):
    run_id = waypost.json("run", f"{deploy('shop')}:checkout", "--set", "cents=40")["run_id"]
    Path("strike").touch()
    waypost("answer", run_id, "true", "--continue", "shop.py", code=1)
    Path("strike").unlink()
    assert waypost.mistake("retry", run_id, "shop.py").endswith("add --again ship")
    waypost.ok("retry", run_id, "shop.py", "--again", "ship")
    assert calls() == ["charge", "ship", "refund", "ship"]
