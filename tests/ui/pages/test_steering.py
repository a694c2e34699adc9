"""Forks, comparisons, retries and cancelling."""

import re
from urllib.parse import urlsplit

from playwright.async_api import expect

from tests.ui import showcase
from tests.ui.browsing import link_to, served
from tests.ui.flows import failing, gated, payment, run
from tests.ui.pages.using import go, in_the_browser, on_both_stores, press, section, status_of
from waypost import (
    SequentialAgent,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowFunctionResult,
    WorkflowStep,
    start_workflow,
)

pytestmark = in_the_browser


@on_both_stores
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
        ["quote427", 'pay"paid 42""paid 7"', "paycompletedcompleted", 'output"paid 42""paid 7"']
    )
    client = WorkflowClient(store)
    assert repr((await client.get((await client.runs())[0].run_id)).state["exact"]) == repr(exact)


@on_both_stores
async def test_a_failed_run_is_retried_and_a_queued_one_cancelled(store, page, visit):
    failed = await run(failing, store)
    queued = await start_workflow(gated.with_store(store))
    await visit(f"/runs/{failed.run_id}", failing, deps="mended")
    await press(page, "See fragile", "link")
    await expect(page.locator(".traceback")).to_contain_text("raise ConnectionError")
    await press(page, "Retry")
    await expect(page.locator(".forecast")).to_contain_text("Runs againfragile")
    await press(page, "Start the retry")
    await expect(status_of(page)).to_have_text("completed")
    await page.go_back()
    await expect(page.get_by_role("button", name="Retry")).to_have_count(0)
    await press(page, "Open its retry", "link")
    await expect(status_of(page)).to_have_text("completed")

    await go(page, f"/runs/{queued}")
    await expect(page.get_by_text("No worker is there")).to_be_visible()
    await press(page, "Cancel")
    await expect(page.locator("dialog")).to_contain_text("A plain function that is running cannot be stopped")
    await press(page, "Cancel the run")
    await expect(status_of(page)).to_have_text("cancelled")


async def test_a_comparison_marks_what_differs_also_where_only_a_write_does(store, page, visit):
    async def write(ctx):
        return WorkflowFunctionResult("done", {"written": ctx.state["given"]})

    workflow = SequentialAgent(name="writing", steps=[write], checkpoint_store=store)
    left = {"n": 3, "order": {"a": 1, "b": 2}, "list": ["x"], "text": "Pay 10 to the first of them"}
    right = {"n": "3", "order": {"b": 2, "a": 1}, "list": ["w", "x"], "text": "Pay 90 to the last of them"}
    ids = [(await workflow.run(state={"given": each})).run_id for each in (left, right)]
    await visit(f"/compare?left={ids[0]}&right={ids[1]}")
    step = page.locator(".step-pair")
    await expect(step.locator(".versus")).to_contain_text(["write", 'written.n3"3"', 'list[0]no such item"w"', "text"])
    await expect(step.locator("mark")).to_have_text(["10", "first", "90", "last"])
    await expect(page.locator(".comparison")).not_to_contain_text("order")


@on_both_stores
async def test_a_fork_whose_response_is_lost_is_made_once_and_shows_its_edit(store, page, visit):
    source = await run(payment, store)

    async def lose(route):
        await route.fetch()
        await route.abort()

    await visit(f"/runs/{source.run_id}?at=0", payment)
    await page.route("**/fork", lose, times=1)
    await press(page, "Fork from here")
    await page.get_by_label("State").fill('{"amount": 5}')
    await press(page, "Start the fork")
    await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    await press(page, "Start the fork")
    await expect(section(page, "Edited in this fork")).to_contain_text("amountchanged215")
    await go(page, f"/runs/{source.run_id}")
    await expect(section(page, "Retries and forks").locator(".badge")).to_have_text(["completed"])


async def test_an_edit_outlasts_escape_a_reload_and_the_runs_deletion(store, page, visit):
    source = await run(payment, store)
    await visit(f"/runs/{source.run_id}", payment)
    await press(page, "Fork")
    await expect(page.locator("dialog")).to_contain_text("Nothing will run, and nothing is paid again.")
    await page.get_by_label("State").fill('{"half": ')
    await page.keyboard.press("Escape")
    await page.reload()
    await press(page, "Fork")
    await expect(page.get_by_label("State")).to_have_value('{"half": ')
    await WorkflowClient(store).delete(source.run_id)
    await expect(page.locator(".problem")).to_contain_text(source.run_id)
    await expect(page.get_by_label("State")).to_have_value('{"half": ')


async def test_a_large_state_is_edited_part_by_part(store, page, visit):
    rows = [{"id": index, "text": "x" * 1000} for index in range(2000)]
    source = await payment.with_store(store).run(state={"amount": 1, "rows": rows, "blob": "y" * 100_000})
    await visit(f"/runs/{source.run_id}?at=0", payment)
    await press(page, "Fork from here")
    dialog = page.locator("dialog")
    await dialog.get_by_text("rows").click()
    await dialog.get_by_role("textbox", name="1", exact=True).fill('"short"')
    await dialog.get_by_label("New keys").fill('{"new": true}')
    assert await dialog.evaluate("(all) => [...all.querySelectorAll('textarea')].every((e) => e.value.length < 2000)")
    await press(page, "Start the fork")
    await expect(section(page, "Edited in this fork").locator("header code")).to_have_text(["rows[1]", "new"])


async def test_the_fork_dialog_tells_what_is_paid_again_or_why_there_can_be_no_fork(store, page, visit):
    result = await showcase.refunds.with_store(store).run(prompt=showcase.TICKET, state=showcase.STATE)
    older = await run(WorkflowBuilder("payment").add_step(WorkflowStep("old", executor=str)).build(), store)
    await visit(f"/runs/{result.run_id}?at=0", showcase.refunds, payment)
    await press(page, "Fork from here")
    paid = r"Paid again: 2 model requests, which took 1,986 tokens.*triage with find_order.*Has not run yet.*pay"
    await expect(page.locator(".forecast")).to_contain_text(re.compile(paid))

    await go(page, f"/runs/{older.run_id}")
    await expect(page.locator("h1")).to_have_text("payment")
    await press(page, "Fork")
    await expect(page.get_by_role("alert")).to_contain_text("step 'old' was removed")
    await expect(page.get_by_role("button", name="Start the fork")).to_be_disabled()
    await WorkflowClient(store).compact(older.run_id)
    await go(page, f"/runs/{older.run_id}?at=1")
    await expect(page.locator(".problem")).to_contain_text("Its history was compacted.")


async def test_an_edit_outlasts_a_restart_of_the_inspector(store, page):
    source = await run(payment, store)
    async with served(store, workflows=payment) as link:
        await page.goto(link_to(link, f"/runs/{source.run_id}?at=0"))
        await press(page, "Fork from here")
        await page.locator(".forecast").wait_for()
    async with served(store, workflows=payment, port=urlsplit(link).port) as new_link:
        await page.get_by_label("State").fill('{"amount": 5}')
        await expect(page.locator("dialog")).to_contain_text("does not know you")
        await (await page.context.new_page()).goto(new_link)
        await expect(page.locator(".problem")).to_have_count(0)
        await press(page, "Start the fork")
        await expect(section(page, "Edited in this fork")).to_contain_text("amountchanged215")
