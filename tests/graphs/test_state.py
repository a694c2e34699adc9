import asyncio
import copy
import heapq
import json
import operator

import pytest

from tests.graphs.kit import Hold, abandon, answer, attempts, graph, history, launch, reaches, until, writes
from waypost import Replace, WorkflowEdge, WorkflowFunctionResult, resume_workflow


def extend_in_place(current, written):
    current.extend(written)
    return current


async def test_a_step_sees_the_state_of_its_start_through_attempts_and_owners(step, store):
    hold = Hold()

    async def slow(ctx):
        await hold(ctx)
        if ctx.attempt == 1:
            raise OSError
        return dict(ctx.state)

    steps = [step("slow", slow, retry_policy=attempts(2)), step("quick", writes(price=2, added=True))]
    flow = graph(steps, checkpoint_store=store)
    task, run_id = await launch(flow, state={"price": 1})
    await reaches(flow, run_id, "quick")
    assert dict(step.calls("slow")[0].state) == {"price": 1}
    await abandon(task)
    hold.release()
    result = await resume_workflow(flow, run_id)
    assert (result.state["slow"], result.state["price"]) == ({"price": 1}, 2)


async def test_changing_what_was_read_or_returned_changes_no_checkpoint(step, store):
    first, returned = {"given": [1]}, [{"n": 1}]

    def meddle(ctx):
        returned[0]["n"] = 2
        first["given"].append(2)
        ctx.state["a"][0]["n"] = 3
        ctx.state["given"].append(3)
        return True

    def meddling_condition(ctx):
        ctx.source_output.clear()
        return meddle(ctx)

    steps = [step("a", returned), step("b", meddle), step("c", lambda ctx: [ctx.state["given"], ctx.state["a"]])]
    flow = graph(steps, WorkflowEdge("a", "b", meddling_condition), "b>c", checkpoint_store=store)
    result = await flow.run(state=first)
    assert result.state["c"] == [[1], [{"n": 1}]]
    before = copy.deepcopy(await history(flow, result))
    for state in result.state, result.session.state, result.checkpoint.state, (await history(flow, result))[-1].state:
        assert state["a"] == [{"n": 1}]
        state["a"].clear()
    result.step_results[0].output.output.clear()
    assert await history(flow, result) == before


async def test_a_retry_does_not_see_what_the_last_attempt_changed(step):
    def work(ctx):
        ctx.state["log"].append(ctx.attempt)
        return ctx.state["log"] if ctx.attempt == 3 else 1 / 0

    assert (await graph([step("a", work, retry_policy=attempts(3))]).run(state={"log": []})).state["a"] == [3]


@pytest.mark.parametrize("change", [lambda s: operator.setitem(s, "k", 2), lambda s: operator.delitem(s, "k")])
async def test_assigning_to_the_state_raises_and_says_what_to_do(step, change):
    result = await graph([step("a", lambda ctx: change(ctx.state))]).run(state={"k": 1})
    assert (result.status, result.state) == ("failed", {"k": 1})
    assert "output_key" in str(result.error)


async def test_steps_in_order_may_share_a_key(step):
    steps = [step("a", output_key="k"), step("b"), step("c", output_key="k")]
    assert (await graph(steps, "a>b>c").run(state={"k": 0})).state["k"] == "c"


@pytest.mark.parametrize("timing", [{}, {"max_concurrency": 1}, {"interrupt_before": ["right"]}], ids=str)
@pytest.mark.parametrize("right", [writes(k=2), writes(k=1), writes(k=Replace(2))], ids=["other", "same", "replace"])
async def test_unordered_writes_of_one_key_fail_the_run_however_they_were_timed(step, timing, right):
    flow = graph([step("left", 1, output_key="k"), step("right", right, error_policy="continue")], **timing)
    result = await flow.run()
    result = await answer(flow, result) if result.interrupts else result
    assert result.status == "failed"
    assert all(name in str(result.error) for name in ("'k'", "'left'", "'right'"))


async def test_a_write_must_be_ordered_with_every_other_write(step):
    steps = [step("a", output_key="k"), step("b", output_key="k"), step("c", output_key="k")]
    assert (await graph(steps, "a>b", "a>c").run()).status == "failed"


@pytest.mark.parametrize("reducer", [operator.add, lambda current, written: current + written, extend_in_place])
async def test_a_reducer_applies_in_commit_order_and_its_result_is_stored(step, store, reducer):
    hold = Hold(["slow"])
    steps = [step("slow", hold, output_key="log"), step("quick", writes(log=["quick"]))]
    flow = graph(steps, reducers={"log": reducer}, checkpoint_store=store)
    task, run_id = await launch(flow, state={"log": ["first"]})
    await reaches(flow, run_id, "quick")
    hold.release()
    checkpoints = await history(flow, await task)
    assert checkpoints[0].state["log"] == ["first"]
    assert checkpoints[-1].state["log"] == (await task).state["log"] == ["first", "quick", "slow"]
    assert checkpoints[-1].nodes["slow"].output == ["slow"]


@pytest.mark.parametrize(
    ("reducer", "values", "expected"),
    [
        (lambda current, written: 1 / 0, [5], 5),
        (operator.add, [1, 2, 3], 6),
        (lambda current, n: heapq.heappush(current["a"], n) or current, [{"a": [3]}, 1, 2], {"a": [1, 3, 2]}),
        (lambda current, n: heapq.heapreplace(current[0], n) and current, [[[1]], 1.0, True], [[True]]),
        (lambda current, _: current[1].insert(0, current[0].pop()) or current, [[[1, 2], []], 0], [[1], [2]]),
        (operator.or_, [{"a": 1}, {"b": 2}, {"a": 3}], {"a": 3, "b": 2}),
        (lambda current, written: (current + written)[-2:], [[1], [2], [3]], [2, 3]),
        (lambda current, written: (*written, *current), [[1], [2]], [2, 1]),
        (lambda current, written: [current[0].update(written) or current[0]], [[{"a": 1}], {"a": 2}], [{"a": 2}]),
        (lambda current, written: copy.deepcopy(current) + written, [[{"a": [1]}], [2]], [{"a": [1]}, 2]),
        (lambda current, written: [*current, json.dumps(current)], [[{"a": 1}], 0], [{"a": 1}, '[{"a": 1}]']),
        (lambda current, written: [*current, isinstance(current[0], dict)], [[{}], 0], [{}, True]),
        (lambda current, written: {**current, **written}, [{"a": [1]}, {"b": 2}, {"a": [3]}], {"a": [3], "b": 2}),
        (lambda current, written: written | current, [{"a": 1}, {"b": 2, "a": 3}], {"b": 2, "a": 1}),
        (
            lambda current, written: {"a": current["a"].append(written) or current["a"]},
            [{"a": []}, 1, 2],
            {"a": [1, 2]},
        ),
        (lambda current, written: {"n": [*current["n"], written]}, [{"n": [], "old": 0}, 1, 2], {"n": [1, 2]}),
        (lambda current, written: [written, *current[1:], current[0]], [[[0]], [1], [2]], [[2], [0], [1]]),
        (operator.add, [[1], Replace([2]), [3]], [2, 3]),
        (operator.add, [[1], WorkflowFunctionResult(Replace([2]))], [2]),
        (operator.add, [[1], writes(k=Replace([]))], []),
    ],
)
async def test_a_reducer_merges_every_write_of_a_key_that_exists_but_replace(step, reducer, values, expected):
    steps = [step(str(number), value, output_key="k") for number, value in enumerate(values)]
    flow = graph(steps, ">".join(each.name for each in steps), reducers={"k": reducer})
    result = (await flow.run()).raise_for_status()
    assert repr(result.state["k"]) == repr((await history(flow, result))[-1].state["k"]) == repr(expected)


async def test_state_updates_bypass_the_reducer(step):
    flow = graph([step("a", [3], output_key="k")], reducers={"k": operator.add}, interrupt_before=["a"])
    assert (await answer(flow, await flow.run(state={"k": [1]}), state_updates={"k": [2]})).state["k"] == [2, 3]


@pytest.mark.parametrize("reducer", [lambda current, written: 1 / 0, lambda current, written: {*current}])
async def test_a_broken_reducer_fails_the_step_and_none_of_its_writes_land(step, reducer):
    result = await graph([step("a", writes(other=1, k=[2]))], reducers={"k": reducer}).run(state={"k": [1]})
    assert (result.status, result.state) == ("failed", {"k": [1]})


async def test_concurrent_runs_of_one_workflow_keep_their_own_state(step, store):
    hold = Hold()
    steps = [step("a", hold), step("b", lambda ctx: ctx.state["log"], output_key="log")]
    flow = graph(steps, "a>b", reducers={"log": extend_in_place}, checkpoint_store=store)
    tasks = [(await launch(flow, str(number), state={"log": [number]}))[0] for number in range(5)]
    await until(lambda: hold.entered == 5)
    hold.release()
    assert [(await task).state["log"] for task in tasks] == [[number] * 2 for number in range(5)]


async def test_a_step_that_fails_before_it_starts_races_for_its_key_like_any_other(step):
    steps = [step("a", output_key="k"), step("wait", lambda ctx: asyncio.sleep(0.01)), step("slow", Hold())]
    steps.append(step("each", for_each="missing", output_key="k", error_policy="capture"))
    assert "'a' and 'each' both write 'k'" in str((await graph(steps, "wait>each").run()).error)
