"""A signed link's page on a phone, and attachments on any page."""

import base64
from pathlib import Path

from playwright.async_api import expect
from pydantic import BaseModel, Field

from tests.ui.browsing import served
from tests.ui.pages.using import in_the_browser, on_both_stores, press
from tests.workers.kit import HOUR_MS, chain, gated, send
from waypost import Attachment, WorkflowClient, clock

pytestmark = in_the_browser

PHONE = {"width": 360, "height": 740}
DOT = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
SVG = b'<svg xmlns="http://www.w3.org/2000/svg"><script>document.title = "ran"</script></svg>'


async def open_link(page, store, run, inspector_link, **options):
    base_url = inspector_link.partition("#")[0]
    await page.set_viewport_size(PHONE)
    link = await WorkflowClient(store).question_link(run.run_id, run.interrupts[0].interrupt_id, base_url, **options)
    await page.goto(link)
    return link


class Payment(BaseModel):
    amount: int = Field(le=500)


@on_both_stores
async def test_a_question_is_answered_on_a_phone(store, page):
    async def pay(ctx):
        shown = {"receipt": Attachment(DOT, name="receipt.png"), "iban": "NO93" * 30}
        return (await ctx.interrupt("payment", shown, reason="How much?", schema=Payment)).amount

    run = await (flow := chain(store, pay)).run()
    async with served(store, workflows=flow) as inspector:
        await open_link(page, store, run, inspector, by="Ada")
        await expect(page.get_by_role("img", name="receipt.png")).to_have_js_property("naturalWidth", 1)
        await expect(page.get_by_text("As Ada")).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        assert (await page.get_by_role("button", name="Reject").bounding_box())["height"] >= 44

        await page.get_by_label("Amount").fill("900")
        await press(page, "Send the answer")
        await expect(page.get_by_label("Amount")).to_have_attribute("aria-invalid", "true")
        await page.get_by_label("Amount").fill("120")
        await press(page, "Send the answer")
        await expect(page.get_by_role("status")).to_contain_text("Answered by Ada")
        assert (await WorkflowClient(store).wait(run.run_id, until_finished=True)).text == "120"
        await page.reload()
        await expect(page.get_by_role("status")).to_contain_text("Answered by Ada")
        assert await page.evaluate("Object.keys(localStorage)") == []


async def test_an_open_page_learns_of_a_colleagues_answer_and_of_its_own_end(store, page, monkeypatch):
    monkeypatch.setattr(clock, "skipped_ms", 0)
    first, second = [await gated(store, send).run() for _ in range(2)]
    async with served(store) as inspector:
        await open_link(page, store, first, inspector)
        await expect(page.get_by_role("button", name="Approve")).to_be_visible()
        await WorkflowClient(store).answer(first.run_id, first.interrupts[0].interrupt_id, approved=False, by="Bob")
        await expect(page.get_by_role("status")).to_contain_text("Rejected by Bob")

        link = await open_link(page, store, second, inspector, expires_ms=HOUR_MS)  # In the same tab.
        await expect(page.get_by_role("button", name="Approve")).to_be_visible()
        clock.jump(HOUR_MS)
        await expect(page.get_by_text("This link has expired")).to_be_visible()
        await expect(page.get_by_role("button")).to_have_count(0)
        await page.goto(link[:-9])
        await expect(page.get_by_text("This link is incomplete")).to_be_visible()
    assert len(await WorkflowClient(store).inbox()) == 1


@on_both_stores
async def test_the_inspector_shows_pictures_and_only_downloads_markup(store, page, visit):
    files = [
        Attachment(DOT, name="dot.png"),
        Attachment(SVG, name="<b>logo</b>.svg"),
        Attachment(SVG, "image/png", "disguised.png"),
    ]
    run, responses = await chain(store, send).run(prompt=["Look:", *files]), []
    page.on("response", lambda response: "/attachments/" in response.url and responses.append(response))
    await page.set_viewport_size({"width": 1200, "height": 1600})
    await visit(f"/runs/{run.run_id}")
    dot, logo, disguised = (page.locator(".attachment", has_text=file.name) for file in files)
    await expect(dot.get_by_role("img")).to_have_js_property("naturalWidth", 1)
    await expect(disguised).to_contain_text("cannot be shown as a picture")
    await expect(logo.locator("img, svg, b")).to_have_count(0)
    async with page.expect_download() as downloading:
        await logo.get_by_role("button", name="Download").click()
    assert Path(await (await downloading.value).path()).read_bytes() == SVG
    served_as = {(each.headers["content-type"], each.headers["content-disposition"]) for each in responses}
    assert served_as == {("application/octet-stream", "attachment")}
