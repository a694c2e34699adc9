"""The pages, in a real Chromium."""

import asyncio
import contextlib
import re
import socket
from typing import Literal

import pytest
import pytest_asyncio
import uvicorn
from fastapi import FastAPI
from playwright.async_api import expect
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from tests.servers.tools import require
from tests.ui import showcase
from tests.ui.browsing import chromium, link_to, served
from tests.ui.calling import TOKEN
from tests.ui.flows import failing, gated, payment, run
from waypost import SequentialAgent, WorkflowBuilder, WorkflowClient, WorkflowStep, open_store, start_workflow
from waypost.ui import create_app

pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=30_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium(require("chromium")) as launched:
        yield launched


@pytest_asyncio.fixture(loop_scope="module")
async def store(tmp_path):
    async with open_store(tmp_path / "waypost.db") as opened:
        yield opened


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """A test fails if its page throws, breaks its content policy, or asks anything of a second origin."""
    async with await browser.new_context(reduced_motion="reduce") as profile:
        opened, faults, origins = await profile.new_page(), [], set()
        opened.on("pageerror", faults.append)
        opened.on("console", lambda said: re.search("Policy|Trusted", said.text) and faults.append(said.text))
        opened.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield opened
    assert (faults, len(origins)) == ([], 1)


@pytest_asyncio.fixture(loop_scope="module")
async def visit(store, page):
    """Serve an inspector, and open one of its views."""
    async with contextlib.AsyncExitStack() as servers:

        async def open_view(view, *workflows, **options):
            link = await servers.enter_async_context(served(store, workflows=workflows, **options))
            await page.goto(link_to(link, view))

        yield open_view


async def go(page, view):
    await page.evaluate("(view) => location.assign('#' + view)", view)


async def press(page, name, role="button"):
    await page.get_by_role(role, name=name, exact=True).click()


async def tab_to(page, target):
    await target.wait_for()
    for _ in range(40):
        await page.keyboard.press("Tab")
        if await target.evaluate("(element) => element === document.activeElement"):
            return
    pytest.fail(f"Tab never reaches {target}")


def status_of(page):
    return page.locator(".title .badge")


def box(page, path):
    return page.locator(f'.box[data-path="{path}"]')


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


async def test_approve_from_the_inbox_and_watch_the_run_finish(store, page, visit):
    may_finish = asyncio.Event()

    async def pay(ctx):
        await may_finish.wait()
        return "paid"

    workflow = WorkflowBuilder("slow").add_step(pay).interrupt_before("pay", reason="Pay?", show=["amount"]).build()
    await run(workflow, store)
    await visit("/inbox", workflow)
    await expect(page.locator(".question")).to_contain_text(re.compile(r"Pay\?.*amount21"))
    await expect(page.get_by_text("No worker is there")).to_have_count(0)
    assert "token" not in page.url
    await page.get_by_label("Reason").fill("Within budget")
    await page.get_by_label("Your name").fill("finance")
    await press(page, "Approve")
    await press(page, "Watch the run", "link")
    await expect(box(page, "pay")).to_have_attribute("data-status", "running")
    may_finish.set()
    await expect(status_of(page)).to_have_text("completed")
    await expect(box(page, "pay")).to_have_attribute("data-status", "completed")
    await box(page, "pay").click()
    await expect(section(page, "Answers")).to_contain_text("Approved by finance: Within budget")


async def test_without_a_worker_the_page_says_so_and_a_rejection_is_kept(store, page, visit):
    waiting = await run(gated, store)
    await visit("/inbox")
    await expect(page.get_by_text("No worker is there")).to_be_visible()
    await page.get_by_label("Your name").press("Enter")  # Which must not approve.
    await page.get_by_label("Reason").fill("Too much")
    await press(page, "Reject")
    await expect(page.get_by_role("status")).to_contain_text("Rejected.")
    (answer,) = (await store.journal.load(waiting.run_id)).answers.values()
    assert (answer.approved, answer.reason) == (False, "Too much")


async def test_a_double_click_does_not_approve_the_next_question_too(store, page, visit):
    async def ask(ctx):
        await ctx.interrupt("first", reason="One?")
        await ctx.interrupt("second", reason="Two?")

    workflow = WorkflowBuilder("twice").add_step(ask).build()
    waiting = await run(workflow, store)
    await visit(f"/runs/{waiting.run_id}", workflow)
    await press(page, "Approve and send")
    await expect(page.get_by_text("Two?")).to_be_visible()
    await page.get_by_role("button", name="Approve").hover()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await press(page, "Reject")
    await expect(status_of(page)).to_have_text("cancelled")


async def test_an_agents_tool_call_is_shown_and_approved_as_it_is(store, page, visit):
    agent, deleted = Agent(TestModel()), []

    @agent.tool_plain(requires_approval=True)
    def delete_file(path: Literal["notes.txt"]):
        deleted.append(path)

    workflow = SequentialAgent(name="tidy", steps=[WorkflowStep("tidy", agent, prompt="Tidy up.")])
    await visit(f"/runs/{(await run(workflow, store)).run_id}", workflow)
    await expect(page.locator(".question")).to_contain_text(re.compile("delete_file.*notes.txt"))
    assert deleted == []
    await press(page, "Approve")
    await expect(status_of(page)).to_have_text("completed")
    assert deleted == ["notes.txt"]


async def test_an_agents_tool_call_is_corrected_in_a_form_of_its_arguments(store, page, visit):
    agent, paid = Agent(TestModel()), []

    @agent.tool_plain(requires_approval=True)
    def pay(amount: int, currency: Literal["EUR", "USD"]):
        paid.append((amount, currency))

    workflow = SequentialAgent(name="pay", steps=[WorkflowStep("pay", agent, prompt="Pay.")])
    await visit(f"/runs/{(await run(workflow, store)).run_id}", workflow)
    await page.get_by_text("Correct the arguments").click()
    await expect(page.get_by_label("Amount")).to_have_value("0")
    await page.get_by_label("Amount").fill("50")
    await press(page, "Approve")
    await expect(status_of(page)).to_have_text("completed")
    assert paid == [(50, "EUR")]


@pytest.mark.parametrize(("button", "value"), [("Yes", True), ("No", False)])
async def test_a_boolean_question_is_answered_with_one_press(store, page, visit, button, value):
    async def ask(ctx):
        return await ctx.interrupt("send?", schema=bool)

    workflow = WorkflowBuilder("boolean").add_step(ask).build()
    waiting = await run(workflow, store)
    await visit("/inbox", workflow)
    await expect(page.locator(".question h2")).to_have_text("Step ask asks: send?")
    await press(page, button)
    await expect(page.get_by_role("status")).to_contain_text(f"Answered {button.lower()}.")
    assert (await WorkflowClient(store).wait(waiting.run_id, until_finished=True)).state["ask"] is value


class Address(BaseModel):
    city: str
    floor: int | None


class Delivery(showcase.Shipment):
    address: Address
    extras: list[Literal["gift wrap", "signature"]]
    tags: list[str]
    limits: dict[str, int]


async def test_a_form_made_from_a_schema_sends_typed_values(store, page, visit):
    async def ask(ctx):
        return await ctx.interrupt("delivery", schema=Delivery)

    workflow = WorkflowBuilder("form").add_step(ask).build()
    waiting = await run(workflow, store)
    await visit("/inbox", workflow)
    await page.get_by_label("Carrier").select_option(label="courier")
    await page.get_by_label("Insured").select_option(label="No")
    await page.get_by_label("Parcels").fill("3")
    await page.get_by_label("City").fill("12")
    await page.get_by_label("signature").check()
    await page.get_by_label("Tags").fill("fragile\nheavy\n")
    for limits, complaint in [("{", "Limits is not JSON"), ('{"kg": "many"}', "kg")]:
        await page.get_by_label("Limits").fill(limits)
        await press(page, "Approve and send")
        await expect(page.get_by_role("alert")).to_contain_text(complaint)
    await page.get_by_label("Limits").fill('{"kg": 9007199254740993}')
    await press(page, "Approve and send")
    assert (await WorkflowClient(store).wait(waiting.run_id, until_finished=True)).state["ask"] == {
        "carrier": "courier",
        "parcels": 3,
        "insured": False,
        "note": None,
        "address": {"city": "12", "floor": None},
        "extras": ["signature"],
        "tags": ["fragile", "heavy"],
        "limits": {"kg": 9007199254740993},
    }


class Wrapping(BaseModel):
    sheets: int = 2


class Defaults(BaseModel):
    limit: int | None = 100
    note: str = "default note"
    tags: list[str] = ["fragile"]
    speed: Literal["slow", "fast"] | None = "slow"
    wrapping: Wrapping | None = Wrapping()
    copies: int = 1
    untouched: str = "as \u202e it was"


async def test_a_cleared_field_does_not_get_its_default_back(store, page, visit):
    async def ask(ctx):
        return await ctx.interrupt("options", schema=Defaults)

    workflow = WorkflowBuilder("form").add_step(ask).build()
    waiting = await run(workflow, store)
    await visit("/inbox", workflow)
    for label in "Limit", "Note", "Tags", "Sheets", "Copies":
        await page.get_by_label(label).clear()
    await page.get_by_label("Speed").select_option(label="Choose…")
    await press(page, "Approve and send")
    await expect(page.get_by_role("alert")).to_have_text("Copies cannot be empty.")
    await page.get_by_label("Copies").fill("3")
    await press(page, "Approve and send")
    assert (await WorkflowClient(store).wait(waiting.run_id, until_finished=True)).state["ask"] == {
        "limit": None,
        "note": "",
        "tags": [],
        "speed": None,
        "wrapping": None,
        "copies": 3,
        "untouched": "as \u202e it was",
    }


async def test_go_back_edit_the_state_fork_and_compare(store, page, visit):
    exact = {"big": 2**70 + 1, "float": 1.0, "2": 0, "1": 0, "__proto__": {}}
    source = await payment.with_store(store).run(state={"amount": 21, "exact": exact})
    await visit(f"/runs/{source.run_id}?tab=checkpoints", payment)
    await page.get_by_role("link", name="Completed quote").click()
    await expect(page.locator(".difference")).to_have_text("quoteadded42")
    await press(page, "Fork from here")
    editor = page.get_by_role("textbox", name="State")
    await editor.fill((await editor.input_value()).replace('"quote": 42', '"quote": 7'))
    await press(page, "Start the fork")
    await press(page, "Compare", "link")
    await expect(page.locator("header.versus .badge")).to_have_text(["completed", "completed"])
    await expect(page.locator("div.versus")).to_have_text(
        ["quote427", "paypaid 42paid 7", "paycompletedpaid 42completedpaid 7"]
    )
    client = WorkflowClient(store)
    assert repr((await client.get((await client.runs())[0].run_id)).state["exact"]) == repr(exact)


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
    await page.get_by_role("button", name="Fork").click()
    await check("dialog")
    await press(page, "Start the fork")
    await page.get_by_role("link", name="Compare").wait_for()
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
    await page.keyboard.press("Escape")
    await expect(section(page, "State")).to_be_visible()
    await page.keyboard.press("[")
    await expect(page.get_by_role("button", name="Fork from here")).to_be_visible()
    await expect(page.get_by_role("button", name="Approve")).to_have_count(0)  # The past cannot be answered.
    await page.keyboard.press("]")
    await tab_to(page, page.get_by_role("button", name="Approve"))
    await page.keyboard.press("Enter")
    await expect(status_of(page)).to_have_text("completed")


async def test_a_run_shows_its_edges_laps_attempts_and_calls_also_on_a_phone(store, page, visit):
    result = await showcase.refunds.with_store(store).run(prompt=showcase.TICKET, state=showcase.STATE)
    await visit(f"/runs/{result.run_id}?step=triage")
    await expect(page.locator("span.edge-label[data-fate=taken]")).to_have_text("up to $100")
    await expect(page.locator("span.edge-label[data-fate=skipped]")).to_have_text("over $100")
    await expect(box(page, "check_photos")).to_contain_text("3 of 3")
    await expect(page.locator(".summary")).to_contain_text("Tokens in1,852Tokens out134Cost$0.0075")
    await expect(section(page, "Calls").locator("header > .tag")).to_have_text(["model", "tool", "model"])
    await expect(section(page, "Calls")).to_contain_text(re.compile("order_idA-1042.*3 days ago"))

    await press(page, "Previous lap", "link")
    await expect(box(page, "write_reply[1]/draft")).to_be_visible()
    await press(page, "Fold write_reply", "link")
    await page.reload()
    await expect(box(page, "write_reply")).to_contain_text("2 laps")
    await expect(box(page, "write_reply[1]/draft")).to_have_count(0)

    await press(page, "Timeline", "link")
    bars = page.locator('.lane[data-id="price_refund"] .bar')
    await expect(bars).to_have_count(2)
    assert await bars.evaluate_all("(all) => all.map((bar) => bar.dataset.status)") == ["failed", "completed"]

    await page.set_viewport_size({"width": 360, "height": 740})
    own = f"/runs/{result.run_id}"
    views = {own: ".box", "/runs": "td", f"{own}?tab=timeline": ".bar", "/inbox": ".question"}
    for view, content in views.items():
        await go(page, view)
        await page.locator(content).first.wait_for()
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, view


async def test_the_list_follows_the_store_and_keeps_its_filters_in_the_url(store, page, visit):
    await visit("/runs")
    await expect(page.get_by_text("No runs yet")).to_be_visible()
    await run(payment, store)
    await run(gated, store)
    await expect(page.locator("tbody a")).to_have_text(["gated", "payment"])
    await page.get_by_label("Status").select_option(label="Waiting")
    await page.get_by_label("Started").select_option(label="Last hour")
    await page.reload()
    await expect(page.locator("tbody a")).to_have_text(["gated"])
    await page.get_by_label("Workflow").select_option("payment")
    await expect(page.get_by_text("No runs match")).to_be_visible()


async def test_a_failed_run_is_retried_and_a_queued_one_cancelled(store, page, visit):
    failed = await run(failing, store)
    queued = await start_workflow(gated.with_store(store))
    await visit(f"/runs/{failed.run_id}", failing, deps="mended")
    await press(page, "See fragile", "link")
    await expect(page.locator(".traceback")).to_contain_text("raise ConnectionError")
    await press(page, "Retry")
    await press(page, "Start the retry")
    await expect(status_of(page)).to_have_text("completed")

    await go(page, f"/runs/{queued}")
    await expect(page.get_by_text("No worker is there")).to_be_visible()
    await press(page, "Cancel")
    await press(page, "Cancel the run")
    await expect(status_of(page)).to_have_text("cancelled")


async def test_only_what_is_in_sight_of_a_long_run_is_built(store, page, visit):
    async def count(ctx):
        return ctx.step_name

    steps = [WorkflowStep(f"s{index}", executor=count) for index in range(500)]
    result = await SequentialAgent(name="long", steps=steps, checkpoint_store=store).run()
    await visit(f"/runs/{result.run_id}?step=s499")
    await expect(box(page, "s499")).to_be_in_viewport()
    assert await page.locator(".box").count() < 100
    await press(page, "Timeline", "link")
    await expect(page.locator('.lane[data-id="s499"]')).to_be_in_viewport()
    assert await page.locator(".lane").count() < 100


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
