"""Agents of the OpenAI Agents SDK: one hands a customer over to another, whose refund needs a person's approval.

Each command is a process of its own, and days may pass between them:

    python examples/openai_triage.py --model gpt-5 "My kettle from order 1042 leaks. I want my money back."
    python examples/openai_triage.py --model gpt-5 --approve wfi_...

It needs `waypost[openai-agents]`.
"""

import argparse
import asyncio

from agents import Agent, function_tool

from waypost import SequentialAgent, WorkflowClient, WorkflowStep, current_step, resume_workflow


@function_tool(needs_approval=True)
def refund(order: int, cents: int) -> str:
    """Pay back all or part of an order."""
    print(f"Paying {cents} cents under the key {current_step().effect_key}")  # Give the bank that key.
    return f"Refunded {cents} cents of order {order}."


def build(model):
    billing = Agent("billing", model=model, instructions="Refund faulty goods. A kettle is 4900 cents.", tools=[refund])
    triage = Agent("triage", model=model, instructions="Hand all about money to billing.", handoffs=[billing])
    return SequentialAgent(name="triage", steps=[WorkflowStep("reply", triage, history_key="messages")])


async def main(options):
    workflow = build(options.model)
    if options.message:
        result = await workflow.run(prompt=options.message, thread_id=options.thread)
    else:
        last = (await WorkflowClient(workflow.checkpoint_store).thread(options.thread)).turns[-1]
        answered = options.approve or options.reject
        result = await resume_workflow(workflow, last.run_id, approval_id=answered, approved=not options.reject)
    for question in result.raise_for_status().interrupts:
        print(question.payload, f"Answer with --approve {question.interrupt_id} or --reject {question.interrupt_id}")
    if result.status == "completed":
        print(result.text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="as OpenAI names it")
    parser.add_argument("--thread", default="customer", help="the conversation")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("message", nargs="?")
    action.add_argument("--approve", metavar="ID")
    action.add_argument("--reject", metavar="ID")
    asyncio.run(main(parser.parse_args()))
