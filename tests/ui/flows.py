"""Small workflows for the inspector's tests."""

import os
import signal
import sys

from waypost import WorkflowBuilder, open_store


async def quote(ctx):
    return await ctx.once("double", lambda: ctx.state["amount"] * 2)


async def pay(ctx):
    return f"paid {ctx.state['quote']}"


async def fragile(ctx):
    if ctx.deps != "mended":
        raise ConnectionError("The bank is away.")
    return "through"


payment = WorkflowBuilder("payment").add_step(quote).add_step(pay, after="quote").build()
gated = (
    WorkflowBuilder("gated")
    .add_step(quote)
    .add_step(pay, after="quote")
    .interrupt_before("pay", reason="Pay this?", show=["quote"])
    .build()
)
failing = WorkflowBuilder("failing").add_step(fragile).build()


async def run(workflow, store, amount=21, **options):
    """The result of a run on that store, up to its first stop."""
    return await workflow.with_store(store).run(state={"amount": amount}, **options)


async def mortal(ctx):
    if ctx.deps == "doomed":
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


killable = WorkflowBuilder("killable").add_step(mortal).build(lease_ttl_ms=600)

if __name__ == "__main__":
    killable.with_store(open_store(sys.argv[1])).run_sync(deps="doomed")
