"""What holds on every page."""

import asyncio
import random
import re
import socket

import msgspec
import uvicorn
from fastapi import FastAPI
from playwright.async_api import expect

from tests.ui.calling import TOKEN
from tests.ui.flows import gated, payment, run
from tests.ui.pages.using import go, in_the_browser, press, section, status_of, tab_to
from waypost import (
    SequentialAgent,
    WorkflowClient,
    WorkflowStep,
)
from waypost.ui import create_app

pytestmark = in_the_browser


async def test_markup_stays_text_in_every_view(store, page, visit):
    name = "<img src=x onerror=window.ran=1>"
    markup = f"<script>window.ran = 1</script>{name}"

    async def write(ctx):
        return await ctx.once(name, lambda: markup)

    async def ask(ctx):
        if ctx.state.get("fail"):
            raise ValueError(markup)
        schema = {"type": "object", "properties": {name: {"enum": [markup], "description": markup}}}
        await ctx.interrupt("ask", {markup: [markup]}, reason=markup, schema=schema)

    steps = [WorkflowStep(name, executor=write, output_key=name), WorkflowStep("ask", executor=ask)]
    workflow = SequentialAgent(name=name, steps=steps, checkpoint_store=store)
    asking = (await workflow.run(prompt=markup, idempotency_key=markup)).run_id
    failed = (await workflow.run(state={"fail": markup})).run_id
    await visit("/runs")
    for view, where, text in [
        ("/runs", ".runs", markup),
        ("/inbox", ".question", markup),
        (f"/runs/{asking}?step={name}", 'section:has(h3:text-is("Output"))', markup),
        (f"/runs/{asking}?tab=timeline", ".timeline", name),
        (f"/runs/{asking}?tab=checkpoints&at=0", ".stage .virtual:has(.moment)", name),
        (f"/runs/{failed}?step=ask", ".traceback", markup),
        (f"/compare?left={asking}&right={failed}", ".comparison", markup),
        (f"/runs/{name}", ".empty", name),
    ]:
        await go(page, view)
        await expect(page.locator(where)).to_contain_text(text)
        assert await page.evaluate("[window.ran, document.querySelector('main :is(script, img)')]") == [None, None]


async def test_bidi_controls_are_spelled_out_wherever_stored_text_shows(store, page, visit):
    reversing, spelled = "\u202e4321 tcca\u2067\u200f", r"\u202e4321 tcca\u2067\u200f"

    async def ask(ctx):
        payload = {reversing: reversing, "long": "x" * 2000 + reversing}
        await ctx.interrupt("ask", payload, reason=reversing, schema={"type": "string", "default": reversing})

    workflow = SequentialAgent(name="bidi", steps=[ask], checkpoint_store=store)
    run_id = (await workflow.run(state={"to": reversing}, idempotency_key=reversing)).run_id

    async def check(where):
        await expect(page.locator(where)).to_contain_text(spelled)
        assert not set("\u202e\u2067\u200f") & set(await page.content())

    await visit("/runs", workflow)
    await check(".runs")
    await go(page, "/inbox")
    await page.get_by_role("button", name="Show all").click()
    await check(".question")
    await press(page, "JSON")
    await check(".question pre")
    await go(page, f"/runs/{run_id}")
    await press(page, "Fork")
    await expect(page.get_by_label("State")).to_have_value(re.compile(re.escape(spelled)))
    await press(page, "Start the fork")
    await page.get_by_text("fork of").wait_for()
    client = WorkflowClient(store)
    assert (await client.get((await client.runs())[0].run_id)).state["to"] == reversing


async def test_a_run_is_found_read_and_approved_with_the_keyboard_alone(store, page, visit):
    await run(gated, store, idempotency_key="wanted")
    await run(payment, store)
    await visit("/runs", gated)
    await expect(page.locator("tbody tr")).to_have_count(2)
    await page.keyboard.type("/want")
    await expect(page.locator("tbody tr")).to_have_count(1)
    await tab_to(page, page.get_by_role("link", name="gated"))
    await page.keyboard.press("Enter")
    await tab_to(page, page.get_by_role("link", name="quote, completed"))
    await page.keyboard.press("Enter")
    await expect(section(page, "Output")).to_contain_text("42")
    await expect(page.get_by_role("heading", name="quote")).to_be_focused()
    await page.keyboard.press("Escape")
    await expect(page.get_by_role("link", name="quote, completed")).to_be_focused()
    await expect(section(page, "State")).to_be_visible()
    await page.keyboard.press("[")
    await expect(page.get_by_role("button", name="Fork from here")).to_be_visible()
    await expect(page.get_by_role("button", name="Approve")).to_have_count(0)  # The past cannot be answered.
    await page.keyboard.press("]")
    await tab_to(page, page.get_by_role("button", name="Approve"))
    await page.keyboard.press("Enter")
    await expect(status_of(page)).to_have_text("completed")


async def test_the_theme_follows_the_system_until_it_is_chosen(page, visit):
    async def is_dark():
        colour = await page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    await visit("/inbox")
    await expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()
    assert not await is_dark()
    await page.emulate_media(color_scheme="dark")
    assert await is_dark()
    await press(page, "Switch between light and dark")
    await page.reload()
    assert not await is_dark()


async def test_mounted_and_read_only_it_is_locked_until_the_token_comes_and_offers_no_change(store, page):
    waiting, site = await run(gated, store), FastAPI()
    site.mount("/admin/waypost", create_app(store, token=TOKEN, read_only=True))
    server = uvicorn.Server(uvicorn.Config(site, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/admin/waypost")
            await expect(page.get_by_text("This inspector is locked")).to_be_visible()
            await go(page, f"/runs/{waiting.run_id}?token={TOKEN}")
            await expect(page.get_by_text("Pay this?")).to_be_visible()
            await expect(page.get_by_text("Read-only")).to_be_visible()
            await expect(page.get_by_role("button", name=re.compile("Approve|Reject|Fork|Cancel"))).to_have_count(0)
        finally:
            server.should_exit = True
            await serving
    await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    await expect(page.get_by_text("Pay this?")).to_be_visible()


async def test_json_comes_back_from_the_page_exactly_as_it_was_sent(page, visit):
    chance = random.Random(0)

    def number():
        digits = chance.randrange(1, 22)
        scaled = chance.randrange(10**digits) * 10.0 ** chance.randrange(-30, 20)
        return chance.choice([chance.randrange(-(10**digits), 10**digits), scaled, float(digits), -0.0, digits / 8])

    values = [number() for _ in range(500)] + [{chance.choice(["2", "b"]): number(), "1": ["1.0"]} for _ in range(50)]
    texts = [msgspec.json.encode(value).decode() for value in values]
    await visit("/runs")
    there_and_back = (
        "(texts) => import('./js/lib/json.js').then((json) => texts.map((t) => json.stringify(json.parse(t))))"
    )
    assert await page.evaluate(there_and_back, texts) == texts
