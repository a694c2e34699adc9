"""Workflow functions and tasks, as a user writes them."""

import asyncio
import dataclasses
import datetime
import decimal
import inspect
import itertools
import threading

import pytest

from tests.functions.kit import DAY_MS, Crash, World, answer, signal
from waypost import (
    Context,
    SequentialAgent,
    ValidationError,
    Worker,
    WorkflowClient,
    WorkflowFunctionResult,
    WorkflowRetryPolicy,
    WorkflowRunError,
    WorkflowStep,
    current_step,
    fork_workflow,
    resume_workflow,
    start_workflow,
    task,
    workflow,
)
from waypost.testing import SkippingClock, step_context


@dataclasses.dataclass
class Order:
    id: str
    price: decimal.Decimal
    tags: frozenset[str] = frozenset()


@dataclasses.dataclass
class Receipt:
    order: Order
    on: datetime.date


ORDER = Order("A1", decimal.Decimal("19.90"), frozenset({"gift"}))
RECEIPT = Receipt(ORDER, datetime.date(2030, 1, 2))


@task
async def charge(order: Order) -> Receipt:
    return Receipt(order, RECEIPT.on)


@workflow
async def checkout(ctx: Context, order: Order, confirm: bool = False) -> Receipt:
    receipt = await charge(order)
    if confirm:
        await ctx.interrupt("ship")
    assert receipt == RECEIPT
    return receipt


async def test_values_come_back_as_their_types_on_the_first_pass_and_on_a_replay(store):
    flow = checkout.with_store(store)
    assert (await flow.with_args(ORDER).run()).value == RECEIPT
    assert (await answer(flow, await flow.with_args(ORDER, confirm=True).run())).value == RECEIPT


async def test_the_parameters_are_the_first_state_so_a_worker_can_be_given_json(store):
    flow = checkout.with_store(store)
    run_id = await start_workflow(flow, state={"order": {"id": "A1", "price": "19.90", "tags": ["gift"]}})
    async with Worker([flow]):
        await WorkflowClient(store).wait(run_id)
    assert (await resume_workflow(flow, run_id)).value == RECEIPT


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda flow: flow.with_args("A1").run(), "order"),
        (lambda flow: flow.with_args().run(), "missing a required argument"),
        (lambda flow: flow.run(), "lacks the argument 'order'"),
        (lambda flow: flow.with_args(ORDER).run(state={"confrim": True}), "'confirm'"),
        (lambda flow: start_workflow(flow, state={"order": {"id": 1}}), "order"),
    ],
)
async def test_wrong_arguments_are_refused_before_a_run_is_stored(store, start, message):
    with pytest.raises(ValidationError, match=message):
        await start(checkout.with_store(store))
    assert not await WorkflowClient(store).runs()


async def test_outside_a_run_a_task_is_a_function_and_a_workflow_starts_a_run():
    assert await charge(ORDER) == await checkout(ORDER) == RECEIPT
    assert task(name="double")(lambda number: 2 * number)(4) == 8
    assert inspect.iscoroutinefunction(charge)
    with pytest.raises(WorkflowRunError, match="suspended") as stopped:
        await checkout(ORDER, confirm=True)
    assert (await WorkflowClient(checkout.checkpoint_store).get(stopped.value.run_id)).status == "suspended"


async def test_a_called_workflow_runs_in_the_same_run_and_once_finished_is_not_entered_again(store):
    world, entered = World(), []

    @workflow
    async def pack(ctx, item: str) -> tuple[str, str]:
        entered.append(ctx.run_id)
        return await world.act(item), await ctx.interrupt("box")

    @workflow(checkpoint_store=store)
    async def order(ctx):
        packed = await pack("tea")
        await ctx.interrupt("send")
        return packed

    result = await answer(order, await order.run(), "small")
    assert (await answer(order, result)).value == ["tea", "small"]
    assert (entered, world.done) == ([result.run_id] * 2, ["tea"])


async def test_a_workflow_function_is_a_step_of_a_graph_and_can_be_mapped():
    @workflow
    async def label(ctx, item: str, order: Order) -> str:
        return f"{item} for {(await charge(order)).order.id}"

    steps = [checkout, WorkflowStep("labels", label, for_each="items", output_key="labels")]
    state = {"order": ORDER.__dict__ | {"tags": ["gift"]}, "items": ["tea", "jam"]}
    result = await SequentialAgent(name="shop", steps=steps).run(state=state)
    assert (result.state["checkout"]["on"], result.value) == ("2030-01-02", ["tea for A1", "jam for A1"])


async def test_a_workflow_function_keeps_a_threads_state():
    @workflow
    async def chat(ctx, message: str) -> int:
        said = [*ctx.state.get("said", []), message]
        return WorkflowFunctionResult(len(said), {"said": said})

    assert [(await chat.with_args(each).run(thread_id="t")).value for each in "ab"] == [1, 2]


async def test_equal_calls_need_no_names_and_each_has_a_key_of_its_own(define):
    numbers, keys = itertools.count(), set()

    @task
    async def roll() -> int:
        keys.add(current_step().effect_key)
        return next(numbers)

    async def code(ctx):
        rolls = await asyncio.gather(roll(), roll(), roll())
        await ctx.interrupt("go", rolls)
        return rolls

    flow = define(code)
    assert ((await answer(flow, await flow.run())).value, len(keys)) == ([0, 1, 2], 3)


async def test_a_task_gets_copies_so_what_it_changes_cannot_differ_on_a_replay(define):
    @task
    def grow(items: list[int]) -> list[int]:
        items.append(1)
        return items

    async def code(ctx):
        items = []
        return [await grow(items), items]

    assert (await define(code).run()).value == [[1], []]


async def test_a_task_has_deps_and_may_call_tasks_and_wait(store):
    world = World()

    @task
    def order(item: str) -> list[str]:
        ctx = current_step()
        assert threading.current_thread() is not threading.main_thread()
        return [world.act(item), ctx.interrupt("ok"), ctx.deps]

    @workflow(checkpoint_store=store)
    async def flow(ctx):
        return await order("tea")

    assert (await answer(flow, await flow.run(deps="a"), "yes", deps="b")).value == ["tea", "yes", "b"]
    assert world.done == ["tea"]


async def test_a_start_is_on_disk_before_the_task_runs_and_shares_the_previous_results_commit(store, monkeypatch):
    commits, seen = [], []
    commit = store.journal.commit
    monkeypatch.setattr(store.journal, "commit", lambda each: commits.append(each) or commit(each))

    @task
    async def look(number: int) -> None:
        records = (await store.journal.load(current_step().run_id)).records["flow"].values()
        seen.append([each.open for each in records])

    @workflow(checkpoint_store=store)
    async def flow(ctx, count: int):
        for number in range(count):
            await look(number)

    await flow.with_args(3).run()
    assert seen == [[True], [False, True], [False, False, True]]
    few = len(commits)
    await flow.with_args(13).run()
    assert len(commits) - 2 * few == 10


async def test_of_its_arguments_only_a_preview_is_stored(store):
    @task
    async def read(text: str) -> int:
        return len(text)

    @workflow(checkpoint_store=store)
    async def flow(ctx):
        await read("needle" * 100_000)
        await ctx.interrupt("go")

    stored = repr((await flow.run()).checkpoint)
    assert 'text="needle' in stored and len(stored) < 5000


async def test_a_call_in_flight_at_a_crash_repeats_with_its_key(define, store):
    keys = []

    @task
    async def pay() -> int:
        keys.append(current_step().effect_key)
        if len(keys) == 1:
            raise Crash
        return len(keys)

    async def code(ctx):
        return await asyncio.gather(pay(), return_exceptions=True)

    flow = define(code, store)
    with pytest.raises(Crash):
        await flow.run(idempotency_key="k")
    assert ((await flow.run(idempotency_key="k")).value, keys) == ([2], [keys[0]] * 2)


async def test_a_task_has_its_own_attempts_and_a_long_backoff_holds_no_process(define, store):
    attempts = []

    @task(retry_policy=WorkflowRetryPolicy(3, DAY_MS, DAY_MS))
    async def flaky() -> int:
        attempts.append((current_step().attempt, current_step().effect_key))
        if len(attempts) < 3:
            raise ConnectionError
        return current_step().attempt

    async def code(ctx):
        return [await flaky(), ctx.attempt]

    flow = define(code, store)
    with SkippingClock(auto=False) as clock:
        result = await flow.run()
        for count in (1, 2):
            assert ((await resume_workflow(flow, result.run_id)).status, len(attempts)) == ("suspended", count)
            clock.advance(DAY_MS)
        assert (await resume_workflow(flow, result.run_id)).value == [3, 1]
    assert attempts == [(number, attempts[0][1]) for number in (1, 2, 3)]


async def test_a_tasks_retry_replays_the_calls_inside_it_that_finished(define):
    world = World("ship")

    @task(retry_policy=WorkflowRetryPolicy(2, 0))
    async def order() -> None:
        await world.act("charge")
        if current_step().attempt == 2:
            world.broken.clear()
        await world.act("ship")

    async def code(ctx):
        await order()

    (await define(code).run()).raise_for_status()
    assert world.tried == ["charge", "ship", "ship"]


async def test_a_tasks_timeout_bounds_each_attempt_and_stands_still_while_it_waits(define):
    @task(timeout_ms=100, retry_policy=WorkflowRetryPolicy(2, 0))
    async def slow() -> int:
        await asyncio.sleep(30 if current_step().attempt == 1 else 0)
        await current_step().sleep("nap", 200)
        return current_step().attempt

    async def code(ctx):
        return (await asyncio.gather(slow(), World(other=0.4).act("other")))[0]

    assert (await define(code).run()).value == 2


async def test_a_fork_goes_on_from_any_call_and_asks_again(store):
    world = World()

    @workflow(checkpoint_store=store)
    async def flow(ctx, carrier: str):
        await world.act("charge")
        await ctx.interrupt("ship")
        return [await world.act("pack"), await world.act(carrier)]

    source = await answer(flow, await flow.with_args("dhl").run())
    history = await store.list_checkpoints(source.run_id)
    packed = [each for each in history if each.transition.type == "workflow-effect"][1]
    fork = await fork_workflow(
        flow, source.run_id, checkpoint_id=packed.checkpoint_id, state_updates={"carrier": "ups"}
    )
    assert (fork.status, world.done[3:]) == ("suspended", [])
    assert ((await answer(flow, fork)).value, world.done[3:]) == (["pack", "ups"], ["ups"])
    with pytest.raises(ValidationError, match="carrier"):
        await fork_workflow(flow, source.run_id, state_updates={"carrier": [5]})


@pytest.mark.parametrize("as_step", [False, True])
async def test_continue_as_new_starts_over_with_nothing_to_replay_and_keeps_unread_signals(store, as_step):
    world = World()

    @workflow
    async def count(ctx, total: int = 0, bonus: int = 0) -> int:
        await world.act("tick")
        if (amount := await ctx.wait_for_signal("add")) is None:
            return total
        await ctx.continue_as_new(total + amount + bonus)

    flow = (SequentialAgent(name="outer", steps=[count]) if as_step else count).with_store(store)
    result = await flow.run(state={"bonus": 100})
    for amount in (1, 2):
        await WorkflowClient(store).signal(result.run_id, "add", amount)
    result = await signal(flow, result, "add", 3)
    assert len((await store.journal.load(result.run_id)).records["count"]) == 2
    assert (await signal(flow, await fork_workflow(flow, result.run_id), "add")).value == 106
    assert ((await signal(flow, result, "add")).value, len(world.keys), len(set(world.keys))) == (106, 4, 4)


async def test_a_body_that_sits_out_short_waits_is_not_replayed():
    entered = []

    @workflow
    async def flow(ctx):
        entered.append(1)
        for _ in range(5):
            await ctx.sleep("nap", 1)

    assert ((await flow.run()).status, entered) == ("completed", [1])


async def test_a_workflow_function_can_be_called_alone_in_a_test():
    with step_context(answers={"ship": None}) as ctx:
        assert await checkout(ORDER, confirm=True) == RECEIPT
    assert ([name for name, _ in ctx.effects], ctx.questions) == (["charge", "checkout"], [("ship", None)])
