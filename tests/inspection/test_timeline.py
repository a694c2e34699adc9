import asyncio

from waypost import SequentialAgent, WorkflowRetryPolicy, WorkflowStep
from waypost.inspection.story import Story
from waypost.inspection.timeline import timeline_of
from waypost.testing import SkippingClock

MINUTE = 60_000


async def lanes_of(store, step, **state):
    result = await SequentialAgent(name="outer", steps=[step], checkpoint_store=store).run(state=state)
    story = Story(await store.journal.log(result.run_id, whole=True))
    return {lane.path: lane for lane in timeline_of(story).lanes}


async def test_a_backoff_is_no_work_of_the_workflow_around_it(store):
    async def flaky(ctx):
        if ctx.attempt == 1:
            raise ConnectionError

    step = WorkflowStep("call", executor=flaky, retry_policy=WorkflowRetryPolicy(2, 30 * MINUTE, 30 * MINUTE))
    with SkippingClock():
        lanes = await lanes_of(store, WorkflowStep("nested", SequentialAgent(name="inner", steps=[step])))
    _, backoff, _ = lanes["nested/call"].spans
    assert (backoff.label, backoff.end_ms - backoff.start_ms >= 30 * MINUTE) == ("Backoff before attempt 2", True)
    assert lanes["nested"].worked_ms == lanes["nested/call"].worked_ms < MINUTE
    assert {span.kind for span in lanes["nested"].spans} == {"holds"}


async def test_items_that_work_at_once_count_once_and_follow_their_map(store):
    together = asyncio.Barrier(3)

    async def work(ctx):
        await together.wait()
        await asyncio.sleep(0.02)

    lanes = await lanes_of(store, WorkflowStep("map", executor=work, for_each="items"), items=[1, 2, 3])
    whole, *items = lanes.values()
    assert [(lane.path, lane.depth) for lane in lanes.values()] == [("map", 0), *((f"map[{n}]", 1) for n in range(3))]
    assert max(lane.worked_ms for lane in items) <= whole.worked_ms < sum(lane.worked_ms for lane in items)
