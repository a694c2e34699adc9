import asyncio
import collections
import random

import pytest

from tests.engines import servers
from tests.engines.cluster import until
from tests.engines.flows import WORKFLOWS, notes
from waypost import WorkflowClient, open_store, start_workflow

RUNS, STEPS, KILLS = 200, 3, 3


@pytest.mark.xdist_group("temporal")
@pytest.mark.timeout(2 * servers.PATIENCE_S)
async def test_200_runs_on_temporal_and_postgres_finish_right_while_callers_and_workers_are_killed(
    postgres, cluster, tmp_path
):
    dsn, chance = postgres.create_database(), random.Random(6)
    with servers.temporal() as server:
        url = servers.with_options(server, worker_timeout_ms=4000)
        workers = [cluster.start("serve", url) for _ in range(3)]
        async with open_store(dsn) as store:
            workflow = WORKFLOWS["sum"].with_store(store)
            run_ids = [await start_workflow(workflow, state={"folder": str(tmp_path), "total": n}) for n in range(RUNS)]
            for worker in workers:
                worker.until_serving()
            callers = [cluster.start("drive", url, dsn, "sum") for _ in range(2)]

            for kill in range(1, KILLS + 1):
                await until(lambda kill=kill: len(notes(tmp_path)) >= kill * RUNS * STEPS // (KILLS + 2))
                callers.pop(0).kill()
                workers.pop(chance.randrange(3)).kill()
                callers.append(cluster.start("drive", url, dsn, "sum"))
                workers.append(cluster.start("serve", url))

            client = WorkflowClient(store)
            async with asyncio.timeout(servers.PATIENCE_S):
                results = [await client.wait(run_id) for run_id in run_ids]

    assert [(result.status, result.state["total"]) for result in results] == [
        ("completed", n + 321) for n in range(RUNS)
    ]
    assert any(event.type == "workflow-recovered" for result in results for event in result.trace)
    starts = collections.Counter(note["key"] for note in notes(tmp_path))
    assert len(starts) == RUNS * STEPS
    assert {note["attempt"] for note in notes(tmp_path)} == {1}
    # Only a step in flight repeats, and no more than 40 runs are driven at once.
    assert starts.total() - len(starts) <= KILLS * 2 * 40
