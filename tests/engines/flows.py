"""The workflows of the engine tests. Their steps leave notes in the folder that the run's state names."""

import asyncio
import dataclasses
import datetime
import json
import os
import pickle
import signal
import time
from pathlib import Path

from waypost import (
    AgentRunResult,
    Attachment,
    LoopAgent,
    Replace,
    SequentialAgent,
    WorkflowBuilder,
    WorkflowFunctionResult,
    WorkflowRetryPolicy,
    WorkflowStep,
    current_step,
    task,
    workflow,
)

THRICE = WorkflowRetryPolicy(max_attempts=3, backoff_ms=1)
WORKFLOWS = {}


def note(ctx, event, key=None):
    with Path(ctx.state["folder"], "notes").open("a") as file:
        entry = {"event": event, "pid": os.getpid(), "key": key or ctx.idempotency_key, "attempt": ctx.attempt}
        file.write(json.dumps(entry) + "\n")


def notes(folder, event=None):
    path = folder / "notes"
    entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [entry for entry in entries if event in (None, entry["event"])]


def define(name, *steps, **options):
    WORKFLOWS[name] = SequentialAgent(name=name, steps=steps, **options)


def alone(**options):
    """Define a workflow of one step, whose output goes to `out`."""

    def decorate(function):
        define(function.__name__, WorkflowStep("step", executor=function, output_key="out", **options))
        return function

    return decorate


def redraft(ctx):
    return [ctx.iteration, [error.reason for error in ctx.errors.values()]]


WORKFLOWS["sent_back"] = (
    WorkflowBuilder("sent_back")
    .add_step(redraft)
    .add_step(WorkflowStep("sign", lambda ctx: ctx.interrupt("ok")), after="redraft")
    .add_edge("sign", "redraft", on_reject=True)
    .build()
)


def hold_stock(ctx):
    return "hold"


def release_stock(ctx, hold):
    note(ctx, f"released {hold}")


WORKFLOWS["undone"] = SequentialAgent(
    name="undone", steps=[WorkflowStep("hold", hold_stock, undo=release_stock), WorkflowStep("ship", lambda ctx: 1 / 0)]
)


@alone()
def echo(ctx):
    output = {"pid": os.getpid(), "deps": ctx.deps, "input": ctx.input}
    return WorkflowFunctionResult(output, state_patch={"copy": ctx.state.get("value")})


@alone(retry_policy=THRICE)
async def broken(ctx):
    note(ctx, "start")
    await ctx.once("charge", lambda: note(ctx, "charge"))
    raise ConnectionError("the bank is closed")


define("failing", broken)


@dataclasses.dataclass
class Diary:
    days: list[datetime.date]


def next_day(ctx):
    return ctx.input + datetime.timedelta(days=len(ctx.state.days))


define("typed", WorkflowStep("step", next_day, for_each="days", output_key="days"), state_type=Diary)


@alone()
async def ask(ctx):
    note(ctx, "start")
    receipt = await ctx.once("charge", lambda: note(ctx, "charge") or "receipt")
    return [receipt, await ctx.interrupt("ship", {"to": "Oslo"})]


@alone()
async def hold(ctx):
    """Runs until the test makes the file `go`."""
    note(ctx, "start")
    await ctx.once("charge", lambda: note(ctx, "charge", ctx.effect_key))
    try:
        while not Path(ctx.state["folder"], "go").exists():
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        note(ctx, "cancelled")
        raise
    return os.getpid()


HOLD = WORKFLOWS["hold"]  # For the command line to find.


@alone()
async def block(ctx):
    note(ctx, "block")
    time.sleep(ctx.state["seconds"])
    note(ctx, "unblock")


@alone(retry_policy=THRICE)
def poison(ctx):
    note(ctx, "start")
    signal.raise_signal(signal.SIGKILL)


@alone(retry_policy=THRICE)
def produce(ctx):
    note(ctx, "start")
    return "x" * ctx.state["size"]


@alone()
def pickles(ctx):
    return len(pickle.dumps(1))


def with_timeout(timeout_ms):
    """A timeout is no part of the digest, so a caller can have one that its worker does not."""
    policy = WorkflowRetryPolicy(max_attempts=2, backoff_ms=1)
    step = WorkflowStep("step", executor=linger, output_key="out", timeout_ms=timeout_ms, retry_policy=policy)
    return SequentialAgent(name="linger", steps=[step])


async def linger(ctx):
    note(ctx, "start")
    if ctx.attempt == 1:
        try:
            await asyncio.Future()
        finally:
            await asyncio.to_thread(time.sleep, 0.5)
            note(ctx, "ended")
    return "in time"


WORKFLOWS["linger"] = with_timeout(None)


class Critic:
    name = "critic"

    async def respond(self, context):
        return AgentRunResult(f"lap {context.iteration}", usage={"input_tokens": 3, "output_tokens": 4})


define(
    "composed",
    WorkflowStep("square", executor=lambda ctx: [ctx.item_index, ctx.input**2], for_each="items", output_key="squares"),
    LoopAgent(name="review", steps=[WorkflowStep("judge", Critic(), output_key="verdict")], max_iterations=2),
    WorkflowStep("reset", executor=lambda ctx: Replace(["fresh"]), output_key="log"),
    reducers={"log": lambda old, new: old + new},
)


async def add(ctx):
    note(ctx, "start")
    await asyncio.sleep(0.05)
    return ctx.state["total"] + int(ctx.step_name)


define(
    "sum",
    *(WorkflowStep(name, executor=add, output_key="total") for name in ("1", "20", "300")),
    lease_ttl_ms=4000,
)


@alone()
async def reverses(ctx):
    return Attachment((await ctx.input[0].read())[::-1])


@task(retry_policy=THRICE)
def price(item: str) -> list:
    ctx = current_step()
    note(ctx, item, ctx.effect_key)
    if item == "tea" and ctx.attempt == 1:
        raise ConnectionError("the till is down")
    return [os.getpid(), ctx.deps]


@task
async def confirm() -> str:
    await price("deposit")
    return await current_step().interrupt("how")


@task
async def dawdle() -> None:
    note(current_step(), "lingers")
    try:
        await asyncio.Event().wait()
    finally:
        note(current_step(), "stopped")


@task
async def sees_it_dawdle() -> None:
    while not notes(Path(current_step().state["folder"]), "lingers"):
        await asyncio.sleep(0.02)


@workflow
async def shopping(ctx, folder: str) -> list:
    prices = await asyncio.gather(price("tea"), price("cake"))
    loser = asyncio.create_task(dawdle())
    await sees_it_dawdle()
    loser.cancel()
    return [*prices, await confirm()]


WORKFLOWS["shopping"] = shopping
