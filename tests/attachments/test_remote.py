"""Attachments on their way to a step on another machine, and back. tests/engines has this with the real engines."""

import json

import pytest

from tests.attachments.kit import PHOTO_BYTES, count_reads, note, photo, stored_bytes
from tests.workers.kit import chain
from waypost import (
    Attachment,
    CallbackWorkflowAdapter,
    InMemoryWorkflowCheckpointStore,
    ValidationError,
    WorkflowStep,
    WorkflowStepOutcome,
    WorkflowStepRequest,
    resume_workflow,
)
from waypost.runtime.jobs.step_host import StepHost


class Line:
    """An adapter that passes nothing but JSON text to its worker."""

    backend, capabilities, takes_every_step = "line", CallbackWorkflowAdapter("line", print).capabilities, True

    def __init__(self, workflow, max_request_bytes=10**9):
        self.host, self.sizes, self.max_request_bytes = StepHost([workflow]), [], max_request_bytes

    async def dispatch(self, request):
        text = request.to_json()
        reply = (await self.host.dispatch(WorkflowStepRequest.from_json(text))).to_json()
        self.sizes += [len(text), len(reply)]
        return WorkflowStepOutcome.from_json(reply)


async def mirror(ctx):
    made = await ctx.once("make", note, "made")
    answer = await ctx.interrupt("which", [note("shown")])
    turned = Attachment((await ctx.input[0].read())[::-1], name="turned.png")
    return [turned, ctx.input[0], (await made.read() + await answer.read()).decode()]


@pytest.mark.parametrize("shared", [True, False])
async def test_files_go_there_and_back(store, shared):
    flow = chain(store, WorkflowStep("mirror", executor=mirror, output_key="out"))
    line = Line(flow if shared else flow.with_store(InMemoryWorkflowCheckpointStore()))
    run = await (flow := flow.with_adapter(line)).run(prompt=photo())
    [question] = run.interrupts
    assert await question.payload[0].read() == b"shown"
    result = await resume_workflow(flow, run.run_id, interrupt_id=question.interrupt_id, resume_value=note(" here"))
    turned, same, text = result.state["out"]
    assert (await turned.read(), await same.read(), text) == (PHOTO_BYTES[::-1], PHOTO_BYTES, "made here")
    assert await stored_bytes(store) == 2 * len(PHOTO_BYTES) + len("made here" + "shown")
    assert max(line.sizes) < (10_000 if shared else 1.4 * len(PHOTO_BYTES))


async def test_a_file_that_is_too_large_to_send_fails_only_the_step_that_reads_it(store, monkeypatch):
    def read_small(ctx):
        return ctx.state["small"].read_sync().decode()

    def read_large(ctx):
        return len(ctx.state["large"].read_sync())

    reads, flow = count_reads(monkeypatch), chain(store, read_small, read_large)
    line = Line(flow.with_store(InMemoryWorkflowCheckpointStore()), max_request_bytes=100_000)
    result = await flow.with_adapter(line).run(state={"large": photo(), "small": note("fits")})
    assert (result.step_results[0].output_text, {digest for digest, _ in reads}) == ("fits", {note("fits").digest})
    assert "Give the engine's worker the run's store" in str(result.error)


def test_an_envelope_whose_file_was_altered_is_refused():
    payload = WorkflowStepRequest("flow", "1", "digest", "run", "step", "step", input=note("a")).to_dict()
    assert WorkflowStepRequest.from_dict(payload).input.read_sync() == b"a"
    with pytest.raises(ValidationError, match="does not match its digest"):
        WorkflowStepRequest.from_json(json.dumps(payload).replace('"YQ=="', '"Yg=="'))
