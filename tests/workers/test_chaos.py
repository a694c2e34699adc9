import copy
import os

import pytest

from tests.servers.postgres import Postgres
from tests.workers import chaos_flows
from tests.workers.chaos import Findings, audit, chaos
from tests.workers.processes import Fleet

SHORT = {"runs": 90, "workers": 3, "seconds": 4, "seed": int(os.environ.get("WAYPOST_CHAOS_SEED", 1))}


@pytest.mark.timeout(300)
async def test_every_run_ends_right_on_sqlite_while_workers_are_killed_and_paused(tmp_path):
    assert (await chaos(tmp_path / "waypost.db", tmp_path, **SHORT)).faults == []


@pytest.mark.timeout(300)
async def test_every_run_ends_right_on_postgres_while_it_crashes_and_workers_are_killed_and_paused(tmp_path):
    with Postgres() as postgres:
        findings = await chaos(postgres.dsn, tmp_path, postgres=postgres, restarts=["immediate"], **SHORT)
    assert findings.faults == []


async def test_the_audit_finds_a_wrong_result_a_repeat_and_a_stale_write(memory, tmp_path):
    def faults(history, notes, expected):
        audit(history, notes, expected, findings := Findings())
        return " ".join(findings.faults)

    workflow, outcome = chaos_flows.build(memory)["retry"]
    result = await workflow.run(state={"count": {"n": 0}}, deps=tmp_path)
    history, notes = await memory.list_checkpoints(result.run_id), Fleet("", tmp_path).notes()
    assert faults(history, notes, outcome(0)) == ""
    assert "not completed with 6" in faults(history, notes, 6)
    for note in notes:
        assert f"repeated the {note.what} at {note.path}" in faults(history, [*notes, note], outcome(0))
    stale = copy.deepcopy(history)
    for checkpoint in stale:
        checkpoint.metadata["execution_lease"]["owner_id"] = "waypost-1-other"
    assert f"came from process {os.getpid()}, while 1 owned" in faults(stale, notes, outcome(0))
