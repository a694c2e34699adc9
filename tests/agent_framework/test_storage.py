import asyncio
import dataclasses
import datetime
import math
import random
import uuid

import pytest
from agent_framework import Message, WorkflowCheckpoint, WorkflowCheckpointException, register_checkpoint_type

from tests.servers.postgres import PgBouncer
from waypost import ValidationError, WorkflowStoreError, open_store
from waypost.integrations.agent_framework import CheckpointNotSaved, WaypostCheckpointStorage, table
from waypost.stores.store import Store


@dataclasses.dataclass
class Order:
    total: int


@dataclasses.dataclass
class Registered:
    pass


@pytest.fixture
def storage(store):
    return WaypostCheckpointStorage(store)


def checkpoint(checkpoint_id, after=None, name="flow", **state):
    return WorkflowCheckpoint(name, "hash", checkpoint_id, after, state=state)


async def saved(storage, *checkpoints):
    assert [await storage.save(each) for each in checkpoints] == [each.checkpoint_id for each in checkpoints]
    return list(checkpoints)


async def test_what_was_never_saved_is_not_found(storage):
    with pytest.raises(WorkflowCheckpointException, match="no checkpoint 'a'"):
        await storage.load("a")
    assert await storage.get_latest(workflow_name="flow") is None
    assert await storage.list_checkpoints(workflow_name="flow") == []
    assert await storage.delete("a") is False


async def test_values_come_back_exactly_and_as_copies(storage):
    plain = [1, 1.0, True, 2**80, math.inf, "NUL \0 \ud800 🧭", b"\xff", (1,), {1: "a", "1": "b"}, {"__pickled__": 1}]
    values = [*plain, {3}, uuid.uuid4(), datetime.date(2030, 1, 2)]
    [given] = await saved(storage, checkpoint("a", values=values.copy(), said=Message("user", ["Hi"])))
    given.state["values"].clear()
    (await storage.load("a")).state["values"].clear()
    state = (await storage.load("a")).state
    assert repr(state["values"]) == repr(values)
    assert state["said"].text == "Hi"


async def test_the_order_is_that_of_saving_whatever_the_clock(storage):
    backwards = [dataclasses.replace(checkpoint(str(n)), timestamp=f"203{n}-01-01T00:00:00") for n in (3, 1, 2)]
    await saved(storage, *backwards, checkpoint("0", name="other"))
    assert await storage.list_checkpoint_ids(workflow_name="flow") == ["3", "1", "2"]
    assert await storage.get_latest(workflow_name="flow") == backwards[-1]


async def test_names_are_taken_literally_and_namespaces_kept_apart(storage, store):
    for name in ("a", "A", "a ", "%", "a'; --", "../a", "<b>"):
        given = await saved(storage, checkpoint(name, name=name))
        assert await storage.list_checkpoints(workflow_name=name) == given
    elsewhere = WaypostCheckpointStorage(Store(store.database, uuid.uuid4().hex))
    assert await elsewhere.get_latest(workflow_name="a") is None
    assert await elsewhere.delete("a") is False
    with pytest.raises(CheckpointNotSaved, match="NUL"):
        await storage.save(checkpoint("a\0"))


@pytest.mark.parametrize("seed", range(3))
async def test_saves_overwrites_and_deletes_from_two_processes_leave_all_others_as_they_were(store, seed, monkeypatch):
    monkeypatch.setattr(table, "_MAX_DEPTH", 5)
    source, model = random.Random(seed), {}
    storages = [WaypostCheckpointStorage(store) for _ in range(2)]
    for number in range(40):
        storage, recent = source.choice(storages), source.choice([*model][-3:] or ["gone"])
        if source.random() < 0.25:
            assert await storage.delete(recent) is (model.pop(recent, None) is not None)
        else:
            texts = [*(model[recent].state["texts"] if recent in model else []), source.randbytes(200).hex()]
            key = source.choice([*model]) if model and source.random() < 0.2 else str(number)
            [model[key]] = await saved(storage, checkpoint(key, recent, source.choice("ab"), texts=texts))
        for name in "ab":
            expected = [each for each in model.values() if each.workflow_name == name]
            assert await storage.list_checkpoints(workflow_name=name) == expected
    assert [await storage.load(key) for key in model] == [*model.values()]


async def test_eight_that_start_together_behind_pgbouncer_lose_nothing(postgres):
    async def talk(url, run):
        async with WaypostCheckpointStorage(url) as storage:
            return await saved(storage, *(checkpoint(f"{run}.{n}", f"{run}.{n - 1}", run, n=n) for n in range(4)))

    with PgBouncer(postgres) as bouncer:
        url = bouncer.create_database()
        runs = await asyncio.gather(*(talk(url, run) for run in "abcdefgh"))
        async with WaypostCheckpointStorage(url) as storage:
            assert [await storage.list_checkpoints(workflow_name=run) for run in "abcdefgh"] == runs


async def test_only_allowed_classes_are_saved_or_loaded(storage, store):
    for allowed in Order, f"{__name__}:Order":
        allowing = WaypostCheckpointStorage(store, allowed_checkpoint_types=[allowed])
        assert await saved(allowing, checkpoint("a", order=Order(3))) == [await allowing.load("a")]
    with pytest.raises(WorkflowCheckpointException, match=r"blocked.*Order"):
        await storage.load("a")
    with pytest.raises(CheckpointNotSaved, match=r"blocked.*Order"):
        await storage.save(checkpoint("b", order=Order(3)))
    assert await storage.list_checkpoint_ids(workflow_name="flow") == ["a"]


async def test_a_class_that_is_registered_with_the_framework_is_allowed(storage):
    register_checkpoint_type(Registered)
    assert await saved(storage, checkpoint("a", value=Registered())) == [await storage.load("a")]


async def test_a_damaged_checkpoint_is_named_and_never_replaced_by_an_older_one(storage, store):
    first, *_ = await saved(storage, checkpoint("a", n=1), checkpoint("b", "a", n=2), checkpoint("c", "b", n=3))
    sql = "UPDATE waypost_framework SET data = $2 WHERE namespace = $1 AND checkpoint_id = 'b'"
    await store.database.write(lambda tx: tx.execute(sql, store.namespace, b"rot"))
    for read in storage.load("b"), storage.get_latest(workflow_name="flow"):
        with pytest.raises(WorkflowStoreError, match="Checkpoint b is damaged"):
            await read
    assert await storage.delete("c") and await storage.delete("b")
    assert await storage.list_checkpoints(workflow_name="flow") == [first]


def test_wrong_arguments_are_refused_by_name():
    with pytest.raises(ValidationError, match="allowed_checkpoint_types is a list"):
        WaypostCheckpointStorage(open_store("memory://"), allowed_checkpoint_types="shop:Order")
    with pytest.raises(ValidationError, match="built-in store"):
        WaypostCheckpointStorage({})
