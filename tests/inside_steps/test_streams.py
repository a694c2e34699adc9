import asyncio
import gc

import pytest

from tests.inside_steps.flows import TWICE, alone, output
from waypost import ValidationError, WorkflowClient, resume_workflow, stream_events
from waypost.runtime import events


def emitted(seen):
    return [event.data for event in seen if event.kind != "transition"]


async def test_events_arrive_while_the_step_still_runs(store):
    heard = asyncio.Event()

    async def work(ctx):
        ctx.emit({"done": 1})
        ctx.emit("Hel", kind="token")
        await heard.wait()
        return "Hello"

    stream, seen = alone(work, store).stream(), []
    async for event in stream:
        seen.append((event.kind, event.type or event.data, event.path, event.attempt, event.position))
        if event.kind == "token":
            heard.set()
    assert seen == [
        ("transition", "workflow-start", None, None, 0),
        ("transition", "workflow-step-start", "work", 1, 1),
        ("data", {"done": 1}, "work", 1, 1),
        ("token", "Hel", "work", 1, 1),
        ("transition", "workflow-step-finish", "work", 1, 2),
        ("transition", "workflow-finish", None, None, 3),
    ]
    assert output(await stream.result()) == "Hello"


async def test_an_event_names_its_item_and_attempt_also_from_a_plain_function():
    def work(ctx):
        ctx.emit(ctx.input)
        if ctx.attempt == 1:
            raise OSError("flaky")

    stream = alone(work, for_each="items", retry_policy=TWICE).stream(state={"items": ["a", "b"]})
    seen = [(event.path, event.attempt, event.data) async for event in stream if event.kind == "data"]
    assert sorted(seen) == [("work[0]", 1, "a"), ("work[0]", 2, "a"), ("work[1]", 1, "b"), ("work[1]", 2, "b")]


async def test_a_resume_streams_from_its_answer_on_with_no_gap(store):
    workflow = alone(lambda ctx: ctx.emit(ctx.interrupt("say")), store)
    stream = workflow.stream()
    seen = [event async for event in stream]
    waiting = await stream.result()
    interrupt_id = waiting.interrupts[0].interrupt_id
    resume = resume_workflow(workflow, waiting.run_id, interrupt_id=interrupt_id, resume_value="hi")
    seen += [event async for event in stream_events(resume)]

    history = await store.list_checkpoints(waiting.run_id)
    transitions = [(event.position, event.type) for event in seen if event.kind == "transition"]
    assert transitions == [(each.sequence, each.transition.type) for each in history]
    assert emitted(seen) == ["hi"]


async def test_a_reader_that_never_reads_stalls_nothing_and_loses_no_transition(monkeypatch):
    monkeypatch.setattr(events, "_MAX_WAITING_EVENTS", 10)

    async def work(ctx):
        for number in range(100):
            ctx.emit(number)
        return "done"

    stream = alone(work).stream()
    assert output(await stream.result()) == "done"
    seen = [event async for event in stream]
    assert emitted(seen) == list(range(8))
    assert [event.position for event in seen if event.kind == "transition"] == [0, 1, 2, 3]


@pytest.mark.parametrize("leaving", ["returns", "raises", "is cancelled"])
async def test_the_run_goes_on_after_its_reader_has_left(store, leaving):
    left, reading = asyncio.Event(), asyncio.get_running_loop().create_future()

    async def work(ctx):
        ctx.emit("early")
        await left.wait()
        ctx.emit("late")
        return "done"

    async def read():
        async for event in alone(work, store).stream():
            if event.kind == "data":
                reading.set_result(event.run_id)
                if leaving == "returns":
                    return
                if leaving == "raises":
                    raise BrokenPipeError

    reader = asyncio.create_task(read())
    run_id = await reading
    reader.cancel()
    await asyncio.gather(reader, return_exceptions=True)
    del reader
    gc.collect(0)
    left.set()
    assert output(await WorkflowClient(store).wait(run_id)) == "done"


async def test_a_reader_cannot_change_the_run_through_an_event():
    shared = {"items": [1]}

    async def work(ctx):
        ctx.emit(shared)
        await ctx.once("pause", asyncio.sleep, 0)
        return shared

    stream = alone(work).stream()
    async for event in stream:
        event.data.clear()
    assert output(await stream.result()) == {"items": [1]}


async def test_a_workflow_that_a_step_runs_by_hand_stays_out_of_the_stream():
    async def work(ctx):
        await alone(lambda inner: inner.emit("inner")).run()
        ctx.emit("outer")

    seen = [event async for event in alone(work).stream()]
    assert (emitted(seen), len({event.run_id for event in seen})) == (["outer"], 1)


async def test_a_failure_ends_the_stream_and_a_bad_call_raises_in_it():
    workflow = alone(lambda ctx: 1 / 0)
    *_, last = [event async for event in workflow.stream()]
    assert (last.status, last.data["error"]) == ("failed", "division by zero")
    with pytest.raises(ValidationError, match="prompt must be a string"):
        await anext(workflow.stream(prompt=3))


def test_streaming_needs_a_call():
    with pytest.raises(ValidationError, match="without await"):
        stream_events(alone(print))
