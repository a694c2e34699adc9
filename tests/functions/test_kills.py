"""Random programs, on workers that get SIGKILL."""

import collections

from tests.functions import killed
from tests.functions.programs import generate, listed
from tests.workers.kit import until
from tests.workers.processes import Fleet
from waypost import WaypostError, WorkflowClient, start_workflow

RUNS = 30


async def finished_calls(client):
    logs = {run.run_id: await client.store.journal.log(run.run_id, whole=True) for run in await client.runs(limit=500)}
    effects = [(run_id, change.effect) for run_id, log in logs.items() for _, change, _ in log.steps()]
    return {(run_id, effect.name) for run_id, effect in effects if effect and not effect.record.open}


async def test_no_finished_call_repeats_and_no_replay_takes_another_branch(store_url, tmp_path):
    async with WorkflowClient(store_url) as client:
        flow = killed.program.with_store(client.store)
        run_ids = [await start_workflow(flow.with_args(listed(generate(seed)))) for seed in range(RUNS)]
        ends, finished_before = collections.defaultdict(list), {}

        async def attend(calls):
            """Answer and signal the runs. Return whether the workers have made that many calls, or all are done."""
            for item in await client.inbox(limit=500):
                question = item.interrupt
                assert question.kind == "question", question.reason
                try:
                    await client.answer(item.run_id, question.interrupt_id, 1)
                except WaypostError:  # It has lost a race meanwhile.
                    continue
                if question.metadata["name"] == "end":
                    ends[item.run_id].append(question.payload)
            for run in await client.runs(workflow="program", status="suspended", limit=500):
                await client.signal(run.run_id, "go", 1)
            return len(fleet.notes()) >= calls or not await client.runs(status=["running", "suspended"])

        with Fleet(killed.__name__, tmp_path, store_url) as fleet:
            for more in (20, 60, 60, 10**6):
                calls = len(fleet.notes()) + more
                known = await finished_calls(client)
                worker = fleet.start()
                finished_before[worker.pid] = known
                await until(lambda calls=calls: attend(calls))
                worker.kill()
                worker.wait()
        assert {run_id: [(await client.get(run_id)).value] for run_id in run_ids} == ends

    notes = fleet.notes()
    assert len({each.pid for each in notes}) > 1  # On a busy machine a kill comes late, and leaves less to do.
    assert [each for each in notes if (each.run_id, each.what[2]) in finished_before[each.pid]] == []
    keys = collections.defaultdict(set)
    for each in notes:
        keys[each.run_id, each.what[0]].add(each.what[1])
    assert [place for (_, place), used in keys.items() if len(used) > 1 and place != "roll"] == []
