"""Random programs, crashed at every commit, and edited while their runs wait."""

import asyncio
import itertools
import os
import random

import pytest

from tests.functions.kit import Crash
from tests.functions.programs import BRANCHES, Shop, generate, listed
from waypost import SequentialAgent, WorkflowClient, WorkflowStep, current_step, resume_workflow
from waypost.history.checkpoint import FINISHED

SEEDS = range(int(os.environ.get("WAYPOST_SEEDS", "24")))


class Trial:
    """One run. It can crash just before a commit lands, or just after. It notes what the store knew at each."""

    def __init__(self, seed, store, monkeypatch, crash_at=None):
        self.shop, self.store, self.client = Shop(f"{seed} {crash_at}"), store, WorkflowClient(store)
        self.key, self.crash_at, self.commits = f"{seed} {crash_at}", crash_at, 0
        self.lands = (crash_at or 0) % 2 == seed % 2
        self.is_dead = False
        self.finished, self.faults, self.asked = set(), [], []
        self.shop.on_call = self.check_call
        monkeypatch.setattr(store.journal, "commit", self.commit)

    async def commit(self, commit):
        if self.is_dead:  # A parent and its children die together.
            raise Crash
        self.commits += 1
        if self.commits != self.crash_at or self.lands:
            await type(self.store.journal).commit(self.store.journal, commit)
            effects = [change.effect for change in commit.changes if change.effect]
            self.finished |= {(commit.run_id, each.name) for each in effects if not each.record.open}
        if self.commits == self.crash_at:
            self.is_dead = True
            raise Crash

    async def check_call(self, place):
        if (current_step().run_id, current_step()._frame.name) in self.finished:
            self.faults.append(f"{place} was made again")

    async def step(self, flow, result):
        """Give the run one thing that it waits for."""
        if result is None:
            return await flow.run(idempotency_key=self.key)
        if result.interrupts and (
            len(result.interrupts) > 1 or not result.due_at_ms or self.shop.random.random() < 0.7
        ):
            question = self.shop.random.choice(result.interrupts)
            self.asked.append((question.kind, question.metadata.get("name"), question.payload))
            await self.client.answer(result.run_id, question.interrupt_id, self.shop.random.randrange(100))
        elif result.due_at_ms:
            await asyncio.sleep(0.002)
        else:
            await self.client.signal(result.run_id, "go", self.shop.random.randrange(100))
        return await resume_workflow(flow, result.run_id)

    async def to_the_end(self, flow, result=None, most_steps=500):
        for _ in range(most_steps):
            if result and result.status in FINISHED:
                break
            try:
                result = await self.step(flow, result)
            except Crash:
                # What the code saw, but no commit has, died with the process. Nothing can have acted on it.
                self.shop.seen.clear()
                result, self.is_dead = None, False
        return result

    def check(self, result):
        shop = self.shop
        assert (result.raise_for_status().status, self.faults) == ("completed", [])
        assert "changed" not in [kind for kind, *_ in self.asked]
        assert [payload for _, name, payload in self.asked if name == "end"] == [result.value]
        assert {place: got for place, got in shop.seen.items() if len(got) > 1} == {}
        assert all(len(set(places)) == 1 for places in shop.began.values())
        keys_by_place = [places[0] for places in shop.began.values() if places[0] != "roll"]
        assert len(keys_by_place) == len(set(keys_by_place)), "a call was made under two keys"


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_crash_at_any_commit_repeats_no_finished_call_and_changes_no_branch(seed, memory, monkeypatch):
    tree = generate(seed, depth=2 + (seed % 4 == 0))
    for crash_at in itertools.count(1):
        trial = Trial(seed, memory, monkeypatch, crash_at)
        trial.check(await trial.to_the_end(trial.shop.workflow(tree, checkpoint_store=memory)))
        if trial.commits < crash_at:
            break


@pytest.mark.parametrize("seed", SEEDS[:4])
async def test_so_it_is_on_the_stores_that_last(seed, store, monkeypatch):
    for crash_at in range(1 + seed, 20, 4):
        trial = Trial(seed, store, monkeypatch, crash_at)
        trial.check(await trial.to_the_end(trial.shop.workflow(generate(seed, 2), checkpoint_store=store)))


@pytest.mark.parametrize("seed", SEEDS[::2])
async def test_and_in_a_graphs_step(seed, memory, monkeypatch):
    monkeypatch.setattr("waypost.calls.step_frame._GRACE_SECONDS", 0.003)
    tree = generate(seed, 2, [kind for kind in BRANCHES if kind != "wait_for"])  # Its time is not recorded there.
    for crash_at in range(1 + seed % 3, 20, 3):
        trial = Trial(seed, memory, monkeypatch, crash_at)
        step = WorkflowStep("program", trial.shop.workflow(tree).body.function)
        trial.check(await trial.to_the_end(SequentialAgent(name="graph", steps=[step], checkpoint_store=memory)))


def edited(tree, draw):
    """With one part inserted, removed, swapped with its neighbour, or given other arguments."""
    tree = listed(tree)
    nodes = [tree]
    for node in nodes:
        nodes += node[2:]
    parent = draw.choice([node for node in nodes if node[0] in ("sequence", "gather", "group")])
    at = draw.randrange(2, len(parent))
    match draw.choice(["insert", "remove", "swap", "alter"]):
        case "insert":
            parent.insert(at, [draw.choice(["call", "once", "ask"]), 1000])
        case "remove":
            del parent[at]
        case "swap":
            parent.insert(2, parent.pop())
        case "alter":
            parent[at][1] += 1000
    return tree


@pytest.mark.parametrize("seed", range(3 * len(SEEDS)))
async def test_after_a_deploy_a_run_goes_on_right_or_asks_and_pays_for_nothing_twice(seed, memory, monkeypatch):
    draw, tree = random.Random(seed), generate(seed, 2)
    trial = Trial(seed, memory, monkeypatch)
    shop = trial.shop
    old, new = (shop.workflow(each, checkpoint_store=memory) for each in (tree, edited(tree, draw)))
    result = await trial.to_the_end(old, most_steps=draw.randint(1, 4))
    paid = {places[0] for places in shop.began.values()} - {"roll"}
    keys = set(shop.began)
    while result.status not in FINISHED and "changed" not in [each.kind for each in result.interrupts]:
        result = await trial.step(new, result)
    assert not paid & {places[0] for key, places in shop.began.items() if key not in keys}
    if result.status in FINISHED:
        assert (result.raise_for_status().status, trial.faults) == ("completed", [])
    elif seed % 2:  # Approve.
        assert ((await trial.to_the_end(new, result)).raise_for_status().status, trial.faults) == ("completed", [])
    elif set(shop.began) == keys:  # The new code has done nothing of its own, so the old can go on.
        result = await resume_workflow(old, result.run_id)
        assert ((await trial.to_the_end(old, result)).raise_for_status().status, trial.faults) == ("completed", [])
        assert not paid & {places[0] for key, places in shop.began.items() if key not in keys}
