"""The chaos test's workflows that have functions, children, cycles, undos and limits together, and their audit.

They deal with a model bank, which notes each charge and refund under its key.
"""

import asyncio
import collections
import random
from dataclasses import dataclass
from decimal import Decimal

from tests.workers.processes import note
from waypost import Context, Limit, WorkflowBuilder, WorkflowStep, current_step, task, workflow

FATES = "completed", "failed", "cancelled"
BANK = Limit("bank", concurrency=3, requests_per_minute=6000)


@dataclass
class Order:
    fate: str
    price: Decimal
    total: Decimal = Decimal(0)


async def bank(verb, what):
    ctx = current_step()
    note(ctx, verb, key=ctx.effect_key, item=what)
    await asyncio.sleep(random.uniform(0, 0.05))


@task(limit=BANK)
async def charge(what: str, price: Decimal) -> Decimal:
    await bank("charge", what)
    return price


@charge.undo
async def refund(paid: Decimal, what: str, price: Decimal) -> None:
    assert paid == price
    await bank("refund", what)


async def book(ctx):
    await bank("charge", f"booking {ctx.iteration}")


async def unbook(ctx, output):
    await bank("refund", f"booking {ctx.iteration}")


async def meet(ctx, fate):
    if fate == "failed":
        raise LookupError("as planned")
    if fate == "cancelled":
        await ctx.wait_for_signal("never")


def build(options):
    """By name, each workflow and what a run of it that completes is charged for."""

    @workflow(**options)
    async def parcel(ctx: Context, price: Decimal) -> Decimal:
        return await charge("postage", price) + await ctx.interrupt("tip?")

    @workflow(**options)
    async def total(ctx: Context, price: Decimal) -> Decimal:
        child = await ctx.start(parcel.with_args(price))
        parts = charge(f"goods {ctx.iteration}", price), charge(f"tax {ctx.iteration}", price), child.result()
        return sum(await asyncio.gather(*parts))

    @workflow(**options)
    async def order(ctx: Context, fate: str, price: Decimal) -> Decimal:
        paid = await total(price)
        await meet(ctx, fate)
        return paid

    async def close(ctx):
        await meet(ctx, ctx.state.fate)
        return ctx.state.total

    rounds = (
        WorkflowBuilder("rounds")
        .add_step(WorkflowStep("book", book, undo=unbook, limit=BANK))
        .add_step(total, after="book")
        .add_step(WorkflowStep("close", close))
        .add_route("total", ["book", "close"], choose=lambda ctx: "book" if ctx.iteration < 2 else "close")
        .build(state_type=Order, **options)
    )
    return {
        "order": (order, {"goods None", "tax None"}),
        "rounds": (rounds, {f"{what} {lap}" for what in ("booking", "goods", "tax") for lap in (1, 2)}),
        "parcel": (parcel, {"postage"}),
    }


def audit(history, notes, bill, findings):
    """Each item is charged under one key, and is then kept, or refunded under one key."""
    final = history[-1]

    def fault(text):
        findings.faults.append(f"{final.run_id} ({final.workflow_name}): {text}")

    is_child = final.workflow_name == "parcel"
    if final.status not in (("completed", "cancelled") if is_child else [final.state["fate"]]):
        fault(f"ended {final.status}")
    if final.status == "completed":
        paid = final.nodes["close" if final.workflow_name == "rounds" else final.workflow_name].output
        if Decimal(paid) != Decimal(final.state["price"]) * (1 if is_child else 3) + 10:
            fault(f"came to {paid}")

    keys = collections.defaultdict(set)
    for each in notes:
        keys[each.what, each.item].add(each.key)
    charged, refunded = ({item for what, item in keys if what == verb} for verb in ("charge", "refund"))
    if not (charged <= bill if final.status == "cancelled" else charged == bill):
        fault(f"was charged for {sorted(charged)}")
    if refunded != (set() if final.status == "completed" else charged):
        fault(f"ended {final.status}, charged for {sorted(charged)} and refunded for {sorted(refunded)}")
    if not len(keys) == sum(map(len, keys.values())) == len({each.key for each in notes}):
        fault("its charges and refunds do not have one key each")

    cuts = sum(each.transition.type in ("workflow-recovered", "workflow-released") for each in history)
    for (what, item), count in collections.Counter((each.what, each.item) for each in notes).items():
        if count > 1 + cuts:
            fault(f"repeated the {what} of {item} {count - 1} times, after {cuts} takeovers")
    if any(asked.kind in ("undo", "changed") for each in history for asked in each.pending_interrupts):
        fault("asked about an undo or a change of code")
    findings.counts["Charges"] += len(charged)
    findings.counts["Refunds"] += len(refunded)
