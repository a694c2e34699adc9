"""What runs take on disk, what a key costs, and what pruning does to other work.

- **Bytes** are those of tables and indexes, dead space included. They are what a second batch of the same work adds,
  so that each table's first pages do not count.
- **Prose** is the running text of Python's language reference, no paragraph twice in a conversation. Prompts average
  150 bytes and replies 1,400, and both vary widely. The figure is the store's bytes for each byte of the messages.
  A conversation is one run, or one run a turn on a thread.
- **The window** holds 200 items of 500 bytes, and each lap drops the first and adds one.
- **Pruning** deletes runs of 5 steps. The first 1,000 are run, and the others are copies of their rows. Meanwhile
  another process runs a loop, and the figure is its longest wait from one step to the next. **idle** is that wait
  while nothing is pruned.
"""

import importlib

from benchmarks.harness import Workload


def entry(function, **options):
    async def enter(bench):
        await getattr(importlib.import_module("benchmarks.contestants.waypost_storage"), function)(bench, **options)

    return enter


def keyed(function):
    return {"waypost": entry(function), "waypost-encrypted": entry(function, encrypted=True)}


WORKLOADS = [
    Workload("step-bytes", "A trivial step, among {size:,}", [5_000], keyed("trivial_steps")),
    Workload("prose", "{size:,} conversations of prose, a run each", [10], keyed("prose")),
    Workload("prose-thread", "{size:,} conversations of prose, a run a turn", [10], keyed("prose_on_threads")),
    Workload("window", "A sliding window, {size:,} laps", [200, 2_000], {"waypost": entry("window")}),
    Workload("compact", "Compacting {size:,} turns of a thread", [50], {"waypost": entry("compact")}),
    Workload("encrypted-chain", "Chain of {size:,} async steps, with a key", [1_000], keyed("chain")),
    Workload(
        "prune",
        "Pruning {size:,} runs",
        [50_000],
        {"waypost": entry("prune"), "waypost-idle": entry("prune", idle=True)},
    ),
]
