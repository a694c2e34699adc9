from dataclasses import dataclass
from decimal import Decimal
from typing import TypedDict, assert_type

from waypost import LoopAgent, SequentialAgent, WorkflowBuilder, WorkflowContext, WorkflowStep


@dataclass
class Order:
    total: Decimal


class Draft(TypedDict):
    text: str


def is_large(ctx: WorkflowContext[Order]) -> bool:
    assert_type(ctx.state.total, Decimal)
    return ctx.state.totl > 100  # wrong


def is_empty(ctx: WorkflowContext[Draft]) -> bool:
    assert_type(ctx.state["text"], str)
    return not ctx.state["txet"]  # wrong


def is_untyped(ctx: WorkflowContext) -> bool:
    ctx.state["anything"] = 1  # wrong
    return bool(ctx.state["anything"])


steps = [WorkflowStep("pay", executor_ref="pay")]
builder = WorkflowBuilder("order", state_type=Order).add_edge("a", "b", condition=is_large)
builder = builder.add_edge("a", "c", condition=is_untyped)
builder = builder.add_edge("a", "d", condition=lambda ctx: ctx.state.total > 0)
builder.build(state_type=Draft).run_sync(state=Draft(text=""))
LoopAgent(name="draft", steps=steps, max_iterations=2, state_type=Draft)
SequentialAgent(name="order", steps=steps, state_type=Order).run_sync(state=Order(Decimal(1)))
SequentialAgent(name="order", steps=steps, state_type=Order(Decimal(1)))  # wrong
