import dataclasses
import itertools
import pickle
import time
from types import SimpleNamespace

import pytest

from tests.graphs.kit import answer, attempts, flaky, graph, history, never
from waypost import (
    AgentSession,
    InMemoryAgentRunStore,
    ValidationError,
    WaypostError,
    WorkflowRunResult,
    cancel_workflow,
    run_workflow,
    validate_workflow_expectations,
)


@pytest.mark.parametrize(("output", "text"), [("é", "é"), ({"é": [1, None]}, '{"é": [1, null]}'), (False, "false")])
async def test_text_is_the_output_of_the_step_that_completed_last(step, store, output, text):
    steps = [step("last", output), step("first"), step("bad", OSError())]
    flow = graph(steps, "first>last>bad", checkpoint_store=store)
    assert [(await flow.run(idempotency_key="key")).text for _ in range(2)] == [text, text]


async def test_step_results_list_what_is_not_pending_in_definition_order(step):
    steps = [*step.each(["pending", "gated", "skipped"]), step("first", {"n": 1})]
    result = await graph(steps, "first>gated>pending", never("first", "skipped"), interrupt_before=["gated"]).run()
    assert [(each.name, each.status, each.output_text, each.iteration) for each in result.step_results] == [
        ("skipped", "skipped", "", None),
        ("first", "completed", '{"n": 1}', None),
    ]
    assert result.step_results[-1].output.output == {"n": 1}


async def test_the_trace_tells_the_whole_run_across_a_resume(step, store):
    flow = graph([step("a"), step("b", OSError("down"))], "a>b", interrupt_before=["b"], checkpoint_store=store)
    result = await answer(flow, await flow.run())
    assert [event.type for event in result.trace] == [each.transition.type for each in await history(flow, result)]
    assert {(event.workflow_name, event.run_id) for event in result.trace} == {("flow", result.run_id)}
    finishes = [(each.step_name, each.status, each.error) for each in result.trace if each.type.endswith("-finish")]
    assert finishes == [("a", "completed", None), ("b", "failed", "down"), (None, "failed", "down")]


async def test_a_result_is_an_ordinary_dataclass(step):
    result = await graph([step("a")]).run()
    assert isinstance(result, WorkflowRunResult)
    assert dataclasses.asdict(pickle.loads(pickle.dumps(result))) == dataclasses.asdict(result)
    assert dataclasses.replace(result, text="other").state == {"a": "a"}
    assert dataclasses.replace(result.step_results[0], name="b").output_text == "a"


async def test_raise_for_status_raises_for_failed_and_cancelled_only(step):
    error, gated = OSError("down"), graph([step("a")], interrupt_before=["a"])
    for fine in await graph([step("a")]).run(), (waiting := await gated.run()):
        assert fine.raise_for_status() is fine
    with pytest.raises(WaypostError, match=f"{waiting.run_id}.*cancelled.*too late"):
        (await cancel_workflow(gated, waiting.run_id, reason="too late")).raise_for_status()
    with pytest.raises(WaypostError, match=r"failed at step 'a'.*down") as caught:
        (await graph([step("a", error)]).run()).raise_for_status()
    assert caught.value.__cause__ is error


async def test_raise_for_status_blames_the_step_whose_error_it_tells(step):
    steps = [step("early", OSError("first"), error_policy="continue"), step("late", OSError("second"))]
    with pytest.raises(WaypostError, match=r"'early'.*first|'late'.*second"):
        (await graph(steps, "early>late").run()).raise_for_status()


async def test_a_session_gives_the_first_state_and_is_not_changed(step, store):
    session = AgentSession("chat", {"log": [1]}, {"user": {"name": "ana"}})
    flow = graph([step("a", lambda ctx: [*ctx.state["log"], 2], output_key="log")], checkpoint_store=store)
    result = await run_workflow(flow, session=session, prompt="go", parent_run_id="parent")
    assert result.session == AgentSession("chat", {"log": [1, 2]}, {"user": {"name": "ana"}})
    result.session.metadata["user"].clear()
    assert session == AgentSession("chat", {"log": [1]}, {"user": {"name": "ana"}})
    stored = await store.load_latest(result.run_id)
    assert (stored.session_id, stored.parent_run_id, step.calls("a")[0].input) == ("chat", "parent", "go")


async def test_a_resumed_run_keeps_its_session_and_its_own_state(step):
    flow = graph([step("a")], interrupt_before=["a"])
    done = await answer(flow, await flow.run(session=AgentSession("chat", {"n": 1})))
    assert (done.session.id, done.session.state) == ("chat", {"n": 1, "a": "a"})
    done = await answer(flow, await flow.run(state={"n": 1}), session=AgentSession(state={"n": 2}))
    assert done.state["n"] == 1


async def test_run_workflow_runs_anything_with_a_name_and_run():
    async def run(**inputs):
        return inputs

    given = await run_workflow(SimpleNamespace(name="own", run=run), prompt="go")
    assert given == {"session": None, "prompt": "go", "parent_run_id": None}


async def test_the_run_store_gets_the_summary_whenever_the_run_stops(step):
    runs = InMemoryAgentRunStore()
    flow = graph([step("a"), step("b", OSError("down"))], "a>b", interrupt_before=["b"], run_store=runs)
    waiting = await flow.run(metadata={"team": "x"})
    assert await runs.load(waiting.run_id) == waiting.state_snapshot
    await answer(flow, waiting)
    summary = await runs.load(waiting.run_id)
    assert (summary.status, summary.output_text, summary.error, len(summary.steps)) == ("failed", "a", "down", 2)
    assert summary.metadata["team"] == "x"
    cancelled = await cancel_workflow(flow, (await flow.run()).run_id)
    assert (await runs.load(cancelled.run_id)).status == "cancelled"
    assert await runs.load("unknown") is None


async def test_a_run_store_that_fails_is_not_passed_over(step):
    async def save(state):
        raise OSError("down")

    with pytest.raises(WaypostError, match="down"):
        await graph([step("a")], run_store=SimpleNamespace(save=save)).run()


async def test_the_observer_gets_a_span_for_the_run_each_step_and_each_attempt(step):
    started, ended = [], []

    def start_span(name, attributes=None):
        started.append(attributes)

        def end(*, attributes=None, error=None):
            ended.append((name.removeprefix("waypost."), attributes["waypost.status"], error and str(error)))

        return SimpleNamespace(end=end)

    flow = graph([step("a", flaky(1), retry_policy=attempts(2))], observer=SimpleNamespace(start_span=start_span))
    result = await flow.run(prompt="private", state={"k": "private"})
    assert ended == [("attempt", "failed", "flaky"), *((n, "completed", None) for n in ("attempt", "step", "run"))]
    assert [attributes["waypost.run_id"] for attributes in started] == [result.run_id] * 4
    assert "private" not in repr(started)


@pytest.mark.parametrize("start_span", [lambda *_: 1 / 0, lambda *_: SimpleNamespace(end=lambda **_: 1 / 0)])
async def test_a_broken_observer_breaks_no_run(step, start_span):
    assert (await graph([step("a")], observer=SimpleNamespace(start_span=start_span)).run()).status == "completed"


@pytest.mark.parametrize("tick_ns", [0, -(10**6)], ids=["frozen", "backwards"])
async def test_history_keeps_its_order_whatever_the_clock_does(step, store, monkeypatch, tick_ns):
    monkeypatch.setattr(time, "time_ns", itertools.count(time.time_ns(), tick_ns).__next__)
    flow = graph(step.each("cba"), "c>b>a", interrupt_before=["b"], checkpoint_store=store)
    result = await answer(flow, await flow.run())
    checkpoints = await history(flow, result)
    assert [each.sequence for each in checkpoints] == list(range(len(checkpoints)))
    assert (checkpoints[-1].status, result.text, step.ran) == ("completed", "a", ["c", "b", "a"])


@pytest.mark.parametrize("form", [dict, SimpleNamespace])
@pytest.mark.parametrize(
    ("expected", "misses"),
    [
        ({}, []),
        ({"workflow_steps": ("a", "b"), "failed_steps": ["b"], "state_contains": ["a"], "state_equals": {"a": 1}}, []),
        ({"workflow_steps": ["b", "a"]}, ["['b', 'a']"]),
        ({"failed_steps": []}, ["['b']"]),
        ({"state_contains": ["a", "x", "y"]}, ["'x'", "'y'"]),
        ({"state_equals": {"a": 2, "x": None}}, ["to be 2", "missing"]),
    ],
)
async def test_expectations_give_one_sentence_per_miss(step, form, expected, misses):
    result = await graph([step("a", 1), step("b", OSError())], "a>b").run()
    sentences = validate_workflow_expectations(result, form(**expected))
    assert all(miss in sentence for miss, sentence in zip(misses, sentences, strict=True))


async def test_misspelled_expectations_are_refused(step):
    with pytest.raises(ValidationError, match="workflow_steps"):
        validate_workflow_expectations(await graph([step("a")]).run(), {"steps": ["a"]})
