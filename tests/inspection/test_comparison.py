import pytest

from waypost import WorkflowBuilder, WorkflowClient, WorkflowFunctionResult, fork_workflow
from waypost.inspection.changes import MarkedDifference as Difference
from waypost.inspection.comparison import StepPair, compare, lineage


async def greet(ctx):
    return "hello"


async def price(ctx):
    if ctx.state["amount"] is None:
        raise ValueError("no amount")
    return ctx.state["amount"]


async def send(ctx):
    return "sent"


@pytest.fixture
def compared(store):
    builder = WorkflowBuilder("order").add_step(greet).add_step(price, after="greet").add_step(send, after="price")
    workflow = builder.build(checkpoint_store=store)

    async def run_both(*states):
        return compare(*[await lineage(store.journal, (await workflow.run(state=each)).run_id) for each in states])

    return run_both


async def test_only_what_differs_is_listed(compared):
    found = await compared({"amount": 1}, {"amount": 2})
    assert found.state == [Difference("amount", "changed", 1, 2), Difference("price", "changed", 1, 2)]
    assert found.steps == [StepPair("price", "completed", "completed", [Difference("output", "changed", 1, 2)])]
    assert found.steps_alike == 2


async def test_outputs_that_only_python_calls_equal_differ(compared):
    assert [pair.path for pair in (await compared({"amount": 1}, {"amount": True})).steps] == ["price"]


async def test_the_order_of_the_states_keys_is_no_difference(compared):
    found = await compared({"amount": 1, "note": ""}, {"note": "", "amount": 1})
    assert (found.state, found.steps, found.steps_alike) == ([], [], 3)


async def test_a_failure_shows_with_the_steps_that_it_kept_from_running(compared):
    found = await compared({"amount": None}, {"amount": 2})
    assert (found.left.status, found.right.status) == ("failed", "completed")
    assert {pair.path: pair.left for pair in found.steps} == {"price": "failed", "send": "pending"}
    assert found.steps[0].differences[0] == Difference("error", "removed", "no amount")


async def test_what_a_step_wrote_is_compared_also_where_a_fork_took_it_over(store):
    rates = iter([1, 2])

    async def rate(ctx):
        return WorkflowFunctionResult("rated", state_patch={"rate_used": next(rates)})

    workflow = WorkflowBuilder("order").add_step(rate).add_step(send, after="rate").build(checkpoint_store=store)
    source, other = await workflow.run(), await workflow.run()
    fork = await fork_workflow(workflow, (await fork_workflow(workflow, source.run_id)).run_id)

    async def steps(*runs):
        return compare(*[await lineage(store.journal, each.run_id) for each in runs]).steps

    wrote = Difference("wrote.rate_used", "changed", 1, 2)
    assert await steps(fork, other) == [StepPair("rate", "completed", "completed", [wrote])]
    assert await steps(fork, source) == []
    await WorkflowClient(store).delete(source.run_id)
    assert await steps(fork, other) == []
