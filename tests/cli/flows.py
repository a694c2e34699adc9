"""The workflows that the tests name on the command line."""

import asyncio
import contextlib
import dataclasses
import functools
import sys
import typing
from pathlib import Path

from waypost import LoopAgent, SequentialAgent, WorkflowBuilder, WorkflowRetryPolicy, WorkflowStep


def score(ctx):
    return {"risk": 0.2, "amount": ctx.state.get("amount", 180)}


def pay(ctx):
    return f"paid {ctx.state['score']['amount']}{ctx.deps or ''}"


def refunding(name="refund"):
    builder = WorkflowBuilder(name).add_step(score).add_step(pay, after="score")
    return builder.interrupt_before("pay", reason="Refund it?", show=["score"])


refund = refunding().build()


def only(function, **options):
    step = WorkflowStep(function.__name__, executor=function, output_key="result", **options)
    return SequentialAgent(name=function.__name__, steps=[step])


@only
def echo(ctx):
    print("a step prints")
    return {"input": ctx.input, "state": dict(ctx.state)}


@only
def brittle(ctx):
    return Path("needed.txt").read_text()


@dataclasses.dataclass
class Address:
    city: str
    floor: int
    speed: typing.Literal["slow", "fast"]
    insured: bool = False


@only
async def ship(ctx):
    return await ctx.interrupt("address", {"parcel": 7}, reason="Where to?", schema=Address)


@only
async def name(ctx):
    return await ctx.interrupt("name", reason="Which name?", schema=str)


@only
async def book(ctx):
    return await ctx.interrupt("book", reason="Book it?")


@only
async def confirm(ctx):
    return await ctx.interrupt("send?", schema=bool | None if ctx.state.get("nullable") else bool)


@only
def quits(ctx):
    sys.exit(0)


@only
async def quits_async(ctx):
    sys.exit(0)


@only
async def listen(ctx):
    return await ctx.wait_for_signal("paid")


@only
async def nap(ctx):
    await ctx.sleep("nap", 86_400_000)


@only
async def held(ctx):
    """Runs until a file appears."""
    Path("began").touch()
    while not Path("go").exists():
        ctx.emit("waiting")
        await asyncio.sleep(0.05)
    return "let go"


gated_twice = WorkflowBuilder("gated_twice").add_step(held.steps[0]).add_step(score, after="held")
gated_twice = gated_twice.interrupt_before("held").interrupt_before("score", reason="Second?").build()


def repeat(ctx):
    ctx.emit(ctx.state["text"])
    return ctx.state["text"]


async def question(ctx):
    return await ctx.interrupt("q", {ctx.state["text"]: ctx.state["text"]}, reason=ctx.state["text"])


def complain(ctx):
    raise ValueError(ctx.state["text"])


loud = WorkflowBuilder("loud").add_step(repeat).add_step(question, after="repeat")
loud = loud.add_step(complain, after="question").build()

two = WorkflowBuilder("two").add_step(score).add_step(WorkflowStep("other", executor=score))
two = two.interrupt_before("score").interrupt_before("other").build()


async def square(ctx):
    await asyncio.sleep(ctx.state.get("seconds", 0))
    return 1 / 0 if ctx.input == 13 else ctx.input**2


squares = only(square, for_each="numbers", max_failures=1)


def shaky(ctx):
    if ctx.attempt == 1:
        raise ConnectionError("no route")
    return ctx.iteration


review = LoopAgent(
    name="review",
    steps=[WorkflowStep("shaky", executor=shaky, retry_policy=WorkflowRetryPolicy(2, backoff_ms=1))],
    max_iterations=2,
)
nested = SequentialAgent(name="nested", steps=[WorkflowStep("review", review), WorkflowStep("refund", refund)])


@contextlib.asynccontextmanager
async def currency():
    yield " EUR"
    Path("closed").touch()


@contextlib.contextmanager
def leaky():
    try:
        yield
    finally:
        raise ConnectionError("cannot close")


@contextlib.contextmanager
def forgiving():
    with contextlib.suppress(Exception):
        yield


@only
def named_deps(ctx):
    return str(ctx.deps)


class Bank:
    def __str__(self):
        return "a bank"

    def __call__(self):
        return "a payment"


bank, cached, partial, method = Bank(), functools.cache(lambda: Bank()), functools.partial(Bank), Bank().__str__
