"""A write is stored as what it changed, wherever in a list or a text that is."""

import json
import random

import msgspec
import pytest

from waypost import LoopAgent, WorkflowStep
from waypost.history.patch import Patch, diff, patched


def stored(old, new):
    """The size of the patch, which must give the new value after a trip through JSON."""
    before, data = json.dumps(old), msgspec.json.encode(diff(old, new))
    assert json.dumps(patched(old, msgspec.json.decode(data, type=Patch | None))) == json.dumps(new)
    assert json.dumps(old) == before
    return len(data)


def words(chance, count):
    return " ".join(chance.randbytes(3).hex() for _ in range(count))


ITEMS = {
    "texts": lambda chance: words(chance, 20),
    "messages": lambda chance: {"role": chance.choice(["user", "assistant"]), "content": words(chance, 20)},
    "readings": lambda chance: chance.randrange(100),
    "flags": lambda chance: chance.random() < 0.5,
}
EDITS = {
    "slides": lambda old, new: old[1:] + new,
    "slides under a pinned start": lambda old, new: old[:3] + old[5:] + new,
    "slides backwards": lambda old, new: new + old[:-1],
    "rotates": lambda old, new: old[2:] + old[:2],
    "is edited in three places": lambda old, new: old[:90] + new + old[91:900] + old[901:1800] + new + old[1800:],
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", ITEMS)
def test_a_list_costs_what_changed(kind, edit):
    chance = random.Random(1)
    old, new = [ITEMS[kind](chance) for _ in range(2000)], [ITEMS[kind](chance)]
    assert stored(old, EDITS[edit](old, new)) < 600


@pytest.mark.parametrize("edit", EDITS)
def test_a_text_costs_what_changed(edit):
    chance = random.Random(2)
    old = words(chance, 400)
    assert stored(old, EDITS[edit](old, "é\U0001f600" * 5)) < 300


def test_an_edit_inside_a_large_item_costs_what_changed():
    chance = random.Random(3)
    old = [{"done": False, "notes": words(chance, 500)} for _ in range(50)]
    new = [each | {"done": True} if index % 20 == 5 else each for index, each in enumerate(old)]
    assert stored(old, new) < 400
    assert stored(old, new[1:]) < 400


@pytest.mark.parametrize("seed", range(200))
def test_any_edit_comes_back_exactly(seed):
    chance = random.Random(seed)

    def value(depth):
        kind = chance.randrange(4 if depth else 2)
        if kind == 0:
            return chance.choice([0, 1, 1.0, True, False, 0.0, -0.0, None, "", 10**30])
        if kind == 1:
            return "".join(chance.choices(["ab", "é", "\n", "long and the same " * 3], k=chance.randrange(40)))
        members = [value(depth - 1) for _ in range(chance.randrange(12))]
        return members if kind == 2 else {str(chance.randrange(20)): each for each in members}

    def edited(old):
        if isinstance(old, dict):
            return {key: edited(each) if chance.random() < 0.3 else each for key, each in old.items()}
        if not isinstance(old, list | str):
            return value(1)
        if isinstance(old, list):
            old = [edited(each) if chance.random() < 0.2 else each for each in old]
        first, second = sorted(chance.randint(0, len(old)) for _ in range(2))
        parts = chance.choices([old[:first], old[first:second], old[second:], old[::-1][:first]], k=3)
        return parts[0] + parts[1] + parts[2]

    old = [value(3) for _ in range(6)]
    stored(old, edited(old))


async def test_a_sliding_window_stores_only_its_new_items_and_every_lap_reads_back(store):
    chance = random.Random(4)
    items = [chance.randbytes(250).hex() for _ in range(500)]

    async def slide(ctx):
        return [*ctx.state["window"][1:], items[199 + ctx.iteration]]

    steps = [WorkflowStep("slide", slide, output_key="window")]
    laps = LoopAgent(name="laps", steps=steps, max_iterations=300, checkpoint_store=store)
    result = await laps.run(state={"window": items[:200]})
    log = await store.journal.log(result.run_id, whole=True)
    assert log.run().state == {"window": items[300:]}
    assert log.size < 500 * 500 + 300 * 500
    run = await store.journal.load(result.run_id)
    assert list(run.outputs.values()) == [items[lap : lap + 200] for lap in range(1, 301)]
