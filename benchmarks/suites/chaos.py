"""Four worker processes serve a mix of chains, joins, `for_each`, loops, gates, questions, signals, timers, retries
and limits, and sagas of functions, children and cycles that complete, fail or are cancelled. They are queued at 40 a
second by three tenants, beside a schedule that ticks every second.
Every second one worker is killed and replaced, or paused for longer than its lease of 1.5 s.
Postgres is restarted twice: once in good order, and once as in a crash.

Each run's history is then held against the notes that its steps and effects made as they ran. The trial fails if a
run ends wrong, a finished step or a recorded effect repeats, a stale owner's write was accepted, a tick is doubled or
dropped, a charge is kept or refunded wrongly, or a worker ends by itself.
The figures say how much harm was done, and are not a race.
"""

import tempfile
from contextlib import nullcontext

from benchmarks.harness import Workload

RUNS_A_SECOND = 40


async def survive(bench):
    from tests.servers.postgres import Postgres
    from tests.workers.chaos import chaos

    # A server of its own, since it is to be restarted.
    with tempfile.TemporaryDirectory() as folder, nullcontext() if bench.store.path else Postgres() as postgres:
        findings = await chaos(
            postgres.dsn if postgres else bench.store.url,
            folder,
            runs=bench.size,
            workers=4,
            seconds=bench.size // RUNS_A_SECOND,
            seed=bench.size,
            postgres=postgres,
            restarts=["fast", "immediate"] if postgres else [],
        )
    assert not findings.faults, "\n".join(findings.faults)
    for figure, count in {"Faults": len(findings.faults), **findings.counts}.items():
        bench.record(figure, count)


WORKLOADS = [Workload("mixed", "{size:,} mixed runs", [200, 2_000], {"waypost": survive})]
