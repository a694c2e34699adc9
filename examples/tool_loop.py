"""An agent with no agent library: a loop over OpenAI's own client, in which every request and tool call is a task.

    python examples/tool_loop.py --model gpt-5 "My kettle from order 1042 leaks. Please refund it."
    waypost approve RUN       # or: waypost reject RUN --reason TEXT

Then give the first command again, and it goes on without repeating a request. It needs `openai`.
"""

import argparse
import asyncio
import json
from typing import Any

from openai import AsyncOpenAI
from openai.types.chat import ChatCompletion

from waypost import Context, WorkflowRejectedError, WorkflowRetryPolicy, current_step, task, workflow

MOST_TURNS = 20
ORDERS = {1042: {"item": "kettle", "paid_cents": 4900}}


def described(name: str, description: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [described("look_up_order", "What was ordered and paid."), described("refund", "Pay an order back in full.")]


@task(retry_policy=WorkflowRetryPolicy(4), timeout_ms=120_000)
async def ask_model(model: str, messages: list[Any]) -> ChatCompletion:
    """Only a digest of the messages is stored, so a long conversation is not saved again on every turn."""
    client: AsyncOpenAI = current_step().deps
    return await client.chat.completions.create(model=model, messages=messages, tools=TOOLS)


@task
def look_up_order(number: int) -> str:
    return json.dumps(ORDERS.get(number, "There is no such order."))


@task
def refund(number: int) -> str:
    return f"Refunded order {number}, with the reference {current_step().effect_key}."  # The bank gets that key.


async def use_tool(ctx: Context, name: str, arguments: str) -> str:
    """A plain helper is part of the body, so it too only orchestrates."""
    try:
        number = int(json.loads(arguments)["number"])
    except (ValueError, KeyError, TypeError):
        return 'Give the arguments as {"number": 1042}.'
    if name == "look_up_order":
        return await look_up_order(number)
    if name != "refund":
        return f"There is no tool {name}."
    try:
        await ctx.interrupt("refund", {"order": number}, reason="Refund this order?")
    except WorkflowRejectedError as refusal:
        return f"A person refused the refund: {refusal.reason}"
    return await refund(number)


@workflow
async def support(ctx: Context, model: str, question: str) -> str:
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(MOST_TURNS):
        reply = (await ask_model(model, messages)).choices[0].message
        if not reply.tool_calls:
            return reply.content or ""
        messages.append(reply.to_dict())
        uses = [use_tool(ctx, call.function.name, call.function.arguments) for call in reply.tool_calls]
        for call, result in zip(reply.tool_calls, await asyncio.gather(*uses), strict=True):
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise RuntimeError(f"The model has given no answer in {MOST_TURNS} turns.")


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("question")
    options = parser.parse_args()
    async with AsyncOpenAI(max_retries=0) as client:  # The task's policy retries, and holds no process meanwhile.
        flow = support.with_args(options.model, options.question)
        result = await flow.run(deps=client, idempotency_key=options.question)
    print(f"Next: waypost approve {result.run_id}" if result.interrupts else result.value)


if __name__ == "__main__":
    asyncio.run(main())
