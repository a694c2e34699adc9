import random
from pathlib import Path

import pytest

from waypost import (
    LoopAgent,
    SequentialAgent,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowFunctionResult,
    WorkflowRetryPolicy,
    WorkflowRunNotFoundError,
    WorkflowStep,
    fork_workflow,
    open_store,
    resume_workflow,
    retry_workflow,
    workflow_checkpoint_from_json,
)
from waypost.inspection.changes import Difference, differences
from waypost.inspection.reports import run_report, step_report
from waypost.inspection.story import Story


@pytest.fixture
async def store():
    async with open_store("memory://") as opened:
        yield opened


async def told(store, run_id, at=None):
    return Story(await store.journal.log(run_id, whole=True), at)


def chain(store, *steps):
    return SequentialAgent(name="chain", steps=steps, checkpoint_store=store)


def outline(story):
    return [(span.path, span.attempt, span.status or span.kind) for span in story.spans.all]


async def echo(ctx):
    return ctx.input


async def flaky(ctx):
    if ctx.attempt < 3:
        raise ConnectionError(f"down {ctx.attempt}")
    return "up"


async def test_each_attempt_is_a_span_with_its_own_failure(store):
    result = await chain(store, WorkflowStep("call", executor=flaky, retry_policy=WorkflowRetryPolicy(3, 1))).run()
    story = await told(store, result.run_id)
    assert [status for _, _, status in outline(story)] == ["failed", "backoff", "failed", "backoff", "completed"]
    assert [span.failure.message for span in story.spans.all if span.failure] == ["down 1", "down 2"]
    assert "in flaky" in story.spans.all[0].failure.traceback
    assert run_report(story).progress.attempts == {"call": 3}


async def test_a_question_splits_its_attempt_into_work_and_waiting(store):
    async def ask(ctx):
        return await ctx.interrupt("colour")

    workflow = chain(store, WorkflowStep("ask", executor=ask))
    waiting = await workflow.run()
    assert (await told(store, waiting.run_id)).spans.all[-1].end_ms is None
    await resume_workflow(workflow, waiting.run_id, interrupt_id=waiting.interrupts[0].interrupt_id, resume_value="red")
    story = await told(store, waiting.run_id)
    assert [span.kind for span in story.spans.all] == ["work", "wait", "work"]
    assert all(span.end_ms is not None for span in story.spans.all)
    assert [answer.value for answer in step_report(story, "ask").decisions] == ["red"]


@pytest.mark.parametrize(("approved", "shown"), [(True, "approved"), (False, "rejected")])
async def test_a_gate_is_a_wait_that_ends_with_its_answer(store, approved, shown):
    workflow = WorkflowBuilder("gated").add_step(echo).interrupt_before("echo").build(checkpoint_store=store)
    waiting = await workflow.run()
    story = await told(store, waiting.run_id)
    assert (outline(story), story.spans.all[0].end_ms) == ([("echo", 0, "wait")], None)
    assert run_report(story).progress.gates == {"before:echo": "open"}

    await resume_workflow(workflow, waiting.run_id, interrupt_id=waiting.interrupts[0].interrupt_id, approved=approved)
    story = await told(store, waiting.run_id)
    assert story.spans.all[0].end_ms is not None
    assert len(story.spans.all) == 1 + approved
    assert run_report(story).progress.gates == {"before:echo": shown}


async def test_the_input_shown_is_the_input_that_each_step_got(store):
    got = {}

    def step(name, **options):
        async def keep(ctx):
            got.setdefault(name, []).append(ctx.input)

        return WorkflowStep(name, executor=keep, **options)

    workflow = chain(
        store,
        step("plain"),
        step("prompted", prompt="its own"),
        step("filled", input_template="Hello {who}"),
        step("blank", input_template="{nothing}"),
        step("mapped", for_each="things"),
        step("worded", for_each="things", input_template="<{item}>"),
        WorkflowStep("outer", chain(store, step("inner")), input_template="for {who}"),
        WorkflowStep("each", chain(store, step("deep")), for_each="things"),
    )
    result = await workflow.run(prompt="the run's", state={"who": "you", "nothing": "", "things": [0, {"a": 1}]})
    shown = (await told(store, result.run_id)).inputs
    paths = {"inner": ["outer/inner"], "deep": ["each[0]/deep", "each[1]/deep"]}
    paths |= {name: [f"{name}[0]", f"{name}[1]"] for name in ("mapped", "worded")}
    assert len(got) == 8
    assert {name: [shown[path] for path in paths.get(name, [name])] for name in got} == got


async def test_an_effect_is_listed_once_however_often_it_is_replayed(store):
    async def pay(ctx):
        await ctx.once("charge", lambda: "receipt")
        return await flaky(ctx)

    result = await chain(store, WorkflowStep("pay", executor=pay, retry_policy=WorkflowRetryPolicy(3, 1))).run()
    (charge,) = (await told(store, result.run_id)).effects["pay"]
    assert (charge.attempt, charge.effect.record.value) == (1, "receipt")


async def test_a_retry_shows_the_effects_that_it_kept(store):
    failures = [OSError("down")]

    async def pay(ctx):
        await ctx.once("charge", lambda: "receipt")
        if failures:
            raise failures.pop()

    workflow = chain(store, WorkflowStep("pay", executor=pay))
    retried = await retry_workflow(workflow, (await workflow.run()).run_id)
    (charge,) = (await told(store, retried.run_id)).effects["pay"]
    assert (charge.at_ms, charge.effect.record.value) == (None, "receipt")


async def test_a_forks_timeline_has_only_what_ran_in_it(store):
    workflow = chain(store, WorkflowStep("a", executor=echo), WorkflowStep("b", executor=echo))
    source = await workflow.run()
    after_a = next(
        each for each in await store.list_checkpoints(source.run_id) if each.nodes["a"].status == "completed"
    )
    fork = await fork_workflow(workflow, source.run_id, checkpoint_id=after_a.checkpoint_id)
    story = await told(store, fork.run_id)
    assert outline(story) == [("b", 1, "completed")]
    assert run_report(story).progress.steps == {"a": "completed", "b": "completed"}


async def test_laps_and_items_are_counted(store):
    loop = LoopAgent(name="loop", steps=[WorkflowStep("lap", executor=echo)], max_iterations=2)
    workflow = chain(store, WorkflowStep("loop", loop), WorkflowStep("map", executor=echo, for_each="things"))
    progress = run_report(await told(store, (await workflow.run(state={"things": [1, 2, 3]})).run_id)).progress
    assert (progress.laps, progress.items["map"]) == ({"loop": 2}, 3)


async def test_a_write_inside_an_item_is_a_change_to_that_items_state(store):
    inner = chain(store, WorkflowStep("copy", executor=echo, output_key="copy"))
    result = await chain(store, WorkflowStep("each", inner, for_each="things")).run(state={"things": ["x"]})
    finish = step_report(await told(store, result.run_id), "each[0]/copy").finish
    story = await told(store, result.run_id, finish.sequence)
    assert (story.space, story.changed()) == ("each[0]", [Difference("copy", "added", after="x")])


@pytest.mark.parametrize("seed", range(5))
async def test_at_every_checkpoint_the_story_agrees_with_the_store(store, seed):
    chance = random.Random(seed)

    async def write(ctx):
        value = chance.choice([chance.random(), [*ctx.state["log"], ctx.step_name], {"n": chance.randrange(3)}])
        return WorkflowFunctionResult(value, {"log" if isinstance(value, list) else chance.choice("ab"): value})

    steps = [WorkflowStep(f"s{index}", executor=write) for index in range(4)]
    workflow = LoopAgent(name="loop", steps=steps, max_iterations=2, checkpoint_store=store)
    run_id, before = (await workflow.run(state={"log": []})).run_id, {}
    for checkpoint in await store.list_checkpoints(run_id):
        story = await told(store, run_id, checkpoint.sequence)
        assert (story.run.state, story.run.status) == (checkpoint.state, checkpoint.status)
        assert story.moments[-1].type == checkpoint.transition.type
        assert story.changed() == differences(before, checkpoint.state)
        before = checkpoint.state


async def test_a_compacted_run_keeps_its_steps_and_has_no_earlier_checkpoint(store):
    result = await chain(store, WorkflowStep("a", executor=echo)).run()
    await WorkflowClient(store).compact(result.run_id)
    story = await told(store, result.run_id)
    assert outline(story) == [("a", 1, "completed")]
    assert run_report(story).first_sequence == story.run.sequence
    for missing in (0, 99):
        with pytest.raises(WorkflowRunNotFoundError, match=f"no checkpoint {missing}"):
            await told(store, result.run_id, missing)


async def test_an_imported_run_has_a_story(store):
    lines = (Path(__file__).parents[1] / "samples/run-v2.jsonl").read_text("utf-8").splitlines()
    checkpoints = [workflow_checkpoint_from_json(line) for line in lines]
    for checkpoint in checkpoints:
        await store.save(checkpoint)
    story = await told(store, checkpoints[0].run_id)
    assert [each.type for each in story.moments] == [each.transition.type for each in checkpoints]
    assert {span.path for span in story.spans.all if span.status == "completed"} == {
        name for name, node in checkpoints[-1].nodes.items() if node.status == "completed"
    }
