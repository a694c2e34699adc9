"""Sharing a fleet. But for the last workload, three worker processes serve the runs.

- **Under a limit**, each run is a Pydantic AI agent that makes one request to a scripted provider on loopback, with
  the client's own retries off. The provider answers 429 to a request that would put any 60 s over its requests or its
  tokens, and the `Limit` has the same numbers. Use is what the provider counted of the tighter one, over what it
  would have allowed between its first request and its last. That is 480 requests or 200,000 tokens a minute. Each
  worker has 20 slots, and leases of 5 s. One is killed 4 s after the last one's replacement has begun to serve.
- **Behind a backlog**, a run is timed from before its enqueue to its step's first line, 10 times for a higher
  priority and 10 for a new tenant. Every slot is busy: each worker has 10, and a step takes 0.5 to 1.5 s. **At a
  limit**, the workers have their default slots, and every run of the backlog has begun and waits at a limit of 600
  requests a minute.
- **Shares** are counted when half of the runs have started. Each tenant's 10 runs were queued in a row.
- **Queued runs** are as in the queue suite, from 20 tenants at 3 priorities. **dbos** has a partition for each
  tenant, with room for 100 runs, and polls every 10 ms.
"""

import importlib

from benchmarks import inputs
from benchmarks.harness import Workload
from benchmarks.suites import queue


def ours(function):
    async def enter(bench):
        await getattr(importlib.import_module("benchmarks.contestants.waypost_fleet"), function)(bench)

    return {"waypost": enter}


WORKLOADS = [
    Workload("requests", "{size:,} agent runs, bound by requests", [300, 2_000], ours("bound_by_requests")),
    Workload("tokens", "{size:,} agent runs, bound by tokens", [300, 2_000], ours("bound_by_tokens")),
    Workload("overtake", "Behind {size:,} queued runs", [1_000, 100_000], ours("behind_a_queue")),
    Workload("overtake-limit", "Behind {size:,} runs at a limit", [1_000, 100_000], ours("behind_a_limit")),
    Workload("shares", "{size:,} tenants", [100, 1_000], ours("shares")),
    Workload(
        "partitioned",
        "{size:,} queued runs of 5 steps, with tenants and priorities",
        [200, 2_000],
        queue.entry("waypost", "partitioned") | queue.entry("dbos", "partitioned"),
        expected=lambda size: [start + inputs.STEPS_PER_RUN for start in range(size)],
        stores=["postgres"],
    ),
]
