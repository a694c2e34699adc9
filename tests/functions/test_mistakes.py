"""A mistake names the call and the next move, and costs nothing that was recorded."""

import asyncio
import contextlib
import threading

import pytest

from tests.functions.kit import World, answer
from waypost import ValidationError, retry_workflow, task, workflow


@task
async def double(number: int) -> int:
    return 2 * number


@task
async def liar() -> int:
    return "four"


@task(name="double")
async def twin(number: int) -> int:
    return number


@task
async def untyped(anything):
    return None


async def forgotten(ctx):
    double(1)
    await double(2)


async def used_too_soon(ctx):
    with contextlib.closing(double(1)) as call:  # Else Python adds its own warning, whenever it collects the call.
        return call.real


async def passed_on(ctx):
    await double(double(1))


async def kept(ctx):
    result = double(1)  # noqa: F841
    await double(2)


async def swallowed(ctx):
    with contextlib.suppress(Exception):
        await asyncio.sleep(0.01)
    await double(1)


async def connects(ctx):
    await asyncio.open_unix_connection("nothing.sock")


async def spins(ctx):
    while True:
        await asyncio.sleep(0)


async def recurses(ctx):
    await workflow(recurses)()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ctx: double("two"), "In the call of double, number"),
        (lambda ctx: double(1, 2), r"does not fit double\(number\)"),
        (lambda ctx: untyped(threading.Lock()), "deps"),
        (lambda ctx: liar(), "The result of liar"),
        (lambda ctx: asyncio.gather(double(1), twin(1)), r"both named 'double'.*line \d+.*name="),
        (forgotten, r"calls double\(...\) in async code, so it must await it"),
        (used_too_soon, r"double\(...\) has no value until it is awaited"),
        (passed_on, r"double\(...\) has no value until it is awaited"),
        (lambda ctx: asyncio.sleep(1), r"calls asyncio.sleep, at .*test_mistakes.py, line \d+.*ctx.sleep"),
        (swallowed, "calls asyncio.sleep"),
        (lambda ctx: asyncio.to_thread(print), r"starts a thread, at .*test_mistakes.py, line \d+.*@task"),
        (connects, r"does I/O of its own, at .*test_mistakes.py, line \d+"),
        (lambda ctx: asyncio.Event().wait(), r"waits for something that is no call, at .*test_mistakes.py, line \d+"),
        (lambda ctx: ctx.deps, "belongs outside it"),
        (recurses, "nested 50 calls deep"),
        (lambda ctx: workflow(name="inner")(restarts)(), "continue_as_new is for the body of a run's own"),
    ],
)
async def test_a_mistake_fails_the_run_and_a_retry_with_mended_code_repeats_nothing(mistake, message):
    world, mended = World(), False

    @workflow
    async def flow(ctx):
        await world.act("charge")
        if not mended:
            await mistake(ctx)

    failed = await flow.run(deps=asyncio.get_running_loop().create_future())
    with pytest.raises(ValidationError, match=message):
        raise failed.error
    mended = True
    assert ((await retry_workflow(flow, failed.run_id)).status, world.done) == ("completed", ["charge"])


async def restarts(ctx):
    await ctx.continue_as_new()


async def test_a_call_that_is_never_awaited_is_found_when_the_function_ends():
    assert "must await it" in str((await workflow(kept).run()).error)


async def test_a_body_that_spins_is_stopped(monkeypatch):
    monkeypatch.setattr("waypost.calls.body_loop._MOST_CALLBACKS", 1000)
    assert "spins without end" in str((await workflow(spins).run()).error)


async def test_a_recorded_result_that_no_longer_fits_its_type_is_not_passed_on(store):
    def returning(function):
        @workflow(checkpoint_store=store)
        async def flow(ctx):
            await function()
            await ctx.interrupt("ok")

        return flow

    def as_text() -> str:
        return "four"

    def as_list() -> list[int]:
        raise AssertionError

    old, new = (returning(task(name="count")(each)) for each in (as_text, as_list))
    failed = await answer(new, await old.run())
    assert "The recorded result of count" in str(failed.error)
    assert (await retry_workflow(old, failed.run_id)).status == "completed"


async def without_context(order):
    pass


async def generator(ctx):
    yield


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: workflow(lambda ctx: 1), "no name of its own"),
        (lambda: workflow(name="w")(lambda ctx: 1), "must be `async def`"),
        (lambda: workflow(without_context), "must take the context first"),
        (lambda: workflow("checkout"), r"@workflow\(name=...\)"),
        (lambda: task(generator), "is a generator"),
        (lambda: task(timeout_ms=0)(without_context), "timeout_ms"),
        (lambda: task(retry_policy=3)(without_context), "WorkflowRetryPolicy"),
        (lambda: type("Shop", (), {"pay": task(without_context)})().pay, "is a method"),
    ],
)
def test_a_wrong_definition_is_refused_at_once(define, message):
    with pytest.raises(ValidationError, match=message):
        define()
