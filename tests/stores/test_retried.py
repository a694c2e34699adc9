"""A failed run has one retry, also once that is deleted or the runs have moved."""

import asyncio
import io

import pytest

from waypost import SequentialAgent, WorkflowClient, open_store, retry_workflow
from waypost.calls.schemas import json_schema
from waypost.stores.transfer import export_runs, import_runs


class Shop:
    def __init__(self, store):
        self.up, self.paid = False, []
        self.flow = SequentialAgent(name="shop", steps=[self.connect, self.pay], checkpoint_store=store)

    def connect(self, ctx):
        was_up, self.up = self.up, True
        if not was_up:
            raise ConnectionError

    def pay(self, ctx):
        ctx.once("charge", self.paid.append, 40)


@pytest.mark.parametrize("queue", [False, True])
async def test_a_run_whose_retry_was_pruned_is_not_retried_again(store, queue, caplog):
    shop, client = Shop(store), WorkflowClient(store)
    failed = await shop.flow.run()
    retries = await asyncio.gather(*(retry_workflow(shop.flow, failed.run_id, queue=True) for _ in range(4)))
    [retry] = {each.run_id for each in retries}
    assert (await retry_workflow(shop.flow, failed.run_id)).run_id == retry
    await client.compact(failed.run_id)
    assert (await client.prune(status="completed")).run_ids == [retry]

    again = await retry_workflow(shop.flow, failed.run_id, queue=queue)
    assert (again.run_id, again.status, shop.paid) == (failed.run_id, "failed", [40])
    assert [run.run_id for run in await client.runs()] == [failed.run_id]
    assert f"it was retried as {retry}, which has since been deleted" in caplog.text


@pytest.mark.parametrize("exports", [["failed"], ["failed retry"], ["failed", "retry"], ["retry", "failed"]])
async def test_an_export_carries_that_a_run_was_retried(store, exports):
    shop = Shop(source := open_store("memory://"))
    ids = {"failed": (await shop.flow.run()).run_id}
    ids["retry"] = (await retry_workflow(shop.flow, ids["failed"])).run_id
    for names in exports:
        await export_runs(source, file := io.BytesIO(), [ids[name] for name in names.split()])
        await import_runs(store, file, json_schema)
    await WorkflowClient(store).prune(status="completed")
    again = await retry_workflow(shop.flow.with_store(store), ids["failed"])
    assert (again.run_id, shop.paid) == (ids["failed"], [40])
