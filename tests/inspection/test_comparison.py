import pytest

from waypost import WorkflowBuilder
from waypost.inspection.changes import MarkedDifference as Difference
from waypost.inspection.comparison import StepPair, compare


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
        return compare(
            *[await store.journal.log((await workflow.run(state=each)).run_id, whole=True) for each in states]
        )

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
