"""The whole engine on real stores: random workflows, crashed at every commit and recovered, or cancelled there."""

import asyncio
import contextlib
import itertools
import os

import pytest

from tests.simulation.approvals import Questions, check_gates
from tests.simulation.model import check_closed, check_end
from tests.simulation.worlds import World, locate
from waypost import (
    WorkflowClient,
    WorkflowFunctionResult,
    WorkflowInterruptError,
    WorkflowRejectedError,
    open_store,
    resume_workflow,
)
from waypost.history.checkpoint import FINISHED

SEEDS = range(int(os.environ.get("WAYPOST_SEEDS", "12")))


class Crash(BaseException):
    pass


class Trial:
    """One run of a world, which crashes just before its nth commit lands, or just after."""

    def __init__(self, seed, store, crash_at, lands):
        self.world = World(seed, self.work, size=4)
        self.workflow = self.world.workflow.with_store(store)
        self.journal = store.journal
        self.key = f"{crash_at}-{lands}"
        self.crash_at, self.lands, self.commits = crash_at, lands, 0
        self.keys = {}
        self.questions = Questions(self.world)
        self.faults = []  # The engine would take a failed assertion in a step for that step's failure.

    async def commit(self, commit):
        self.commits += 1
        if self.commits != self.crash_at or self.lands:
            await type(self.journal).commit(self.journal, commit)
            self.questions.note((await self.journal.load(commit.run_id)).interrupts.values())
        if self.commits == self.crash_at:
            raise Crash

    async def work(self, ctx):
        path, journal = ctx.path, ctx._frame.journal
        run = journal.host._tenure.ledger.run
        stored = await self.journal.load(ctx.run_id)
        try:
            if stored.status == "running" and stored.nodes[path].turn == journal.turn:
                check_gates(self.workflow.plan, stored, path)
                self.questions.check(stored, path)
            assert stored.nodes[path].status != "completed", f"{path} ran again"
            assert self.keys.setdefault(path, ctx.idempotency_key) == ctx.idempotency_key
        except (AssertionError, KeyError) as fault:
            self.faults.append(fault)

        vertex, holder, holder_path = locate(self.workflow.plan, path)
        if self.world.fails(vertex, path, ctx.attempt, holder, holder and run.nodes[holder_path].attempt):
            raise RuntimeError(f"{path} failed")
        replaying = bool(stored.records.get(path))
        match self.world.fate(path):
            case "stumbles" | "gives up" if replaying:
                raise RuntimeError(f"{path} failed")
            case "forgets" if replaying:
                pass
            case "gives up":
                await asyncio.gather(ctx.interrupt("sure?"), ctx.sleep("nap", 1))
            case "catches":
                with contextlib.suppress(WorkflowRejectedError):
                    await ctx.interrupt("sure?")
            case "pays":
                await ctx.once("pay", self.pay, path, ctx.run_id)
            case "asks" | "forgets" | "stumbles":
                await ctx.interrupt("sure?")
            case "sleeps":
                await ctx.sleep("nap", 1)
        await asyncio.sleep(0)
        return WorkflowFunctionResult(self.world.output(vertex, path, ctx.iteration), {"log": [path]})

    async def pay(self, path, run_id):
        if not all(record.open for record in (await self.journal.load(run_id)).records.get(path, {}).values()):
            self.faults.append(f"{path} paid again")

    async def to_the_end(self):
        result = None
        while result is None or result.status not in FINISHED:
            try:
                if result is None:
                    result = await self.workflow.run(state=self.world.state, idempotency_key=self.key)
                    continue
                asked = result.interrupts[0]
                approved = self.world.answer(asked)
                result = await resume_workflow(
                    self.workflow, result.run_id, interrupt_id=asked.interrupt_id, approved=approved
                )
            except Crash:
                result = None
        return await self.journal.load(result.run_id)


class CancelledTrial(Trial):
    """A client cancels it as soon as its nth commit has landed."""

    cancelled_at = None

    async def commit(self, commit):
        try:
            await super().commit(commit)
        except Crash:
            await WorkflowClient(self.workflow.checkpoint_store).cancel(commit.run_id)
            self.cancelled_at = (await self.journal.load(commit.run_id)).sequence
            self.run_id = commit.run_id

    async def to_the_end(self):
        try:
            return await super().to_the_end()
        except WorkflowInterruptError:  # The cancel came between a question and its answer.
            return await self.journal.load(self.run_id)


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_cancel_at_any_commit_ends_the_run_there(seed, monkeypatch):
    store = open_store("memory://")
    for cancel_at in itertools.count(1):
        trial = CancelledTrial(seed, store, cancel_at, lands=True)
        monkeypatch.setattr(store.journal, "commit", trial.commit)
        run = await trial.to_the_end()
        assert not trial.faults
        check_closed(run)
        if trial.cancelled_at is None:
            break
        assert run.sequence == trial.cancelled_at


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_crash_at_any_commit_keeps_the_promises(store, seed, monkeypatch):
    for crash_at in itertools.count(1):
        trial = Trial(seed, store, crash_at, lands=(crash_at + seed) % 2 == 0)
        monkeypatch.setattr(store.journal, "commit", trial.commit)
        run = await trial.to_the_end()
        assert not trial.faults
        check_end(trial.world, run)
        if trial.commits < crash_at:
            break
