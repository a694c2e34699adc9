"""Which tasks of a step may use one name."""

import asyncio
import functools

import pytest

from tests.inside_steps.flows import Service, alone, answer, error, output


@pytest.mark.parametrize("return_exceptions", [False, True])
async def test_siblings_cannot_share_a_name_even_if_one_is_done_before_the_other_begins(return_exceptions):
    pay = Service()

    async def work(ctx):
        async def first():
            await ctx.once("same", int)

        async def second():
            await asyncio.wait(tasks[:1])
            try:
                await ctx.once("same", int)
            finally:
                await ctx.once("pay", pay)

        tasks = [asyncio.create_task(each()) for each in (first, second)]
        await asyncio.wait(tasks)
        await asyncio.gather(*tasks, return_exceptions=return_exceptions)

    assert "uses the name 'same' in two tasks at once" in str(error(await alone(work).run()))
    assert pay.calls == []


async def test_a_sibling_never_returns_with_the_result_that_another_recorded_in_an_earlier_pass():
    pay = Service()

    async def work(ctx):
        async def one(who):
            await ctx.interrupt(f"ok-{who}")
            return await ctx.once("pay", lambda: pay(who))

        return await asyncio.gather(one("ann"), one("bo"))

    workflow = alone(work)
    result = await answer(workflow, await answer(workflow, await workflow.run(), index=1))
    assert ("in two tasks at once" in str(error(result)), pay.calls) == (True, [("bo",)])


@pytest.mark.parametrize("child_first", [False, True])
async def test_a_step_cannot_share_a_name_with_a_task_that_runs_beside_it(child_first):
    async def work(ctx):
        used, over = asyncio.Event(), asyncio.Event()

        async def child():
            if not child_first:
                await used.wait()
            await ctx.once("same", int)
            used.set()
            await over.wait()

        async with asyncio.TaskGroup() as group:
            group.create_task(child())
            if child_first:
                await used.wait()
            await ctx.once("same", int)
            used.set()
            over.set()

    assert "in two tasks at once" in str(error(await alone(work).run()))


async def in_every_way(ctx, name, pay):
    async def helper():
        return await ctx.once(name, pay)

    return [
        await helper(),
        await asyncio.wait_for(helper(), 30),
        await asyncio.wait_for(helper(), 30),
        await asyncio.wait_for(ctx.once(name, pay), 30),
        await asyncio.create_task(helper()),
        *await asyncio.gather(helper()),
        await asyncio.to_thread(ctx.once, name, pay),
        await helper(),
    ]


@pytest.mark.parametrize(
    "run",
    [
        lambda ctx, sequence: sequence(),
        lambda ctx, sequence: asyncio.create_task(sequence()),
        lambda ctx, sequence: ctx.once("outer", sequence),
        lambda ctx, sequence: asyncio.to_thread(asyncio.run, sequence()),
    ],
)
async def test_tasks_that_follow_one_another_may_share_a_name(run):
    pay = Service()

    async def work(ctx):
        other = asyncio.create_task(in_every_way(ctx, "other", Service()))
        paid = await run(ctx, functools.partial(in_every_way, ctx, "pay", pay))
        await other
        await ctx.interrupt("check")
        return paid

    workflow = alone(work)
    assert output(await answer(workflow, await workflow.run())) == list(range(1, 9))


@pytest.mark.parametrize("detours", [0, 5])
async def test_a_sibling_that_overtakes_another_on_a_replay_pays_nothing_with_its_approval(detours):
    pay = Service()

    async def work(ctx):
        async def one(who, lookups):
            for number in range(lookups):
                await asyncio.wait_for(ctx.once(f"look-{who}-{number}", int), 30)
            await ctx.interrupt("confirm")
            await ctx.once(f"pay-{who}", pay, who)

        async def late_at_first():
            if not ctx.deps:
                await asyncio.sleep(30)
            await one("ann", 0)

        await asyncio.gather(late_at_first(), one("bo", detours))

    workflow = alone(work)
    result = await answer(workflow, await workflow.run(), deps=True)
    assert ("in two tasks at once" in str(error(result)), pay.calls) == (True, [])
