"""What runs take in a SQLite file. benchmarks/suites/storage.py measures both stores."""

import operator

import pytest

from benchmarks import inputs
from waypost import LoopAgent, SequentialAgent, WorkflowStep, open_store


async def added_by(workflow, **state):
    async def size(tx):
        return (await tx.rows("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))[0][0]

    async with open_store("memory://", key=()) as store:
        before = await store.database.read(size)
        (await workflow.with_store(store).run(state=state)).raise_for_status()
        return await store.database.read(size) - before


async def count(ctx):
    return ctx.state["count"] + 1


@pytest.mark.parametrize("kind", ["chain", "loop", "items"])
async def test_a_trivial_step_takes_well_under_300_bytes(kind):
    steps = [WorkflowStep(f"step_{number}", count, output_key="count") for number in range(500)]
    if kind == "loop":
        workflow = LoopAgent(name=kind, steps=steps[:1], max_iterations=500)
    else:
        each = WorkflowStep("each", count, for_each="items", output_key="counts")
        workflow = SequentialAgent(name=kind, steps=steps if kind == "chain" else [each])
    assert await added_by(workflow, count=0, items=[0] * 500) / 500 < 230


async def test_a_conversation_of_real_prose_takes_less_than_its_own_size():
    texts = inputs.conversation()

    async def say(ctx):
        return [{"role": "user", "content": texts[ctx.iteration - 1]}]

    steps, reducers = [WorkflowStep("say", say, output_key="messages")], {"messages": operator.add}
    workflow = LoopAgent(name="chat", steps=steps, reducers=reducers, max_iterations=len(texts))
    assert await added_by(workflow, messages=[]) < len("".join(texts))
