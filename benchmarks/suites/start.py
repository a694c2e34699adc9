"""A new process, with cached bytecode, timed from its first line.

It imports what a workflow function needs. For a first run, it also creates a SQLite store, and makes one call.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import MEMORY, TIME, Workload

IMPORTS = {
    "waypost": "from waypost import open_store, task, workflow",
    "langgraph": "from langgraph.func import entrypoint, task",
    "dbos": "from dbos import DBOS",
}

FIRST_RUNS = {
    "waypost": """
import asyncio

@task
def double(number: int) -> int:
    return 2 * number

@workflow(checkpoint_store=open_store("store.db"))
async def first(ctx, number: int) -> int:
    return await double(number)

assert asyncio.run(first.with_args(1).run()).value == 2
""",
    "langgraph": """
import sqlite3
from langgraph.checkpoint.sqlite import SqliteSaver

@task
def double(number):
    return 2 * number

@entrypoint(SqliteSaver(sqlite3.connect("store.db", check_same_thread=False)))
def first(number):
    return double(number).result()

assert first.invoke(1, {"configurable": {"thread_id": "1"}}, durability="sync") == 2
""",
    "dbos": """
@DBOS.step()
def double(number):
    return 2 * number

@DBOS.workflow()
def first(number):
    return double(number)

DBOS(config={"name": "bench", "system_database_url": "sqlite:///store.db", "log_level": "ERROR"})
DBOS.launch()
assert first(1) == 2
""",
}

TIMED = """
import time
start = time.perf_counter()
{code}
ms = (time.perf_counter() - start) * 1000

import os, sys
sys.path.append({root!r})
from benchmarks.memory import peak_memory_mib
print(ms, peak_memory_mib(), flush=True)
os._exit(0)
"""


def run_in_new_folder(code):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(TIMED.format(code=code, root=str(Path(__file__).parents[2])))
        return map(float, subprocess.check_output([sys.executable, "program.py"], cwd=folder).split())


def timing(code):
    async def enter(bench):
        run_in_new_folder(code)
        for _ in bench.rounds():
            for figure, value in zip([TIME, MEMORY], run_in_new_folder(code), strict=True):
                bench.record(figure, value)

    return enter


WORKLOADS = [
    Workload("import", "Import", [1], {name: timing(code) for name, code in IMPORTS.items()}, stores=[None]),
    Workload(
        "first-run",
        "Import, and finish a first run",
        [1],
        {name: timing(code + FIRST_RUNS[name]) for name, code in IMPORTS.items()},
        stores=[None],
    ),
]
