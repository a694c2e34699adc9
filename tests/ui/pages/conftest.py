"""One tab of one Chromium, and one server, serve all of these tests. Each has a store and an inspector of its own."""

import asyncio
import contextlib
import re
import socket
import uuid

import pytest
import pytest_asyncio
import uvicorn
from playwright.async_api import expect
from starlette.datastructures import MutableHeaders

from tests.servers.tools import require
from tests.ui.browsing import chromium, link_to
from tests.ui.calling import TOKEN
from waypost import Worker, open_store
from waypost.ui import create_app

PATIENCE_MS = 20_000
VIEWPORT = {"width": 1280, "height": 720}
expect.set_options(timeout=PATIENCE_MS)

# The page rests between polls, and a test would spend most of its time in that.
BRISK = "const later = setTimeout; window.setTimeout = (task, ms) => later(task, ms >= 700 ? 100 : ms)"


class Site:
    """It passes requests to the current test's inspector, and lets the browser keep its scripts and styles."""

    app = address = requests = None

    async def __call__(self, scope, receive, send):
        async def send_cached(message):
            if message.get("status") == 200 and scope["path"].endswith((".js", ".css")):
                MutableHeaders(scope=message)["Cache-Control"] = "max-age=3600"
            await send(message)

        await self.app(scope, receive, send_cached)


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def site():
    shared = Site()
    server = uvicorn.Server(uvicorn.Config(shared, log_config=None, ws="none", lifespan="off"))
    server.capture_signals = contextlib.nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shared.address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        shared.requests = server.server_state.tasks
        serving = asyncio.create_task(server.serve([listener]))
        yield shared
        server.should_exit = True
        await serving


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def tab():
    async with chromium(require("chromium")) as browser:
        profile = await browser.new_context(reduced_motion="reduce", timezone_id="Europe/Oslo", locale="en-GB")
        profile.set_default_timeout(PATIENCE_MS)
        await profile.add_init_script(BRISK)
        yield await profile.new_page()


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
async def page(tab):
    """A test fails if its page throws, breaks its content policy, or asks anything of a second origin."""
    faults, origins = [], set()
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda said: re.search("Policy|Trusted", said.text) and faults.append(said.text),
        "request": lambda request: origins.add(request.url.split("/")[2]),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    await tab.set_viewport_size(VIEWPORT)
    await tab.emulate_media(color_scheme="light")
    yield tab
    await leave(tab)
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert (faults, len(origins)) == ([], 1)


async def leave(tab):
    await tab.unroute_all()
    for other in tab.context.pages[1:]:
        await other.close()
    if tab.url.startswith("http"):
        await tab.evaluate(
            "() => { localStorage.clear(); sessionStorage.clear(); Storage.prototype.setItem = () => {} }"
        )
        await tab.goto("about:blank")


@pytest_asyncio.fixture(loop_scope="session")
async def visit(store, page, site):
    """Open one view of an inspector that has these workflows, and a worker for them."""
    async with contextlib.AsyncExitStack() as workers:

        async def open_view(view, *workflows, deps=None):
            site.app = create_app(store, workflows=workflows, token=TOKEN)
            if workflows:
                await workers.enter_async_context(Worker([each.with_store(store) for each in workflows], deps=deps))
            await page.goto(link_to(f"{site.address}/#token={TOKEN}", view))

        yield open_view
        await leave(page)
        await asyncio.gather(*site.requests)  # They must not outlast the store.
