"""What a signed link shows and permits, and what it does not."""

import asyncio
from typing import Annotated

import pydantic
import pytest

from tests.attachments.kit import note
from tests.ui.calling import TOKEN, caller
from tests.workers.kit import HOUR_MS, chain, draft, gated, send
from waypost import (
    InMemoryWorkflowCheckpointStore,
    ValidationError,
    WorkflowClient,
    WorkflowInterruptError,
    WorkflowRunNotFoundError,
    clock,
    resume_workflow,
)
from waypost.ui import create_app, create_question_app


async def holder(store, run, index=0, app=None, **options):
    """A caller with the link to one of the run's questions."""
    interrupt_id = run.interrupts[index].interrupt_id
    link = await WorkflowClient(store).question_link(run.run_id, interrupt_id, base_url="http://localhost/", **options)
    page, token = link.split("#")
    return caller(app or create_question_app(store), token=token, base=page)


def approval(run, index=0, **changes):
    return {"interrupt_id": run.interrupts[index].interrupt_id, "approved": True, **changes}


async def two_questions(ctx):
    await asyncio.gather(ctx.interrupt("sign", [note("contract")]), ctx.interrupt("salary", [note("payslip")]))


async def test_it_shows_its_question_and_nothing_else_and_reading_changes_nothing(store):
    run = await gated(store, draft, send, reason="Send it?").run(prompt="private", state={"card": "private"})
    app = create_app(store, token=TOKEN)
    phone = await holder(store, run, app=app)
    for path in "", "api/question", "js/linked.js", "api/answer?approved=true":
        response = await phone.get(path)
        assert response.status_code == (405 if "answer" in path else 200)
        assert "private" not in response.text and "default-src 'none'" in response.headers["content-security-policy"]
    shown = (await phone.get("api/question")).json()["question"]
    assert (shown["title"], shown["metadata"]) == ("Send it?", {"kind": "gate", "deadline_ms": None})
    assert (await WorkflowClient(store).summary(run.run_id)).sequence == run.checkpoint.sequence

    # Neither token opens the other's door, and alone it has no other door.
    assert (await phone.get("http://localhost/api/runs")).status_code == 401
    assert (await caller(app, base="http://localhost/question/").get("api/question")).status_code == 401
    alone = await holder(store, run)
    for path in "/", "/index.html", "/api/runs", "/docs", "/openapi.json", "/question/index.html", "/question/docs":
        assert (await alone.get(f"http://localhost{path}")).status_code == 404


async def test_the_gate_of_an_entry_step_shows_the_prompt_and_the_state_only_in_the_inspector(store):
    run = await gated(store, send).run(prompt="private", state={"card": "private"})
    app = create_app(store, token=TOKEN)
    assert "private" in (await caller(app).get("http://localhost/api/inbox")).text
    phone = await holder(store, run, app=app)
    for response in await phone.get("api/question"), await phone.post("api/answer", json=approval(run)):
        assert response.status_code == 200 and "private" not in response.text


async def test_it_answers_its_own_question_once_under_its_own_name(store):
    run = await chain(store, two_questions).run()
    phone, contract, payslip = await holder(store, run, by="Ada"), note("contract"), note("payslip")
    assert (await phone.get(f"api/attachments/{contract.digest}")).content == b"contract"
    assert (await phone.get(f"api/attachments/{payslip.digest}")).status_code == 404
    for body, status in [
        (approval(run, 1), 422),
        (approval(run, value=payslip), 400),
        (approval(run, approved="no"), 400),
        (approval(run, value="x" * 2**20), 413),
    ]:
        assert (await phone.post("api/answer", json=body)).status_code == status
    assert len(await WorkflowClient(store).inbox()) == 2

    answered = await phone.post("api/answer", json=approval(run, value="yes", by="The boss"))
    assert answered.json()["decision"].items() >= {"verdict": "answered", "by": "Ada"}.items()
    late = await phone.post("api/answer", json=approval(run, approved=False))
    assert (late.status_code, late.json()) == (422, {"detail": "This question is no longer open."})
    assert [item.interrupt for item in await WorkflowClient(store).inbox()] == run.interrupts[1:]

    await WorkflowClient(store).delete(run.run_id, force=True)
    assert (await phone.get("api/question")).json() == {"detail": "This question no longer exists."}


async def test_it_follows_a_question_that_is_asked_anew(store):
    class Payment(pydantic.BaseModel):
        cents: Annotated[int, pydantic.AfterValidator(lambda cents: int(str(cents), 2))]

    async def pay(ctx):
        await ctx.interrupt("payment", schema=Payment)
        await ctx.interrupt("another")

    run = await (flow := chain(store, pay)).run()
    phone = await holder(store, run)
    await phone.post("api/answer", json=approval(run, value={"cents": 2}))
    again = await resume_workflow(flow, run.run_id)
    standing = (await phone.get("api/question")).json()
    assert (standing["decision"], standing["question"]["form"]["preset"]) == (None, {"cents": 2})
    assert (await phone.post("api/answer", json=approval(again, value={"cents": 1}))).status_code == 200
    later = await resume_workflow(flow, run.run_id)
    assert (await phone.post("api/answer", json=approval(later))).status_code == 422


async def test_a_time_that_takes_no_zone_is_marked_so_for_its_picker(store):
    class Meeting(pydantic.BaseModel):
        local: pydantic.NaiveDatetime
        zoned: pydantic.AwareDatetime

    async def plan(ctx):
        await ctx.interrupt("meeting", schema=Meeting)

    phone = await holder(store, await chain(store, plan).run())
    fields = (await phone.get("api/question")).json()["question"]["form"]["schema"]["properties"]
    assert [each["format"] for each in fields.values()] == ["date-time-local", "date-time"]


async def test_an_answer_after_the_deadline_is_told_so(store, monkeypatch):
    monkeypatch.setattr(clock, "skipped_ms", 0)
    run = await gated(store, send, timeout_ms=HOUR_MS).run()
    phone = await holder(store, run)
    clock.jump(HOUR_MS)
    late = await phone.post("api/answer", json=approval(run))
    assert late.status_code == 422
    assert (await phone.get("api/question")).json()["decision"]["verdict"] == "expired"


async def test_it_ends_with_its_time_or_its_key(store, monkeypatch):
    monkeypatch.setattr(clock, "skipped_ms", 0)
    run, client = await gated(store, send).run(), WorkflowClient(store)

    async def statuses(*phones):
        return [(await phone.get("api/question")).status_code for phone in phones]

    brief, old = await asyncio.gather(holder(store, run, expires_ms=HOUR_MS), holder(store, run))
    assert await statuses(brief, old) == [200, 200]
    clock.jump(HOUR_MS)
    assert "has expired" in (await brief.post("api/answer", json=approval(run))).json()["detail"]
    await client.rotate_link_key(grace_ms=HOUR_MS)
    new = await holder(store, run)
    assert await statuses(brief, old, new) == [401, 200, 200]
    clock.jump(HOUR_MS)
    assert await statuses(old, new) == [401, 200]
    await client.rotate_link_key()
    assert await statuses(new, await holder(store, run)) == [401, 200]
    assert len(await client.inbox()) == 1


async def test_a_link_that_is_altered_cut_or_from_another_store_is_refused():
    store, other = InMemoryWorkflowCheckpointStore(), InMemoryWorkflowCheckpointStore()
    phone = await holder(store, await gated(store, send).run())
    token = phone.headers["Authorization"].split()[1]
    foreign = (await holder(other, await gated(other, send).run())).headers["Authorization"].split()[1]
    altered = [token[:at] + ("b" if token[at] == "a" else "a") + token[at + 1 :] for at in range(0, len(token), 7)]
    for wrong in foreign, token[:-1], token.partition(".")[0], ".", "é.é", *altered:
        response = await phone.get("api/question", headers={"Authorization": f"Bearer {wrong}".encode()})
        assert response.status_code == 401


async def test_a_read_only_inspector_takes_no_answer_through_a_link():
    run = await gated(store := InMemoryWorkflowCheckpointStore(), send).run()
    phone = await holder(store, run, app=create_app(store, read_only=True))
    assert (await phone.post("api/answer", json=approval(run))).status_code == 403


async def test_mistakes_in_making_a_link():
    run = await gated(store := InMemoryWorkflowCheckpointStore(), send).run()
    link, interrupt_id = WorkflowClient(store).question_link, run.interrupts[0].interrupt_id
    for base_url in "ask.example.com", "ftp://example.com", "https://example.com/#token=abc", "https://[", None:
        with pytest.raises(ValidationError, match="base_url"):
            await link(run.run_id, interrupt_id, base_url)
    with pytest.raises(WorkflowInterruptError, match="has no question 'send'"):
        await link(run.run_id, "send", "https://example.com")
    with pytest.raises(WorkflowRunNotFoundError):
        await link("wf_none", interrupt_id, "https://example.com")
