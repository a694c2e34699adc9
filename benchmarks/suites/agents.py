"""Pydantic AI agents, on a model in the same process that answers at once.

- **Tool calls** are made one after another by one agent step, and each returns 500 bytes. The agent's own work grows
  with its conversation and dwarfs the recording, so the times are taken around it. *Recording* runs from a request or
  a tool being handed to Waypost until its result is back, less the time of the request or tool itself. *Bare commit*
  is one synced insert of the same bytes at the same point of the same agent, on a connection of its own. Both are
  medians over all the calls of a run. *In all* is the whole run's time beyond that of the same agent without
  Waypost, over its requests and tool calls: the commit, the recording, and Pydantic AI's hooks for durable engines.
- **A chat** is one run a turn on one thread, with a prompt of 200 bytes and a reply of 2,000.

*Stored over messages* is what the database grew by, over the conversation as Pydantic AI writes it in JSON.
"""

import dataclasses
import json
import random
import statistics
import time
from unittest import mock

from benchmarks.harness import Workload

RECORDING = "Recording a call, µs"
BARE = "Bare commit of a call, µs"
BEYOND = "Recording beyond the bare commit, µs"
IN_ALL = "Added to a call in all, µs"
STORED = "Stored over messages, %"

_chance = random.Random(0)


def text(size):
    """Postgres would compress a text that repeats itself."""
    return _chance.randbytes(size // 2).hex()


def agent_that(calls_tools=0):
    from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    async def model(messages, info):
        page = len(messages) // 2
        part = ToolCallPart("read", {"page": page}) if page < calls_tools else TextPart(text(2_000))
        return ModelResponse([part], usage=RequestUsage(input_tokens=100, output_tokens=10))

    async def read(page: int) -> str:
        return text(500)

    return Agent(FunctionModel(model), tools=[read])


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


async def tool_calls(bench):
    from pydantic_ai import UsageLimits

    from benchmarks.contestants import bare, waypost
    from waypost.integrations.pydantic_ai.backend import Backend as Recorder

    perform, recording, commits = Recorder.perform, [], []

    async def timed(recorder, operation, params):
        spent = 0

        async def handler(params):
            nonlocal spent
            began = time.perf_counter()
            result = await operation.handler(params)
            spent = time.perf_counter() - began
            return result

        watched = dataclasses.replace(operation, handler=handler)
        began = time.perf_counter()
        result = await perform(recorder, watched, params)
        recording.append(time.perf_counter() - began - spent)
        return result

    async def committed(recorder, operation, params):
        result = await operation.handler(params)
        row = json.dumps(operation.result_codec.dump(result))
        began = time.perf_counter()
        await execute("INSERT INTO calls VALUES ($1)", row)
        commits.append(time.perf_counter() - began)
        return result

    async def run(instead, samples):
        samples.clear()
        with mock.patch.object(Recorder, "perform", instead):
            messages = (await workflow.run(prompt="Read.")).raise_for_status().state["messages"]
        bench.check(sum(part["part_kind"] == "tool-return" for message in messages for part in message["parts"]))
        assert len(samples) == 2 * bench.size + 1
        return messages

    async with waypost.connect(bench.store) as store, bare.connect(bench.store) as execute:
        await execute("CREATE TABLE calls (record text)")
        agent = agent_that(calls_tools=bench.size)
        workflow, empty = workflow_of(agent, store), bench.store.size()
        record_bytes(bench, empty, await run(timed, recording))
        for _ in range(bench.repeats):
            durable = await seconds(run(timed, recording))
            plain = await seconds(agent.run("Read.", usage_limits=UsageLimits(request_limit=None)))
            bench.record(IN_ALL, (durable - plain) / len(recording) * 1e6)
            await run(committed, commits)
            ours, floor = (statistics.median(samples) * 1e6 for samples in (recording, commits))
            for figure, value in {RECORDING: ours, BARE: floor, BEYOND: ours - floor}.items():
                bench.record(figure, value)


async def chat(bench):
    from benchmarks.contestants import waypost

    async with waypost.connect(bench.store) as store:
        workflow, empty = workflow_of(agent_that(), store), bench.store.size()
        for _ in range(bench.size):
            result = await workflow.run(prompt=text(200), thread_id="chat")
        bench.check(len(result.state["messages"]) // 2)
        record_bytes(bench, empty, result.state["messages"])


WORKLOADS = [
    Workload("tool-calls", "An agent of {size:,} tool calls", [50, 200], {"waypost": tool_calls}),
    Workload("chat", "A chat of {size:,} turns", [50, 200], {"waypost": chat}),
]
