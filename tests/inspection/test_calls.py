import asyncio
import contextlib
import itertools
import random
from collections import Counter

import pytest

from tests.functions.kit import signal
from tests.ui.showcase import triage
from tests.undo.shop import Shop
from waypost import (
    SequentialAgent,
    WorkflowRetryPolicy,
    WorkflowStep,
    fork_workflow,
    open_store,
    resume_workflow,
    task,
    workflow,
)
from waypost.inspection.call_tree import call_rows
from waypost.inspection.story import Story
from waypost.testing import SkippingClock
from waypost.ui.inspector import Inspector


@pytest.fixture
async def store():
    async with open_store("memory://") as opened:
        yield opened


async def told(store, run_id):
    return Story(await store.journal.log(run_id, whole=True))


@pytest.mark.parametrize("seed", range(12))
async def test_the_tree_has_each_call_once_with_as_many_attempts_as_were_made(store, seed):
    chance, tried = random.Random(seed), Counter()
    failures = {number: chance.choice([0, 0, 1, 2, 4]) for number in range(8)}
    cuts = [0, *sorted(chance.sample(range(1, 8), 3)), 8]
    groups = [(list(range(start, stop)), chance.random() < 0.5) for start, stop in itertools.pairwise(cuts)]

    @task(retry_policy=WorkflowRetryPolicy(3, chance.choice([0, 60_000]), 60_000))
    async def work(number: int) -> int:
        tried[number] += 1
        if tried[number] <= failures[number]:
            raise ConnectionError
        return number

    @workflow
    async def together(ctx, numbers: list[int]):
        await asyncio.gather(*map(work, numbers), return_exceptions=True)

    @workflow(checkpoint_store=store)
    async def flow(ctx):
        for numbers, is_nested in groups:
            for number in () if is_nested else numbers:
                with contextlib.suppress(ConnectionError):
                    await work(number)
            await (together(numbers) if is_nested else ctx.sleep("rest", 1000))

    with SkippingClock():
        story = await told(store, (await flow.run()).run_id)
    shown = [(row.arguments, row.depth, row.attempts, row.status) for row in call_rows(story) if row.kind == "task"]
    assert shown == [
        (f"number={number}", is_nested, tried[number], "failed" if failures[number] > 2 else "completed")
        for numbers, is_nested in groups
        for number in numbers
    ]
    for call in story.calls.by_step["flow"]:
        assert all(a.start_ms <= a.end_ms <= b.start_ms <= b.end_ms for a, b in itertools.pairwise(call.spans))


async def test_a_call_that_the_functions_next_attempt_makes_again_is_still_one_call(store):
    failures = [OSError()]

    @task
    async def send() -> str:
        if failures:
            raise failures.pop()
        return "sent"

    @workflow(checkpoint_store=store, retry_policy=WorkflowRetryPolicy(2, 1))
    async def flow(ctx):
        return await send()

    (call,) = (await told(store, (await flow.run()).run_id)).calls.by_step["flow"]
    assert (call.status, call.result, call.failure) == ("completed", "sent", None)
    assert [(span.label, span.status) for span in call.spans] == [("Attempt 1", "failed"), ("Attempt 2", "completed")]


async def test_each_generation_has_its_own_calls(store):
    @workflow(checkpoint_store=store)
    async def count(ctx, total: int = 0):
        await ctx.continue_as_new(total + await ctx.wait_for_signal("add"))

    waiting = await signal(count, await count.run(), "add", 5)
    rows = call_rows(await told(store, waiting.run_id))
    assert [(row.generation, row.status, row.outcome) for row in rows] == [(0, "completed", "5"), (1, "suspended", "")]


async def test_an_agents_calls_follow_one_another_from_the_start_of_their_step(store):
    flow = SequentialAgent(name="agent", steps=[WorkflowStep("triage", triage, prompt="Help.")], checkpoint_store=store)
    story = await told(store, (await flow.run()).run_id)
    spans = [span for call in story.calls.by_step["triage"] for span in call.spans]
    assert [row.kind for row in call_rows(story)] == ["model", "tool", "model"]
    assert [span.start_ms for span in spans] == [story.spans.all[0].start_ms, spans[0].end_ms, spans[1].end_ms]


async def test_a_fork_is_said_to_make_undone_calls_again_and_to_wait_in_a_workflow_that_it_enters_again(store):
    charge = Shop().task("charge")

    @workflow
    async def confirm(ctx):
        await charge("2")
        await ctx.interrupt("sure?")

    @workflow(checkpoint_store=store)
    async def order(ctx):
        await charge("1")
        await confirm()
        raise LookupError

    run_id = (await order.run()).run_id
    await resume_workflow(order, run_id, node_name="order")
    [repeat] = (await Inspector(store, order).forecast(run_id, "fork", None, {}, ())).again
    assert (repeat.calls, repeat.replayed) == ({"charge": 2}, 0)

    fork = await fork_workflow(order, run_id)
    assert sorted((row.name, row.status) for row in call_rows(await told(store, fork.run_id))) == [
        ("charge", "completed"),
        ("charge", "completed"),
        ("confirm", "suspended"),
        ("sure?", "suspended"),
    ]
