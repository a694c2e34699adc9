import asyncio
import contextvars
import functools
import threading

import pytest

from tests.graphs.kit import attempts, graph, launch, reaches, until
from waypost import WorkflowStep, cancel_workflow


async def test_plain_functions_run_at_once_on_threads_without_starving_the_store(step, store):
    everyone, done = threading.Barrier(64, timeout=30), threading.Event()

    def meet(ctx):
        everyone.wait()
        return done.wait(30)

    steps = [WorkflowStep(str(number), meet, output_key=str(number)) for number in range(64)]
    result = await graph([*steps, step("a"), step("b", lambda ctx: done.set())], "a>b", checkpoint_store=store).run()
    assert [result.state[each.name] for each in steps] == [True] * 64


async def double(factor, ctx):
    return factor * 2


class Doubler:
    async def __call__(self, ctx):
        return 42


@pytest.mark.parametrize("work", [functools.partial(double, 21), lambda ctx: double(21, ctx), Doubler()])
async def test_any_callable_that_leads_to_a_coroutine_is_awaited(work):
    assert (await graph([WorkflowStep("a", executor=work)]).run()).text == "42"


async def test_a_thread_sees_the_callers_context_variables():
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")
    assert (await graph([WorkflowStep("a", lambda ctx: tenant.get())]).run()).text == "acme"


async def test_stop_iteration_from_a_thread_fails_the_step():
    result = await asyncio.wait_for(graph([WorkflowStep("a", lambda ctx: next(iter([])))]).run(), 20)
    assert result.status == "failed"


async def test_a_timed_out_function_never_runs_beside_its_retry(store):
    release, events = threading.Event(), []

    def work(ctx):
        events.append(f"enter {ctx.attempt}")
        if ctx.attempt == 1:
            release.wait(30)
        events.append(f"leave {ctx.attempt}")
        return ctx.attempt

    async def timed_out():
        return any(each.transition.type == "workflow-step-retry" for each in await store.list_checkpoints(run_id))

    flow = graph([WorkflowStep("a", work, timeout_ms=100, retry_policy=attempts(50))], checkpoint_store=store)
    task, run_id = await launch(flow)
    await until(timed_out)
    await asyncio.sleep(0.03)  # Room for a retry to start too early.
    release.set()
    assert (await task).text not in ("", "1")
    assert events[:4] == ["enter 1", "leave 1", "enter 2", "leave 2"]


async def test_the_lease_is_kept_until_an_abandoned_thread_ends(store):
    entered, release = threading.Event(), threading.Event()
    flow = graph([WorkflowStep("a", lambda ctx: entered.set() or release.wait(30))], checkpoint_store=store)
    task, run_id = await launch(flow)
    await until(entered.is_set)
    task.cancel()
    await asyncio.sleep(0.03)
    assert await flow.lease_manager.acquire(run_id, owner_id="rival", ttl_ms=1000) is None
    release.set()
    await asyncio.wait([task])
    assert (await flow.run(idempotency_key="key")).status == "completed"


async def test_a_cancelled_threads_context_refuses_calls_and_its_result_is_dropped():
    entered, release, refusals = threading.Event(), threading.Event(), []

    def work(ctx):
        entered.set()
        release.wait(30)
        try:
            ctx.once("more", int)
        except BaseException as refusal:
            refusals.append(refusal)
        return "late"

    flow = graph([WorkflowStep("a", work, output_key="a")])
    task, run_id = await launch(flow)
    await until(entered.is_set)
    await cancel_workflow(flow, run_id)
    await task
    release.set()
    await until(lambda: refusals)
    assert (await reaches(flow, run_id, "a", "cancelled")).state == {}
