"""An order that reserves, charges and ships, and takes all that back if it cannot be completed.

    python examples/order_saga.py

It places four orders: one goes through, one fails, one is refused, and one is cancelled.
"""

from dataclasses import dataclass

from waypost import Context, cancel_workflow, current_step, resume_workflow, run_sync, task, workflow


@dataclass
class Order:
    id: str
    cents: int
    city: str


@task
async def reserve(order: Order) -> str:
    print(f"  reserved {order.id}")
    return f"hold-{order.id}"


@reserve.undo
async def release(hold: str, order: Order) -> None:
    print(f"  released {hold}")


@task
async def charge(order: Order) -> str:
    """Give the payment service `current_step().effect_key`, here and in the refund, so that a crash repeats neither."""
    print(f"  charged {order.cents} cents")
    return current_step().effect_key


@charge.undo
async def refund(payment: str, order: Order) -> None:
    print(f"  refunded {order.cents} cents")


@task
async def ship(order: Order) -> str:
    if order.city == "Atlantis":
        raise LookupError("No carrier goes to Atlantis.")
    print(f"  shipped to {order.city}")
    return f"parcel-{order.id}"


@workflow
async def checkout(ctx: Context, order: Order) -> str:
    await reserve(order)
    await charge(order)
    if order.cents > 50_000:
        await ctx.interrupt("review", order.id, reason="Ship this large order?")
    return await ship(order)


async def main() -> None:
    print("An order that goes through:")
    print(" ", (await checkout.with_args(Order("A1", 1_900, "Oslo")).run()).status)

    print("A failure:")
    print(" ", (await checkout.with_args(Order("A2", 1_900, "Atlantis")).run()).status)

    print("A refusal:")
    waiting = await checkout.with_args(Order("A3", 90_000, "Oslo")).run()
    question = waiting.interrupts[0].interrupt_id
    print(" ", (await resume_workflow(checkout, waiting.run_id, interrupt_id=question, approved=False)).status)

    print("A cancel:")
    waiting = await checkout.with_args(Order("A4", 90_000, "Oslo")).run()
    print(" ", (await cancel_workflow(checkout, waiting.run_id, reason="The customer withdrew.")).status)


if __name__ == "__main__":
    run_sync(main())
