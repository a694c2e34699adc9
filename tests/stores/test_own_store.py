"""Workflows on a user's five-method store, and with a lease manager apart from the store."""

import asyncio
import copy
import operator

import pytest

from tests.graphs.kit import Hold, abandon, until
from tests.stores.kit import Counter
from tests.stores.own import OwnLeases, OwnStore
from waypost import (
    LoopAgent,
    ValidationError,
    WorkflowBuilder,
    WorkflowConflictError,
    WorkflowLeaseLostError,
    WorkflowStep,
    WorkflowStoreError,
    cancel_workflow,
    open_store,
    resume_workflow,
)


@pytest.fixture(params=["own", "built-in"])
def store(request):
    return OwnStore() if request.param == "own" else open_store("memory://")


async def held(store, leases, **options):
    """A counter in its second step, with the task that runs it, and what holds that step."""
    hold = Hold()
    counter = Counter(store, meanwhile={1: lambda: hold(None)}, lease_manager=leases, **options)
    task = asyncio.create_task(counter.run("key"))
    await until(lambda: hold.entered)
    return counter, task, hold


async def test_maps_loops_effects_and_questions_continue_from_whole_checkpoints(store):
    paid = []

    async def lap(ctx):
        await ctx.once("pay", paid.append, ctx.iteration)
        return [await ctx.interrupt("word")]

    laps = LoopAgent(name="laps", steps=[WorkflowStep("lap", executor=lap, output_key="words")], max_iterations=2)
    flow = (
        WorkflowBuilder("flow")
        .add_step(WorkflowStep("double", executor=lambda ctx: 2 * ctx.input, for_each="items", output_key="doubled"))
        .add_step(WorkflowStep("laps", laps), after="double")
        .build(checkpoint_store=store, lease_manager=(leases := OwnLeases()), reducers={"words": operator.add})
    )
    result = await flow.run(state={"items": [1, 2, 3], "words": []})
    for word in "ab":
        assert (result.status, leases.leases) == ("suspended", {})
        [asked] = result.interrupts
        result = await resume_workflow(flow, result.run_id, interrupt_id=asked.interrupt_id, resume_value=word)
    assert (result.status, result.state["doubled"], result.state["words"]) == ("completed", [2, 4, 6], ["a", "b"])
    assert paid == [1, 2]


async def test_a_live_owner_keeps_others_out_and_one_that_left_does_not(store):
    counter, task, _ = await held(store, OwnLeases())
    with pytest.raises(WorkflowConflictError):
        await counter.run("key")
    await abandon(task)
    await counter.check(await counter.run("key"))
    assert counter.ran == [0, 1, 1, 2]


async def test_the_lease_is_renewed_while_a_step_runs(store):
    leases = OwnLeases()
    counter, task, hold = await held(store, leases, lease_heartbeat_ms=10)
    await until(lambda: any(lease.renewed_at_ms > lease.acquired_at_ms for lease in leases.leases.values()))
    hold.release()
    await counter.check(await task)


@pytest.mark.parametrize("manager_notices", [True, False])
async def test_a_replaced_owner_writes_nothing_more_even_if_the_manager_says_that_it_may(store, manager_notices):
    leases = OwnLeases()
    old, task, hold = await held(store, leases)
    if manager_notices:
        leases.leases.clear()
    new, successor, next_hold = await held(store, leases if manager_notices else OwnLeases())
    hold.release()
    with pytest.raises(WorkflowLeaseLostError):
        await task
    next_hold.release()
    await new.check(await successor)
    assert (old.ran, new.ran) == ([0, 1], [1, 2])


async def test_without_a_manager_the_same_store_object_keeps_others_out_and_another_takes_over():
    old, task, hold = await held(store := OwnStore(), None)
    with pytest.raises(WorkflowConflictError):
        await Counter(store).run("key")
    elsewhere = Counter(copy.copy(store))
    await elsewhere.check(await elsewhere.run("key"))
    hold.release()
    with pytest.raises(WorkflowLeaseLostError):
        await task
    assert old.ran == [0, 1]


async def test_a_cancellation_reaches_the_owner(store):
    counter, task, hold = await held(store, OwnLeases())
    await cancel_workflow(counter.flow, (await store.find_by_idempotency_key("key")).run_id)
    assert ((await task).status, hold.cancelled) == ("cancelled", 1)


async def test_a_failure_of_any_append_stops_the_run_and_it_continues_later():
    class Failing(OwnStore):
        async def append(self, checkpoint, *, expected_sequence=None):
            if checkpoint.sequence == self.fails_at:
                raise OSError("no space left")
            return await super().append(checkpoint, expected_sequence=expected_sequence)

    whole = Counter(OwnStore())
    for sequence in range((await whole.run()).checkpoint.sequence + 1):
        counter = Counter(store := Failing())
        store.fails_at = sequence
        with pytest.raises(WorkflowStoreError, match=r"Failing failed.*no space left"):
            await counter.run("key")
        store.fails_at = None
        await counter.check(await counter.run("key"))
        assert len(counter.ran) <= 4


async def test_threads_are_refused_by_name():
    with pytest.raises(ValidationError, match="thread_id needs a built-in store"):
        await Counter(OwnStore()).flow.run(thread_id="chat")
