"""Short ways to make a workflow of one step, to answer it, and to crash it."""

import asyncio

from waypost import WorkflowGraph, WorkflowRetryPolicy, WorkflowStep, resume_workflow

TWICE = WorkflowRetryPolicy(max_attempts=2, backoff_ms=0)


class Crash(BaseException):
    """Stops the run as a dead process would, with its step in flight."""


class Service:
    """A function for `ctx.once` that notes its calls, and returns how many it has had."""

    def __init__(self):
        self.calls = []

    async def __call__(self, *args):
        self.calls.append(args)
        count = len(self.calls)
        await asyncio.sleep(0.001)
        return count


def alone(work, store=None, *, budget=None, observer=None, **options):
    """A workflow whose one step, `work`, writes to `out`."""
    step = WorkflowStep("work", work, output_key="out", **options)
    return WorkflowGraph(name="flow", steps=[step], edges=[], checkpoint_store=store, budget=budget, observer=observer)


async def answer(workflow, result, value=None, *, index=0, **options):
    interrupt_id = result.interrupts[index].interrupt_id
    return await resume_workflow(workflow, result.run_id, interrupt_id=interrupt_id, resume_value=value, **options)


def output(result):
    result.raise_for_status()
    assert result.status == "completed"
    return result.state["out"]


def error(result):
    assert result.status == "failed"
    return result.step_results[-1].error
