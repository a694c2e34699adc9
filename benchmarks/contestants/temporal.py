"""Temporal's own workflows, on its development server, with a worker in this process."""

import asyncio
import uuid
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks import inputs
from tests.engines import servers

QUEUE = "bench"
SERVER_OPTIONS = [
    "--sqlite-pragma=journal_mode=WAL",
    "--sqlite-pragma=synchronous=FULL",
    # These hand a task straight to the worker that caused it, which spares a trip through the task queue.
    "--dynamic-config-value=system.enableActivityEagerExecution=true",
    "--dynamic-config-value=system.enableEagerWorkflowStart=true",
]


@asynccontextmanager
async def connect(_):
    with servers.temporal(*SERVER_OPTIONS) as url:
        client = await Client.connect(url.split("/")[2])
        async with Worker(
            client,
            task_queue=QUEUE,
            workflows=[CountUp, SplitAndJoin],
            activities=[add, multiply],
            workflow_runner=UnsandboxedWorkflowRunner(),
        ):
            await execute(client, CountUp, 0, 1)  # The server sets up a queue at its first use.
            yield client


@activity.defn
async def add(terms: list[int]) -> int:
    return sum(terms)


@activity.defn
async def multiply(factor: int, item: int) -> int:
    return factor * item


def call(function, *args):
    return workflow.execute_activity(function, args=args, start_to_close_timeout=timedelta(minutes=5))


@workflow.defn
class CountUp:
    @workflow.run
    async def run(self, count: int, steps: int) -> int:
        for _ in range(steps):
            count = await call(add, [count, 1])
        return count


@workflow.defn
class SplitAndJoin:
    @workflow.run
    async def run(self, size: int) -> int:
        factor = await call(add, [2])
        return await call(add, await asyncio.gather(*(call(multiply, factor, index) for index in range(size))))


def execute(client, kind, *args):
    return client.execute_workflow(
        kind.run, args=args, id=str(uuid.uuid4()), task_queue=QUEUE, request_eager_start=True
    )


async def chain(bench, client):
    await bench.measure(lambda: execute(client, CountUp, 0, bench.size))


async def fan_out(bench, client):
    await bench.measure(lambda: execute(client, SplitAndJoin, bench.size))


async def concurrent(bench, client):
    starts = range(bench.size)
    await bench.measure(lambda: asyncio.gather(*(execute(client, CountUp, n, inputs.STEPS_PER_RUN) for n in starts)))
