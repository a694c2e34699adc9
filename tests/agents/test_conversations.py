import asyncio
import json
import random

import pytest
from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart
from pydantic_ai.models.function import FunctionModel

from tests.agents.model_server import calls, echo, one_by_one
from tests.agents.shop import clerk
from tests.inside_steps.flows import TWICE, alone, answer, error, output
from waypost import Worker, WorkflowClient, WorkflowConflictError, open_store, start_workflow


def heard(request):
    return [message["content"] for message in request["messages"]]


async def test_a_thread_continues_its_own_messages(server, store):
    server.script = echo
    workflow = alone(Agent(server.model(), system_prompt="Echo."), store, history_key="messages")
    for thread_id, text in [("ann", "a"), ("bo", "b"), ("ann", "c")]:
        output(await workflow.run(prompt=text, thread_id=thread_id))
    assert heard(server.requests[1]) == ["Echo.", "b"]
    assert heard(server.requests[2]) == ["Echo.", "a", "You said: a", "c"]


async def test_a_turn_with_an_approval_and_a_retry_is_kept_once(server, store, tmp_path):
    server.script = one_by_one(calls(refund={"amount": 40}), 400, "Refunded.", "Welcome.")
    workflow = alone(clerk(server.model()), store, history_key="messages", retry_policy=TWICE)
    await answer(workflow, await workflow.run(prompt="Refund.", thread_id="t", deps=tmp_path), deps=tmp_path)
    output(await workflow.run(prompt="Thanks.", thread_id="t", deps=tmp_path))
    assert heard(server.requests[-1]) == ["Refund.", None, "Refunded 40.", "Refunded.", "Thanks."]


async def test_a_failed_turn_keeps_the_users_message(server):
    server.script = one_by_one("One.", 400, "Three.")
    workflow = alone(Agent(server.model()), history_key="messages")
    assert [(await workflow.run(prompt=text, thread_id="t")).status for text in "123"][1] == "failed"
    assert heard(server.requests[-1]) == ["1", "One.", "2", "[This turn was stopped before it was finished.]", "3"]


async def test_a_history_may_be_given_as_roles_and_contents(server):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    output(await alone(Agent(server.model()), history_key="messages").run(prompt="c", state={"messages": messages}))
    assert heard(server.requests[0]) == ["a", "b", "c"]


@pytest.mark.parametrize("kept", ["hello", ["hello"], [{"role": "tool"}]])
async def test_a_history_of_anything_else_fails_before_any_request(server, kept):
    result = await alone(Agent(server.model()), history_key="messages").run(prompt="c", state={"messages": kept})
    assert ("'messages'" in str(error(result)), server.requests) == (True, [])


async def test_of_two_messages_run_at_once_one_is_refused_and_can_be_sent_again(server, store):
    refused = asyncio.Event()

    async def hold(ctx):
        await refused.wait()
        return "Echo."

    async def send(text):
        try:
            return await workflow.run(prompt=text, thread_id="t")
        except WorkflowConflictError:
            refused.set()
            return text

    server.script = echo
    workflow = alone(Agent(server.model(), instructions=hold), store, history_key="messages")
    [again] = [each for each in await asyncio.gather(send("a"), send("b")) if isinstance(each, str)]
    output(await send(again))
    assert sorted(heard(server.requests[-1])[1::2]) == ["a", "b"]


async def test_messages_queued_at_once_are_answered_in_turn(server, store):
    server.script = echo
    workflow = alone(Agent(server.model()), store, history_key="messages")
    worker = asyncio.create_task(Worker([workflow]).run())
    run_ids = await asyncio.gather(*(start_workflow(workflow, prompt=text, thread_id="t") for text in "abc"))
    replies = [output(await WorkflowClient(store).wait(run_id)) for run_id in run_ids]
    worker.cancel()
    await asyncio.gather(worker, return_exceptions=True)
    assert replies == [f"You said: {text}" for text in "abc"]
    assert sorted(heard(server.requests[-1])[::2]) == ["a", "b", "c"]


async def test_a_chat_of_200_turns_stores_at_most_three_times_its_messages(tmp_path):
    path, chance = tmp_path / "chat.db", random.Random(0)

    async def reply(messages, info):
        return ModelResponse([TextPart(chance.randbytes(1000).hex())], usage=RequestUsage(input_tokens=1))

    async with open_store(str(path)) as store:
        workflow = alone(Agent(FunctionModel(reply)), store, history_key="messages")
        for _ in range(200):
            result = await workflow.run(prompt=chance.randbytes(100).hex(), thread_id="t")
    assert len(result.state["messages"]) == 400
    assert path.stat().st_size <= 3 * len(json.dumps(result.state["messages"], separators=(",", ":")))
