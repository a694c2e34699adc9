import dataclasses
import json
from pathlib import Path
from urllib.parse import quote

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI

from tests.ui import flows
from tests.ui.calling import TOKEN, approval, caller
from tests.ui.flows import failing, gated, pay, payment, run
from waypost import (
    Schedule,
    ValidationError,
    Worker,
    WorkflowBuilder,
    WorkflowClient,
    open_store,
    upgrade_workflow,
    workflow_checkpoint_from_json,
)
from waypost.runtime.schedules.ticker import Ticker
from waypost.ui import create_app
from waypost.ui.inspector import Inspector

SAMPLE = Path(__file__).parents[1] / "samples/run-v2.jsonl"


@pytest.fixture
async def memory():
    async with open_store("memory://") as opened:
        yield opened


def api_of(store, *workflows):
    return caller(create_app(store, workflows=workflows, token=TOKEN))


async def finish(store, workflow, run_id, **options):
    async with Worker([workflow.with_store(store)], **options):
        return await WorkflowClient(store).wait(run_id, until_finished=True)


async def test_runs_are_filtered_searched_and_paged(store):
    first = (await run(payment, store, idempotency_key="order-1")).run_id
    second = (await run(gated, store, idempotency_key="100%")).run_id
    api = api_of(store)

    async def found(**filters):
        return [each["run_id"] for each in (await api.get("runs", params=filters)).json()["runs"]]

    assert await found() == await found(search="") == await found(since_ms=1) == [second, first]
    assert await found(workflow="payment") == await found(search="order") == await found(search=first[3:15]) == [first]
    assert await found(status="suspended") == await found(search="100%") == await found(search=second) == [second]
    assert await found(until_ms=1) == await found(search="0%0") == []
    assert await found(after=(await api.get("runs?limit=1")).json()["next"]) == [first]


async def test_an_answer_counts_once_and_a_run_without_a_worker_is_called_stranded(store):
    waiting, api = await run(gated, store), api_of(store)
    inbox = (await api.get("inbox")).json()
    assert [each["interrupt"]["payload"] for each in inbox["items"]] == [{"quote": 42}]
    assert inbox["stranded_run_ids"] == [waiting.run_id]

    path = f"runs/{waiting.run_id}/answer"
    head = (await api.post(path, json=approval(waiting))).json()
    assert (head["status"], head["stranded"]) == ("running", True)
    again = await api.post(path, json=approval(waiting, approved=False))
    assert (again.status_code, "already approved" in again.json()["detail"]) == (422, True)
    assert (await finish(store, gated, waiting.run_id)).text == "paid 42"


@pytest.mark.parametrize("verdict", [{}, {"aproved": False}, {"approved": "no"}, {"approved": True, "value": False}])
async def test_an_unclear_answer_approves_nothing(memory, verdict):
    waiting, api = await run(gated, memory), api_of(memory)
    body = {"interrupt_id": waiting.interrupts[0].interrupt_id, **verdict}
    assert (await api.post(f"runs/{waiting.run_id}/answer", json=body)).status_code == 422
    assert len((await api.get("inbox")).json()["items"]) == 1


async def test_a_fork_starts_from_the_edited_state_and_is_compared_with_its_source(store):
    source, api = (await run(payment, store)).run_id, api_of(store, payment)
    fork = (await api.post(f"runs/{source}/fork", json={"at": 0, "state": {"amount": 5}})).json()["run_id"]
    assert (await finish(store, payment, fork)).text == "paid 10"
    found = (await api.get("comparison", params={"left": source, "right": fork})).json()
    assert found["right"]["forked_from_run_id"] == source
    assert [(each["before"], each["after"]) for each in found["state"]] == [(21, 5), (42, 10), ("paid 42", "paid 10")]


async def test_a_fork_that_cannot_be_made_says_why_and_starts_nothing(memory):
    path = f"runs/{(await run(payment, memory)).run_id}/fork"
    rewired = WorkflowBuilder("payment").add_step(pay).build()
    for workflows, body, reason in [
        ([], {}, "waypost ui FILE.py"),
        ([rewired], {}, "quote"),
        ([payment], {"at": 99}, "no checkpoint 99"),
        ([payment], {"state": {}}, "cannot remove the state's key 'amount'"),
    ]:
        assert reason in (await api_of(memory, *workflows).post(path, json=body)).json()["detail"]
    assert len(await WorkflowClient(memory).runs()) == 1


async def test_a_second_retry_is_the_first(memory):
    path, api = f"runs/{(await run(failing, memory)).run_id}/retry", api_of(memory, failing)
    first, second = [(await api.post(path)).json()["run_id"] for _ in range(2)]
    assert first == second
    assert (await finish(memory, failing, first, deps="mended")).text == "through"
    assert (await api.post(f"runs/{first}/retry")).status_code == 409


async def test_history_that_was_compacted_or_deleted_is_no_longer_served(memory):
    run_id, api, client = (await run(payment, memory)).run_id, api_of(memory), WorkflowClient(memory)
    assert (await api.get(f"runs/{run_id}?at=1")).status_code == 200
    assert len((await api.get(f"runs/{run_id}/checkpoints")).json()) > 1
    await client.compact(run_id)
    assert (await api.get(f"runs/{run_id}?at=1")).status_code == 404
    assert len((await api.get(f"runs/{run_id}/checkpoints")).json()) == 1
    await client.delete(run_id)
    assert (await api.get(f"runs/{run_id}")).status_code == 404


async def test_before_an_upgrade_a_run_is_drawn_as_it_was(memory):
    async def audit(ctx):
        return None

    async def boxes(**at):
        digest = (await api.get(f"runs/{run_id}", params=at)).json()["definition_digest"]
        return {box["path"] for box in (await api.get(f"runs/{run_id}/diagram?digest={digest}")).json()["boxes"]}

    builder = WorkflowBuilder("growing").add_step(pay).interrupt_before("pay")
    run_id, api = (await run(builder.build(), memory)).run_id, api_of(memory)
    await upgrade_workflow(builder.add_step(audit, after="pay").build(checkpoint_store=memory), run_id)
    assert (await boxes(at=0), await boxes()) == ({"pay"}, {"pay", "audit"})


async def test_an_imported_run_is_shown_without_its_definition_whatever_its_id(memory):
    text, run_id = SAMPLE.read_text("utf-8"), "team/a b?#%"
    last = json.loads(text.splitlines()[-1])
    for line in text.replace(last["run_id"], run_id).splitlines():
        await memory.save(workflow_checkpoint_from_json(line))
    api, path = api_of(memory), f"runs/{quote(run_id, safe='')}"
    assert (await api.get(path)).json()["run_id"] == run_id
    assert {box["path"] for box in (await api.get(f"{path}/diagram")).json()["boxes"]} == set(last["nodes"])


async def test_bad_input_gets_a_sentence_and_never_a_server_error(store):
    waiting, api = await run(gated, store), api_of(store, gated)
    own, huge = f"runs/{waiting.run_id}", 10**30
    lists = ["limit=0", f"limit={huge}", f"after={huge}", "after=-1", "workflow=%00"]
    paths = [f"{page}?{query}" for page in ("runs", "inbox") for query in lists]
    paths += ["runs?status=lost", f"runs?since_ms={huge}", "runs?search=%00", "runs/nothing", "runs/%00", "runs//head"]
    paths += [
        f"{own}?at={huge}",
        f"{own}?at=x",
        f"{own}/step",
        f"{own}/diagram?digest=%00",
        "comparison?left=a&right=b",
    ]
    answers = {path: await api.get(path) for path in paths}
    for action, body in [
        ("answer", "{"),
        ("answer", r'{"interrupt_id": "\ud800", "approved": true}'),
        ("answer", r'{"\ud800": 1}'),
        ("answer", json.dumps(approval(waiting, value=float("nan")))),
        ("fork", '{"at": -1}'),
        ("fork", '{"at": 0, "state": {"amount": NaN}}'),
        ("fork", r'{"at": 0, "state": {"amount": 1, "\ud800": 1}}'),
        ("fork", '{"state": []}'),
        ("cancel", '{"reason": 1}'),
    ]:
        answers[body] = await api.post(f"{own}/{action}", content=body, headers={"Content-Type": "application/json"})
    assert {asked: each.status_code for asked, each in answers.items() if not each.is_client_error} == {}
    assert all(isinstance(each.json()["detail"], str) for each in answers.values())


async def test_the_openapi_description_fits_every_answer(memory):
    waiting, failed = await run(gated, memory), await run(failing, memory)
    api = api_of(memory, gated, failing)
    described = (await api.get("../openapi.json")).json()
    OpenAPI.model_validate(described)
    query = {"path": "quote", "index": 0, "left": waiting.run_id, "right": failed.run_id}
    bodies = {"answer": approval(waiting), "signal": {"name": "paid"}}
    bodies["steer_schedule"] = {"name": "nightly", "action": "pause"}
    await Ticker(memory, [Schedule("nightly", gated.with_store(memory), "0 2 * * *")]).register()
    del described["paths"]["/api/attachments/{digest}"]  # It answers with a file.
    for path, methods in described["paths"].items():
        for method, operation in methods.items():
            name = operation["operationId"]
            url = ".." + path.format(run_id=(failed if name == "retry" else waiting).run_id)
            answer = await api.request(method, url, params=query, json=bodies.get(name, {}))
            refusal = await api.request(method, url, headers={"Authorization": ""})
            assert (answer.status_code, refusal.status_code) == (200, 401), name
            for code, each in (("200", answer), ("4XX", refusal)):
                schema = operation["responses"][code]["content"]["application/json"]["schema"]
                jsonschema.Draft202012Validator({**schema, "components": described["components"]}).validate(each.json())
            assert set(operation["responses"]) == {"200", "4XX"}
            assert operation["description"] and operation["security"]


async def test_the_store_is_named_without_its_password_or_the_working_directory(postgres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with open_store("runs.db") as store:
        assert (await api_of(store).get("about")).json()["store"] == "runs.db"
    async with open_store(postgres.dsn) as store:
        about = await api_of(store).get("about")
        assert (about.status_code, postgres.password in about.text) == (200, False)


def test_a_builder_in_place_of_a_workflow_is_refused():
    with pytest.raises(ValidationError, match=r"builder\.build\(\)"):
        create_app(workflows=WorkflowBuilder("unbuilt"))


async def test_a_checkpoint_with_an_id_of_its_own_can_be_forked(store, memory):
    done = await run(payment, memory)
    for checkpoint in await memory.list_checkpoints(done.run_id):
        given = dataclasses.replace(checkpoint, checkpoint_id=f"theirs-{checkpoint.sequence}")
        await store.append(given, expected_sequence=given.sequence - 1 if given.sequence else None)
    fork = await Inspector(store, payment).fork(done.run_id, 1)
    assert (await store.load_latest(fork)).forked_from_checkpoint_id == "theirs-1"


async def test_a_retry_that_would_start_nothing_is_refused_beforehand(store):
    run_id, api = (await run(failing, store)).run_id, api_of(store, failing)
    retry_id = (await api.post(f"runs/{run_id}/retry")).json()["run_id"]
    await WorkflowClient(store).delete(retry_id, force=True)
    for action, body in ("forecast", {"action": "retry"}), ("retry", {}):
        refusal = await api.post(f"runs/{run_id}/{action}", json=body)
        assert (refusal.status_code, "has since been deleted" in refusal.text) == (409, True)


async def test_a_forecast_follows_an_edit_that_opens_another_way(memory):
    builder = WorkflowBuilder("choosing").add_step(flows.quote).add_step(pay)
    workflow = builder.add_edge("quote", "pay", condition=lambda ctx: ctx.state["quote"] < 10).build()
    path, api = f"runs/{(await run(workflow, memory)).run_id}/forecast", api_of(memory, workflow)
    untouched, edited = [(await api.post(path, json={"updates": each})).json() for each in ({}, {"quote": 1})]
    assert (untouched["nothing_runs"], edited["nothing_runs"], edited["fresh"]) == (True, False, ["pay"])
