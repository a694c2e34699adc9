"""Graphs. DBOS has none, so its workflows call the same steps, and keep their results in variables.

LangGraph fans out with `Send`. **langgraph-delta** keeps the large key in a `DeltaChannel`, which is its quickest way.
For plain functions, the peers use their synchronous interfaces. In the hops, each step names the next state, as
LangGraph's does with `Command(goto=...)`; **waypost-choose** has a route's `choose` read it from the state. The loop
stops before one last step, and is continued from what is stored.
"""

import importlib

from benchmarks import inputs
from benchmarks.harness import DISK, FLOOR, TIME, Workload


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
        # Each chain is a subgraph, so that neither waits for the other.
        | {"langgraph-subgraphs": entry("langgraph", "out_of_phase", subgraphs=True)}
        | {FLOOR: reckoned(TIME, lambda size: sum(inputs.naps(size)["left"]) * 1000)},
        expected=lambda size: {"left": size, "right": size},
    ),
    Workload(
        "for-each",
        "`for_each` over {size:,} items, 16 at a time",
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
]
