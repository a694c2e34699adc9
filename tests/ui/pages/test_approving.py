"""Questions in the inbox and on a run's page."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from tests.ui.flows import gated, run
from tests.ui.pages.using import box, card, go, in_the_browser, on_both_stores, press, section, status_of
from waypost import (
    SequentialAgent,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowStep,
    start_workflow,
)

pytestmark = in_the_browser


@on_both_stores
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
    await expect(page.get_by_role("status")).to_contain_text("Rejected: Too much")
    (answer,) = (await store.journal.load(waiting.run_id)).answers.values()
    assert (answer.approved, answer.reason) == (False, "Too much")


async def test_a_double_click_does_not_approve_the_next_question_too(store, page, visit):
    async def ask(ctx):
        await ctx.interrupt("first", reason="One?")
        await ctx.interrupt("second", reason="Two?")

    workflow = WorkflowBuilder("twice").add_step(ask).build()
    waiting = await run(workflow, store)
    await visit(f"/runs/{waiting.run_id}", workflow)
    await press(page, "Send the answer")
    await expect(page.get_by_text("Two?")).to_be_visible()
    await page.get_by_role("button", name="Send the answer").hover()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await press(page, "Reject")
    await expect(status_of(page)).to_have_text("cancelled")


@pytest.mark.parametrize(("button", "value"), [("Yes", True), ("No", False)])
async def test_a_boolean_question_is_answered_with_one_press(store, page, visit, button, value):
    async def ask(ctx):
        return await ctx.interrupt("send?", schema=bool)

    workflow = WorkflowBuilder("boolean").add_step(ask).build()
    waiting = await run(workflow, store)
    await visit("/inbox", workflow)
    await expect(page.locator(".question h2")).to_have_text("Step ask asks: send?")
    await press(page, button)
    await expect(page.get_by_role("status")).to_contain_text(f"Answered {button.lower()}")
    assert (await WorkflowClient(store).wait(waiting.run_id, until_finished=True)).state["ask"] is value


async def settle(ctx):
    return "paid"


invoices = SequentialAgent(
    name="invoices",
    steps=[
        WorkflowStep(
            "each",
            WorkflowBuilder("invoice").add_step(settle).interrupt_before("settle", reason="Pay it?").build(),
            for_each="invoices",
            max_concurrency=1000,
        )
    ],
)


async def billed(store, count):
    return await invoices.with_store(store).run(state={"invoices": [f"Faktura-Å{n:03}" for n in range(count)]})


async def answers_of(store, run_id):
    answers = (await store.journal.load(run_id)).answers.values()
    return {each.path.removesuffix("/settle"): (each.approved, each.by) for each in answers}


@on_both_stores
@pytest.mark.parametrize("view", ["/inbox", "/runs/ID"])
async def test_a_question_that_a_colleague_answers_stays_in_place_and_says_so(store, page, visit, view):
    waiting = await billed(store, 3)
    await visit(view.replace("ID", waiting.run_id), invoices)
    first, second = card(page, "Å000"), card(page, "Å001")
    before = await second.get_by_role("button", name="Approve").bounding_box()
    await WorkflowClient(store).answer(waiting.run_id, waiting.interrupts[0].interrupt_id, by="night shift")
    await expect(first.get_by_role("status")).to_contain_text(re.compile(r"Approved by night shift.*\d\d:\d\d:\d\d"))
    await expect(first.get_by_role("button", name="Approve")).to_have_count(0)
    assert await second.get_by_role("button", name="Approve").bounding_box() == before


@on_both_stores
async def test_a_late_rejection_is_told_that_it_did_not_count(store, page, visit):
    waiting = await run(gated, store)

    async def overtake(route):
        await WorkflowClient(store).answer(waiting.run_id, waiting.interrupts[0].interrupt_id, by="night shift")
        await route.continue_()

    await visit("/inbox")
    await page.route("**/answer", overtake)
    await press(page, "Reject")
    await expect(page.get_by_role("status")).to_contain_text("Approved by night shift")
    await expect(page.get_by_role("alert")).to_have_text("Your answer came too late, and did not count.")


async def test_a_question_that_expires_or_is_withdrawn_says_which(store, page, visit):
    hasty = WorkflowBuilder("hasty").add_step(settle).interrupt_before("settle", reason="Quick?", timeout_ms=1).build()
    expiring, cancelled = await start_workflow(hasty.with_store(store)), await run(gated, store)
    await visit("/inbox", hasty)
    await card(page, "Pay this?").wait_for()
    await WorkflowClient(store).cancel(cancelled.run_id)
    await expect(card(page, "Pay this?")).to_contain_text("Withdrawn: The run was cancelled.")
    await go(page, f"/runs/{expiring}")
    await expect(page.locator(".gate")).to_have_text("expired")
    await expect(section(page, "Answers")).to_contain_text(re.compile("Quick.*Expired"))


@on_both_stores
async def test_a_name_typed_on_one_card_signs_every_answer(store, page, visit):
    waiting = await billed(store, 2)
    await visit("/inbox")
    await card(page, "Å000").get_by_label("Your name").fill("finance")
    await card(page, "Å001").get_by_role("button", name="Reject").click()
    await expect(card(page, "Å001")).to_contain_text("Rejected by finance")
    assert await answers_of(store, waiting.run_id) == {"each[1]": (False, "finance")}
    await go(page, f"/runs/{waiting.run_id}")
    await expect(section(page, "Answers")).to_contain_text(re.compile(r"each\[1\]/settle.*Rejected by finance"))


@on_both_stores
async def test_many_questions_are_counted_searched_and_answered_together(store, page, visit):
    waiting = await billed(store, 53)
    await run(gated, store)
    await visit("/inbox")
    await expect(page.locator(".total")).to_have_text("54 questions waiting")
    await page.get_by_label("Workflow").select_option("invoices")
    await expect(page.locator(".total")).to_have_text("53 of 54 questions")
    await page.get_by_label("Search the questions").fill("å05")
    await expect(page.locator(".ask")).to_have_count(3)
    await page.get_by_label("Select all on this page").check()
    await card(page, "Å051").get_by_role("checkbox").uncheck()
    await press(page, "Approve selected")
    await expect(page.locator("dialog li")).to_contain_text(["Å050", "Å052"])
    await page.locator("dialog").get_by_label("Your name").fill("finance")
    await press(page, "Approve 2")
    await expect(page.get_by_role("status")).to_have_count(2)
    assert await answers_of(store, waiting.run_id) == {"each[50]": (True, "finance"), "each[52]": (True, "finance")}


async def test_paging_starts_at_the_top_and_back_finds_the_place_and_the_text(store, page, visit):
    await billed(store, 51)
    await visit("/inbox")
    reason = card(page, "Å049").get_by_label("Reason")
    await reason.fill("Half typed")
    await press(page, "Newer", "link")
    await expect(page.locator(".ask")).to_have_count(1)
    await expect(page.get_by_role("heading", name="Inbox")).to_be_in_viewport()
    await press(page, "Approve")
    await expect(page.locator(".empty")).to_contain_text("50 questions on earlier pages")
    await page.go_back()
    await expect(reason).to_be_in_viewport()
    await expect(reason).to_have_value("Half typed")
    await page.reload()
    await expect(reason).to_have_value("Half typed")


async def test_a_gate_without_show_has_the_result_that_it_is_about(store, page, visit):
    async def draft(ctx):
        return "Dear customer"

    builder = WorkflowBuilder("letter").add_step(draft).add_step(settle, after="draft")
    await run(builder.interrupt_after("draft").build(), store)
    await run(builder.interrupt_before("settle").build(), store)
    await visit("/inbox")
    await expect(page.locator(".subject")).to_have_text(["Result of draftDear customer"] * 2)


async def test_an_old_link_does_not_lock_a_tab_that_works(store, page, visit):
    await run(gated, store)
    await visit("/runs")
    await page.locator(".runs").wait_for()
    await go(page, "/inbox?token=from-an-earlier-start")
    await expect(page.get_by_text("Pay this?")).to_be_visible()
