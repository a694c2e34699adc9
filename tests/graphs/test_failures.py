import asyncio
import contextlib
import itertools
import logging

import pytest

from tests.graphs.kit import (
    Hold,
    abandon,
    answer,
    attempts,
    flaky,
    graph,
    history,
    launch,
    reaches,
    statuses,
    until,
)
from waypost import (
    ValidationError,
    WorkflowEdge,
    WorkflowRetryPolicy,
    WorkflowStep,
    cancel_workflow,
    resume_workflow,
)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def on_error(source, target, condition=None):
    return WorkflowEdge(source, target, condition, on_error=True)


@pytest.mark.parametrize(("failures", "status"), [(2, "completed"), (3, "failed")])
async def test_a_retry_policy_retries_ordinary_exceptions_up_to_its_attempts(step, store, failures, status):
    result = await graph([step("a", flaky(failures), retry_policy=attempts(3))], checkpoint_store=store).run()
    assert [ctx.attempt for ctx in step.calls("a")] == [1, 2, 3]
    assert (result.status, result.step_results[0].attempts) == (status, 3)
    assert (result.step_results[0].error is None) == (status == "completed")


@pytest.mark.parametrize(
    ("error", "settings"),
    [
        (OSError(), {}),
        (OSError(), {"max_retries": 5}),
        (OSError(), {"retry_policy": WorkflowRetryPolicy()}),
        (ValidationError("wrong"), {"retry_policy": attempts(3)}),
        (ValidationError("wrong"), {"retry_policy": attempts(3, retry_if=lambda error: True)}),
        (OSError(), {"retry_policy": attempts(3, retry_if=lambda error: 1 / 0)}),
    ],
)
async def test_what_is_not_retried(step, error, settings):
    result = await graph([step("a", error, **settings)]).run()
    assert (step.ran, result.step_results[0].error) == (["a"], error)


async def is_os_error(error):
    return isinstance(error, OSError)


@pytest.mark.parametrize("retry_if", [is_os_error, lambda error: isinstance(error, OSError)])
async def test_retry_if_narrows_what_is_retried(step, retry_if):
    def work(ctx):
        raise OSError if ctx.attempt < 3 else KeyError

    result = await graph([step("a", work, retry_policy=attempts(9, retry_if=retry_if))]).run()
    assert (len(step.ran), type(result.error)) == (3, KeyError)


async def test_the_backoff_doubles_with_jitter_up_to_its_limit_and_is_waited_for(step):
    flow = graph([step("a", OSError(), retry_policy=WorkflowRetryPolicy(4, 40, 100))])
    seen = set()
    for result in await asyncio.gather(*(flow.run() for _ in range(10))):
        transitions = [each.transition for each in await history(flow, result)]
        retries = [pair for pair in itertools.pairwise(transitions) if pair[0].type == "workflow-step-retry"]
        first, second, third = delays = tuple(retry.detail["delay_ms"] for retry, _ in retries)
        assert 40 <= first < 80 <= second <= third == 100
        assert all(start.at_ms >= retry.at_ms + retry.detail["delay_ms"] for retry, start in retries)
        seen.add(delays)
    assert len(seen) > 1


async def test_a_backoff_outlives_its_owner_and_holds_up_nothing(step, store):
    steps = [step("a", OSError(), retry_policy=WorkflowRetryPolicy(2, 3_600_000, 3_600_000)), *step.each("bc")]
    flow = graph(steps, "b>c", max_concurrency=1, checkpoint_store=store)
    first = await flow.run()
    again = await resume_workflow(flow, first.run_id)
    assert (step.ran, again.status) == (["a", "b", "c"], "suspended")
    assert again.due_at_ms == first.due_at_ms > first.checkpoint.created_at_ms + 1_000_000


async def test_a_run_left_during_a_backoff_keeps_waiting_for_it(step):
    flow = graph([step("a", OSError(), retry_policy=WorkflowRetryPolicy(2, 50_000, 50_000))])
    task, run_id = await launch(flow)
    await until(lambda: step.ran)
    await reaches(flow, run_id, "a", "pending")
    await abandon(task)
    task = asyncio.create_task(resume_workflow(flow, run_id))
    await until(lambda: flow.lease_manager.get(run_id))
    await asyncio.sleep(0.05)
    await cancel_workflow(flow, run_id)
    assert ((await task).status, step.ran) == ("cancelled", ["a"])


@pytest.mark.parametrize("kind", ["function", "agent"])
async def test_a_timeout_bounds_each_attempt(kind):
    hold = Hold()

    class Slow:
        name, respond = "slow", hold

    work = {"executor": hold} if kind == "function" else {"agent": Slow()}
    result = await graph([WorkflowStep("a", timeout_ms=10, retry_policy=attempts(2), **work)]).run()
    assert (result.status, hold.cancelled, type(result.error)) == ("failed", 2, TimeoutError)
    assert "10 ms" in str(result.error)


async def test_a_step_cannot_swallow_its_timeout(step):
    async def stubborn(ctx):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "late"

    result = await graph([step("a", stubborn, timeout_ms=10)]).run()
    assert (result.status, result.state) == ("failed", {})


async def test_waiting_at_a_gate_or_for_room_uses_no_timeout(step):
    steps = [step("slow", lambda ctx: asyncio.sleep(0.05)), step("a", timeout_ms=20), step("b", timeout_ms=20)]
    flow = graph(steps, max_concurrency=1, interrupt_before=["b"])
    result = await answer(flow, await flow.run())
    assert [(each.status, each.attempts) for each in result.step_results] == [("completed", 1)] * 3


async def test_fail_fast_cancels_running_steps_and_open_questions(step, store):
    hold = Hold()
    steps = [step("slow", hold), step("bad", OSError("down")), step("next"), step("gated")]
    result = await graph(steps, "bad>next", interrupt_before=["gated"], checkpoint_store=store).run()
    assert statuses(result) == {"slow": "cancelled", "bad": "failed"}
    assert (result.status, result.interrupts, result.state, hold.cancelled) == ("failed", [], {}, 1)


@pytest.mark.parametrize(("policy", "written"), [("continue", {}), ("capture", {"a": {"error": "down", "step": "a"}})])
async def test_continue_and_capture_go_on_but_the_run_ends_failed(step, policy, written):
    edges = [WorkflowEdge("a", name, lambda ctx: ctx.source_status == ctx.target) for name in ("failed", "completed")]
    steps = [step("a", OSError("down"), error_policy=policy), *step.each(["b", "failed", "completed"])]
    result = await graph(steps, "a>b", *edges).run()
    assert (result.status, result.state) == ("failed", written | {"b": "b", "failed": "failed"})


@pytest.mark.parametrize("policy", ["fail_fast", "continue", "capture"])
async def test_an_error_edge_is_taken_instead_and_handles_the_failure(step, store, policy):
    bad = step("a", OSError("down"), error_policy=policy, retry_policy=attempts(2))
    steps = [bad, step("next"), step("mend", lambda ctx: [ctx.errors["a"].type, ctx.errors["a"].message]), step("end")]
    edges = "a>next>end", on_error("a", "mend"), "mend>end"
    flow = graph(steps, *edges, interrupt_before=["mend"], checkpoint_store=store)
    result = await answer(flow, await flow.run())
    assert step.ran == ["a", "a", "mend", "end"]
    assert (result.status, result.state["mend"], statuses(result)["a"]) == ("completed", ["OSError", "down"], "failed")


async def test_an_error_edge_is_not_taken_on_success(step):
    result = await graph(step.each("abh"), "a>b", on_error("a", "h")).run()
    assert statuses(result) == {"a": "completed", "b": "completed", "h": "skipped"}


async def test_a_handler_that_fails_fails_the_run(step):
    result = await graph([step("a", OSError()), step("h", KeyError())], on_error("a", "h")).run()
    assert (result.status, type(result.error)) == ("failed", KeyError)


async def test_a_failure_that_no_error_edge_takes_is_not_handled(step):
    result = await graph([step("a", OSError()), step("h")], on_error("a", "h", lambda ctx: False)).run()
    assert (result.status, step.ran) == ("failed", ["a"])


async def test_an_error_is_logged_stored_and_handed_to_the_caller(step, store, caplog):
    error = LookupError("no such order")
    flow = graph([step("a", error)], checkpoint_store=store)
    result = await flow.run(idempotency_key="key")
    assert result.step_results[0].error is error
    [record] = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert record.name.startswith("waypost") and record.exc_info[1] is error
    assert result.run_id in record.getMessage() and "'a'" in record.getMessage()
    assert "no such order" in (await store.load_latest(result.run_id)).nodes["a"].error
    reloaded = (await flow.run(idempotency_key="key")).step_results[0].error
    assert (reloaded.type, "in execute" in reloaded.traceback) == ("LookupError", True)


@pytest.mark.parametrize(
    "error",
    [OSError("a\0b"), OSError("\ud800"), Unprintable(), ExceptionGroup("", [OSError()]), asyncio.CancelledError()],
    ids=["nul", "broken-unicode", "unprintable", "group", "stray-cancellation"],
)
async def test_any_failure_is_recorded(step, store, error, caplog):
    caplog.set_level(logging.CRITICAL, "waypost")  # Some consoles cannot print these.
    flow = graph([step("a", error, error_policy="capture", metadata_key="about")], checkpoint_store=store)
    stored = (await history(flow, await flow.run()))[-1]
    assert (stored.status, stored.nodes["a"].status, stored.state["a"]["step"]) == ("failed", "failed", "a")
    assert stored.nodes["a"].error
