"""One Chromium serves all of these tests. Each has a store, a server and a browser profile of its own."""

import contextlib
import re
import uuid

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.servers.tools import require
from tests.ui.browsing import chromium, link_to, served
from waypost import open_store

expect.set_options(timeout=15_000)

# The page rests between polls, and a test would spend most of its time in that.
BRISK = "const later = setTimeout; window.setTimeout = (task, ms) => later(task, ms >= 700 ? 60 : ms)"


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def browser():
    async with chromium(require("chromium")) as launched:
        yield launched


@pytest.fixture
def store_url(request, tmp_path):
    """SQLite, unless the test is marked `on_both_stores`."""
    if getattr(request, "param", None) == "postgres":
        return f"{request.getfixturevalue('postgres').dsn}?namespace={uuid.uuid4().hex}"
    return str(tmp_path / "waypost.db")


@pytest_asyncio.fixture(loop_scope="session")
async def store(store_url):
    async with open_store(store_url) as opened:
        yield opened


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser):
    """A test fails if its page throws, breaks its content policy, or asks anything of a second origin."""
    async with await browser.new_context(reduced_motion="reduce", timezone_id="Europe/Oslo", locale="en-GB") as profile:
        await profile.add_init_script(BRISK)
        opened, faults, origins = await profile.new_page(), [], set()
        opened.set_default_timeout(15_000)
        opened.on("pageerror", faults.append)
        opened.on("console", lambda said: re.search("Policy|Trusted", said.text) and faults.append(said.text))
        opened.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield opened
    assert (faults, len(origins)) == ([], 1)


@pytest_asyncio.fixture(loop_scope="session")
async def visit(store, page):
    """Serve an inspector, and open one of its views."""
    async with contextlib.AsyncExitStack() as servers:

        async def open_view(view, *workflows, **options):
            link = await servers.enter_async_context(served(store, workflows=workflows, **options))
            await page.goto(link_to(link, view))

        yield open_view
