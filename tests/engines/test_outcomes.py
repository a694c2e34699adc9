"""Undos, refusals and budgets hold across an engine, even if an outcome is late, too large or lost."""

import asyncio

import pytest

from tests.workers.kit import until
from waypost import (
    InMemoryWorkflowCheckpointStore,
    SequentialAgent,
    Worker,
    WorkflowBudget,
    WorkflowBuilder,
    WorkflowClient,
    WorkflowRetryPolicy,
    WorkflowStep,
    current_step,
    resume_workflow,
    retry_workflow,
    start_workflow,
    task,
    workflow,
)
from waypost.engines.calling import EngineAdapter, StepLost
from waypost.engines.serving import Responder
from waypost.engines.wire import Wire
from waypost.testing import SkippingClock

LARGE = "x" * 50_000
log = []


class Engine(EngineAdapter):
    """Its worker is in this process."""

    backend, _wire, _faults = "temporal", Wire("temporal", 20_000), ()

    def __init__(self, flow, losses):
        super().__init__("temporal://")
        self.responder, self.steps, self.losses = Responder(self._wire, [flow], None), {}, list(losses)

    async def _start(self, key, request):
        if key not in self.steps:
            self.steps[key] = asyncio.create_task(self.responder.reply_to(request))

    async def _wait(self, key):
        await asyncio.wait([step := self.steps[key]])
        if step.cancelled():
            raise StepLost("it was cancelled")
        if self.losses:
            raise self.losses.pop()
        return step.result()

    async def _stop(self, key):
        self.steps[key].cancel()
        await asyncio.wait([self.steps[key]])


def on_engine(flow, losses=()):
    log.clear()
    return flow.with_store(InMemoryWorkflowCheckpointStore()).with_adapter(Engine(flow, losses))


def one_step(function, losses=(), **options):
    return on_engine(SequentialAgent(name="flow", steps=[WorkflowStep("step", function, **options)]), losses)


async def approve(flow, waiting):
    [question] = waiting.interrupts
    assert question.kind == "undo"
    return await resume_workflow(flow, waiting.run_id, interrupt_id=question.interrupt_id)


@task
async def hold_seat(size: int = 1) -> str:
    log.append("hold")
    return "x" * size


@hold_seat.undo
async def free_seat(seat, size=1):
    log.append("free")


@pytest.mark.parametrize(
    ("output", "losses"), [(LARGE, []), (1, [StepLost.with_every_worker()])], ids=["large", "lost"]
)
async def test_a_step_with_an_undo_is_asked_about_if_its_result_does_not_arrive(output, losses):
    flow = one_step(lambda ctx: output, losses, undo=lambda ctx, output: log.append("undo"))
    assert ((await approve(flow, await flow.run())).status, log) == ("failed", ["undo"])


async def test_a_retry_settles_a_lost_step():
    policy = WorkflowRetryPolicy(2, backoff_ms=0)
    flow = one_step(lambda ctx: 1, [StepLost("it was cancelled")], undo=lambda ctx, output: None, retry_policy=policy)
    assert (await flow.run()).status == "completed"


async def test_a_retry_repeats_no_effect_of_a_step_whose_result_was_too_large():
    outputs = [1, LARGE]

    async def send(ctx):
        await ctx.once("mail", log.append, "mail")
        return outputs.pop()

    flow = one_step(send)
    failed = await flow.run()
    assert "over the limit of 20,000" in str(failed.error)
    assert ((await retry_workflow(flow, failed.run_id)).status, log) == ("completed", ["mail"])


async def test_a_call_is_undone_though_the_steps_records_are_too_large():
    async def book(ctx):
        await hold_seat()
        await ctx.once("fetch", lambda: LARGE)

    assert ((await one_step(book).run()).status, log) == ("failed", ["hold", "free"])


async def test_a_call_whose_own_result_is_too_large_is_asked_about():
    async def book(ctx):
        await hold_seat(len(LARGE))

    flow = one_step(book)
    assert ((await approve(flow, await flow.run())).status, log) == ("failed", ["hold", "free"])


async def test_the_calls_of_a_step_that_times_out_are_undone():
    async def book(ctx):
        await hold_seat()
        await asyncio.Future()

    result = await one_step(book, timeout_ms=300).run()
    assert (result.status, result.error.type) == ("failed", "TimeoutError")
    assert log.count("free") == log.count("hold")


@pytest.mark.parametrize("approved", [False, None])
async def test_a_handler_is_told_of_a_refusal_as_it_is_without_an_engine(approved):
    async def ask(ctx):
        async with ctx.timeout("patience", 10**8):
            await ctx.interrupt("ok")

    def handle(ctx):
        error = ctx.errors["ask"]
        return [error.type, error.reason, error.by]

    flow = on_engine(
        WorkflowBuilder("flow").add_step(ask).add_step(handle).add_edge("ask", "handle", on_reject=True).build()
    )
    result = await flow.run()
    if approved is False:
        result = await resume_workflow(flow, result.run_id, node_name="ask", approved=False, reason="long", by="Ada")
    else:
        with SkippingClock() as clock:
            clock.advance(10**9)
            result = await resume_workflow(flow, result.run_id)
    told = ["WorkflowTimeoutError", None, None] if approved is None else ["WorkflowRejectedError", "long", "Ada"]
    assert result.state["handle"] == told


async def test_a_worker_that_stops_during_a_cancel_leaves_a_task_with_an_undo_running():
    begun, halted, go = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @task
    async def pay_slowly():
        log.append("pay")
        begun.set()
        await go.wait()

    @pay_slowly.undo
    async def repay(_):
        log.append("repay")

    @workflow
    async def order(ctx):
        try:
            await pay_slowly()
        finally:
            halted.set()

    flow = on_engine(order)
    run_id = await start_workflow(flow)
    async with Worker([flow], grace_ms=0):
        await begun.wait()
        await WorkflowClient(flow.checkpoint_store).cancel(run_id)
        await halted.wait()
    go.set()
    assert ((await resume_workflow(flow, run_id)).status, log) == ("cancelled", ["pay", "repay"])


@task
async def ask_model():
    log.append("request")
    current_step().add_usage(input_tokens=10)


@task
async def write_page():
    await ask_model()


@pytest.mark.parametrize("kind", ["graph", "function"])
async def test_a_budget_stops_requests_that_each_step_makes_once(kind):
    budget = WorkflowBudget(max_tokens=15)

    @workflow(budget=budget)
    async def book(ctx):
        for _ in range(4):
            await write_page()

    steps = [WorkflowStep(name, lambda ctx: ask_model()) for name in "abcd"]
    flow = on_engine(book if kind == "function" else SequentialAgent(name="book", steps=steps, budget=budget))
    waiting = await flow.run()
    assert ([question.kind for question in waiting.interrupts], len(log)) == (["budget"], 2)
    done = await resume_workflow(flow, waiting.run_id, interrupt_id=waiting.interrupts[0].interrupt_id)
    assert (done.status, len(log), done.usage.total_tokens) == ("completed", 4, 40)


async def wait_then_stall(ctx):
    try:
        async with ctx.timeout("patience", 10**8):
            await ctx.interrupt("ok")
            await ctx.once("stall", asyncio.Event().wait)
    except TimeoutError:
        return "late"


@task
async def stall():
    return await wait_then_stall(current_step())


@pytest.mark.parametrize("kind", ["graph", "function"])
async def test_a_deadline_does_not_begin_anew_when_work_is_sent_again(kind):
    @workflow
    async def outer(ctx):
        return await stall()

    flow = on_engine(outer) if kind == "function" else one_step(wait_then_stall)
    with SkippingClock(auto=False) as clock:
        waiting = await flow.run()
        await WorkflowClient(flow.checkpoint_store).answer(waiting.run_id, waiting.interrupts[0].interrupt_id)
        clock.advance(waiting.due_at_ms - clock.now_ms() - 200)
        assert (await resume_workflow(flow, waiting.run_id)).text == "late"


async def test_a_deadline_counts_the_work_before_the_first_wait():
    async def work_then_ask(ctx):
        async with ctx.timeout("patience", 10**8):
            await ctx.once("work", asyncio.sleep, 0.05)
            await ctx.interrupt("ok")

    waiting = await one_step(work_then_ask).run()
    assert waiting.due_at_ms - waiting.interrupts[0].created_at_ms < 10**8


async def test_a_raised_budget_does_not_send_a_running_task_again():
    begun, raised, go = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @task
    async def print_slowly():
        log.append("print")
        begun.set()
        await go.wait()

    async def write():
        await ask_model()
        await ask_model()
        raised.set()

    @workflow(budget=WorkflowBudget(max_tokens=5))
    async def book(ctx):
        await asyncio.gather(print_slowly(), write())

    flow = on_engine(book)
    run_id, client = await start_workflow(flow), WorkflowClient(flow.checkpoint_store)
    async with Worker([flow], grace_ms=0):
        await begun.wait()
        [item] = await until(client.inbox)
        await client.answer(run_id, item.interrupt.interrupt_id)
        await raised.wait()
    go.set()
    assert ((await resume_workflow(flow, run_id)).status, log.count("print")) == ("completed", 1)
