import asyncio

import pytest

from tests.attachments.test_remote import Line
from tests.undo.shop import chain, inner
from waypost import WorkflowClient, WorkflowStep, resume_workflow, workflow


class Recorded(Line):
    def __init__(self, workflow):
        super().__init__(workflow)
        self.sent = []

    async def dispatch(self, request):
        self.sent.append(request.node_id)
        return await super().dispatch(request)


async def test_undos_run_on_the_engine_too(memory, shop):
    shop.broken, charge = {"ship"}, shop.task("charge")
    boxed = WorkflowStep("box", inner(shop.step("fold")), undo=lambda ctx, output: shop.log.append("-box"))
    flow = chain(memory, shop.step("reserve"), WorkflowStep("pay", lambda ctx: charge()), boxed, shop.step("ship"))
    line = Recorded(flow)
    assert (await flow.with_adapter(line).run()).status == "failed"
    assert shop.log == ["reserve", "charge", "fold", "-box", "-charge", "-reserve"]
    assert [path.partition("//")[0] for path in line.sent if "//undo" in path] == ["box", "pay", "reserve"]


async def test_a_cancel_waits_for_a_remote_step_whose_calls_have_undos(memory, shop):
    reserve, charge, (begun, go) = shop.task("reserve"), shop.task("charge"), shop.hold("charge")

    async def pay(ctx):
        await reserve()
        await charge()

    flow, client = chain(memory, pay), WorkflowClient(memory)
    running = asyncio.create_task(flow.with_adapter(Line(flow)).run())
    await begun.wait()
    assert (await client.cancel((await client.runs())[0].run_id)).status == "running"
    await asyncio.sleep(0.25)
    go.set()
    assert ((await running).status, shop.log) == ("cancelled", ["reserve", "charge", "-charge", "-reserve"])


async def test_a_remote_step_may_not_make_a_call_that_a_cancel_could_lose(memory, shop):
    tasks = [shop.task("charge")]
    flow = chain(memory, WorkflowStep("pay", lambda ctx: tasks[0]()))
    result = await flow.with_adapter(Line(flow)).run()
    assert (result.status, shop.log) == ("failed", [])
    assert "Task 'charge' has an undo, but a cancel could cut off this step" in str(result.error)


async def test_a_result_that_an_engine_could_not_return_is_asked_about(memory):
    flow = chain(memory, WorkflowStep("charge", lambda ctx: object(), undo=lambda ctx, output: None))
    assert (await flow.with_adapter(Line(flow)).run()).interrupts[0].kind == "undo"


@pytest.mark.parametrize("crash", [False, True])
async def test_a_cancel_lets_a_workflow_functions_task_finish_on_the_engine(memory, shop, crash):
    charge, (begun, go) = shop.task("charge"), shop.hold("charge")

    @workflow(checkpoint_store=memory)
    async def checkout(ctx):
        await charge()

    line, client = Recorded(checkout), WorkflowClient(memory)
    flow = checkout.with_adapter(line)
    running = asyncio.create_task(flow.run())
    await begun.wait()
    if crash:
        running.cancel()
        await asyncio.wait([running])
    run_id = (await client.cancel((await client.runs())[0].run_id)).run_id
    running = asyncio.create_task(resume_workflow(flow, run_id)) if crash else running
    await asyncio.sleep(0.25)
    go.set()
    assert ((await running).status, shop.log) == ("cancelled", ["charge", "-charge"])
    assert (len(line.sent), len(set(shop.keys["charge"]))) == (2 + crash, 1)
