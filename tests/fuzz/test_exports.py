"""An export with calls, children, cycles, undos and attachments is imported whole, or not at all."""

import asyncio
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli.test_import_fuzz import import_and_read, with_other_values
from tests.fuzz.kit import damaged, fill, quickly
from waypost import open_store
from waypost.stores.transfer import export_runs


@pytest.fixture(scope="module")
def lines():
    async def export():
        async with open_store("memory://") as store:
            await fill(store)
            await export_runs(store, file := io.BytesIO())
            return file.getvalue().splitlines()

    return asyncio.run(export())


@settings(quickly, max_examples=50)
@given(st.randoms(use_true_random=True))
def test_values_that_are_changed_or_missing(lines, random):
    asyncio.run(import_and_read(with_other_values(lines, random)))


@settings(quickly, max_examples=15)
@given(st.randoms(use_true_random=True))
def test_the_line_of_an_attachment_that_is_damaged_lost_or_repeated(lines, random):
    at = random.choice([at for at, line in enumerate(lines) if b'"waypost":"chunk"' in line])
    instead = random.choice([[damaged(lines[at], random)], [], [lines[at]] * 2, [random.choice(lines)]])
    asyncio.run(import_and_read(b"\n".join([*lines[:at], *instead, *lines[at + 1 :]])))
