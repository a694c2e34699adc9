"""Work that is undone."""

import re

from playwright.async_api import expect

from tests.ui.pages.using import box, in_the_browser, on_both_stores, press, section, status_of
from tests.undo.shop import Shop, chain
from waypost import WorkflowClient, workflow

pytestmark = in_the_browser


def saga(store, shop):
    reserve, charge = shop.task("reserve"), shop.task("charge")

    @workflow(checkpoint_store=store)
    async def order(ctx):
        await reserve()
        await charge()
        await ctx.interrupt("ship")

    return order


@on_both_stores
async def test_a_failed_undo_asks_and_the_page_tells_what_was_undone_and_what_was_left(store, page, visit):
    shop = Shop()
    shop.broken = {"ship", "-charge"}
    flow = chain(store, shop.step("reserve"), shop.step("charge"), shop.step("ship"))
    await visit(f"/runs/{(await flow.run()).run_id}", flow)
    await expect(page.locator(".run > .stack .notice")).to_contain_text("is undoing its work: step ship raised")
    await expect(page.locator(".undo")).to_have_text(["chargeundo failed", "reserveto be undone"])
    await press(page, "Leave it as it is")
    await expect(status_of(page)).to_have_text(["failed"])
    await expect(page.locator(".undo")).to_have_text(["chargeleft as it is", "reserveundone"])
    await expect(box(page, "reserve")).to_contain_text("undone")
    await expect(page.get_by_role("button", name="Retry")).to_have_count(0)

    await press(page, "left as it is", "link")
    await expect(page.locator(".summary h2")).to_have_text("Undo of charge")
    await expect(section(page, "Error")).to_contain_text("-charge is broken")
    await press(page, "Timeline", "link")
    await expect(page.locator(".lane .name")).to_have_text(["reserve", "charge", "ship", "undo charge", "undo reserve"])
    await press(page, "Fork")
    await expect(page.locator(".forecast")).to_contain_text(re.compile("Runs again.*reserve"))


@on_both_stores
async def test_cancel_lists_what_it_undoes(store, page, visit):
    order = saga(store, shop := Shop())
    await visit(f"/runs/{(await order.run()).run_id}", order)
    await press(page, "Cancel")
    await expect(page.locator("dialog li")).to_contain_text(["charge(", "reserve("])
    await press(page, "Cancel the run")
    await expect(status_of(page)).to_have_text(["cancelled"])
    await expect(page.locator(".call-row .undone")).to_have_text(["undone", "undone"])
    assert shop.log == ["reserve", "charge", "-charge", "-reserve"]


async def test_an_undoing_that_no_worker_carries_out_can_be_stopped(store, page, visit):
    waiting = await saga(store, shop := Shop()).run()
    await WorkflowClient(store).cancel(waiting.run_id)
    await visit(f"/runs/{waiting.run_id}")
    await expect(status_of(page)).to_have_text(["running", "undoing"])
    await press(page, "Stop undoing")
    await press(page, "Stop without undoing")
    await expect(page.locator(".undo .badge")).to_have_text(["left as it is"] * 2)
    assert shop.log == ["reserve", "charge"]
