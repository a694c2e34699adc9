"""Restate's own handlers, on a server of one node, with the service in this process."""

import asyncio
from contextlib import asynccontextmanager
from urllib.parse import parse_qs, urlsplit

import httpx
import hypercorn.asyncio
import restate

from benchmarks import inputs
from tests.engines import servers
from tests.servers.tools import free_port

service = restate.Service("bench")


@asynccontextmanager
async def connect(_):
    config, stop = hypercorn.Config(), asyncio.Event()
    config.bind, config.loglevel = [f"127.0.0.1:{free_port()}"], "ERROR"
    config.h2_max_concurrent_streams = config.keep_alive_max_requests = 2**31 - 1
    serving = asyncio.create_task(hypercorn.asyncio.serve(restate.app([service]), config, shutdown_trigger=stop.wait))
    with servers.restate() as url:
        ingress, [admin] = urlsplit(url).netloc, parse_qs(urlsplit(url).query)["admin"]
        # One HTTP/2 connection: httpx is slow to choose among hundreds.
        options = {"http1": False, "http2": True, "timeout": None, "trust_env": False}
        async with httpx.AsyncClient(base_url=f"http://{ingress}/bench", **options) as client:
            await asyncio.sleep(0.2)  # For Hypercorn to listen.
            registered = await client.post(f"http://{admin}/deployments", json={"uri": f"http://{config.bind[0]}"})
            registered.raise_for_status()
            yield client
    stop.set()
    await serving


async def add(terms: list[int]) -> int:
    return sum(terms)


async def multiply(factor: int, item: int) -> int:
    return factor * item


@service.handler()
async def count_up(ctx: restate.Context, arguments: list) -> int:
    count, steps = arguments
    for _ in range(steps):
        count = await ctx.run_typed("add", add, terms=[count, 1])
    return count


@service.handler()
async def split_and_join(ctx: restate.Context, size: int) -> int:
    factor = await ctx.run_typed("add", add, terms=[2])
    parts = [ctx.run_typed("multiply", multiply, factor=factor, item=index) for index in range(size)]
    return await ctx.run_typed("add", add, terms=[await part for part in await restate.gather(*parts)])


async def invoke(client, handler, argument):
    return (await client.post(handler, json=argument)).raise_for_status().json()


async def chain(bench, client):
    await bench.measure(lambda: invoke(client, "count_up", [0, bench.size]))


async def fan_out(bench, client):
    await bench.measure(lambda: invoke(client, "split_and_join", bench.size))


async def concurrent(bench, client):
    starts = range(bench.size)
    await bench.measure(
        lambda: asyncio.gather(*(invoke(client, "count_up", [n, inputs.STEPS_PER_RUN]) for n in starts))
    )
