"""Whatever is done to a file, importing it adds readable runs, or adds nothing and names a line."""

import asyncio
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli import flows
from waypost import WaypostError, WorkflowClient, fork_workflow, open_store, start_workflow
from waypost.calls.schemas import json_schema
from waypost.stores.transfer import export_runs, import_runs

FOREIGN = (Path(__file__).parent.parent / "samples/run-v2.jsonl").read_bytes().splitlines()
GONE = object()
ODD = [GONE, None, True, 0, -1, 7, 2**63, 1e300, "", "\0", "x" * 600, "a[", "running", [], [[]], {}, {"": 1}]

quickly = settings(derandomize=True, database=None, deadline=None, max_examples=100)


async def varied_export():
    async with open_store("memory://") as store:
        nested = flows.nested.with_store(store)
        await fork_workflow(nested, (await nested.run(idempotency_key="k")).run_id, state_updates={"amount": 1})
        await flows.ship.with_store(store).run()
        for _ in range(2):
            await flows.squares.with_store(store).run(state={"numbers": [13, 2]}, thread_id="t")
        await start_workflow(flows.echo.with_store(store), start_at_ms=2**42)
        await export_runs(store, file := io.BytesIO())
        return file.getvalue().splitlines()


@pytest.fixture(scope="module")
def originals():
    return [asyncio.run(varied_export()), FOREIGN[:5]]


async def import_and_read(content):
    async with WorkflowClient("memory://") as client:
        try:
            imported = await import_runs(client.store, io.BytesIO(content), json_schema)
        except WaypostError as error:
            assert str(error).startswith(("Line ", "The input "))
            assert await client.runs() == []
            return
        assert len(await client.runs()) == len(imported.added)
        await client.inbox()
        for run_id in imported.added:
            result, last = await client.get(run_id), (await client.store.list_checkpoints(run_id))[-1]
            assert (result.status, result.state) == (last.status, last.state)
        await export_runs(client.store, io.BytesIO())


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def with_other_values(lines, random):
    parsed = [json.loads(line) for line in lines]
    for _ in range(random.choice([1, 1, 2])):
        (holder, key), (other, other_key) = random.choices(list(places(parsed)), k=2)
        if (value := random.choice([random.choice(ODD), other[other_key]])) is GONE:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(value))
    return "\n".join(map(json.dumps, parsed)).encode()


@settings(quickly, max_examples=200)
@given(st.randoms(use_true_random=True))
def test_values_that_are_changed_or_missing(originals, random):
    asyncio.run(import_and_read(with_other_values(random.choice(originals), random)))


@quickly
@given(st.data())
def test_lines_that_are_lost_repeated_or_out_of_order(originals, data):
    lines = list(data.draw(st.sampled_from(originals)))
    start, length = data.draw(st.integers(0, len(lines))), data.draw(st.integers(0, 2))
    lines[start : start + length] = data.draw(st.lists(st.sampled_from(originals[0] + FOREIGN), max_size=3))
    asyncio.run(import_and_read(b"\n".join(lines)))


@quickly
@given(st.randoms(use_true_random=True), st.binary(max_size=8) | st.sampled_from([b"[" * 100_000, b"9" * 5_000]))
def test_bytes_that_are_overwritten(originals, random, noise):
    content = bytearray(b"\n".join(random.choice(originals)))
    start = random.randrange(len(content))
    content[start : start + random.randrange(4)] = noise
    asyncio.run(import_and_read(content))
