"""Forks with edited state: choices are made whole, and a for_each runs the list that the state shows."""

import asyncio
import random

import pytest

from tests.graphs.kit import Hold, answer, flaky, graph, history, launch, until
from waypost import LoopAgent, WorkflowEdge, WorkflowStep, fork_workflow, resume_workflow, retry_workflow


def if_else(source="score"):
    return (
        WorkflowEdge(source, "accept", lambda ctx: ctx.state["risk"] < 5),
        WorkflowEdge(source, "escalate", lambda ctx: ctx.state["risk"] >= 5),
    )


def arms_of(state):
    return [name for name in ("accept", "escalate") if name in state]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("risk", "edited", "arm"), [(9, 1, "accept"), (1, 9, "escalate")])
async def test_an_edit_decides_an_if_else_again_until_an_arm_has_finished(step, nested, risk, edited, arm):
    steps = step.each(["score", "log", "accept", "escalate", "close"])
    flow = graph(steps, *if_else(), "score>log", "accept>close", "escalate>close")
    flow = graph([WorkflowStep("inner", flow)]) if nested else flow
    source = await flow.run(state={"risk": risk})
    for each in await history(flow, source):
        fork = await fork_workflow(
            flow, source.run_id, checkpoint_id=each.checkpoint_id, state_updates={"risk": edited}
        )
        assert (fork.status, fork.state["close"]) == ("completed", "close")
        assert arms_of(fork.state) == (arms_of(each.state) or [arm])


async def test_an_arm_that_is_decided_after_the_other_has_finished_does_not_see_the_edit(step, store):
    slow = Hold()
    steps = [step("score"), step("accept"), step("slow", lambda ctx: ctx.state.get("quick") or slow(ctx))]
    edges = WorkflowEdge("slow", "escalate", lambda ctx: False), *if_else()
    flow = graph([*steps, step("escalate")], *edges, checkpoint_store=store)
    task, run_id = await launch(flow, state={"risk": 1})
    await until(lambda: "accept" in step.ran)
    while "accept" not in (await store.load_latest(run_id)).state:
        await asyncio.sleep(0.001)
    fork = await fork_workflow(flow, run_id, state_updates={"risk": 9, "quick": True})
    first = (await history(flow, fork))[0].checkpoint_id
    second = await fork_workflow(flow, fork.run_id, checkpoint_id=first, state_updates={"risk": 8, "quick": "yes"})
    assert (arms_of(fork.state), fork.state["risk"], arms_of(second.state)) == (["accept"], 9, ["accept"])
    slow.release()
    await task


async def test_an_arm_with_finished_work_inside_stays_chosen(step):
    inner = graph([step("reserve"), step("accept", flaky(1))], "reserve>accept", name="inner")
    flow = graph([step("score"), WorkflowStep("accept", inner), step("escalate")], *if_else())
    fork = await fork_workflow(flow, (await flow.run(state={"risk": 1})).run_id, state_updates={"risk": 9})
    assert (fork.status, step.ran) == ("completed", ["score", "reserve", "accept", "accept"])


async def test_a_fork_that_changes_nothing_asks_no_condition_again(step):
    edges = WorkflowEdge("a", "b", lambda ctx: step.ran.append("asked") or True)
    flow = graph([step("a"), step("b", flaky(1))], edges)
    await fork_workflow(flow, (await flow.run(state={"n": 1})).run_id, state_updates={"n": 1})
    assert step.ran == ["a", "asked", "b", "b"]


async def test_a_retry_does_not_decide_half_of_a_choice_again(step):
    steps = [step("score"), step("accept"), step("escalate")]
    steps.append(step("rate", flaky(1), error_policy="continue"))
    edges = [WorkflowEdge("score", "accept", lambda ctx: "rate" not in ctx.state)]
    edges += [WorkflowEdge("score", "escalate", lambda ctx: "rate" in ctx.state)]
    flow = graph(steps, *edges, WorkflowEdge("rate", "escalate", lambda ctx: False))
    again = await retry_workflow(flow, (await flow.run()).run_id)
    assert (again.status, arms_of(again.state)) == ("completed", ["accept"])


async def test_the_arm_that_an_edit_opens_is_still_behind_its_gates(step):
    steps = [step("score"), step("accept"), step("escalate", flaky(1))]
    flow = graph(steps, *if_else(), interrupt_after=["score"])
    failed = await answer(flow, await flow.run(state={"risk": 9}))
    fork = await fork_workflow(flow, failed.run_id, state_updates={"risk": 1})
    assert (fork.status, arms_of(fork.state)) == ("suspended", [])
    assert arms_of((await answer(flow, fork)).state) == ["accept"]


async def test_an_edit_leaves_the_choices_in_finished_workflows(step):
    body = graph([step("a"), step("b")], WorkflowEdge("a", "b", lambda ctx: ctx.state["go"]), name="body")
    steps = [WorkflowStep("body", body), step("end", lambda ctx: ctx.state["go"] or 1 / (2 - ctx.iteration))]
    flow = LoopAgent(name="loop", steps=steps, max_iterations=3)
    fork = await fork_workflow(flow, (await flow.run(state={"go": False})).run_id, state_updates={"go": True})
    assert (fork.status, step.ran.count("b"), step.ran.count("a")) == ("completed", 1, 3)


def parsing(parsed, **settings):
    def parse(ctx):
        number = int(ctx.input)
        parsed.append(number)
        return number

    return WorkflowStep("parse", parse, for_each="rows", max_concurrency=1, output_key="numbers", **settings)


@pytest.mark.parametrize(
    ("rows", "parsed_again"),
    [("1234", [3, 4]), ("924", [9, 4]), ("24", [4]), ("0211", [0, 1]), ("", [])],
)
async def test_an_edited_list_is_the_one_that_runs_and_its_finished_items_stay(store, rows, parsed_again):
    flow = graph([parsing(parsed := [])], checkpoint_store=store)
    failed = await flow.run(state={"rows": [*"12x4"]})
    parsed.clear()
    fork = await fork_workflow(flow, failed.run_id, state_updates={"rows": [*rows]})
    assert (fork.state["numbers"], parsed) == ([*map(int, rows)], parsed_again)
    assert set((await store.load_latest(fork.run_id)).nodes) == {"parse", *(f"parse[{n}]" for n in range(len(rows)))}


async def test_a_list_that_is_edited_into_something_else_fails_the_step():
    flow = graph([parsing([])])
    fork = await fork_workflow(flow, (await flow.run(state={"rows": [*"1x"]})).run_id, state_updates={"rows": "12"})
    assert "needs a list in state['rows']" in str(fork.error)


async def test_a_half_done_item_takes_its_work_along_and_a_new_one_gets_no_approval_of_the_old(step):
    steps = [step("draft", lambda ctx: ctx.input), step("send", lambda ctx: ctx.state["draft"] * 2)]
    inner = graph(steps, "draft>send", interrupt_before=["send"], name="inner")
    flow = graph([WorkflowStep("each", inner, for_each="rows", output_key="sent")])
    source = await flow.run(state={"rows": ["a", "b"]})
    fork = await fork_workflow(flow, source.run_id, state_updates={"rows": ["b", "c"]})
    assert sorted(each.node_name for each in fork.interrupts) == ["each[0]/send", "each[1]/send"]
    assert [ctx.input for ctx in step.calls("draft")] == ["a", "b", "c"]
    while fork.interrupts:
        fork = await resume_workflow(flow, fork.run_id, interrupt_id=fork.interrupts[0].interrupt_id)
    assert fork.state["sent"] == ["bb", "cc"]


@pytest.mark.parametrize("seed", range(6))
async def test_any_edit_of_nested_lists_at_any_checkpoint_gives_the_edited_lists_result(seed):
    chance = random.Random(seed)
    cell = WorkflowStep("cell", lambda ctx: f"{ctx.state['row']}{ctx.input}", for_each="columns")
    inner = graph([WorkflowStep("row", lambda ctx: ctx.input, output_key="row"), cell], "row>cell", name="inner")
    flow = graph([WorkflowStep("table", inner, for_each="rows", max_concurrency=2, output_key="table")])
    source = await flow.run(state={"rows": [*"abb"], "columns": [1, 2]})
    for each in chance.sample([each for each in await history(flow, source) if "table" not in each.state], 6):
        rows, columns = chance.choices("abc", k=chance.randint(0, 4)), chance.choices([1, 2, 3], k=3)
        updates = {"rows": rows, "columns": columns}
        fork = await fork_workflow(flow, source.run_id, checkpoint_id=each.checkpoint_id, state_updates=updates)
        finished = [node.output for node in each.nodes.values() if node.status == "completed"]
        for row, cells in zip(rows, fork.state["table"], strict=True):
            assert cells == [f"{row}{n}" for n in columns] or (cells in finished and cells[0] == f"{row}1")
