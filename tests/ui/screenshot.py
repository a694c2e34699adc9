"""Retake the picture in the docs: `python -m tests.ui.screenshot FILE.png`. Then reduce it to 256 colours."""

import asyncio
import contextlib
import sys
import tempfile
from pathlib import Path

from tests.servers.tools import find
from tests.ui.browsing import chromium, link_to, served
from tests.ui.showcase import STATE, TICKET, refunds
from waypost import open_store


async def take(path):
    async with open_store() as store, served(store, workflows=refunds) as link, chromium(find("chromium")) as browser:
        result = await refunds.with_store(store).run(prompt=TICKET, state=STATE)
        page = await browser.new_page(viewport={"width": 1200, "height": 860}, device_scale_factor=2)
        await page.goto(link_to(link, f"/runs/{result.run_id}"))
        await page.wait_for_selector(".run:has(.gate):has(.question)")
        await page.screenshot(path=path)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        asyncio.run(take(target))
