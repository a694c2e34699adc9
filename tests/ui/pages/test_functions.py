"""Workflow functions: their calls as a tree and a timeline, and steering them."""

import re

from playwright.async_api import expect

from tests.functions.kit import World, answer
from tests.ui.functions import checkout
from tests.ui.pages.using import in_the_browser, on_both_stores, press, section, status_of
from waypost import WorkflowClient, workflow

pytestmark = in_the_browser


def row(page, text):
    return page.locator(".call-row > a").filter(has_text=text)


@on_both_stores
async def test_calls_are_a_tree_and_a_timeline_and_each_has_its_attempts(store, page, visit):
    await visit(f"/runs/{(await checkout.with_store(store).with_args('A-1').run()).run_id}")
    calls = [
        r'charge\(order="A-1", cents=3600\)2 attempts→ "receipt-A-1"',
        r"compare_prices.*→ \[400,700\]",
        r'quote\(carrier="post"\)',
        r'quote\(carrier="courier"\)',
        "timeout patienceexpired",
        r'quote\(carrier="pigeon"\)abandoned',
        "question carrierwaiting",
    ]
    await expect(page.locator(".call-row")).to_have_text(list(map(re.compile, calls)))
    await press(page, "Calls inside compare_prices")
    await expect(page.locator(".call-row")).to_have_count(5)

    await row(page, "charge").click()
    await expect(section(page, "Result")).to_contain_text("receipt-A-1")
    stretches = [re.compile("Attempt 1.*The bank did not answer"), "Backoff before attempt 2", "Attempt 2"]
    await expect(page.locator(".span")).to_contain_text(stretches)
    await press(page, "Timeline", "link")
    bars = page.locator("a.lane[aria-current] .bar")
    await expect(bars).to_have_count(3)
    assert await bars.evaluate_all("(all) => all.map((bar) => bar.dataset.kind)") == ["work", "backoff", "work"]


@on_both_stores
async def test_a_fork_from_a_call_keeps_those_before_it(store, page, visit):
    world = World("ship")

    @workflow(checkpoint_store=store)
    async def order(ctx, how: str):
        return [await world.act("charge"), await world.act("pack"), await world.act(how)]

    await visit(f"/runs/{(await order.with_args('ship').run()).run_id}", order)
    await press(page, "See the call", "link")
    await expect(section(page, "Error")).to_contain_text("no ship")
    await row(page, "pack").click()
    await expect(section(page, "Result")).to_contain_text("pack")
    await press(page, "Fork before it")
    await expect(page.locator(".forecast")).to_contain_text(re.compile("order with act .2.*replays 1 finished call"))
    await page.get_by_label("State").fill('{"how": "collect"}')
    await press(page, "Start the fork")
    await expect(status_of(page)).to_have_text("completed")
    await expect(page.locator(".call-row")).to_contain_text([re.compile("charge.*kept"), "pack", "collect"])
    assert world.done == ["charge", "pack", "pack", "collect"]


async def test_changed_code_shows_both_sides_and_goes_on_when_told(store, page, visit):
    world = World()

    def version(carrier):
        @workflow(name="deployed", checkpoint_store=store)
        async def deployed(ctx):
            await world.act(carrier)
            await ctx.interrupt("go")

        return deployed

    await answer(version("courier"), await version("post").run())
    await visit("/inbox", version("courier"))
    await expect(page.locator(".subject")).to_contain_text(['act(what="post")finished', 'act(what="courier")'])
    assert world.done == ["post"]
    await press(page, "Go on with the new code")
    await expect(page.locator(".outcome .badge")).to_have_text("completed")
    assert world.done == ["post", "courier"]


async def test_a_failure_that_stands_is_tried_again_only_when_it_is_ticked(store, page, visit):
    world = World("ship")

    @workflow(checkpoint_store=store)
    async def order(ctx):
        try:
            return await world.act("ship")
        except ConnectionError:
            await world.act("apologise")
            raise

    await visit(f"/runs/{(await order.run()).run_id}", order)
    await press(page, "Retry")
    await expect(page.get_by_role("alert")).to_contain_text("has nothing to try again")
    world.broken.clear()
    await page.get_by_label("act", exact=True).check()
    await press(page, "Start the retry")
    await expect(status_of(page)).to_have_text("completed")
    assert (await WorkflowClient(store).runs())[0].forked_from_run_id and world.done == ["apologise", "ship"]


@on_both_stores
async def test_a_parent_and_its_children_lead_to_each_other(store, page, visit):
    @workflow(checkpoint_store=store)
    async def invoice(ctx, number: int):
        return await ctx.interrupt("pay", number, schema=bool)

    @workflow(checkpoint_store=store)
    async def batch(ctx):
        return await (await ctx.start(invoice.with_args(7))).result()

    await visit(f"/runs/{(await batch.run()).run_id}", batch, invoice)
    await expect(section(page, "Children")).to_contain_text(re.compile("invoice.*waiting"))
    await expect(section(page, "What happens next")).to_contain_text("waits for a child run")
    await row(page, "result of invoice").click()
    await section(page, "Child run").get_by_role("link").click()
    await press(page, "Yes")
    await expect(status_of(page)).to_have_text("completed")
    await page.locator(".notes", has_text="child of").get_by_role("link").click()
    await expect(row(page, "result of invoice")).to_contain_text("true")
