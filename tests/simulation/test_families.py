"""Random trees of child runs, crashed at a commit of any of them, and retried until they complete."""

import asyncio
import collections
import itertools
import os
import random

import pytest

from waypost import Context, WorkflowClient, WorkflowRunError, current_step, retry_workflow, task, workflow
from waypost.history.checkpoint import FINISHED

SEEDS = range(int(os.environ.get("WAYPOST_SEEDS", "2")))
STRIDE = 1 if "WAYPOST_SEEDS" in os.environ else 29  # A family makes over a hundred commits, so by default it samples.


class Crash(BaseException):
    pass


def plan_of(seed, name):
    """The names of a run's children, how it awaits them, and what else befalls it."""
    chance = random.Random(f"{seed} {name}")
    count = chance.choice([[2], [0, 1, 2], [0]][len(name) - 1])
    fates = ["nothing", "asks", "sleeps", "fails once", "fails once"] + ["fails"] * (not count and name != "r")
    return [f"{name}{index}" for index in range(count)], chance.choice(["in turn", "together"]), chance.choice(fates)


def expected(seed, name):
    children, _, fate = plan_of(seed, name)
    return "lost" if fate == "fails" else [name, *(expected(seed, child) for child in children)]


def names(seed, name):
    return [name, *(each for child in plan_of(seed, name)[0] for each in names(seed, child))]


@task
async def pay(name: str) -> str:
    trial, key = current_step().deps, current_step().effect_key
    trial.keys[name].add(key)
    if name in trial.paid:
        trial.faults.append(f"{name} paid again")
    await asyncio.sleep(trial.chance.choice([0, 0, 0.002]))
    return f"paid {name}"


@task
async def deliver(name: str, fate: str) -> None:
    trial = current_step().deps
    if fate == "fails" or (fate == "fails once" and name not in trial.failed):
        trial.failed.add(name)
        raise OSError(f"{name} failed")


@workflow
async def member(ctx: Context, seed: int, name: str):
    async def value_of(child, child_name):
        try:
            return await child.result()
        except WorkflowRunError:
            if plan_of(seed, child_name)[2] != "fails":
                raise
            return "lost"

    child_names, manner, fate = plan_of(seed, name)
    await pay(name)
    children = [await ctx.start(member.with_args(seed, each)) for each in child_names]
    if fate == "asks":
        await ctx.interrupt("sure?")
    elif fate == "sleeps":
        await ctx.sleep("nap", 1)
    await deliver(name, fate)
    if manner == "together":
        return [name, *await asyncio.gather(*map(value_of, children, child_names))]
    return [name, *[await value_of(*each) for each in zip(children, child_names, strict=True)]]


class Trial:
    """It crashes just before its nth commit lands, or just after."""

    def __init__(self, seed, store, crash_at):
        self.flow = member.with_store(store).with_args(seed, "r")
        self.client, self.journal = WorkflowClient(store), store.journal
        self.chance = random.Random(f"{seed} {crash_at}")
        self.crash_at, self.lands, self.commits = crash_at, self.chance.random() < 0.5, 0
        self.keys = collections.defaultdict(set)
        self.paid, self.failed, self.faults = set(), set(), []
        self.started = set()  # The runs that are no retry.

    async def commit(self, commit):
        self.commits += 1
        crashes = self.commits == self.crash_at
        if self.lands or not crashes:
            await type(self.journal).commit(self.journal, commit)
            values = [change.effect.record.value for change in commit.changes if change.effect]
            self.paid.update(value.split()[1] for value in values if str(value).startswith("paid "))
            if commit.header.forked_from_run_id is None:
                self.started.add(commit.run_id)
        if crashes:
            raise Crash

    async def to_the_end(self):
        failed = None
        for _ in range(100):
            try:
                if failed:
                    result = await retry_workflow(self.flow, failed, deps=self)
                else:
                    result = await self.flow.run(idempotency_key=str(self.crash_at), deps=self)
            except Crash:
                continue
            if result.status in FINISHED:
                assert await self.client.runs(status=["running", "suspended"]) == []
            if result.status == "completed":
                return result.value
            failed = result.run_id if result.status == "failed" else failed
            for item in await self.client.inbox():
                await self.client.answer(item.run_id, item.interrupt.interrupt_id)
        raise AssertionError("It never completed.")


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_crash_at_any_commit_starts_no_child_twice_and_repeats_no_finished_call(store, seed, monkeypatch):
    for crash_at in itertools.count(1 + random.Random(seed).randrange(STRIDE), STRIDE):
        trial = Trial(seed, store, crash_at)
        monkeypatch.setattr(store.journal, "commit", trial.commit)
        assert await trial.to_the_end() == expected(seed, "r")
        assert not trial.faults
        assert {name: len(keys) for name, keys in trial.keys.items()} == dict.fromkeys(names(seed, "r"), 1)
        assert len(trial.started) <= len(names(seed, "r"))
        if trial.commits < crash_at:
            break
