"""Short ways to write the workflows that tests need."""

import asyncio
import inspect
import itertools

from waypost import (
    WorkflowEdge,
    WorkflowFunctionResult,
    WorkflowGraph,
    WorkflowRetryPolicy,
    WorkflowStep,
    resume_workflow,
)


class Steps:
    """Makes steps that note their calls. One returns its name, or `work`, or what `work(ctx)` gives, to its key."""

    def __init__(self):
        self.ran = []
        self._contexts = []

    def __call__(self, name, work=..., **settings):
        async def execute(ctx):
            self.ran.append(name)
            self._contexts.append(ctx)
            if isinstance(work, BaseException):
                raise work
            result = work(ctx) if callable(work) else name if work is ... else work
            return await result if inspect.isawaitable(result) else result

        return WorkflowStep(name, executor=execute, **{"output_key": name} | settings)

    def each(self, names):
        return [self(name) for name in names]

    def calls(self, name):
        return [ctx for ran, ctx in zip(self.ran, self._contexts, strict=True) if ran == name]


class Hold:
    """Work that goes on until it is released or cancelled."""

    def __init__(self, result="released"):
        self.result = result
        self.entered = self.cancelled = 0
        self._released = asyncio.Event()

    async def __call__(self, ctx):
        self.entered += 1
        try:
            await self._released.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return self.result

    def release(self):
        self._released.set()


def graph(steps, *edges, **options):
    """An edge is a `WorkflowEdge`, or a chain such as "a>b>c"."""
    made = []
    for edge in edges:
        is_chain = isinstance(edge, str)
        made += itertools.starmap(WorkflowEdge, itertools.pairwise(edge.split(">"))) if is_chain else [edge]
    return WorkflowGraph(steps=steps, edges=made, **{"name": "flow"} | options)


def never(source, target):
    return WorkflowEdge(source, target, lambda ctx: False)


def writes(**patch):
    return WorkflowFunctionResult(state_patch=patch)


def attempts(count, **settings):
    return WorkflowRetryPolicy(count, **{"backoff_ms": 0} | settings)


def flaky(failures):
    """Work that fails so many times, and then succeeds."""
    count = itertools.count(1)

    def work(ctx):
        if next(count) <= failures:
            raise OSError("flaky")
        return "ok"

    return work


def statuses(result):
    return {step.name: step.status for step in result.step_results}


async def until(check):
    """Wait for `check()`, plain or async, to give something true, and return that."""
    async with asyncio.timeout(30):
        while not (found := await result if inspect.isawaitable(result := check()) else result):
            await asyncio.sleep(0.005)
    return found


async def reaches(flow, run_id, path, status="completed"):
    """Wait until the store has the step in that status, and return the checkpoint."""

    async def look():
        latest = await flow.checkpoint_store.load_latest(run_id)
        return latest if path in latest.nodes and latest.nodes[path].status == status else None

    return await until(look)


async def launch(flow, key="key", **inputs):
    """Run in the background. Return the task and the run's id."""
    task = asyncio.create_task(flow.run(idempotency_key=key, **inputs))
    return task, (await until(lambda: flow.checkpoint_store.find_by_idempotency_key(key))).run_id


async def abandon(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def answer(flow, result, path=None, **reply):
    """Answer the one open interrupt, or that of the step at `path`."""
    [interrupt] = [each for each in result.interrupts if path in (None, each.node_name)]
    return await resume_workflow(flow, result.run_id, interrupt_id=interrupt.interrupt_id, **reply)


async def history(flow, result):
    return await flow.checkpoint_store.list_checkpoints(result.run_id)


async def moment(flow, result, kind, path):
    """The id of the checkpoint that a transition made, such as ("step-finish", "a")."""
    return next(
        checkpoint.checkpoint_id
        for checkpoint in await history(flow, result)
        if (checkpoint.transition.type, checkpoint.transition.node_name) == (f"workflow-{kind}", path)
    )
