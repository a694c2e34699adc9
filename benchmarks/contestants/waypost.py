"""Waypost, with default settings."""

import asyncio
import operator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise

from benchmarks import inputs
from waypost import (
    LoopAgent,
    WorkflowEdge,
    WorkflowFunctionResult,
    WorkflowGraph,
    WorkflowRoute,
    WorkflowStep,
    open_store,
    resume_workflow,
)


@asynccontextmanager
async def connect(store):
    async with open_store(store.url) as opened:
        await opened.load_latest("none")  # Connects, and creates the tables.
        yield opened


def steps_of(functions, key):
    return [WorkflowStep(f"{key}_{i}", executor=each, output_key=key) for i, each in enumerate(functions)]


def in_line(store, *chains, **options):
    steps = [step for chain in chains for step in chain]
    edges = [WorkflowEdge(a.name, b.name) for chain in chains for a, b in pairwise(chain)]
    return WorkflowGraph(name="bench", steps=steps, edges=edges, checkpoint_store=store, **options)


async def final(workflow, key, **state):
    result = await workflow.run(state=state)
    result.raise_for_status()
    return result.state[key]


def plain_increment(ctx):
    return ctx.state["count"] + 1


async def increment(ctx):
    return ctx.state["count"] + 1


async def add_up(ctx):
    return sum(ctx.state["parts"])


async def chain(bench, store, step=increment):
    workflow = in_line(store, steps_of([step] * bench.size, "count"))
    await bench.measure(lambda: final(workflow, "count", count=0))


async def plain_chain(bench, store):
    await chain(bench, store, plain_increment)


@dataclass
class Tally:
    count: int = 0


async def typed_increment(ctx):
    return ctx.state.count + 1


async def typed_chain(bench, store):
    workflow = in_line(store, steps_of([typed_increment] * bench.size, "count"), state_type=Tally)
    await bench.measure(lambda: final(workflow, "count", count=0))


async def conversation(bench, store):
    def say(message):
        async def step(ctx):
            return [message]

        return step

    steps = steps_of(map(say, inputs.messages(bench.size)), "messages")
    workflow = in_line(store, steps, reducers={"messages": operator.add})
    await bench.measure(lambda: final(workflow, "messages", messages=[]))


async def whole_list(bench, store):
    script = inputs.messages(bench.size)

    async def say(ctx):
        messages = ctx.state["messages"]
        return [*messages, script[len(messages)]]

    workflow = in_line(store, steps_of([say] * bench.size, "messages"))
    await bench.measure(lambda: final(workflow, "messages", messages=[]))


async def fan_out(bench, store):
    async def choose_factor(ctx):
        return 2

    def multiply(index):
        async def step(ctx):
            return [ctx.state["factor"] * index]

        return step

    split = WorkflowStep("split", executor=choose_factor, output_key="factor")
    branches = steps_of(map(multiply, range(bench.size)), "parts")
    join = WorkflowStep("join", executor=add_up, output_key="total")
    edges = [WorkflowEdge(*ends) for b in branches for ends in [("split", b.name), (b.name, "join")]]
    workflow = WorkflowGraph(
        name="bench",
        steps=[split, *branches, join],
        edges=edges,
        reducers={"parts": operator.add},
        checkpoint_store=store,
    )
    await bench.measure(lambda: final(workflow, "total", parts=[]))


async def concurrent(bench, store):
    workflow = in_line(store, steps_of([increment] * inputs.STEPS_PER_RUN, "count"))
    starts = range(bench.size)
    await bench.measure(lambda: asyncio.gather(*(final(workflow, "count", count=n) for n in starts)))


async def out_of_phase(bench, store):
    def nap(key, seconds):
        async def step(ctx):
            await asyncio.sleep(seconds)
            return ctx.state[key] + 1

        return step

    naps = inputs.naps(bench.size)
    workflow = in_line(store, *(steps_of([nap(key, seconds) for seconds in naps[key]], key) for key in naps))

    async def run():
        return (await workflow.run(state={"left": 0, "right": 0})).state

    await bench.measure(run)


async def for_each(bench, store):
    async def double(ctx):
        return 2 * ctx.input

    each = WorkflowStep("double", executor=double, for_each="items", output_key="parts")
    await measure_with_gate(bench, store, each, add_up, items=list(range(bench.size)))


async def loop(bench, store):
    laps = LoopAgent(name="laps", steps=steps_of([increment], "count"), max_iterations=bench.size)
    await measure_with_gate(bench, store, WorkflowStep("laps", laps), increment, count=0)


async def hops(bench, store, states, choose=False):
    names = [f"state_{number:02}" for number in range(states)]

    def after(count):
        return names[count % states] if count < bench.size else None

    async def hop(ctx):
        count = ctx.state["count"] + 1
        return WorkflowFunctionResult(None if choose else after(count), {"count": count})

    async def by_state(ctx):
        return after(ctx.state["count"])

    workflow = WorkflowGraph(
        name="bench",
        steps=[WorkflowStep(name, executor=hop) for name in names],
        edges=[WorkflowRoute(name, names, by_state if choose else None) for name in names],
        max_visits=bench.size,
        checkpoint_store=store,
    )
    await bench.measure(lambda: final(workflow, "count", count=0))


async def measure_with_gate(bench, store, step, finish, **state):
    steps = [step, WorkflowStep("finish", executor=finish, output_key="result")]
    workflow = in_line(store, steps, interrupt_before=["finish"])

    async def reach_gate():
        result = await workflow.run(state=state)
        return result.run_id, result.interrupts[0].interrupt_id

    # Another store object, so that nothing of the run is left in memory.
    async with connect(bench.store) as other:
        elsewhere = workflow.with_store(other)

        async def resume(gate):
            run_id, interrupt_id = gate
            return (await resume_workflow(elsewhere, run_id, interrupt_id=interrupt_id)).state["result"]

        await bench.measure(reach_gate, resume)


async def large_state(bench, store):
    async def add_length(ctx):
        return ctx.state["count"] + len(ctx.state["document"])

    workflow = in_line(store, steps_of([increment] * inputs.STEPS_BESIDE_DOCUMENT + [add_length], "count"))
    document = inputs.document(bench.size)
    await bench.measure(lambda: final(workflow, "count", count=0, document=document))
