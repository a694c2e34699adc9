"""Agents of each library, on a model in the same process that answers at once.

- **Tool calls** are made one after another by one agent step, and each returns 500 bytes. The agent's own work grows
  with its conversation and dwarfs the recording, so the times are taken around it. *Recording* runs from a request or
  a tool being handed to Waypost until its result is back, less the time of the request or tool itself. *Bare commit*
  is one synced insert of the same bytes at the same point of the same agent, on a connection of its own. Both are
  medians over all the calls of a run. *In all* is the whole run's time beyond that of the same agent without
  Waypost, over its requests and tool calls: the commit, the recording, and what the library does for its hooks.
- **A chat** is one run a turn on one thread, with a prompt of 200 bytes and a reply of 2,000.

*Stored over messages* is what the database grew by, over the conversation in JSON.
"""

import functools
import json
import statistics
import time
from unittest import mock

from benchmarks.agent_libraries import LIBRARIES, text
from benchmarks.harness import Workload

RECORDING = "Recording a call, µs"
BARE = "Bare commit of a call, µs"
BEYOND = "Recording beyond the bare commit, µs"
IN_ALL = "Added to a call in all, µs"
STORED = "Stored over messages, %"


def workflow_of(agent, store):
    from waypost import SequentialAgent, WorkflowBudget, WorkflowStep

    step = WorkflowStep("agent", agent, history_key="messages")
    return SequentialAgent(name="bench", steps=[step], checkpoint_store=store, budget=WorkflowBudget(max_tokens=10**9))


def record_bytes(bench, empty, messages):
    bench.record(STORED, 100 * (bench.store.size() - empty) / len(json.dumps(messages, separators=(",", ":"))))


async def seconds(call):
    began = time.perf_counter()
    await call
    return time.perf_counter() - began


class Stopwatch:
    """It times calls that follow one another, each without the part of it that is `excluded`."""

    def __init__(self):
        self.samples, self._excluded = [], 0

    def timed(self, function):
        async def timed(*args, **kwargs):
            self._excluded, began = 0, time.perf_counter()
            result = await function(*args, **kwargs)
            self.samples.append(time.perf_counter() - began - self._excluded)
            return result

        return timed

    def excluded(self, function):
        async def excluded(*args, **kwargs):
            began = time.perf_counter()
            result = await function(*args, **kwargs)
            self._excluded += time.perf_counter() - began
            return result

        return excluded


async def tool_calls(library, bench):
    from benchmarks.contestants import bare, waypost
    from waypost.integrations.recorder.records import Recorder

    calls, commits = 2 * bench.size + 1, []

    async def committed(recorder, spot, suffix, perform, appraise=None, *, estimate=None):
        result = await perform()
        row = json.dumps(result)
        commits.append(await seconds(execute("INSERT INTO calls VALUES ($1)", row)))
        return result

    async def run():
        watch = Stopwatch()
        with library.timing(watch):
            messages = (await workflow.run(prompt="Read.")).raise_for_status().state["messages"]
        bench.check(len(messages) // 2 - 1)
        assert len(watch.samples) == calls
        return messages, watch.samples

    async with waypost.connect(bench.store) as store, bare.connect(bench.store) as execute:
        await execute("CREATE TABLE calls (record text)")
        agent = library.agent(calls_tools=bench.size)
        workflow, empty = workflow_of(agent, store), bench.store.size()
        record_bytes(bench, empty, (await run())[0])
        for _ in range(bench.repeats):
            began = time.perf_counter()
            _, recording = await run()
            durable = time.perf_counter() - began
            bench.record(IN_ALL, (durable - await seconds(library.run_alone(agent))) / calls * 1e6)
            commits.clear()
            with mock.patch.object(Recorder, "effect", committed):
                await run()
            ours, floor = (statistics.median(samples) * 1e6 for samples in (recording, commits))
            for figure, value in {RECORDING: ours, BARE: floor, BEYOND: ours - floor}.items():
                bench.record(figure, value)


async def chat(library, bench):
    from benchmarks.contestants import waypost

    async with waypost.connect(bench.store) as store:
        workflow, empty = workflow_of(library.agent(), store), bench.store.size()
        for _ in range(bench.size):
            result = await workflow.run(prompt=text(200), thread_id="chat")
        bench.check(len(result.state["messages"]) // 2)
        record_bytes(bench, empty, result.state["messages"])


WORKLOADS = [
    Workload(f"{name}-{key}", f"{library.title}: {title}", [50, 200], {"waypost": functools.partial(entry, library)})
    for key, library in LIBRARIES.items()
    for name, title, entry in [
        ("tool-calls", "an agent of {size:,} tool calls", tool_calls),
        ("chat", "a chat of {size:,} turns", chat),
    ]
]
