"""Random workflow functions, crashed or cancelled at every commit.

A program returns the payments that it relies on. If it completes, just those are in force, and otherwise none.
"""

import asyncio
import contextlib
import itertools
import os
import random

import pytest

from tests.undo.shop import chain
from waypost import (
    WorkflowClient,
    WorkflowInterruptError,
    WorkflowRetryPolicy,
    WorkflowStep,
    current_step,
    open_store,
    resume_workflow,
    task,
    workflow,
)
from waypost.history.checkpoint import FINISHED

SEEDS = range(int(os.environ["WAYPOST_SEEDS"])) if "WAYPOST_SEEDS" in os.environ else [6, 7]


class Crash(BaseException):
    pass


@task
async def pay(turns: int) -> list[str]:
    step = current_step()
    step.deps.paid.add(step.effect_key)
    for _ in range(turns):
        await asyncio.sleep(0)
    return [step.effect_key]


@task
async def bundle(turns: int) -> list[str]:
    return [*await pay(turns), *await pay(0)]


@pay.undo
@bundle.undo
async def refund(keys: list[str], turns: int) -> None:
    step = current_step()
    step.deps.refunds[step.effect_key] = keys


@task
async def fail(only_at_first: bool) -> None:
    if not only_at_first or current_step()._frame.journal.attempt == 1:
        raise RuntimeError("declined")


def program(draw, depth=0):
    kinds = ["pay", "pay", "bundle", "sleep", "ask", "flaky"] + ["all", "race", "leave", "call", "doomed"] * (depth < 2)
    chosen = [draw.choice(kinds) for _ in range(draw.randint(1, 3))]
    inner = {"all": 2, "race": 2, "leave": 2, "call": 1, "doomed": 1}
    return [
        [kind, draw.choice([0, 30, 90]), *(program(draw, depth + 1) for _ in range(inner.get(kind, 0)))]
        for kind in chosen
        if not (depth and kind in ("ask", "flaky"))
    ]


@workflow
async def perform(ctx, steps: list, fails: bool = False) -> list[str]:
    keys = []
    for kind, turns, *inner in steps:
        match kind:
            case "pay" | "bundle":
                keys += await (pay if kind == "pay" else bundle)(turns)
            case "sleep":
                await ctx.sleep("nap", 1)
            case "ask":
                await ctx.interrupt("sure?")
            case "flaky":
                await fail(True)
            case "call":
                keys += await perform(*inner)
            case "doomed":
                with contextlib.suppress(RuntimeError):
                    await perform(*inner, fails=True)
            case "all":
                keys += itertools.chain(*await asyncio.gather(*map(perform, inner)))
            case "race" | "leave":
                keys += await race(inner, kind == "race")
    if fails:
        await fail(False)
    return keys


@workflow
async def race(ctx, rivals: list, cancels: bool) -> list[str]:
    racing = [asyncio.ensure_future(perform(each)) for each in rivals]
    await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
    keys = [key for each in racing if each.done() for key in each.result()]
    for each in racing * cancels:
        each.cancel()
    return keys


class Trial:
    def __init__(self, store, at, how):
        self.store, self.at, self.how = store, at, how
        self.paid, self.refunds, self.commits = set(), {}, 0

    async def commit(self, commit):
        self.commits += 1
        journal, is_due = self.store.journal, self.commits == self.at
        if not (is_due and self.how == "crash before"):
            await type(journal).commit(journal, commit)
        if is_due and "cancel" in self.how:
            await WorkflowClient(self.store).cancel(commit.run_id)
        if is_due and "crash" in self.how:
            raise Crash

    async def to_the_end(self, state):
        flow = chain(self.store, WorkflowStep("all", perform, retry_policy=WorkflowRetryPolicy(2, backoff_ms=0)))
        while True:
            with contextlib.suppress(Crash, WorkflowInterruptError):
                result = await flow.run(state=state, idempotency_key=f"{self.how} {self.at}", deps=self)
                for asked in result.interrupts[:1]:
                    assert asked.kind == "question", asked.reason
                    result = await resume_workflow(flow, result.run_id, interrupt_id=asked.interrupt_id, deps=self)
                if result.status in FINISHED:
                    return result


async def at_every_commit(monkeypatch, url, seed, how):
    draw = random.Random(seed)
    state = {"steps": program(draw), "fails": draw.random() < 0.3}
    async with open_store(url) as store:
        for at in itertools.count(1):
            trial = Trial(store, at, how)
            monkeypatch.setattr(store.journal, "commit", trial.commit)
            result = await trial.to_the_end(state)
            kept = result.value if result.status == "completed" else []
            assert sorted(itertools.chain(kept, *trial.refunds.values())) == sorted(trial.paid), (at, result.status)
            assert result.status in ("cancelled", "failed" if state["fails"] else "completed"), result.error
            if trial.commits < at:
                break


@pytest.mark.parametrize("how", ["crash before", "crash after", "cancel", "cancel and crash"])
@pytest.mark.parametrize("seed", SEEDS)
async def test_just_the_payments_that_a_program_relies_on_stay_in_force(monkeypatch, seed, how):
    await at_every_commit(monkeypatch, "memory://", seed, how)


@pytest.mark.parametrize("how", ["crash before", "cancel and crash"])
@pytest.mark.parametrize("seed", SEEDS)
async def test_so_it_is_on_the_stores_that_last(monkeypatch, store_url, seed, how):
    await at_every_commit(monkeypatch, store_url, seed, how)
