"""A turn that fails or is cancelled, beside pruning and a thread's queue."""

from typing import TypedDict

import pytest
from pydantic_ai import ModelMessage

from tests.agents.every_library.desk import Desk, heard
from tests.agents.libraries import PydanticAI
from tests.agents.model_server import calls, one_by_one
from tests.inside_steps.flows import alone, answer, output
from waypost import (
    SequentialAgent,
    ValidationError,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowStep,
    resume_workflow,
    start_workflow,
    task,
)

STOPPED = "[This turn was stopped before it was finished.]"


@pytest.mark.parametrize("how", ["failed", "cancelled"])
async def test_pruning_and_compacting_keep_it_until_a_later_turn_completes(server, store, how):
    last = 400 if how == "failed" else calls(look_up={"order": 1})
    server.script, desk = one_by_one("One.", "Two.", calls(refund={"amount": 4}), last, "Five."), Desk()
    agent, client = PydanticAI().agent(server.url, [desk.refund], guarded=[desk.look_up]), WorkflowClient(store)
    flow = alone(agent, store, history_key="messages")
    first, second, stopped = [(await flow.run(prompt=text, thread_id="t")).run_id for text in "123"]
    if how == "cancelled":
        await client.cancel(stopped)
    unbegun = await start_workflow(flow, prompt="4", thread_id="t")
    await client.cancel(unbegun)

    assert (await client.prune(older_than_ms=0)).run_ids == [first]
    with pytest.raises(WorkflowConflictError, match="holds the state of thread 't'"):
        await client.delete(stopped)
    for run_id in (second, stopped, unbegun):
        await client.compact(run_id)
    output(await flow.run(prompt="5", thread_id="t"))
    said = heard(server.requests[-1])
    assert said[:7] == ["1", "One.", "2", "Two.", "3", None, "Refunded 4."]
    assert said[-4:] == [STOPPED, "4", STOPPED, "5"]
    assert (await client.prune(older_than_ms=0)).run_ids == sorted([second, stopped, unbegun])


@pytest.mark.parametrize(("reply", "kept"), [("One.", "One."), (400, STOPPED)])
async def test_one_that_is_cancelled_in_the_queue_is_kept_once_in_its_place(server, store, reply, kept):
    server.script = one_by_one(reply, "Three.")
    flow = alone(PydanticAI().agent(server.url), store, history_key="messages")
    first, second = [await start_workflow(flow, prompt=text, thread_id="t") for text in "12"]
    await WorkflowClient(store).cancel(second)
    await resume_workflow(flow, first)
    output(await flow.run(prompt="3", thread_id="t"))
    assert [heard(request) for request in server.requests] == [["1"], ["1", kept, "2", STOPPED, "3"]]


def sorry(ctx):
    return "Try again later."


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("between", ["nothing", "a failure", "a cancel"])
async def test_the_tool_calls_before_a_handled_failure_are_kept_once(server, store, nested, between):
    failure = [400] if between == "a failure" else []
    server.script = one_by_one(calls(refund={"amount": 4}), 400, *failure, "Two.", "Three.")
    step = WorkflowStep("reply", PydanticAI().agent(server.url, [Desk().refund]), history_key="messages")
    if nested:
        step = WorkflowStep("reply", SequentialAgent(name="inner", steps=[step]))
    builder = WorkflowBuilder("chat").add_step(step).add_step(sorry).add_edge("reply", "sorry", on_error=True)
    flow, client = builder.build(checkpoint_store=store), WorkflowClient(store)
    first = await flow.run(prompt="1", thread_id="t")
    assert first.status == "completed"
    await client.compact(first.run_id)
    if between == "a cancel":
        await client.cancel(await start_workflow(flow, prompt="x", thread_id="t"))
    elif failure:  # It is handled too, and has called no tool.
        await flow.run(prompt="x", thread_id="t")

    for text in "23":
        await flow.run(prompt=text, thread_id="t")
    kept = ["x", STOPPED] if between == "a cancel" else []
    assert heard(server.requests[-1]) == ["1", None, "Refunded 4.", STOPPED, *kept, "2", "Two.", "3"]


@pytest.mark.parametrize(
    ("how", "told"),
    [
        ("refused", "those of its calls that have an undo were taken back"),
        ("handled", "only the following was taken back: the call 'book"),
        ("half left", "only the following was taken back: the call 'book"),
        ("left", "Done."),
    ],
)
async def test_the_next_turn_is_told_just_what_was_undone_after_its_agent_had_replied(server, how, told):
    @task
    async def book() -> str:
        return "Booked."

    @task
    async def pay() -> str:
        return "Paid."

    @book.undo
    async def release(result: str) -> None:
        assert how != "left"

    @pay.undo
    async def refund(result: str) -> None:
        assert "left" not in how

    def send(ctx):
        raise ConnectionError

    server.script = one_by_one(calls(book={}), calls(pay={}), "Done.", "Two.")
    steps = [WorkflowStep("reply", PydanticAI().agent(server.url, [book, pay]), history_key="messages"), send]
    flow = SequentialAgent(name="chat", steps=steps, interrupt_before=[] if how == "handled" else ["send"])
    if how == "handled":
        builder = WorkflowBuilder("outer").add_step(WorkflowStep("chat", flow)).add_step(sorry)
        flow = builder.add_edge("chat", "sorry", on_error=True).build()
    result = await flow.run(prompt="1", thread_id=how)
    while result.interrupts:
        result = await answer(flow, result, approved=False)

    await flow.run(prompt="2", thread_id=how)
    assert told in heard(server.requests[-1])[-2]
    assert ("'pay" in heard(server.requests[-1])[-2]) == (how == "handled")


def test_a_history_that_is_declared_as_the_librarys_classes_is_refused(server):
    class State(TypedDict):
        messages: list[ModelMessage]

    step = WorkflowStep("reply", PydanticAI().agent(server.url), history_key="messages")
    with pytest.raises(ValidationError, match=r"Declare it as list\[dict\[str, Any\]\]"):
        SequentialAgent(name="chat", steps=[step], state_type=State)
