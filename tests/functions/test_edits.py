"""Changing the arguments of a run that has begun."""

import pytest

from tests.functions.kit import answer
from waypost import ValidationError, fork_workflow, upgrade_workflow, workflow


@workflow(name="order")
async def old(ctx, cents: int) -> int:
    await ctx.interrupt("go")
    return cents


@workflow(name="order")
async def new(ctx, cents: int, tax: int) -> int:
    await ctx.interrupt("go")
    return cents + tax


async def test_an_upgrade_gives_a_run_a_new_required_argument(memory):
    waiting, flow = await old.with_store(memory).with_args(40).run(), new.with_store(memory)
    with pytest.raises(ValidationError, match=r"lacks the argument 'tax'\. Pass it in state_updates"):
        await upgrade_workflow(flow, waiting.run_id)
    await upgrade_workflow(flow, waiting.run_id, state_updates={"tax": 2})
    assert (await answer(flow, waiting)).value == 42


async def test_a_mistyped_argument_is_refused_in_a_fork_and_an_answer(memory):
    flow = old.with_store(memory)
    waiting = await flow.with_args(40).run()
    with pytest.raises(ValidationError, match="no parameter 'cent'"):
        await fork_workflow(flow, waiting.run_id, state_updates={"cent": 50})
    with pytest.raises(ValidationError, match="no parameter 'cent'"):
        await answer(flow, waiting, state_updates={"cent": 50})
