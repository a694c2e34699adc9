"""Pydantic AI's own suite for durable engines."""

import itertools

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from tests.inside_steps.flows import alone
from waypost import open_store
from waypost.history.records import Effect
from waypost.integrations.pydantic_ai import WaypostDurability
from waypost.runtime.driving.tasks import JobTasks


class Crash(BaseException):
    pass


class Engine:
    """A recovery is a run that crashed after saving some of another run's records, and is then continued."""

    name = "Waypost"

    def __init__(self, monkeypatch):
        self._runs = {}
        self._saved = []
        save = JobTasks.save

        def watch(tasks, journal, entry, then):
            save(tasks, journal, entry, then)
            if isinstance(entry, Effect):
                self._saved.append(entry)

        monkeypatch.setattr(JobTasks, "save", watch)

    def durability(self):
        return WaypostDurability()

    async def run(self, agent, prompt):
        return await self._run(agent, prompt, [])

    async def recover(self, run, *, after=None):
        agent, prompt, effects = self._runs[run.id]
        return await self._run(agent, prompt, effects[:after])

    async def _run(self, agent, prompt, kept):
        async def work(ctx):
            if next(passes) == 0:
                for effect in kept:
                    await ctx._frame.journal.saved(effect)
                raise Crash
            return (await agent.run(prompt)).output

        passes, self._saved = itertools.count(), []
        workflow = alone(work, open_store("memory://"))
        with pytest.raises(Crash):
            await workflow.run(idempotency_key="run")
        result = await workflow.run(idempotency_key="run")
        self._runs[result.run_id] = agent, prompt, self._saved
        return EngineRun(
            result.run_id,
            result.step_results[0].error or result.state["out"],
            units=[effect.name for effect in self._saved if not effect.record.failure],
            failed=[effect.name for effect in self._saved if effect.record.failure],
        )


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, monkeypatch):
        return Engine(monkeypatch)
