import asyncio
from dataclasses import dataclass
from typing import assert_type

from waypost import Context, WorkflowRetryPolicy, task, workflow


@dataclass
class Order:
    cents: int


@dataclass
class Choice:
    carrier: str


@task(retry_policy=WorkflowRetryPolicy(3))
async def charge(order: Order, *, card: str = "first") -> str:
    return card


@task
def quote(carrier: str) -> int:
    return len(carrier)


@workflow
async def ship(ctx: Context, carrier: str) -> bool:
    return True


@workflow(name="checkout")
async def checkout(ctx: Context, order: Order) -> str:
    assert_type(await charge(order, card="second"), str)
    both = await asyncio.gather(quote("a"), charge(order))
    assert_type(both, tuple[int, str])
    choice = await ctx.interrupt("carrier", schema=Choice)
    assert_type(choice, Choice)
    assert_type(await ship(choice.carrier), bool)
    await charge(1990)  # wrong
    await charge(order, cart="second")  # wrong
    await quote()  # wrong
    await ship(ctx, "dhl")  # wrong
    charge(order)  # wrong
    return await quote("a")  # wrong


async def main() -> None:
    assert_type((await checkout.with_args(Order(1)).run()).value, str)
    assert_type(checkout.with_args(order=Order(1)).run_sync().value, str)
    assert_type(await checkout(Order(1)), str)
    checkout.with_args("A1")  # wrong
    task(timeout=3)  # wrong
