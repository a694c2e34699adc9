"""Steps and tasks that only write down what was done and undone."""

import asyncio

from waypost import SequentialAgent, WorkflowStep, current_step, task


class Shop:
    def __init__(self):
        self.log, self.keys = [], {}
        self.broken = set()
        self.held = {}

    async def act(self, what):
        self.keys.setdefault(what, []).append(current_step().effect_key)
        if what in self.held:
            begun, go = self.held[what]
            begun.set()
            await go.wait()
        if what in self.broken:
            raise RuntimeError(f"{what} is broken")
        self.log.append(what)
        return f"{what} done"

    def hold(self, what):
        """Two events: it has begun, and it may go on."""
        self.held[what] = asyncio.Event(), asyncio.Event()
        return self.held[what]

    def step(self, name, *, undo=True, **settings):
        def label(ctx):
            return name if ctx.item_index is None else f"{name}{ctx.item_index}"

        async def work(ctx):
            return await self.act(label(ctx))

        async def take_back(ctx, output):
            assert output in (f"{label(ctx)} done", None)
            await self.act(f"-{label(ctx)}")

        return WorkflowStep(name, work, undo=take_back if undo else None, **settings)

    def task(self, name, *, undo=True, **settings):
        @task(name=name, **settings)
        async def work(suffix: str = "") -> str:
            return await self.act(name + suffix)

        if undo:

            @work.undo
            async def take_back(result: str | None, suffix: str = "") -> None:
                assert result in (f"{name}{suffix} done", None)
                await self.act(f"-{name}{suffix}")

        return work


def chain(store, *steps, name="order", **settings):
    return SequentialAgent(name=name, steps=list(steps), checkpoint_store=store, **settings)


def inner(*steps, name="inner"):
    return SequentialAgent(name=name, steps=list(steps))
