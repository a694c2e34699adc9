"""A workflow with one of everything that the inspector draws. Its model is scripted."""

import asyncio
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field
from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from waypost import LoopAgent, WorkflowBuilder, WorkflowRetryPolicy, WorkflowStep

TICKET = "My order A-1042 arrived with two cracked mugs. Can I get my money back for those?"
STATE = {"customer": {"name": "Sample customer", "plan": "plus"}, "photos": ["box.jpg", "mug-1.jpg", "mug-2.jpg"]}


async def scripted(messages, info):
    await asyncio.sleep(0.2)
    if len(messages) == 1:
        parts = [ToolCallPart("find_order", {"order_id": "A-1042"}, "call-1")]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=812, output_tokens=46, cost=Decimal("0.0031")))
    parts = [TextPart("Two mugs broke in transit. The order is within 30 days, so $36.00 can be refunded.")]
    return ModelResponse(parts, usage=RequestUsage(input_tokens=1040, output_tokens=88, cost=Decimal("0.0044")))


triage = Agent(FunctionModel(scripted, model_name="scripted"), name="triage")


@triage.tool_plain
async def find_order(order_id: str):
    await asyncio.sleep(0.08)
    return {"id": order_id, "delivered": "3 days ago", "total": 54.0}


async def check_photo(ctx):
    await asyncio.sleep(0.1 + 0.07 * ctx.item_index)
    return {"file": ctx.input, "damaged": "mug" in ctx.input}


async def read_policy(ctx):
    await asyncio.sleep(0.09)
    return "Damage in transit is refunded within 30 days."


async def price_refund(ctx):
    await asyncio.sleep(0.12)
    if ctx.attempt == 1 or ctx.state.get("outage"):
        raise ConnectionError("The billing service did not answer.")
    lines = [{"item": "Stoneware mug, blue", "price": 18.0}, {"item": "Stoneware mug, sand", "price": 18.0}]
    return {"order": "A-1042", "amount": ctx.state.get("offer", 36.0), "currency": "USD", "lines": lines}


async def draft(ctx):
    await asyncio.sleep(0.15)
    return f"We are sorry about the mugs. ${ctx.state['refund']['amount']:.2f} is on its way back to your card."


async def review(ctx):
    await asyncio.sleep(0.06)
    return {"good": ctx.iteration == 2}


async def pay(ctx):
    return await ctx.once(
        "refund", lambda amount: {"receipt": "re_7Hq2", "amount": amount}, ctx.state["refund"]["amount"]
    )


async def escalate(ctx):
    return "Passed to a manager."


polish = LoopAgent(
    name="write_reply",
    steps=[
        WorkflowStep("draft", executor=draft, output_key="reply"),
        WorkflowStep("review", executor=review, output_key="review"),
    ],
    max_iterations=3,
    stop_condition=lambda result: result.state["review"]["good"],
)

refunds = (
    WorkflowBuilder("refund-request")
    .add_step(WorkflowStep("triage", triage, output_key="finding"))
    .add_step(
        WorkflowStep("check_photos", executor=check_photo, for_each="photos", output_key="damage"), after="triage"
    )
    .add_step(read_policy, after="triage")
    .add_step(
        WorkflowStep(
            "price_refund", executor=price_refund, output_key="refund", retry_policy=WorkflowRetryPolicy(2, 100)
        ),
        after=["check_photos", "read_policy"],
    )
    .add_step(WorkflowStep("write_reply", polish))
    .add_step(escalate)
    .add_step(pay, after="write_reply")
    .add_edge(
        "price_refund", "write_reply", name="up to $100", condition=lambda ctx: ctx.source_output["amount"] <= 100
    )
    .add_edge("price_refund", "escalate", name="over $100", condition=lambda ctx: ctx.source_output["amount"] > 100)
    .interrupt_before("pay", reason="Refund this customer?", show=["refund", "reply"], timeout_ms=3 * 86_400_000)
    .build()
)


class Shipment(BaseModel):
    carrier: Literal["post", "courier"]
    parcels: int = Field(1, ge=1, description="How many boxes it takes.")
    insured: bool
    note: str | None = None


async def arrange(ctx):
    order = {"order": "A-1077", "weight_kg": 12.4, "to": "Lisbon"}
    return await ctx.interrupt("shipment", order, reason="How should this order be sent?", schema=Shipment)


shipping = WorkflowBuilder("shipping").add_step(arrange).build()
