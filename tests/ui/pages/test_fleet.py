"""The fleet's page, and queued runs."""

from playwright.async_api import expect

from tests.ui.flows import payment
from tests.ui.pages.using import in_the_browser, press
from waypost import Schedule, SequentialAgent, Worker, start_workflow

pytestmark = in_the_browser


async def test_the_fleet_shows_its_workers_and_queue_and_steers_a_schedule(store, page, visit):
    def tidy(ctx):
        return "tidy"

    await start_workflow(payment.with_store(store), tenant="<acme>", priority=3)
    nightly = Schedule("nightly", SequentialAgent(name="chores", steps=[tidy], checkpoint_store=store), "0 2 29 2 *")
    await visit("/fleet")
    await expect(page.get_by_role("region", name="Workers")).to_contain_text("No worker is alive")
    async with Worker([], schedules=[nightly]):
        await expect(page.get_by_role("region", name="Workers")).to_contain_text("chores (version 1), schedule nightly")
        await press(page, "Pause")
        await expect(page.get_by_role("region", name="Schedules")).to_contain_text("Paused")
        await press(page, "Run now")
        await expect(page.get_by_role("region", name="Schedules")).to_contain_text("triggered wf_")
    queue = page.get_by_role("region", name="Unfinished runs")
    await expect(queue.locator(".alarm")).to_have_text("1")
    await queue.get_by_role("link", name=payment.name).click()
    await expect(page.locator("tbody .badge")).to_have_text("queued")
    await page.get_by_role("link", name=payment.name).click()
    await expect(page.locator(".run-head")).to_contain_text("tenant <acme>priority 3")
    await expect(page.get_by_text("It waits for its turn.")).to_be_visible()
