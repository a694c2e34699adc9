"""Workflows as functions, beside DBOS's and LangGraph's `@entrypoint`.

LangGraph does less here: even with `durability="sync"`, it starts a task while it is still saving the last one's
result. To continue, a run makes its calls and stops, and a new process, already connected, replays them and finishes
it. In the tool loop, a model is given the whole list of messages each turn. Its reply and the tool's result are
2 KiB of random text each.
"""

import asyncio
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks import inputs
from benchmarks.harness import CONTINUE, DISK, FLOOR, Workload, timed
from benchmarks.suites.core import COMMITS, entry, reckoned

CONTESTANTS = ("waypost", "langgraph", "dbos")


def everyone(function):
    return {name: entry(f"{name}_functions", function) for name in CONTESTANTS}


def call_timed(contestant, function, store, argument):
    async def connected():
        module = importlib.import_module(f"benchmarks.contestants.{contestant}_functions")
        async with module.connect(store) as connection:
            return await timed(getattr(module, function), connection, argument)

    return asyncio.run(connected())


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(call_timed, *arguments).result()


def continuing(contestant):
    async def enter(bench):
        for _ in bench.rounds():
            _, run = in_new_process(contestant, "reach_gate", bench.store, bench.size)
            took_ms, result = in_new_process(contestant, "go_on", bench.store, run)
            bench.check(result)
            bench.record(CONTINUE, took_ms)

    return enter


WORKLOADS = [
    Workload("calls", "{size:,} task calls in a row", [100, 1_000], everyone("calls") | COMMITS),
    Workload(
        "gather",
        "`gather` of {size:,} calls",
        [1_000],
        everyone("gather"),
        expected=lambda size: sum(2 * index for index in range(size)),
    ),
    Workload(
        "continue",
        "Continue {size:,} calls in a new process",
        [1_000, 10_000],
        {name: continuing(name) for name in CONTESTANTS},
        expected=lambda size: size + 1,
    ),
    Workload(
        "tool-loop",
        "A tool loop of {size:,} turns",
        [200],
        everyone("tool_loop") | {FLOOR: reckoned(DISK, lambda size: 2 * size * inputs.MESSAGE_BYTES / 1024)},
        expected=lambda size: 2 * size,
    ),
]
