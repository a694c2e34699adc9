"""A workflow function's own settings and types, where it is a step or is called."""

import operator
from dataclasses import dataclass

import pytest

from tests.functions.kit import World
from waypost import SequentialAgent, ValidationError, WorkflowFunctionResult, WorkflowRetryPolicy, workflow


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("attempts", [2, 3])
async def test_its_retry_policy_holds_and_only_the_last_attempt_is_undone(memory, called, attempts):
    bank, carrier, refunds = World(), World("ship 1", "ship 2"), []
    bank.act.undo(lambda result, what: refunds.append(len(carrier.tried)))

    @workflow(retry_policy=WorkflowRetryPolicy(attempts, backoff_ms=0))
    async def order(ctx) -> None:
        await bank.act("charge")
        await carrier.act(f"ship {ctx.attempt}")

    @workflow
    async def caller(ctx) -> None:
        await order()

    flow = caller if called else SequentialAgent(name="flow", steps=[order])
    result = await flow.with_store(memory).run()
    assert (bank.done, len(carrier.tried)) == (["charge"], attempts)
    assert (result.status, refunds) == (("completed", []) if attempts == 3 else ("failed", [2]))


async def test_its_reducers_hold_in_a_graph(memory):
    @workflow(reducers={"notes": operator.add})
    async def note(ctx):
        return WorkflowFunctionResult(state_patch={"notes": ["new"]})

    flow = SequentialAgent(name="flow", steps=[note], checkpoint_store=memory)
    assert (await flow.run(state={"notes": ["old"]})).state["notes"] == ["old", "new"]


def test_settings_that_a_graph_would_pass_over_are_refused():
    @dataclass
    class Counts:
        count: int = 0

    async def add(ctx, count: int = 0) -> None: ...

    with pytest.raises(ValidationError, match="'add' has with_args"):
        SequentialAgent(name="flow", steps=[workflow(add).with_args(3)])
    typed = workflow(state_type=Counts)(add)
    with pytest.raises(ValidationError, match="give that type to 'flow'"):
        SequentialAgent(name="flow", steps=[typed])
    SequentialAgent(name="flow", steps=[typed], state_type=Counts)
