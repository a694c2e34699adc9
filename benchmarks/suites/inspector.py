"""How long a view of the inspector takes to appear in Chromium, from opening its link to the first frame with its data.

Every sample has a new server and a new browser profile, so nothing is cached but the database's own pages. Of the
stored runs, one in a hundred waits for an approval. The first search matches every run, and the filter none. Memory is
that of the process that stored the runs and then served them.
"""

import asyncio

from benchmarks.harness import Workload

# A page sets its title once all of it is built.
SHOWN = """() => new Promise((resolve) => {
    const look = () => document.title.includes("·") ? setTimeout(() => resolve(performance.now())) : wait();
    const wait = () => requestAnimationFrame(look);
    wait();
})"""


async def increment(ctx):
    return ctx.state["count"] + 1


async def double(ctx):
    return ctx.input * 2


async def time_views(bench, store, views):
    """`views` has, by each view's name, its place and a text that it must show."""
    from tests.servers.tools import find
    from tests.ui.browsing import chromium, link_to, served

    async with chromium(find("chromium") or "chromium") as browser:
        for repeat in range(bench.repeats + 1):
            for name, (view, text) in views.items():
                async with served(store) as link, await browser.new_context() as profile:
                    page = await profile.new_page()
                    await page.goto(link_to(link, view), wait_until="commit")
                    took_ms = await page.evaluate(SHOWN)
                    assert text in await page.inner_text("main"), f"{name} does not show {text!r}"
                if repeat:  # The first round warms up.
                    bench.record(f"{name}, ms", took_ms)


async def many_runs(bench):
    from waypost import WorkflowBuilder, open_store

    async with open_store(bench.store.url) as store:
        plain = WorkflowBuilder("plain").add_step(increment).build(checkpoint_store=store)
        gated = WorkflowBuilder("gated").add_step(increment).interrupt_before("increment").build(checkpoint_store=store)
        for first in range(0, bench.size, 1_000):
            workflows = {number: plain if number % 100 else gated for number in range(first, first + 1_000)}
            await asyncio.gather(
                *(each.run(state={"count": 0}, idempotency_key=f"order-{n}") for n, each in workflows.items())
            )
        views = {
            "The list of runs": ("/runs", "order-"),
            "A filter": ("/runs?workflow=plain&status=suspended&hours=1", "No runs match"),
            "A search": ("/runs?search=order-", "order-"),
            "A search that finds nothing": ("/runs?search=nothing", "No runs match"),
            "A search of the inbox": ("/inbox?search=increment", "Run step increment?"),
            "The inbox": ("/inbox", "Run step increment?"),
        }
        await time_views(bench, store, views)


async def time_run(bench, workflow, state, step):
    from waypost import WorkflowClient, fork_workflow, open_store

    async with open_store(bench.store.url) as store:
        workflow = workflow.with_store(store)
        run_id = (await workflow.run(state=state)).run_id
        fork_id = (await fork_workflow(workflow, run_id, state_updates={"edited": True})).run_id
        last = (await WorkflowClient(store).summary(run_id)).sequence
        views = {
            "The graph": (f"/runs/{run_id}", "Run completed"),
            "The timeline": (f"/runs/{run_id}?tab=timeline", "Worked"),
            "The checkpoints": (f"/runs/{run_id}?tab=checkpoints", "Run completed"),
            "A step": (f"/runs/{run_id}?step={step}", "Idempotency key"),
            "An earlier checkpoint": (f"/runs/{run_id}?at={last - 5}", "Fork from here"),
            "A comparison": (f"/compare?left={run_id}&right={fork_id}", "edited"),
        }
        await time_views(bench, store, views)


async def long_chain(bench):
    from waypost import SequentialAgent, WorkflowStep

    steps = [WorkflowStep(f"step_{index}", executor=increment, output_key="count") for index in range(bench.size)]
    await time_run(bench, SequentialAgent(name="chain", steps=steps), {"count": 0}, steps[-1].name)


async def wide_map(bench):
    from waypost import SequentialAgent, WorkflowStep

    step = WorkflowStep("double", executor=double, for_each="numbers", output_key="doubled")
    await time_run(bench, SequentialAgent(name="map", steps=[step]), {"numbers": list(range(bench.size))}, "double")


async def many_calls(bench):
    from waypost import open_store, task, workflow

    @task
    async def add_one(number: int) -> int:
        return number + 1

    @workflow
    async def count(ctx, calls: int) -> int:
        return [await add_one(number) for number in range(calls)][-1]

    async with open_store(bench.store.url) as store:
        own = f"/runs/{(await count.with_store(store).with_args(bench.size).run()).run_id}"
        views = {
            "The calls": (own, "add_one"),
            "The timeline": (f"{own}?tab=timeline", "Worked"),
            "A call": (f"{own}?step=count&call={bench.size - 1}", "Fork before it"),
        }
        await time_views(bench, store, views)


WORKLOADS = [
    Workload("inspect-runs", "{size:,} runs stored", [1_000, 100_000], {"waypost": many_runs}),
    Workload("inspect-chain", "A chain of {size:,} steps", [100, 10_000], {"waypost": long_chain}),
    Workload("inspect-map", "A map over {size:,} items", [100, 10_000], {"waypost": wide_map}),
    Workload("inspect-calls", "A function of {size:,} calls", [100, 10_000], {"waypost": many_calls}),
]
