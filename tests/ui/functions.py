"""A workflow function with one of each kind of call."""

import asyncio

from waypost import WorkflowRetryPolicy, current_step, task, workflow


@task(retry_policy=WorkflowRetryPolicy(3, 60))
async def charge(order: str, cents: int) -> str:
    await asyncio.sleep(0.04)
    if current_step().attempt == 1:
        raise ConnectionError("The bank did not answer.")
    return f"receipt-{order}"


@task
async def quote(carrier: str) -> dict[str, int]:
    await asyncio.sleep({"post": 0.06, "courier": 0.02, "pigeon": 30}[carrier])
    return {"cents": 100 * len(carrier)}


@task
async def ship(order: str, carrier: str) -> str:
    if carrier == "nobody":
        raise LookupError("No such carrier.")
    return f"{order} by {carrier}"


@workflow
async def compare_prices(ctx, carriers: list[str]) -> list[int]:
    return [each["cents"] for each in await asyncio.gather(*map(quote, carriers))]


@workflow
async def checkout(ctx, order: str) -> str:
    await charge(order, 3600)
    prices = await compare_prices(["post", "courier"])
    try:
        async with ctx.timeout("patience", 50):
            await quote("pigeon")
    except TimeoutError:
        pass
    carrier = await ctx.interrupt("carrier", prices, reason="Which carrier?", schema=str)
    return await ship(order, carrier=carrier)
