"""Waypost's fleet, and its workers' program: `python -m MODULE FOLDER STORE SLOTS WORKFLOW [ARGUMENT...]`."""

import asyncio
import collections
import contextlib
import functools
import itertools
import os
import random
import sys
import tempfile
import time

from benchmarks.contestants.waypost import connect
from benchmarks.contestants.waypost_queue import idle
from benchmarks.provider import Provider
from tests.workers.kit import until
from tests.workers.processes import Fleet, note, serve
from waypost import Limit, SequentialAgent, WorkflowClient, WorkflowRetryPolicy, WorkflowStep, start_workflow

WORKERS = 3
KILL_EVERY_SECONDS = 4
SAMPLES = 10
RUNS_A_TENANT = 10


def summaries(store, url, requests_per_minute, tokens_per_minute):
    os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    from openai import AsyncOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=AsyncOpenAI(base_url=url, api_key="none", max_retries=0))
    agent = Agent(OpenAIChatModel("gpt-4o", provider=provider), model_settings={"max_tokens": 200})
    limit = Limit("provider", requests_per_minute=int(requests_per_minute), tokens_per_minute=int(tokens_per_minute))
    step = WorkflowStep("summarise", agent, limit=limit, retry_policy=WorkflowRetryPolicy(5))
    return SequentialAgent(name="summaries", steps=[step], checkpoint_store=store, lease_ttl_ms=5000)


def jobs(store, seconds, requests_per_minute=0):
    async def job(ctx):
        note(ctx, ctx.input)
        await asyncio.sleep(float(seconds) * random.uniform(0.5, 1.5))

    limit = Limit("api", requests_per_minute=int(requests_per_minute)) if int(requests_per_minute) else None
    return SequentialAgent(name="jobs", steps=[WorkflowStep("job", job, limit=limit)], checkpoint_store=store)


@contextlib.asynccontextmanager
async def backlog_and_fleet(bench, terms, slots, build, *arguments):
    """Queue a run with each of `terms`, and then start the workers."""
    async with connect(bench.store) as store:
        workflow, terms = build(store, *arguments), iter(terms)
        while batch := list(itertools.islice(terms, 1000)):
            await asyncio.gather(*(start_workflow(workflow, **each) for each in batch))
        if not bench.store.path:  # As autovacuum would have, had they come more slowly.
            await store.database.write(lambda tx: tx.execute("ANALYZE"))
        with (
            tempfile.TemporaryDirectory() as folder,
            Fleet(__name__, folder, bench.store.url, slots, build.__name__, *arguments) as fleet,
        ):
            staff = [fleet.start() for _ in range(WORKERS)]
            client = WorkflowClient(store)
            while len((await client.status()).workers) < WORKERS:
                assert all(process.poll() is None for process in staff), fleet.log()
                await asyncio.sleep(0.5)
            yield fleet, workflow, client


async def bound_by_requests(bench):
    await under_a_limit(bench, 480, 1_000_000)


async def bound_by_tokens(bench):
    await under_a_limit(bench, 5000, 200_000)


async def under_a_limit(bench, *limits):
    documents = ({"prompt": "word " * random.randint(100, 400)} for _ in range(bench.size))
    with Provider(*limits) as provider:
        async with backlog_and_fleet(bench, documents, 20, summaries, provider.url, *limits) as (fleet, _, client):
            for kills in itertools.count():
                await asyncio.sleep(KILL_EVERY_SECONDS)
                if not await client.runs(status=["running", "suspended"], limit=1):
                    break
                fleet.processes[kills].kill()
                await until(functools.partial(fleet.is_serving, fleet.start()))
            bench.check(len(await client.runs(status="completed", limit=bench.size)))
    bench.record("Unused part of the limit, %", 100 * (1 - provider.use()))
    bench.record("Answers of 429", provider.refused)
    bench.record("Workers killed", kills)


async def behind_a_queue(bench):
    async with backlog_and_fleet(bench, batch_of(bench.size), 10, jobs, 1) as (fleet, workflow, client):
        await until(lambda: len(fleet.notes()) > 10 * WORKERS)
        await overtake(bench, fleet, workflow, client)


async def behind_a_limit(bench):
    async with backlog_and_fleet(bench, batch_of(bench.size), 100, jobs, 0.05, 600) as (fleet, workflow, client):
        while await client.runs(queued=True, limit=1):
            await asyncio.sleep(1)
        await overtake(bench, fleet, workflow, client)


def batch_of(size):
    return itertools.repeat({"prompt": "batch", "tenant": "batch"}, size)


async def overtake(bench, fleet, workflow, client):
    for number in range(SAMPLES):
        for kind, terms in (
            ("a higher priority", {"tenant": "batch", "priority": 1}),
            ("a new tenant", {"tenant": f"tenant {number}"}),
        ):
            await idle()
            began = time.time()
            run_id = await start_workflow(workflow, prompt=kind, **terms)
            await client.wait(run_id)
            bench.record(f"Time to the start of {kind}, ms", (fleet.notes(run_id=run_id)[0].at - began) * 1000)
    assert len(fleet.notes(what="batch")) < bench.size, "The backlog ran out."


async def shares(bench):
    names = [f"tenant {number}" for number in range(bench.size)]
    terms = ({"prompt": name, "tenant": name} for name in names for _ in range(RUNS_A_TENANT))
    half = bench.size * RUNS_A_TENANT // 2
    async with backlog_and_fleet(bench, terms, 10, jobs, 0.05) as (fleet, _, _):
        while len(notes := fleet.notes()) < half:
            await asyncio.sleep(0.5)
    counts = collections.Counter(each.what for each in notes[:half])
    bench.check(len(counts))
    bench.record("The largest share over the smallest", max(counts.values()) / min(counts.values()))


if __name__ == "__main__":
    folder, url, slots, name, *arguments = sys.argv[1:]
    serve({"summaries": summaries, "jobs": jobs}[name](url, *arguments), folder, concurrency=int(slots))
