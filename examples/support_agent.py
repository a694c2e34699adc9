"""A support agent that remembers the conversation, looks up orders, and needs a person's approval for a refund.

Each command is a process of its own, and days may pass between them:

    python examples/support_agent.py --model openai:gpt-5 "My kettle from order 1042 leaks."
    python examples/support_agent.py --model openai:gpt-5 "Please refund it."
    python examples/support_agent.py --model openai:gpt-5 --approve wfi_...     # or: --reject wfi_... --reason TEXT

With no message and no answer, it continues a turn that was cut short. It needs `waypost[pydantic-ai]`.
"""

import argparse
import asyncio
import contextlib
import sqlite3
import sys

from pydantic import PositiveInt
from pydantic_ai import Agent, UserError

from waypost import (
    SequentialAgent,
    WaypostError,
    WorkflowBudget,
    WorkflowClient,
    WorkflowStep,
    current_step,
    resume_workflow,
    stream_events,
)

ORDERS = {
    1042: {"item": "kettle", "paid_cents": 4900, "status": "delivered"},
    1043: {"item": "teapot", "paid_cents": 2500, "status": "on its way"},
}


def look_up_order(number: int) -> dict | str:
    """What was ordered, what was paid, and where it is."""
    return ORDERS.get(number, "There is no such order.")


def refund(number: int, cents: PositiveInt) -> str:
    """Pay back all or part of an order."""
    key = current_step().effect_key  # The same if a crash repeats this call, so it pays once.
    with contextlib.closing(sqlite3.connect("refunds.db")) as ledger, ledger:
        ledger.execute("CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, number INTEGER, cents INTEGER)")
        ledger.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", (key, number, cents))
        [total] = ledger.execute("SELECT sum(cents) FROM refunds WHERE number = ?", [number]).fetchone()
        if number not in ORDERS or total > ORDERS[number]["paid_cents"]:
            ledger.rollback()
            return "Not refunded: that is more than was paid."
    return f"Refunded {cents} cents."


def build(model):
    agent = Agent(model, name="support", instructions="You help a shop's customers. Look an order up first. Be brief.")
    agent.tool_plain(look_up_order)
    agent.tool_plain(refund, requires_approval=True)
    step = WorkflowStep("reply", agent, history_key="messages", timeout_ms=120_000)
    return SequentialAgent(name="support", steps=[step], budget=WorkflowBudget(max_tokens=50_000))


async def turn(workflow, options):
    if options.message:
        return await workflow.run(prompt=options.message, thread_id=options.thread)
    client = WorkflowClient(workflow.checkpoint_store)
    for unfinished in await client.runs(thread_id=options.thread, status=["running", "suspended"]):
        return await resume_workflow(
            workflow,
            unfinished.run_id,
            approval_id=options.approve or options.reject,
            approved=not options.reject,
            reason=options.reason,
        )
    raise WaypostError(f"Thread {options.thread!r} has no unfinished turn. Give it a message.")


async def main(options):
    stream = stream_events(turn(build(options.model), options))
    async for event in stream:
        if event.kind == "token":
            print(event.data, end="", flush=True)
    print()
    for question in (await stream.result()).raise_for_status().interrupts:
        print(question.reason, question.payload)
        print(f"Answer with --approve {question.interrupt_id} or --reject {question.interrupt_id}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="as Pydantic AI names it")
    parser.add_argument("--thread", default="customer", help="the conversation")
    parser.add_argument("--reason", help="for a rejection; the model is told")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("message", nargs="?")
    action.add_argument("--approve", metavar="ID")
    action.add_argument("--reject", metavar="ID")
    try:
        asyncio.run(main(parser.parse_args()))
    except (WaypostError, UserError) as error:
        sys.exit(str(error))
