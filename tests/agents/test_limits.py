"""A limit on an agent's step counts each model request."""

import asyncio

from pydantic_ai import Agent

from tests.agents.model_server import INPUT_TOKENS, OUTPUT_TOKENS, calls, in_turn, one_by_one
from waypost import Attachment, Limit, SequentialAgent, WorkflowClient, WorkflowStep, open_store


def flow_of(agent, limit, **options):
    store = open_store("memory://")
    step = WorkflowStep("ask", agent, limit=limit, **options)
    return SequentialAgent(name="flow", steps=[step], checkpoint_store=store), WorkflowClient(store)


async def test_each_request_is_counted_once_and_settled_and_a_tool_holds_no_place(server):
    server.script = in_turn(calls(meet={}), "Done.")
    agent, together = Agent(server.model(), model_settings={"max_tokens": 50}), asyncio.Barrier(3)

    @agent.tool_plain
    async def meet():
        await together.wait()

    flow, client = flow_of(agent, Limit("model", tokens_per_minute=1_000_000, concurrency=1))
    results = await asyncio.gather(*(flow.run(prompt="Go.") for _ in range(3)))
    [use] = (await client.status()).limits
    assert ({result.text for result in results}, len(server.requests)) == ({"Done."}, 6)
    assert (use.requests, use.tokens, use.running) == (6, 6 * (INPUT_TOKENS + OUTPUT_TOKENS), 0)


async def test_the_estimate_has_the_text_and_the_reply_but_not_a_files_bytes(server):
    flow, _ = flow_of(Agent(server.model(), model_settings={"max_tokens": 3000}), Limit("m", tokens_per_minute=5000))
    image = Attachment(b"x" * 100_000, media_type="image/png")
    assert (await flow.run(prompt=["What is it?", image])).status == "completed"
    assert "can never fit" in str((await flow.run(prompt="word " * 1500)).error)
    assert len(server.requests) == 1


async def test_a_providers_429_is_seen_through_its_client(server):
    server.script = one_by_one(429, "Done.")
    model = server.model()
    model.client.max_retries = 0
    flow, client = flow_of(Agent(model), Limit("model", concurrency=5))
    failure = (await client.store.journal.load((await flow.run(prompt="Go.")).run_id)).failure
    assert (failure.rate_limited, failure.retry_after_ms) == (True, 1)
    assert (await flow.run(prompt="Go.")).text == "Done."
