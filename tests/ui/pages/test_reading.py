"""The list, and what a run's page tells."""

import asyncio
import re
import sys

import pytest
from playwright.async_api import expect
from pydantic_ai import Agent, ModelResponse, ModelRetry, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from tests.ui import flows, showcase
from tests.ui.flows import gated, payment, run
from tests.ui.pages.using import box, go, in_the_browser, on_both_stores, press, section, status_of
from waypost import (
    LoopAgent,
    SequentialAgent,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowFunctionResult,
    WorkflowStep,
    resume_workflow,
)

pytestmark = in_the_browser


@on_both_stores
async def test_a_run_shows_its_edges_laps_attempts_and_calls_also_on_a_phone(store, page, visit):
    result = await showcase.refunds.with_store(store).run(prompt=showcase.TICKET, state=showcase.STATE)
    await visit(f"/runs/{result.run_id}?step=triage")
    await expect(page.locator("span.edge-label[data-fate=taken]")).to_have_text("up to $100")
    await expect(page.locator("span.edge-label[data-fate=skipped]")).to_have_text("over $100")
    await expect(box(page, "check_photos")).to_contain_text("3 of 3")
    await expect(page.locator(".summary")).to_contain_text("Tokens in1,852Tokens out134Cost$0.0075")
    await expect(section(page, "Conversation").locator(".tag")).to_have_text(["prompt", "model", "tool", "model"])
    await expect(section(page, "Conversation")).to_contain_text(re.compile("order_idA-1042.*3 days ago"))

    await press(page, "Previous lap", "link")
    await expect(box(page, "write_reply[1]/draft")).to_be_visible()
    await press(page, "Fold write_reply", "link")
    await page.reload()
    await expect(box(page, "write_reply")).to_contain_text("2 laps")
    await expect(box(page, "write_reply[1]/draft")).to_have_count(0)

    await press(page, "Timeline", "link")
    bars = page.locator('.lane[data-path="price_refund"] .bar')
    await expect(bars).to_have_count(3)
    drawn = await bars.evaluate_all("(all) => all.map((bar) => bar.dataset.status ?? bar.dataset.kind)")
    assert drawn == ["failed", "backoff", "completed"]

    await page.set_viewport_size({"width": 360, "height": 740})
    own = f"/runs/{result.run_id}"
    views = {own: ".box", "/runs": "td", f"{own}?tab=timeline": ".bar", "/inbox": ".question"}
    for view, content in views.items():
        await go(page, view)
        await page.locator(content).first.wait_for()
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, view


async def test_the_list_follows_the_store_and_keeps_its_filters_in_the_url(store, page, visit):
    await visit("/runs")
    await expect(page.locator(".empty")).to_contain_text(f"waypost run FILE.py --store {store.database.label}")
    await run(payment, store)
    await run(gated, store)
    await expect(page.locator("tbody a")).to_have_text(["gated", "payment"])
    await page.get_by_label("Status").select_option(label="Waiting")
    await page.get_by_label("Started").select_option(label="Last hour")
    await page.reload()
    await expect(page.locator("tbody a")).to_have_text(["gated"])
    await page.get_by_label("Workflow").select_option("payment")
    await expect(page.get_by_text("No runs match")).to_be_visible()


async def test_only_what_is_in_sight_of_a_long_run_is_built(store, page, visit):
    async def count(ctx):
        return ctx.step_name

    steps = [WorkflowStep(f"s{index}", executor=count) for index in range(500)]
    result = await SequentialAgent(name="long", steps=steps, checkpoint_store=store).run()
    await visit(f"/runs/{result.run_id}?step=s499")
    await expect(box(page, "s499")).to_be_in_viewport()
    assert await page.locator(".box").count() < 100
    await press(page, "Timeline", "link")
    await expect(page.locator('.lane[data-path="s499"]')).to_be_in_viewport()
    assert await page.locator(".lane").count() < 100


def weather_agent():
    def scripted(messages, info):
        usage = RequestUsage(input_tokens=100 * len(messages), output_tokens=10)
        if len(messages) > 1:
            return ModelResponse([TextPart("Take a coat.")], usage=usage)
        cities = [{"city": "Oslo"}, {"city": "Lima"}, {"city": "Atlantis"}, {"town": "Rome"}]
        return ModelResponse([ToolCallPart("weather", each, str(each)) for each in cities], usage=usage)

    agent = Agent(FunctionModel(scripted), instructions="Be brief.", retries=3)

    @agent.tool_plain
    async def weather(city: str):
        if city == "Atlantis":
            raise ModelRetry("No such city.")
        await asyncio.sleep(0.05 if city == "Oslo" else 0)
        return {"Oslo": "snow", "Lima": "sun"}[city]

    return agent


@on_both_stores
@pytest.mark.parametrize("history_key", [None, "chat"])
async def test_an_agents_step_reads_as_a_conversation(store, page, visit, history_key):
    step = WorkflowStep("ask", weather_agent(), prompt="What to wear?", history_key=history_key)
    result = await run(SequentialAgent(name="weather", steps=[step]), store)
    await visit(f"/runs/{result.run_id}?step=ask")
    said = [
        "Be brief.",
        "What to wear?",
        "100 in",
        "Oslo.*snow",
        "Lima.*sun",
        "Atlantis.*No such city",
        "Rome.*Sent back.*Field required",
    ]
    await expect(page.locator(".conversation .entry")).to_contain_text(list(map(re.compile, [*said, "300 in.*coat"])))
    await expect(page.locator(".sum")).to_contain_text("2 requests · 400 in · 20 out")
    await expect(page.locator(".summary")).to_contain_text("Tokens in400Tokens out20")


async def crack(ctx):
    raise ValueError(f"{ctx.step_name} cracked")


async def fine(ctx):
    return "fine"


async def test_the_banner_leads_to_the_failure_that_ended_the_run(store, page, visit):
    async def late(ctx):
        await asyncio.sleep(0.05)
        raise OSError("the cause")

    builder = WorkflowBuilder("two").add_step(late, entrypoint=True).add_step(crack, entrypoint=True).add_step(fine)
    failed = await run(builder.add_edge("crack", "fine", on_error=True).build(), store)
    await visit(f"/runs/{failed.run_id}")
    await expect(page.locator(".notice")).to_have_text("The run failed: step late raised OSError: the cause See late")


async def test_a_failed_condition_has_its_place_and_its_traceback(store, page, visit):
    def wobbly(ctx):
        raise KeyError("threshold")

    routed = WorkflowBuilder("routed").add_step(fine).add_step(crack).add_edge("fine", "crack", condition=wobbly)
    await visit(f"/runs/{(await run(routed.build(), store)).run_id}")
    await expect(page.locator(".notice")).to_contain_text("a condition on the way to crack raised KeyError")
    await expect(page.locator(".traceback")).to_contain_text("in wobbly")


@on_both_stores
async def test_a_wait_names_its_signal_and_takes_it(store, page, visit):
    async def collect(ctx):
        return await ctx.wait_for_signal("paid", timeout_ms=3 * 86_400_000)

    workflow = WorkflowBuilder("collecting").add_step(collect).build()
    waiting = await run(workflow, store)
    await visit(f"/runs/{waiting.run_id}?tab=timeline", workflow)
    told = r"collect waits for the signal 'paid'.*in 3 days\) the wait times out"
    await expect(section(page, "What happens next")).to_contain_text(re.compile(told))
    await expect(page.locator(".lane[data-path=collect] .bar[data-kind=wait]")).to_contain_text(
        "Waiting for the signal 'paid'"
    )
    await page.get_by_label("Value of paid").fill('{"amount": 1.0}')
    await press(page, "Send paid")
    assert (await WorkflowClient(store).wait(waiting.run_id, until_finished=True)).text == '{"amount": 1.0}'


async def test_failed_laps_and_items_show_while_folded(store, page, visit):
    async def first_fails(ctx):
        assert (ctx.iteration or ctx.input) != 1

    loop = LoopAgent(
        name="loop", steps=[WorkflowStep("try", executor=first_fails, error_policy="continue")], max_iterations=2
    )
    items = WorkflowStep("items", executor=first_fails, for_each="numbers", max_failures=1)
    workflow = SequentialAgent(name="folded", steps=[items, WorkflowStep("loop", loop)], checkpoint_store=store)
    await visit(f"/runs/{(await workflow.run(state={'numbers': [1, 2]})).run_id}?folded=loop&step=loop")
    await expect(page.locator(".corner")).to_have_text(["1 failed", "1 failed"])
    await expect(page.locator(".parts [data-status=failed]")).to_have_text("Lap 1")


@on_both_stores
async def test_the_list_is_searched_by_part_of_a_key_and_by_days_and_is_found_again(store, page, visit):
    for key in "Order-ØST-17", "order-vest-18":
        await run(payment, store, idempotency_key=key)
    await visit("/runs")
    await page.get_by_label("Search by id or key").fill("øst-1")
    await expect(page.locator("tbody tr")).to_contain_text([re.compile(r"Order-ØST-17.*\d{4}, \d\d:\d\d:\d\d")])
    await expect(page.locator("tbody tr")).to_have_count(1)
    today = await page.evaluate("new Date().toLocaleDateString('sv')")
    await page.get_by_label("To", exact=True).fill("2020-01-01")
    await expect(page.get_by_text("No runs match")).to_be_visible()
    await page.get_by_label("From", exact=True).fill(today)
    await page.get_by_label("To", exact=True).fill(today)
    await press(page, "payment", "link")
    await press(page, "Back to the list", "link")
    await expect(page.get_by_label("Search by id or key")).to_have_value("øst-1")
    await expect(page.get_by_label("From", exact=True)).to_have_value(today)


async def test_a_large_value_is_drawn_in_part_and_downloaded_whole(store, page, visit):
    text = "word " * 400_000

    async def produce(ctx):
        return WorkflowFunctionResult(text, {f"key{index}": index for index in range(7)})

    result = await run(SequentialAgent(name="large", steps=[produce]), store)
    await visit(f"/runs/{result.run_id}?step=produce&tab=checkpoints")
    await expect(page.locator(".moment", has_text="Completed produce")).to_contain_text("8 keys")
    await expect(section(page, "History")).to_contain_text("key6")
    await page.get_by_role("button", name="Show more").click()
    assert len(await page.locator("main").text_content()) < 30_000
    async with page.expect_download() as saving:
        await press(page, "Download")
    assert (await (await saving.value).path()).read_text() == text


@on_both_stores
async def test_a_killed_step_shows_as_interrupted_and_then_as_a_crash(store, store_url, page, visit):
    await (await asyncio.create_subprocess_exec(sys.executable, flows.__file__, store_url)).wait()
    (killed,) = await WorkflowClient(store).runs()
    await visit(f"/runs/{killed.run_id}?step=mortal")
    await expect(box(page, "mortal")).to_have_attribute("data-status", "interrupted")
    await expect(status_of(page)).to_have_text("interrupted")
    await resume_workflow(flows.killable.with_store(store), killed.run_id)
    stretches = ["Attempt 1", "Its process died in this time", "Attempt 1, begun again"]
    await expect(page.locator(".span header > span:not(.muted)")).to_have_text(stretches)
    await press(page, "Timeline", "link")
    await expect(page.locator("a.lane .bar[data-kind=outage]")).to_have_count(1)
    await expect(page.locator("a.lane .figure").last).to_have_text(re.compile(r"\d.* m?s"))
