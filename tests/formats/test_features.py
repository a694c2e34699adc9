"""What format 2 added, as it was frozen: every later release must open it whole, and continue its runs."""

import json
from types import SimpleNamespace

import pytest

from tests.agents.every_library.desk import Desk, heard
from tests.agents.libraries import LIBRARIES
from tests.agents.model_server import ModelServer
from tests.formats import agents, features
from tests.formats.freeze import contents
from tests.formats.kit import FOLDER, FROZEN
from tests.workers.kit import until
from waypost import Worker, WorkflowClient, cancel_workflow, resume_workflow
from waypost.runtime.links import read_permit


@pytest.fixture(params=[(version, name) for version in FROZEN if version > 1 for name in features.NAMESPACES], ids=str)
async def old(request, kind, restore):
    version, namespace = request.param
    expected = json.loads((FOLDER / str(version) / "features.json").read_text())[kind][namespace]
    async with features.opened(restore(version), namespace) as store:
        client = WorkflowClient(store)
        runs = {run.idempotency_key: run for run in await client.runs(limit=100)}
        done = ["alive", "mended"]

        async def go_on(flow, key, *answer):
            run_id = runs[key].run_id
            for value in answer:
                await client.answer(run_id, (await client.get(run_id)).interrupts[0].interrupt_id, value)
            return await resume_workflow(flow.with_store(store), run_id, deps=done)

        yield SimpleNamespace(store=store, client=client, runs=runs, expected=expected, go_on=go_on, done=done)


async def test_every_checkpoint_reads_as_it_was_written(old):
    assert await contents(old.store) == old.expected["runs"]
    assert not (await old.client.verify()).damaged
    [labelled] = await old.client.runs(tenant="acme", metadata={"team": "ops"})
    assert (labelled.idempotency_key, labelled.priority) == ("racing", 2)
    assert sum(each.usage.cost_usd or 0 for each in await old.client.spending()) == 0.5


async def test_the_runs_go_on_and_repeat_nothing(old):
    go_on, ids = old.go_on, {key: run.run_id for key, run in old.runs.items()}
    raced = await go_on(features.racing, "racing", "last")
    assert raced.value == ["fast", "slow", "instead", "True", "1.10", "price", "last"]
    assert (await go_on(features.child, "asking", "Ada")).value == "Ada"
    assert (await go_on(features.parent, "parent")).value == ["quick", "Ada"]
    assert (await go_on(features.interrupted, "interrupted")).value == ["first", "fatal"]
    assert (await go_on(features.edited("old"), "changed")).value == ["old", "gone"]
    assert (await go_on(features.scanned, "scanned", None)).value == len(features.SCAN)
    assert (await go_on(features.cycle, "cycle", None)).text == "publish draft 3"
    assert (await go_on(features.renamed, "upgraded", None)).text == "wired"
    assert [each.split()[2] for each in (await go_on(features.window, "window", None)).state["slide"]] == [
        *map(str, range(397, 402))
    ]
    assert not await old.client.signal(ids["meter"], "reading", 5, idempotency_key="first")
    await old.client.signal(ids["meter"], "reading", 0)
    assert (await go_on(features.meter, "meter")).value == 5
    assert (await go_on(features.thrifty, "thrifty", None)).value == "still refused"
    assert (await go_on(features.order, "undoing", None)).status == "failed"
    await cancel_workflow(features.order.with_store(old.store), ids["charged"], deps=old.done)
    assert (await go_on(features.order, "charged")).status == "cancelled"
    assert old.done[2:] == ["last", "Ada", "fatal", "publish draft 3", "refund charge 13", "refund charge 40"]


async def test_a_worker_takes_up_the_limit_the_backoff_and_the_notice(old, skipping_clock):
    patient, untold, told = old.runs["patient"], old.runs["untold"], []
    skipping_clock.advance(max(0, patient.updated_at_ms - skipping_clock.now_ms()))
    assert (await read_permit(old.store, old.expected["link"].rsplit("#")[-1].rsplit("/")[-1])).run_id == untold.run_id
    skipping_clock.advance(2 * features.WEEK_MS)
    served = [flow.with_store(old.store) for flow in (features.patient, features.gated)]
    async with Worker(served, on_question=told.append, deps=old.done):
        assert (await old.client.wait(patient.run_id)).value == ["limited 1", "limited 2", "flaky"]
        await until(lambda: untold.run_id in [notice.run_id for notice in told])
    assert sorted(old.done[2:]) == ["flaky", "limited 2"]
    assert (await old.client.schedules.get("yearly")).paused
    assert len(await old.client.schedules.ticks("yearly")) == 1


@pytest.mark.parametrize("version", [version for version in FROZEN if version > 1])
async def test_an_agent_of_each_library_goes_on_from_its_approval(version, kind, restore):
    async with features.opened(restore(version), "agents") as store:
        client = WorkflowClient(store)
        inbox = await client.inbox()
        assert [each.workflow_name for each in inbox] == list(LIBRARIES)
        for asked in inbox:
            await client.answer(asked.run_id, asked.interrupt.interrupt_id)
            with ModelServer(lambda request: "Done.") as server:
                flow = agents.chat(asked.workflow_name, desk := Desk(), server, store)
                assert ((await resume_workflow(flow, asked.run_id)).text, desk.calls) == ("Done.", [("refund", 40)])
            [request] = server.requests
            assert heard(request)[1:4] + heard(request)[-1:] == ["Hi.", "Hello.", "Refund order 7.", "Refunded 40."]
