import asyncio

import pytest

from tests.graphs.kit import Hold, abandon, answer, attempts, graph, launch, reaches, until, writes
from waypost import SequentialAgent, WorkflowStep, retry_workflow

ITEMS = {"items": [1, 2, 3]}


def inputs(step, name="each"):
    return [ctx.input for ctx in step.calls(name)]


async def test_results_are_in_item_order_however_they_finish(step, store):
    each = step("each", lambda ctx: asyncio.sleep((3 - ctx.input) / 100, [ctx.item_index, ctx.input]), for_each="items")
    result = await graph([each], checkpoint_store=store).run(state=ITEMS)
    assert result.state["each"] == [[0, 1], [1, 2], [2, 3]]


async def test_equal_items_get_keys_of_their_own(step):
    await graph([step("each", for_each="items")]).run(state={"items": [1, 1]})
    assert len({ctx.idempotency_key for ctx in step.calls("each")}) == 2


async def test_a_template_can_name_the_item(step):
    each = step("each", for_each="items", input_template="{item.name} in {place}")
    await graph([each]).run(state={"items": [{"name": "bees"}], "place": "May"})
    assert inputs(step) == ["bees in May"]


@pytest.mark.parametrize(("settings", "at_once"), [({}, 16), ({"max_concurrency": 3}, 3)])
async def test_only_so_many_items_run_at_once(step, settings, at_once):
    hold = Hold()
    flow = graph([step("each", hold, for_each="items", **settings)])
    task, run_id = await launch(flow, state={"items": list(range(40))})
    started = await reaches(flow, run_id, "each[0]", "running")
    assert len(started.nodes) == 1 + at_once
    hold.release()
    assert len((await task).state["each"]) == 40


async def test_an_empty_list_gives_an_empty_list_and_the_join_runs_once(step):
    flow = graph([step("each", for_each="items"), *step.each("aj")], "each>j", "a>j")
    assert ((await flow.run(state={"items": []})).state["each"], step.ran) == ([], ["a", "j"])


@pytest.mark.parametrize("state", [{}, {"items": "abc"}, {"items": {"a": 1}}])
async def test_what_is_no_list_fails_the_step_by_name(step, state):
    result = await graph([step("each", for_each="items")]).run(state=state)
    assert (result.status, step.ran) == ("failed", [])
    assert "list in state['items']" in str(result.error)


async def test_the_list_is_fixed_at_the_start_and_finished_items_do_not_repeat(step, store):
    hold = Hold()
    each = step("each", lambda ctx: hold(ctx) if ctx.input == 2 else "done", for_each="items", max_concurrency=1)
    flow = graph([each, step("meddle", writes(items=[]))], checkpoint_store=store)
    task, run_id = await launch(flow, state=ITEMS)
    await reaches(flow, run_id, "meddle")
    await until(lambda: hold.entered)
    await abandon(task)
    hold.release()
    assert (await flow.run(idempotency_key="key")).state["each"] == ["done", "released", "done"]
    assert inputs(step) == [1, 2, 2, 3]


async def test_retries_and_timeouts_apply_to_each_item(step):
    def work(ctx):
        return asyncio.sleep(60 if (ctx.input, ctx.attempt) == (2, 1) else 0, ctx.attempt)

    each = step("each", work, for_each="items", timeout_ms=300, retry_policy=attempts(2))
    assert (await graph([each]).run(state=ITEMS)).state["each"] == [1, 2, 1]


@pytest.mark.parametrize(("items", "status"), [([1, 0, 2], "completed"), ([0, 0, 2], "failed")])
async def test_up_to_max_failures_items_may_fail(step, store, items, status):
    each = step("each", lambda ctx: 2 / ctx.input, for_each="items", max_failures=1)
    result = await graph([each], checkpoint_store=store).run(state={"items": items})
    tolerated = [2.0, {"error": "division by zero", "step": "each[1]"}, 1.0]
    assert (result.status, result.state.get("each")) == (status, tolerated if status == "completed" else None)


async def test_a_retry_of_the_run_repeats_only_the_items_that_did_not_finish(step, store):
    each = step("each", lambda ctx: 6 // (ctx.input - ctx.deps), for_each="items", max_concurrency=1)
    flow = graph([each], checkpoint_store=store)
    failed = await flow.run(state=ITEMS, deps=2)
    assert ((await retry_workflow(flow, failed.run_id, deps=0)).state["each"], inputs(step)) == (
        [-6, 3, 2],
        [1, 2, 2, 3],
    )


async def test_a_workflow_under_it_has_a_private_state_and_gates_of_its_own(step, store):
    steps = [step("double", lambda ctx: ctx.state["item"] * 2), step("pay", lambda ctx: ctx.state["double"])]
    inner = SequentialAgent(name="inner", steps=steps, interrupt_before=["pay"])
    each = WorkflowStep("each", inner, for_each="items", output_key="paid", max_concurrency=1)
    flow = graph([each], checkpoint_store=store)
    waiting = await flow.run(state=ITEMS)
    assert [asked.node_name for asked in waiting.interrupts] == [f"each[{index}]/pay" for index in range(3)]
    await answer(flow, waiting, "each[2]/pay", state_updates={"double": 0})
    assert step.ran.count("pay") == 1
    await answer(flow, waiting, "each[0]/pay")
    assert (await answer(flow, waiting, "each[1]/pay")).state == ITEMS | {"paid": [2, 4, 0]}
