"""Runs that are queued for workers.

- **Queued runs** are timed from the first enqueue until the store shows all of them finished, with one worker in
  the same process. **waypost** has its default settings. **dbos** polls its queue every 10 ms instead of every
  second, and has no limit on concurrency.
- **To a step's start** is timed from before the call that enqueues or answers, to the step's first line in an idle
  worker's process, 50 times. A takeover is timed from the SIGKILL of one of two workers.
- **Waiting runs** each have a question open, with a deadline in a week. The first 1,000 are run, and the others
  are copies of their rows; Postgres then analyses its tables, as autovacuum would have while they grew. A claim is a
  worker's look for work and its lease of one queued run. A page has 50 rows.
  The idle worker's share of a core is its process's, over 10 s.
"""

import importlib

from benchmarks import inputs
from benchmarks.harness import Workload


def entry(contestant, function):
    async def enter(bench):
        await getattr(importlib.import_module(f"benchmarks.contestants.{contestant}_queue"), function)(bench)

    return {contestant: enter}


WORKLOADS = [
    Workload(
        "queued",
        "{size:,} queued runs of 5 steps",
        [200, 2_000],
        entry("waypost", "queued") | entry("dbos", "queued"),
        expected=lambda size: [start + inputs.STEPS_PER_RUN for start in range(size)],
    ),
    Workload("enqueue", "From an enqueue", [50], entry("waypost", "from_enqueue")),
    Workload("answer", "From an answer", [50], entry("waypost", "from_answer")),
    Workload("takeover", "From a kill, with a lease of {size:,} ms", [2_000], entry("waypost", "from_kill")),
    Workload("backlog", "{size:,} waiting runs", [1_000, 100_000], entry("waypost", "backlog")),
]
