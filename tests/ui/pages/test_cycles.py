"""Graphs with cycles."""

from playwright.async_api import expect

from tests.ui import cycles
from tests.ui.flows import run
from tests.ui.pages.using import box, in_the_browser, on_both_stores, press, section

pytestmark = in_the_browser


def label(page, edge):
    return page.locator(f'.edge-label[data-edge="{edge}"]')


@on_both_stores
async def test_the_users_graph_is_drawn_with_its_visits_and_each_leads_to_the_next(store, page, visit):
    await visit(f"/runs/{(await run(cycles.supervisor.build(), store)).run_id}")
    await expect(page.locator(".box strong")).to_have_text(["lead", "research", "write", "check", "finish"])
    await expect(page.locator(".visits")).to_have_text(["\u00d75", "\u00d72", "\u00d72"])
    await expect(label(page, "write->lead")).to_have_text("\u00d72")
    await expect(box(page, "check")).to_contain_text("not visited")
    await press(page, "5 visits of lead", "link")
    await press(page, "[2]", "link")
    await expect(section(page, "In the cycle")).to_contain_text("Came fromresearch[1]Led towrite[1]")
    await expect(box(page, "lead[2]")).to_be_visible()


async def test_a_rejection_sends_a_draft_back_and_the_next_question_shows_the_new_one(store, page, visit):
    workflow = cycles.sent_back.build()
    await visit(f"/runs/{(await run(workflow, store)).run_id}", workflow)
    await press(page, "Reject")
    await expect(page.locator(".subject .value")).to_have_text(["polish 1", "polish 2"])
    await expect(label(page, "publish->draft on reject")).to_have_text("on reject \u00d71")
