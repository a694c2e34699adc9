"""Forms that are made from a schema."""

import dataclasses
import datetime
import re
from decimal import Decimal
from typing import Annotated, Literal

import msgspec
from playwright.async_api import expect
from pydantic import BaseModel, Field, field_validator
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from tests.ui import showcase
from tests.ui.flows import run
from tests.ui.pages.using import box, go, in_the_browser, on_both_stores, press, section, status_of
from waypost import SequentialAgent, WorkflowBuilder, WorkflowClient, WorkflowStep

pytestmark = in_the_browser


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


@on_both_stores
async def test_an_agents_tool_call_is_corrected_in_a_form_of_its_arguments(store, page, visit):
    agent, paid = Agent(TestModel()), []

    @agent.tool_plain(requires_approval=True)
    def pay(amount: int, currency: Literal["EUR", "USD"]):
        paid.append((amount, currency))

    workflow = SequentialAgent(name="pay", steps=[WorkflowStep("pay", agent, prompt="Pay.")])
    await visit(f"/runs/{(await run(workflow, store)).run_id}", workflow)
    await expect(page.get_by_label("Amount")).to_have_value("0")
    await page.get_by_label("Amount").fill("50")
    await page.get_by_label("Your name").fill("finance")
    await press(page, "Approve with changes")
    await expect(status_of(page)).to_have_text("completed")
    assert paid == [(50, "EUR")]
    await box(page, "pay").click()
    story = r"model asked for.*amount0.*It ran with.*amount50.*Approved with changes by finance"
    await expect(page.locator(".tool")).to_contain_text(re.compile(story))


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
    for limits, complaint in [("{", "This is not JSON"), ('{"kg": "many"}', "kg: This must be a whole number.")]:
        await page.get_by_label("Limits").fill(limits)
        await press(page, "Send the answer")
        await expect(page.get_by_label("Limits")).to_have_accessible_description(re.compile(complaint))
    await page.get_by_label("Limits").fill('{"kg": 9007199254740993}')
    await press(page, "Send the answer")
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
    for label in "Limit", "Note", "Tags", "Copies":
        await page.get_by_label(label).clear()
    await page.get_by_label("Wrapping").uncheck()
    await page.get_by_label("Speed").select_option(label="Choose…")
    await press(page, "Send the answer")
    await expect(page.get_by_label("Copies")).to_have_accessible_description("This must be filled in.")
    await page.get_by_label("Copies").fill("3")
    await press(page, "Send the answer")
    assert (await WorkflowClient(store).wait(waiting.run_id, until_finished=True)).state["ask"] == {
        "limit": None,
        "note": "",
        "tags": [],
        "speed": None,
        "wrapping": None,
        "copies": 3,
        "untouched": "as \u202e it was",
    }


class Line(BaseModel):
    item: str = Field(pattern="^[A-Z]+$")
    price: Decimal


class Invoice(BaseModel):
    due: datetime.date
    sent: datetime.datetime
    lines: list[Line]
    address: Address | None = None

    @field_validator("due")
    @classmethod
    def on_a_weekday(cls, due):
        if due.weekday() > 4:
            raise ValueError("choose a working day")
        return due


async def take_invoice(ctx):
    return (await ctx.interrupt("invoice", reason="Which invoice?", schema=Invoice)).model_dump(mode="json")


@on_both_stores
async def test_a_refused_answer_keeps_its_values_and_has_each_message_beside_its_field(store, page, visit):
    workflow = WorkflowBuilder("form").add_step(take_invoice).build()
    waiting = await run(workflow, store)
    await visit("/inbox", workflow)
    await page.get_by_label("Due").fill("2027-01-02")
    await page.get_by_label("Sent").fill("2027-07-01T09:30")
    for item, price in ("dropped", "1"), ("mug", "0.1000000000000000055"):
        await press(page, "Add to Lines")
        await page.get_by_role("textbox", name="Item").last.fill(item)
        await page.get_by_role("textbox", name="Price").last.fill(price)
    await press(page, "Remove Lines 1")
    await page.get_by_label("Address").check()
    await page.get_by_label("City").fill("Oslo")

    await press(page, "Send the answer")  # The schema refuses this one.
    item = page.get_by_role("textbox", name="Item")
    await expect(item).to_have_accessible_description("This is not in the form that is expected.")
    await expect(item).to_be_focused()
    await item.fill("MUG")

    await press(page, "Send the answer")  # And the model's own validator this one.
    await expect(page.get_by_label("Due")).to_have_accessible_description("Choose a working day.")
    await expect(page.get_by_role("alert")).to_contain_text("Not approved.")
    await expect(page.locator(".ask h2")).to_have_text(["Which invoice?"])
    await page.get_by_label("Due").fill("2027-01-04")

    await press(page, "Send the answer")
    assert (await WorkflowClient(store).wait(waiting.run_id, until_finished=True)).state["take_invoice"] == {
        "due": "2027-01-04",
        "sent": "2027-07-01T09:30:00+02:00",
        "lines": [{"item": "MUG", "price": "0.1000000000000000055"}],
        "address": {"city": "Oslo", "floor": None},
    }
    await go(page, f"/runs/{waiting.run_id}")
    await expect(section(page, "Answers").locator("strong")).to_have_text(["Answered", "Not accepted"])


@dataclasses.dataclass
class Stop:
    opens: datetime.time
    local: Annotated[datetime.datetime, msgspec.Meta(tz=False)]


class Trip(msgspec.Struct, rename="camel"):
    leaves_at: datetime.datetime | None
    stops: list[Stop]
    onward: "Trip | None" = None


async def test_the_times_of_a_struct_or_a_dataclass_get_pickers(store, page, visit):
    async def ask(ctx):
        trip = await ctx.interrupt("trip", schema=Trip)
        return [f"{trip.leaves_at:%F %R}", trip.leaves_at.tzinfo is not None, *map(str, vars(trip.stops[0]).values())]

    workflow = WorkflowBuilder("form").add_step(ask).build()
    waiting = await run(workflow, store)
    await visit("/inbox", workflow)
    await press(page, "Add to Stops")
    for label, text in {"Leaves": "2030-01-02T03:04", "Opens": "09:30", "Local": "2030-05-06T07:08"}.items():
        await expect(page.get_by_label(label)).to_have_attribute("type", re.compile("time"))
        await page.get_by_label(label).fill(text)
    await press(page, "Send the answer")
    done = await WorkflowClient(store).wait(waiting.run_id, until_finished=True)
    assert done.state["ask"] == ["2030-01-02 03:04", True, "09:30:00", "2030-05-06 07:08:00"]
