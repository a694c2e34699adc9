import asyncio

import pytest

from tests.agents.every_library.desk import Desk, heard
from tests.agents.model_server import calls, echo, in_turn, one_by_one
from tests.agents.shop import tool_results
from tests.inside_steps.flows import alone, answer, error, output
from waypost import (
    SequentialAgent,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowStep,
    open_store,
    retry_workflow,
    start_workflow,
    task,
)
from waypost.inspection.conversations import conversations_in
from waypost.inspection.story import Story
from waypost.testing import SkippingClock

STOPPED = "[This turn was stopped before it was finished.]"


def roles(request):
    return [message["role"] for message in request["messages"]]


async def test_a_cancelled_turn_keeps_its_message_and_answers_each_of_its_calls(library, server, store):
    server.script = one_by_one(calls(look_up={"order": 1}), calls(refund={"amount": 4}), "No.", "Bye.")
    desk = Desk()
    flow = alone(desk.clerk(library, server), store, history_key="messages")
    waiting = await flow.run(prompt="Refund it.", thread_id="t")
    await WorkflowClient(store).cancel(waiting.run_id)
    output(await flow.run(prompt="Did it go?", thread_id="t"))

    _, asked, next_turn = server.requests
    assert next_turn["messages"][:4] == asked["messages"]
    assert roles(next_turn)[4:] == ["assistant", "tool", "assistant", "user"]
    assert "was not made" in tool_results(next_turn)[1] and heard(next_turn)[-2:] == [STOPPED, "Did it go?"]
    output(await flow.run(prompt="Thanks.", thread_id="t"))
    assert server.requests[-1]["messages"][:-2] == next_turn["messages"]
    assert desk.calls == [("look_up", 1)]


async def test_the_retry_of_a_failed_turn_adds_nothing_twice(library, server):
    server.script = one_by_one(calls(look_up={"order": 1}), 400, 400, "Sent.", "Bye.")
    flow = alone(Desk().clerk(library, server), history_key="messages")
    failed = await retry_workflow(flow, (await flow.run(prompt="Where?", thread_id="t")).run_id)
    output(await retry_workflow(flow, failed.run_id))
    output(await flow.run(prompt="Thanks.", thread_id="t"))
    assert roles(server.requests[-1]) == ["system", "user", "assistant", "tool", "assistant", "user"]


async def test_several_stopped_turns_are_all_kept_and_only_the_last_can_be_retried(library, server):
    server.script = one_by_one("One.", 400, 400, 400, "Five.")
    flow = alone(library.agent(server.url), history_key="messages")
    _, second, third = [await flow.run(prompt=text, thread_id="t") for text in "123"]
    with pytest.raises(WorkflowConflictError, match="moved on"):
        await retry_workflow(flow, second.run_id)
    assert (await retry_workflow(flow, third.run_id)).status == "failed"
    await WorkflowClient(flow.checkpoint_store).cancel(await start_workflow(flow, prompt="4", thread_id="t"))
    output(await flow.run(prompt="5", thread_id="t"))
    assert heard(server.requests[-1]) == ["1", "One.", "2", STOPPED, "3", STOPPED, "4", STOPPED, "5"]


async def test_a_turn_that_fails_after_its_agent_keeps_the_reply_and_no_other_state(library, server):
    def check(ctx):
        assert ctx.input != "a"

    server.script = echo
    reply = WorkflowStep("reply", library.agent(server.url), history_key="messages", output_key="said")
    flow = SequentialAgent(name="chat", steps=[WorkflowStep("inner", SequentialAgent(name="in", steps=[reply])), check])
    assert (await flow.run(prompt="a", thread_id="t")).status == "failed"
    await flow.run(prompt="b", thread_id="t")
    assert heard(server.requests[-1]) == ["a", "You said: a", "b"]


@pytest.mark.parametrize("how", ["cancelled", "timed out"])
async def test_a_turn_that_is_cut_off_in_a_tool_keeps_the_calls_that_finished(library, server, how):
    desk, stuck = Desk(), asyncio.Event()

    async def hang() -> str:
        stuck.set()
        await asyncio.Event().wait()

    server.script = one_by_one(calls(refund={"amount": 4}), calls(hang={}), "Sorry.")
    agent, store = library.agent(server.url, [desk.refund, hang]), open_store("memory://")
    flow = alone(agent, store, history_key="messages", timeout_ms=60_000)
    with SkippingClock(auto=False) as clock:
        running = asyncio.create_task(flow.run(prompt="Refund.", thread_id="t", timeout_ms=30_000))
        await stuck.wait()
        [turn] = await WorkflowClient(store).runs()
        await WorkflowClient(store).cancel(turn.run_id) if how == "cancelled" else clock.advance(40_000)
        assert (await running).status == "cancelled"
    output(await flow.run(prompt="Well?", thread_id="t"))
    refunded, unknown = tool_results(server.requests[-1])
    assert (refunded, "may or may not" in unknown, len(server.requests)) == ("Refunded 4.", True, 3)


async def test_the_next_turn_is_told_that_calls_were_undone(library, server):
    @task
    async def book() -> str:
        return "Booked."

    @book.undo
    async def release(result: str) -> None:
        pass

    server.script = one_by_one(calls(book={}), 400, "Sorry.")
    flow = alone(library.agent(server.url, [book]), history_key="messages")
    assert [(await flow.run(prompt=text, thread_id="t")).status for text in "12"] == ["failed", "completed"]
    assert heard(server.requests[-1])[-3] == "Booked." and "taken back" in heard(server.requests[-1])[-2]


async def test_each_agent_on_a_seeded_and_shared_history_has_its_own_instructions(library, server):
    names = ("writer", "critic")
    steps = [WorkflowStep(name, library.agent(server.url, instructions=name), history_key="m") for name in names]
    seed = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    result = await SequentialAgent(name="pair", steps=steps).run(prompt="c", state={"m": seed})
    assert heard(server.requests[1]) == ["critic", "a", "b", "c", "Hello.", "c"]
    assert result.state["m"][:2] == seed


@pytest.mark.parametrize("kept", ["hello", ["hello"], [{"role": "tool"}]])
async def test_a_history_of_anything_else_fails_before_any_request(library, server, kept):
    result = await alone(library.agent(server.url), history_key="messages").run(prompt="c", state={"messages": kept})
    assert ("'messages'" in str(error(result)), server.requests) == (True, [])


async def test_the_inspector_reads_the_conversation(library, server):
    server.script = in_turn(calls(look_up={"order": 1}), calls(refund={"amount": 40}), "All done.")
    flow = alone(Desk().clerk(library, server), history_key="messages")
    done = await answer(flow, await flow.run(prompt="Help."), {"amount": 5})
    log = await flow.checkpoint_store.journal.log(done.run_id, whole=True)

    [conversation] = conversations_in(Story(log), "work")
    first, second, last = conversation.turns
    assert [(each.kind, each.content) for each in first.told] == [("instructions", "Be brief."), ("prompt", "Help.")]
    assert (first.model, first.tools[0].arguments, first.tools[0].outcome) == ("gpt-4o", {"order": 1}, "result")
    [refund] = second.tools
    assert (second.told, refund.ran_with, refund.content) == ([], {"amount": 5}, "Refunded 5.")
    assert ([each.content for each in last.said], conversation.usage.requests) == (["All done."], 3)
