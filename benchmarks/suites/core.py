"""Steps do next to nothing, so these figures are the engines' own cost. Every contestant syncs a step's
result to disk before the next step starts. Postgres runs on loopback with its default settings.

- **waypost** has its default settings.
- **langgraph** has `durability="sync"`, and on Postgres a pool of 20 connections for work in parallel. It
  fans out with `Send`, and its conversation is one node in a loop. **langgraph-delta** keeps the large key in
  a `DeltaChannel`. **langgraph-subgraphs** makes each chain a subgraph, so that neither waits for the other.
- **dbos** has its default settings, but its SQLite file is put in WAL mode, as the others' are. It has no
  shared state: its workflows keep step results in variables. It continues by replaying a cancelled workflow.
- **floor** is one bare synced commit a step, the messages' own bytes, or the sum of one chain's sleeps.

In the hops, each state may go to any other, and goes to the next. The step itself names it, which LangGraph's does
with `Command(goto=...)`; **waypost-choose** has a route's `choose` read it from the state.

Steps are async, except for the plain functions, where the peers use their synchronous interfaces. Items run
16 at a time. `for_each` and the loop stop before one last step, and are continued from what is stored. Disk
is what one run adds to an empty store, without the write-ahead log. Memory is the whole process's.
"""

import importlib
import subprocess
import sys

from benchmarks import inputs
from benchmarks.harness import DISK, FLOOR, MEMORY, TIME, Workload


def entry(contestant, function, **options):
    async def enter(bench):
        module = importlib.import_module(f"benchmarks.contestants.{contestant}")
        async with module.connect(bench.store) as connection:
            await getattr(module, function)(bench, connection, **options)

    return enter


def everyone(function, **options):
    return {name: entry(name, function, **options) for name in ("waypost", "langgraph", "dbos")}


def servers(function):
    return {name: entry(name, function) for name in ("restate", "temporal")}


def reckoned(figure, formula):
    async def enter(bench):
        bench.record(figure, formula(bench.size))

    return enter


def importing(statement):
    program = (
        f"import time; start = time.perf_counter(); {statement}; ms = (time.perf_counter() - start) * 1000;"
        "from benchmarks.memory import peak_memory_mib; print(ms, peak_memory_mib())"
    )

    async def enter(bench):
        outputs = [subprocess.check_output([sys.executable, "-c", program]) for _ in range(1 + bench.repeats)]
        for output in outputs[1:]:
            for figure, value in zip([TIME, MEMORY], output.split(), strict=True):
                bench.record(figure, float(value))

    return enter


COMMITS = {FLOOR: entry("bare", "commits")}
MESSAGES = {FLOOR: reckoned(DISK, lambda size: size * inputs.MESSAGE_BYTES / 1024)}

WORKLOADS = [
    Workload(
        "chain", "Chain of {size:,} async steps", [100, 1_000], everyone("chain") | COMMITS, servers=servers("chain")
    ),
    Workload(
        "plain-chain",
        "Chain of {size:,} plain functions",
        [100, 1_000],
        everyone("plain_chain") | COMMITS,
    ),
    Workload(
        "typed-chain",
        "Chain of {size:,} async steps, with a `state_type`",
        [100, 1_000],
        {"waypost": entry("waypost", "typed_chain"), "waypost-untyped": entry("waypost", "chain")},
    ),
    Workload(
        "conversation",
        "{size:,} messages of 2 KiB, appended",
        [100, 1_000],
        everyone("conversation") | {"langgraph-delta": entry("langgraph", "conversation", delta=True)} | MESSAGES,
        expected=inputs.messages,
    ),
    Workload(
        "whole-list",
        "{size:,} messages of 2 KiB, whole list written back",
        [100, 1_000],
        everyone("whole_list") | MESSAGES,
        expected=inputs.messages,
    ),
    Workload(
        "fan-out",
        "Fan-out, 1 to {size:,} to 1",
        [100, 1_000],
        everyone("fan_out"),
        expected=lambda size: sum(2 * index for index in range(size)),
        servers=servers("fan_out"),
    ),
    Workload(
        "concurrent",
        "{size:,} concurrent runs of 5 steps",
        [200, 2_000],
        everyone("concurrent"),
        expected=lambda size: [start + inputs.STEPS_PER_RUN for start in range(size)],
        servers=servers("concurrent"),
    ),
    Workload(
        "out-of-phase",
        "Two chains of {size:,} sleeps, out of phase",
        [10, 100],
        everyone("out_of_phase")
        | {"langgraph-subgraphs": entry("langgraph", "out_of_phase", subgraphs=True)}
        | {FLOOR: reckoned(TIME, lambda size: sum(inputs.naps(size)["left"]) * 1000)},
        expected=lambda size: {"left": size, "right": size},
    ),
    Workload(
        "for-each",
        "`for_each` over {size:,} items",
        [1_000, 10_000],
        everyone("for_each"),
        expected=lambda size: sum(2 * item for item in range(size)),
    ),
    Workload("loop", "Loop of {size:,} laps", [1_000, 10_000], everyone("loop"), lambda size: size + 1),
    *(
        Workload(
            f"hops-{states}",
            f"{{size:,}} hops among {states} states",
            [1_000, 4_000],
            {
                "waypost": entry("waypost", "hops", states=states),
                "waypost-choose": entry("waypost", "hops", states=states, choose=True),
                "langgraph": entry("langgraph", "hops", states=states),
            }
            | COMMITS,
        )
        for states in (3, 50)
    ),
    Workload(
        "large-state",
        "20 steps beside {size:,} MB of state",
        [10],
        everyone("large_state") | {"langgraph-delta": entry("langgraph", "large_state", delta=True)},
        expected=lambda size: inputs.STEPS_BESIDE_DOCUMENT + size * 10**6,
    ),
    Workload(
        "import",
        "Import",
        [1],
        {
            "waypost": importing("from waypost import WorkflowBuilder, open_store"),
            "langgraph": importing("from langgraph.graph import StateGraph"),
            "dbos": importing("from dbos import DBOS"),
        },
        stores=[None],
    ),
]
