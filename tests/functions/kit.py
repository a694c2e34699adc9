"""A shop to call, and short ways to answer a run."""

import asyncio

from waypost import WorkflowClient, current_step, resume_workflow, task

DAY_MS = 86_400_000


class Crash(BaseException):
    """Stops the run as a dead process would."""


class World:
    """`act(what)` is a task that notes what it did. It fails for what is `broken`, and takes `delays[what]` seconds."""

    def __init__(self, *broken, **delays):
        self.broken, self.delays = set(broken), delays
        self.tried, self.done, self.keys = [], [], []

        async def act(what: str) -> str:
            self.tried.append(what)
            self.keys.append(current_step().effect_key)
            await asyncio.sleep(self.delays.get(what, 0))
            if what in self.broken:
                raise ConnectionError(f"no {what}")
            self.done.append(what)
            return what

        self.act = task(act)
        self.alert = task(name="alert", per_attempt=True)(act)


async def answer(flow, result, value=None, *, index=0, **options):
    interrupt_id = result.interrupts[index].interrupt_id
    return await resume_workflow(flow, result.run_id, interrupt_id=interrupt_id, resume_value=value, **options)


async def signal(flow, result, name, value=None):
    await WorkflowClient(flow.checkpoint_store).signal(result.run_id, name, value)
    return await resume_workflow(flow, result.run_id)


def kinds(result):
    return [each.kind for each in result.interrupts]
