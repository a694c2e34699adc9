"""A LangChain agent reads photographs of receipts, all at once, and books each after a person has approved.

    python examples/langchain_receipts.py --model openai:gpt-5 lunch.png taxi.jpg
    waypost inbox                                                       # then approve, correct or reject each
    python examples/langchain_receipts.py --model openai:gpt-5 --resume wf_...

It needs `waypost[langchain]`, and LangChain's package for the model, such as `langchain-openai`.
"""

import argparse
import asyncio

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware

from waypost import Attachment, SequentialAgent, WorkflowBudget, WorkflowStep, current_step, resume_workflow


def book(shop: str, cents: int) -> str:
    """Enter an expense in the ledger."""
    print(f"Booking {cents} cents at {shop} under the key {current_step().effect_key}")  # Give the ledger that key.
    return "Booked."


def build(model):
    agent = create_agent(
        model,
        [book],
        system_prompt="Book the receipt in the picture, and say in one line what you did.",
        middleware=[HumanInTheLoopMiddleware({"book": True})],
    )
    step = WorkflowStep("read", agent, for_each="receipts", output_key="notes")
    return SequentialAgent(name="receipts", steps=[step], budget=WorkflowBudget(max_cost_usd=1))


async def main(options):
    workflow = build(options.model)
    if options.resume:
        result = await resume_workflow(workflow, options.resume)
    else:
        result = await workflow.run(state={"receipts": [Attachment.from_file(path) for path in options.files]})
    for question in result.raise_for_status().interrupts:
        print(f"{result.run_id} waits for {question.interrupt_id}: {question.payload}")
    if result.status == "completed":
        print(*result.state["notes"], sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="as LangChain names it")
    parser.add_argument("--resume", metavar="RUN")
    parser.add_argument("files", nargs="*")
    asyncio.run(main(parser.parse_args()))
