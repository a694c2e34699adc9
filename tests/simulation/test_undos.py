"""Random workflows whose steps and tasks have undos, crashed at every commit, or cancelled there.

A bank stands for the services. It acts once for each key, so it knows what is in force when the run has ended.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import os

import pytest

from tests.simulation.worlds import World, locate
from waypost import (
    WorkflowClient,
    WorkflowInterruptError,
    current_step,
    fork_workflow,
    open_store,
    resume_workflow,
    task,
    workflow,
)
from waypost.history.checkpoint import FINISHED
from waypost.history.paths import around, inside, is_undo, undone_step
from waypost.history.undos import each_undo

SEEDS = range(int(os.environ.get("WAYPOST_SEEDS", "5")))


class Crash(BaseException):
    pass


@dataclasses.dataclass
class Payment:
    run_id: str
    path: str
    name: str  # "step", or why a task was called.
    refunds: int = 0


class Bank:
    def __init__(self):
        self.payments = {}  # By key.

    def pay(self, name):
        step = current_step()
        self.payments.setdefault(step.effect_key, Payment(step.run_id, step.path, name))
        return step.effect_key


@task
async def pay(name: str) -> str:
    key = current_step().deps.bank.pay(name)
    for _ in range(40 if name == "loser" else 1):
        await asyncio.sleep(0)
    return key


@pay.undo
async def refund(key: str, name: str) -> None:
    await current_step().deps.refund([key])


@task
async def fail() -> None:
    raise RuntimeError("declined")


@workflow
async def doomed(ctx) -> None:
    await pay("doomed")
    await fail()


class UndoableWorld(World):
    def __init__(self, seed, work, undo):
        self._undo = undo
        super().__init__(seed, work, size=4)

    def _step(self, size, depth):
        step = super()._step(size, depth)
        has_undo = self.chance("undo", step.name) < (0.25 if step.nested else 0.55)
        return dataclasses.replace(step, undo=self._undo if has_undo else None)


class Trial:
    def __init__(self, seed, store, at, how, bank=None):
        self.world, self.bank = UndoableWorld(seed, self.work, self.undo), bank or Bank()
        self.workflow, self.client = self.world.workflow.with_store(store), WorkflowClient(store)
        self.journal, self.at, self.how = store.journal, at, how
        self.commits, self.faults, self.undo_keys = 0, [], {}

    async def commit(self, commit):
        self.commits += 1
        is_due = self.commits == self.at
        if not (is_due and self.how == "crash before"):
            await type(self.journal).commit(self.journal, commit)
        if is_due and "cancel" in self.how:
            await self.client.cancel(commit.run_id)
        if is_due and "crash" in self.how:
            raise Crash

    async def work(self, ctx):
        world, path = self.world, ctx.path
        vertex, holder, holder_path = locate(self.workflow.plan, path)
        run = ctx._frame.journal.host._tenure.ledger.run
        match ["", "pays", "pays", "races", "recovers"][int(world.chance("calls", path) * 5)]:
            case "pays":
                await asyncio.gather(pay("first"), pay("second"))
            case "races":
                loser = asyncio.ensure_future(pay("loser"))
                await asyncio.sleep(0)
                loser.cancel()
            case "recovers":
                with contextlib.suppress(RuntimeError):
                    await doomed()
                await pay("instead")
        if world.fails(vertex, path, ctx.attempt, holder, holder and run.nodes[holder_path].attempt):
            raise RuntimeError(f"{path} failed")
        if world.fate(path) == "asks":
            await ctx.interrupt("sure?")
        elif world.fate(path) == "sleeps":
            await ctx.sleep("nap", 1)
        if vertex.step.undo:
            self.bank.pay("step")
        await asyncio.sleep(0)
        return world.output(vertex, path, ctx.iteration)

    async def undo(self, ctx, output):
        """A step's undo stands for all that is inside it and has not been undone already."""
        step = undone_step(ctx.path)
        own = {key: each for key, each in self.bank.payments.items() if each.run_id == ctx.run_id}
        within = (key for key, each in own.items() if each.path == step or inside(each.path, step))
        await self.refund([key for key in within if own[key].name not in ("loser", "doomed") and not own[key].refunds])

    async def refund(self, keys):
        ctx = current_step()
        if (await self.journal.load(ctx.run_id)).nodes[ctx.path].status == "completed":
            self.faults.append(f"{ctx.path} ran again")
        if self.undo_keys.setdefault(ctx.effect_key, ctx.path) != ctx.path:
            self.faults.append(f"{ctx.path} has another undo's key")
        if ctx.attempt == 1 and self.world.chance("undo fails", ctx.path) < 0.1 and ctx.path not in self.undo_keys:
            self.undo_keys[ctx.path] = None
            raise RuntimeError("The bank is closed.")
        if (ctx.run_id, ctx.effect_key) not in self.undo_keys:
            self.undo_keys[ctx.run_id, ctx.effect_key] = None
            for key in keys:
                self.bank.payments[key].refunds += 1

    async def to_the_end(self, result=None):
        while result is None or result.status not in FINISHED:
            try:
                if result is None or not result.interrupts:
                    key = f"{self.at} {self.how}"
                    result = await self.workflow.run(state=self.world.state, idempotency_key=key, deps=self)
                    continue
                asked = result.interrupts[0]
                if "Nobody can know" in (asked.reason or ""):
                    self.faults.append(asked.reason)
                approved = asked.kind == "undo" or self.world.answer(asked)
                result = await resume_workflow(
                    self.workflow, result.run_id, interrupt_id=asked.interrupt_id, approved=approved, deps=self
                )
            except (Crash, WorkflowInterruptError):
                result = None
        return await self.journal.load(result.run_id)

    def check(self, run):
        assert not self.faults
        assert not any(node.status in ("running", "suspended") for node in run.nodes.values())
        for each in (each for each in self.bank.payments.values() if each.run_id == run.run_id):
            statuses = {run.nodes[path].status for path in (*around(each.path), each.path) if path in run.nodes}
            is_kept = run.status == "completed" and statuses == {"completed"} and each.name not in ("loser", "doomed")
            assert each.refunds == (not is_kept), each

        # Of the work that the run's end undid, none of it inside a failure, the newest went first.
        ended = {}
        for path, _, undo in each_undo(run.undos):
            statuses = {run.nodes[each].status for each in (*around(path), path) if each in run.nodes}
            if undo.state == "undone" and not undo.due and "failed" not in statuses:
                ended[f"{path}//undo[{undo.began}]" if undo.call else f"{path}//undo"] = undo.ended
        order = [ended[path] for path in run.nodes if is_undo(path) and path in ended]
        assert order == sorted(ended.values(), reverse=True)


async def tried(monkeypatch, seed, store, at, how):
    trial = Trial(seed, store, at, how)
    monkeypatch.setattr(store.journal, "commit", trial.commit)
    run = await trial.to_the_end()
    trial.check(run)
    return trial, run


async def at_every_commit(monkeypatch, url, seed, how):
    async with open_store(url) as store:
        for at in itertools.count(1):
            if (await tried(monkeypatch, seed, store, at, how))[0].commits < at:
                break


@pytest.mark.parametrize("how", ["crash before", "crash after", "cancel", "cancel and crash"])
@pytest.mark.parametrize("seed", SEEDS)
async def test_all_work_is_kept_or_undone_once(monkeypatch, seed, how):
    await at_every_commit(monkeypatch, "memory://", seed, how)


@pytest.mark.parametrize("how", ["crash before", "cancel and crash"])
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
async def test_so_it_is_on_the_stores_that_last(monkeypatch, store_url, seed, how):
    await at_every_commit(monkeypatch, store_url, seed, how)


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_fork_relies_on_no_work_that_its_source_has_undone(monkeypatch, seed):
    async with open_store("memory://") as store:
        commits = (await tried(monkeypatch, seed, store, 0, ""))[0].commits
        source_trial, source = await tried(monkeypatch, seed, store, commits * 3 // 4, "cancel")
        for sequence in range(0, source.sequence + 1, 1 + source.sequence // 8):
            trial = Trial(seed, store, 0, "", source_trial.bank)
            at = f"{source.run_id}@{sequence}"
            fork = await trial.to_the_end(
                await fork_workflow(trial.workflow, source.run_id, checkpoint_id=at, deps=trial)
            )
            assert not trial.faults
            payments = trial.bank.payments.values()
            assert all(each.refunds <= 1 for each in payments)
            if fork.status == "completed":
                in_force = {
                    (e.path, e.name) for e in payments if not e.refunds and e.run_id in (source.run_id, fork.run_id)
                }
                for each in (each for each in payments if each.run_id == source.run_id):
                    statuses = {fork.nodes[p].status for p in (*around(each.path), each.path) if p in fork.nodes}
                    if statuses == {"completed"} and each.path in fork.nodes and each.name not in ("loser", "doomed"):
                        assert (each.path, each.name) in in_force, (sequence, each)
