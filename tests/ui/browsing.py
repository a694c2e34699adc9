"""A served inspector, and a Chromium to open it in. The tests and the benchmarks share them."""

import asyncio
import contextlib
import io

from playwright.async_api import async_playwright

from waypost.ui import serve

# Without these, Chromium calls home.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
]


@contextlib.asynccontextmanager
async def chromium(path):
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=path, args=FLAGS) as browser,
    ):
        yield browser


@contextlib.asynccontextmanager
async def served(store, port=0, **options):
    """Gives the link that the inspector prints."""
    serving = asyncio.create_task(serve(store, port=port, **options))
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            while not printed.getvalue() and not serving.done():
                await asyncio.sleep(0.005)
        yield printed.getvalue().split()[-1]
    finally:
        serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving


def link_to(link, view):
    """The printed link, led to a view such as `/inbox`."""
    return link.replace("#", f"#{view}{'&' if '?' in view else '?'}")
