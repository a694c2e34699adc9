import asyncio
import copy
import os

import pytest

from tests.servers.postgres import Postgres
from tests.workers import chaos_flows, chaos_sagas
from tests.workers.chaos import Findings, audit, chaos, keep_answering
from tests.workers.kit import until
from tests.workers.processes import Fleet
from waypost import Worker, WorkflowClient, new_key, start_workflow

SHORT = {"runs": 90, "workers": 3, "seconds": 4, "key": new_key(), "seed": int(os.environ.get("WAYPOST_CHAOS_SEED", 1))}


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


async def test_the_audit_finds_a_charge_that_was_kept_repeated_or_made_under_another_key(memory, tmp_path):
    def faults(notes):
        chaos_sagas.audit(history, notes, sagas["rounds"][1], findings := Findings())
        return " ".join(findings.faults)

    async def has_failed():
        return (await client.summary(run_id)).status == "failed"

    client, sagas = WorkflowClient(memory), chaos_sagas.build(chaos_flows.options_on(memory))
    run_id = await start_workflow(sagas["rounds"][0], state={"fate": "failed", "price": "1.10"})
    async with Worker([flow for flow, _ in sagas.values()], deps=tmp_path):
        answering = asyncio.create_task(keep_answering(client))
        await until(has_failed)
        answering.cancel()
    history, notes = await memory.list_checkpoints(run_id), Fleet("", tmp_path).notes(run_id=run_id)
    assert faults(notes) == ""
    assert "and refunded for" in faults(notes[:-1])
    assert "repeated the charge of booking 1" in faults([*notes, notes[0]])
    (other := copy.copy(notes[0])).key = "another"
    assert "one key each" in faults([*notes, other])
