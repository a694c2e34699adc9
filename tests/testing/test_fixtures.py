"""The fixtures, in a user's own project."""

import os
import subprocess
import sys

USERS_TESTS = """
import asyncio, subprocess, sys
import pytest
from waypost import SequentialAgent, Worker, WorkflowClient, start_workflow

async def nap(ctx):
    await ctx.sleep("week", 7 * 24 * 3_600_000)

workflow = SequentialAgent(name="nap", steps=[nap])
client = WorkflowClient()

@pytest.mark.parametrize("turn", range(2))
def test_each_test_has_an_empty_store(waypost_store, turn):
    assert asyncio.run(client.runs()) == []
    result = workflow.run_sync(idempotency_key="same")
    assert asyncio.run(waypost_store.load_latest(result.run_id)).status == "suspended"

def test_workers_share_it(waypost_store, skipping_clock):
    async def main():
        async with Worker(workflow):
            return await client.wait(await start_workflow(workflow), timeout_ms=60_000)

    assert asyncio.run(main()).status == "completed"

def test_child_processes_share_it(waypost_store):
    subprocess.run([sys.executable, "-c", "import test_user; test_user.workflow.run_sync()"], check=True)
    assert len(asyncio.run(client.runs())) == 1
"""


def test_a_users_tests_stay_off_the_real_store_and_apart_from_each_other(tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS)
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "waypost.testing.plugin", "--basetemp", tmp_path / "temporary"],
        cwd=tmp_path,
        env=os.environ | {"WAYPOST_STORE": "real.db", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "4 passed" in ran.stdout, ran.stdout + ran.stderr
    assert not [*tmp_path.glob("real.db*"), *tmp_path.glob(".waypost")]


def test_pytest_finds_the_fixtures_by_itself(waypost_store, skipping_clock):
    assert waypost_store.database.label == os.environ["WAYPOST_STORE"]


def test_the_helpers_need_no_pytest():
    subprocess.run(
        [sys.executable, "-c", "import sys, waypost.testing; assert 'pytest' not in sys.modules"], check=True
    )
