"""Retake the pictures in the docs: `python -m tests.ui.screenshot docs/images`, where the font Inter is installed.

Then reduce them to 256 colours.
"""

import asyncio
import contextlib
import sys
import tempfile
from pathlib import Path

from tests.servers.tools import find
from tests.ui.browsing import chromium, link_to, served
from tests.ui.functions import checkout
from tests.ui.showcase import STATE, TICKET, refunds
from waypost import open_store


async def take(folder):
    workflows = [refunds, checkout]
    async with open_store() as store, served(store, workflows=workflows) as link, chromium(find("chromium")) as browser:

        async def picture(name, height, view, ready):
            page = await browser.new_page(viewport={"width": 1200, "height": height}, device_scale_factor=2)
            await page.goto(link_to(link, view))
            await page.wait_for_selector(ready)
            await page.screenshot(path=folder / name)

        graph = await refunds.with_store(store).run(prompt=TICKET, state=STATE)
        await picture("inspector.png", 860, f"/runs/{graph.run_id}", ".run:has(.gate):has(.question)")
        function = await checkout.with_store(store).with_args("A-1042").run()
        await picture("calls.png", 720, f"/runs/{function.run_id}?step=checkout&call=0", ".call-row")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        asyncio.run(take(target))
