"""Attachments in workflow functions, tasks and typed answers."""

import dataclasses

import pydantic
import pytest

from tests.attachments.kit import log_bytes, note, photo
from tests.workers.kit import chain
from waypost import (
    Attachment,
    Context,
    WorkflowClient,
    WorkflowInterruptError,
    WorkflowStep,
    resume_workflow,
    task,
    workflow,
)


@dataclasses.dataclass
class Scan:
    page: Attachment


class Claim(pydantic.BaseModel):
    page: Attachment


async def test_a_task_takes_and_returns_one_and_a_replay_reads_it(store):
    calls = []

    @task
    def crop(picture: Attachment) -> Scan:
        calls.append(picture.name)
        return Scan(Attachment(picture.read_sync()[:-1], name=f"cropped {picture.name}"))

    @workflow(checkpoint_store=store)
    async def twice(ctx: Context, picture: Attachment) -> Scan:
        once = await crop(picture)
        await ctx.interrupt("go on", once)
        return await crop(once.page)

    run = await twice.with_args(photo()).run()
    result = await resume_workflow(twice, run.run_id, interrupt_id=run.interrupts[0].interrupt_id)
    assert await result.value.page.read() == (await photo().read())[:-2]
    assert calls == ["cat.png", "cropped cat.png"]
    assert await log_bytes(store) < 10_000


@pytest.mark.parametrize("schema", [Attachment, Scan, Claim])
async def test_a_question_can_ask_for_one(store, schema):
    async def ask(ctx):
        answer = await ctx.interrupt("receipt", schema=schema)
        return (await getattr(answer, "page", answer).read()).decode()

    flow, client = chain(store, ask), WorkflowClient(store)
    run = await flow.run()
    [question], wrap = run.interrupts, (lambda value: value) if schema is Attachment else lambda value: {"page": value}
    with pytest.raises(WorkflowInterruptError):
        await client.answer(run.run_id, question.interrupt_id, wrap("receipt.png"))
    await client.answer(run.run_id, question.interrupt_id, wrap(note("paid")))
    assert (await resume_workflow(flow, run.run_id)).text == "paid"


async def test_a_template_s_long_text_is_not_stored_again_beside_its_file(store):
    async def parts(ctx):
        return [len(ctx.input[0]), (await ctx.input[1].read()).decode()]

    step = WorkflowStep("parts", executor=parts, input_template="{text} {item}", for_each="files", output_key="out")
    result = await chain(store, step).run(state={"text": "x" * 100_000, "files": [note("a"), note("b")]})
    assert result.state["out"] == [[100_001, "a"], [100_001, "b"]]
    assert await log_bytes(store) < 120_000


async def test_a_child_gets_one_and_its_parent_keeps_the_one_that_it_returns(store):
    @task
    async def shout(text: Attachment) -> Attachment:
        return note((await text.read()).decode().upper())

    @workflow(checkpoint_store=store)
    async def child(ctx: Context, text: Attachment) -> Attachment:
        return await shout(text)

    @workflow(checkpoint_store=store)
    async def parent(ctx: Context) -> Attachment:
        started = await ctx.start(child.with_args(note("quiet")))
        return await started.result()

    result, client = await parent.run(), WorkflowClient(store)
    [summary] = await client.runs(parent=result.run_id)
    await client.delete(summary.run_id)
    assert await result.value.read() == b"QUIET"
