"""The workflows of the chaos test, and its workers' program: `python -m tests.workers.chaos_flows FOLDER STORE`.

Every step counts on from the step before it, notes that it ran, and signs its output with its process's id.
"""

import asyncio
import os
import random
import sys
import time

from tests.workers import chaos_sagas
from tests.workers.processes import note, serve
from waypost import (
    Limit,
    LoopAgent,
    Schedule,
    SequentialAgent,
    WorkflowEdge,
    WorkflowGraph,
    WorkflowRetryPolicy,
    WorkflowStep,
    open_store,
)

LEASE_TTL_MS = 1500
LONGEST_STEP_SECONDS = 0.15
SCARCE = Limit("scarce", concurrency=2, requests_per_minute=3000)
OWN = Limit("own", concurrency=2, per_tenant=True)


def signed(n):
    return {"n": n, "pid": os.getpid()}


def counted(ctx, more=1):
    return signed(ctx.state["count"]["n"] + more)


async def work(ctx):
    note(ctx, "step")
    await ctx.once("effect", lambda: note(ctx, "effect"))
    await asyncio.sleep(random.uniform(0, LONGEST_STEP_SECONDS))


async def add(ctx):
    await work(ctx)
    return counted(ctx)


def add_on_a_thread(ctx):
    note(ctx, "step")
    time.sleep(random.uniform(0, LONGEST_STEP_SECONDS))
    return counted(ctx)


async def join(ctx):
    await work(ctx)
    return signed(sum(ctx.state[key]["n"] for key in ("left", "right")))


async def add_item(ctx):
    await work(ctx)
    return counted(ctx, ctx.input)


async def join_items(ctx):
    await work(ctx)
    return signed(sum(part["n"] for part in ctx.state["parts"]))


async def ask(ctx):
    await work(ctx)
    return counted(ctx, await ctx.interrupt("how many?"))


async def listen(ctx):
    await work(ctx)
    return counted(ctx, await ctx.wait_for_signal("more"))


async def nap(ctx):
    await work(ctx)
    await ctx.sleep("nap", 1200)
    return counted(ctx)


async def flaky(ctx):
    await work(ctx)
    if ctx.attempt < 3:
        raise ConnectionError("as planned")
    return counted(ctx, ctx.attempt)


async def hold(ctx):
    """With the prompt "hold", it lasts until the folder has a file named go."""
    await work(ctx)
    while ctx.input == "hold" and not (ctx.deps / "go").exists():
        await asyncio.sleep(0.01)
    return counted(ctx)


def step(name, function=add, key="count", **options):
    return WorkflowStep(name, executor=function, output_key=key, **options)


def options_on(store):
    return {"checkpoint_store": store, "lease_ttl_ms": LEASE_TTL_MS}


def build(store):
    """By name, each workflow and what it makes of a first count, if its answers and signals are 10."""
    options = options_on(store)

    def between_two(name, *steps, **more):
        return SequentialAgent(name=name, steps=[step("first"), *steps, step("last")], **options, **more)

    diamond = WorkflowGraph(
        name="diamond",
        steps=[step("first"), step("left", key="left"), step("right", key="right"), step("join", join)],
        edges=[WorkflowEdge(*ends) for arm in ("left", "right") for ends in [("first", arm), (arm, "join")]],
        **options,
    )
    items = step("each", add_item, "parts", for_each="items"), step("join", join_items)
    laps = WorkflowStep("laps", LoopAgent(name="laps", steps=[step("lap")], max_iterations=3))
    retried = step("flaky", flaky, retry_policy=WorkflowRetryPolicy(3, backoff_ms=20))
    flows = [
        (between_two("chain", step("a", add_on_a_thread), step("b"), step("c", add_on_a_thread)), lambda n: n + 5),
        (diamond, lambda n: 2 * (n + 2)),
        (between_two("items", *items), lambda n: 3 * (n + 1) + 7),
        (between_two("loop", laps), lambda n: n + 5),
        (between_two("gate", interrupt_before=["last"]), lambda n: n + 2),
        (between_two("question", step("ask", ask)), lambda n: n + 12),
        (between_two("signal", step("listen", listen)), lambda n: n + 12),
        (between_two("timer", step("nap", nap)), lambda n: n + 3),
        (between_two("limited", step("scarce", hold, limit=[SCARCE, OWN])), lambda n: n + 3),
        (between_two("retry", retried), lambda n: n + 5),
    ]
    return {workflow.name: (workflow, outcome) for workflow, outcome in flows}


if __name__ == "__main__":
    store = open_store(sys.argv[2])
    flows = {name: workflow for name, (workflow, _) in (build(store) | chaos_sagas.build(options_on(store))).items()}
    every_second = Schedule(
        "pulse", flows["chain"], "* * * * * *", missed="all", overlap="allow", state={"count": {"n": 0}}
    )
    serve(list(flows.values()), sys.argv[1], schedules=[every_second])
