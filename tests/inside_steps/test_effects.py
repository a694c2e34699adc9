import asyncio
import contextlib
import datetime
import errno
import itertools
import threading

import pytest

from tests.inside_steps.flows import TWICE, Crash, Service, alone, answer, error, output
from waypost import (
    LoopAgent,
    SequentialAgent,
    ValidationError,
    WorkflowClient,
    WorkflowConflictError,
    WorkflowFunctionContext,
    WorkflowStep,
    WorkflowStepError,
    current_step,
    fork_workflow,
    retry_workflow,
)


async def test_an_effect_is_not_repeated_after_a_crash_a_question_or_a_retry(store):
    pay, passes = Service(), itertools.count(1)

    async def work(ctx):
        receipt = await ctx.once("pay", pay, 40)
        if next(passes) == 1:
            raise Crash
        await ctx.interrupt("check")
        if ctx.attempt == 1:
            raise OSError("flaky")
        return receipt

    workflow = alone(work, store, retry_policy=TWICE)
    with pytest.raises(Crash):
        await workflow.run(idempotency_key="k")
    assert output(await answer(workflow, await workflow.run(idempotency_key="k"))) == 1
    assert pay.calls == [(40,)]


async def test_a_repeated_name_is_replayed_by_count():
    pay = Service()

    async def work(ctx):
        before = [await ctx.once("pay", pay, amount) for amount in (1, 2)]
        await ctx.interrupt("check")
        return [*before, await ctx.once("pay", pay, 3)]

    workflow = alone(work)
    assert output(await answer(workflow, await workflow.run())) == [1, 2, 3]


async def test_the_first_pass_gets_the_same_json_as_a_replay_and_cannot_change_the_record():
    seen = []

    async def work(ctx):
        found = await ctx.once("look", lambda: {"on": datetime.date(2030, 1, 2), "items": (1,)})
        seen.append(repr(found))
        found["items"].append(2)
        await ctx.interrupt("check")

    workflow = alone(work)
    await answer(workflow, await workflow.run())
    assert seen == ["{'on': '2030-01-02', 'items': [1]}"] * 2


async def test_an_effect_replayed_with_other_arguments_is_not_made_and_asks():
    pay, amounts = Service(), itertools.count(40)

    async def work(ctx):
        await ctx.once("pay", pay, next(amounts))
        await ctx.interrupt("check")

    workflow = alone(work, retry_policy=TWICE)
    result = await answer(workflow, await workflow.run())
    assert [each.kind for each in result.interrupts] == ["changed"]
    assert (pay.calls, result.step_results[0].attempts) == ([(40,)], 1)


async def test_a_per_attempt_effect_survives_a_wait_but_not_a_retry():
    draft, keys = Service(), []

    async def write():
        keys.append(current_step().effect_key)
        return await draft()

    async def work(ctx):
        text = await ctx.once("draft", write, per_attempt=True)
        await ctx.interrupt("check")
        if ctx.attempt == 1:
            raise ValueError("a poor draft")
        return text

    workflow = alone(work, retry_policy=TWICE)
    assert output(await answer(workflow, await workflow.run())) == 2
    assert len(set(keys)) == 2


async def test_an_error_of_a_class_without_a_name_is_replayed_as_its_bases():
    def charge():
        raise type("Declined", (KeyError, ValueError), {})

    async def work(ctx):
        try:
            await ctx.once("charge", charge)
        except ValueError:
            return await ctx.interrupt("by_invoice")

    workflow = alone(work)
    assert output(await answer(workflow, await workflow.run(), "yes")) == "yes"


class Declined(Exception):
    def __init__(self, *, status):
        super().__init__(f"Declined with {status}")
        self.status, self.request = status, {"authorization": "secret"}


@pytest.mark.parametrize(
    ("raised", "attribute", "expected"),
    [(Declined(status=402), "status", 402), (FileNotFoundError(errno.ENOENT, "gone"), "errno", errno.ENOENT)],
)
async def test_a_failure_is_replayed_within_its_attempt_as_the_same_kind_of_error(raised, attribute, expected):
    calls, caught = [], []

    def charge():
        calls.append("charge")
        raise raised

    async def work(ctx):
        try:
            await ctx.once("charge", charge)
        except type(raised) as failure:
            caught.append((str(failure), getattr(failure, attribute)))
            await ctx.interrupt("by_invoice")

    workflow = alone(work)
    waiting = await workflow.run()
    output(await answer(workflow, waiting))
    assert (calls, caught) == (["charge"], [(str(raised), expected)] * 2)
    assert "secret" not in repr(waiting.checkpoint)


async def test_a_failed_effect_is_tried_again_in_the_next_attempt_under_the_same_key():
    keys = []

    async def work(ctx):
        def charge():
            keys.append(ctx.effect_key)
            if ctx.attempt == 1:
                raise ConnectionError("reset")
            return "paid"

        return await ctx.once("charge", charge)

    assert output(await alone(work, retry_policy=TWICE).run()) == "paid"
    assert keys == [keys[0]] * 2


async def test_keys_differ_by_effect_count_lap_item_and_run():
    keys = []

    async def work(ctx):
        assert ctx.effect_key == ctx.idempotency_key
        keys.append(ctx.effect_key)
        for name in ("a", "a", "b"):
            keys.append(await ctx.once(name, lambda: ctx.effect_key))

    loop = LoopAgent(name="laps", steps=[WorkflowStep("work", work)], max_iterations=2)
    workflow = alone(loop, for_each="items")
    for _ in range(2):
        output(await workflow.run(state={"items": [1, 1]}))
    assert len(set(keys)) == len(keys) == 4 * 2 * 2 * 2


async def test_a_retried_run_keeps_its_effects_and_a_fork_starts_afresh(store):
    pay, mended = Service(), False

    async def work(ctx):
        receipt = await ctx.once("pay", pay)
        assert mended
        return receipt

    workflow = alone(work, store)
    failed = await workflow.run()
    mended = True
    assert output(await retry_workflow(workflow, failed.run_id)) == 1
    assert output(await fork_workflow(workflow, failed.run_id)) == 2


async def test_concurrent_effects_keep_their_own_results_whatever_order_they_finish_in():
    second_done = asyncio.Event()

    async def first():
        await second_done.wait()
        return "first"

    async def second():
        second_done.set()
        return "second"

    async def work(ctx):
        results = await asyncio.gather(ctx.once("a", first), ctx.once("b", second))
        await ctx.interrupt("check")
        return results

    workflow = alone(work)
    assert output(await answer(workflow, await workflow.run())) == ["first", "second"]


async def test_two_tasks_cannot_share_a_name_and_arguments():
    async def work(ctx):
        await asyncio.gather(*(ctx.once("pay", Service(), amount) for amount in ctx.deps))

    assert "uses the name 'pay' in two tasks at once" in str(error(await alone(work).run(deps=[1, 1])))
    assert (await alone(work).run(deps=[1, 2])).status == "completed"


async def test_an_effect_takes_keyword_arguments():
    assert output(await alone(lambda ctx: ctx.once("user", dict, name="bo", function=1)).run()) == {
        "name": "bo",
        "function": 1,
    }


async def test_effects_and_questions_inside_an_effect_are_recorded_under_it():
    pay = Service()

    async def work(ctx):
        async def order(item):
            receipt = await ctx.once("pay", pay, item)
            return [receipt, await ctx.interrupt("ship", item)]

        return await asyncio.gather(*(ctx.once(item, order, item) for item in ("tea", "jam")))

    workflow = alone(work)
    result = await workflow.run()
    while result.interrupts:
        result = await answer(workflow, result, result.interrupts[0].payload.upper())
    assert output(result) == [[1, "TEA"], [2, "JAM"]]
    assert len(pay.calls) == 2


async def test_an_effect_in_flight_is_recorded_before_its_step_fails():
    pay = Service()

    async def work(ctx):
        async def fail_once():
            if ctx.attempt == 1:
                raise OSError("flaky")

        return (await asyncio.gather(ctx.once("pay", pay), fail_once()))[0]

    assert output(await alone(work, retry_policy=TWICE).run()) == 1


async def test_a_plain_function_calls_the_same_methods_without_await(store):
    threads = []

    def work(ctx):
        receipt = ctx.once("pay", lambda amount: threads.append(threading.current_thread()) or amount, 40)
        ctx.emit("paid")
        ctx.sleep("pause", 1)
        return [receipt, ctx.interrupt("check"), current_step() is ctx]

    workflow = alone(work, store)
    assert output(await answer(workflow, await workflow.run(), "fine")) == [40, "fine", True]
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


async def test_a_plain_function_may_run_an_event_loop_of_its_own():
    pay = Service()

    def work(ctx):
        async def inside():
            return [await ctx.once("pay", pay), await ctx.interrupt("check")]

        return asyncio.run(inside())

    workflow = alone(work)
    assert output(await answer(workflow, await workflow.run(), "fine")) == [1, "fine"]


async def test_a_context_refuses_calls_once_its_step_has_ended():
    kept, pay = [], Service()
    await SequentialAgent(name="flow", steps=[WorkflowStep("work", kept.append)]).run()
    with pytest.raises(WorkflowConflictError, match="has ended"):
        await kept[0].once("pay", pay)
    kept[0].emit("late")
    assert pay.calls == []


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ctx: ctx.once("pay", "receipt"), "not the result of a call"),
        (lambda ctx: ctx.once("pay", print, object()), "through a closure"),
        (lambda ctx: ctx.once("", print), "not empty"),
        (lambda ctx: ctx.once("pay", print, per_attempt=None), "True or False"),
        (lambda ctx: ctx.once("pay", print, per_attempt=1), "True or False"),
        (lambda ctx: ctx.interrupt("ask", schema={"$schema": 5}), "$schema must be a string"),
        (lambda ctx: ctx.once("pay", lambda: {"ids": {1}}), "effect 'pay' in step 'work'['ids'] cannot be stored"),
        (lambda ctx: ctx.interrupt("ask", {"n": float("nan")}), "payload of question 'ask'['n']"),
        (lambda ctx: ctx.interrupt("ask", reason=3), "must be a string"),
        (lambda ctx: ctx.interrupt("ask", timeout_ms=-1), "whole number"),
        (lambda ctx: ctx.interrupt("ask", schema={"type": "integr"}), "no valid JSON Schema"),
        (lambda ctx: ctx.interrupt("ask", schema=threading.Thread), "has no JSON Schema"),
        (lambda ctx: ctx.interrupt("ask", schema={"$ref": "#/$defs/missing"}), "#/$defs/missing"),
        (lambda ctx: ctx.interrupt("ask", schema={"items": {"$ref": "order.json"}}), "order.json"),
        (lambda ctx: ctx.sleep("nap", 0.5), "duration_ms"),
        (lambda ctx: ctx.emit(b"bytes"), "bytes is not JSON"),
        (lambda ctx: ctx.emit(1, kind="transition"), "kind='data' or kind='token'"),
    ],
)
async def test_a_misuse_fails_the_step_and_says_why(misuse, message):
    failure = error(await alone(misuse).run())
    assert isinstance(failure, ValidationError)
    assert message in str(failure)


def test_outside_a_run_there_is_no_step_and_no_effect():
    with pytest.raises(ValidationError, match="outside a workflow step"):
        current_step()
    with pytest.raises(ValidationError, match="step_context"):
        WorkflowFunctionContext("run", "flow", "work", 1, "key", None, {}).once("pay", print)


@pytest.mark.parametrize(
    "forget", [lambda ctx: ctx.interrupt("may_i"), lambda ctx: ctx.once("check", print), lambda ctx: ctx.sleep("s", 1)]
)
async def test_a_forgotten_await_never_passes_for_a_yes(forget):
    paid = []

    async def work(ctx):
        if forget(ctx):
            paid.append(True)

    assert "await" in str(error(await alone(work).run()))
    assert paid == []


async def test_no_effect_follows_a_question_that_was_not_awaited():
    pay = Service()

    async def work(ctx):
        ctx.interrupt("may_i")
        await ctx.once("pay", pay)

    assert "calls ctx.interrupt('may_i') in async code, so it must await it" in str(error(await alone(work).run()))
    assert pay.calls == []


async def test_no_step_follows_a_question_that_was_not_awaited():
    paid = []

    async def ask(ctx):
        ctx.interrupt("may_i")

    result = await SequentialAgent(name="flow", steps=[ask, WorkflowStep("pay", paid.append)]).run()
    assert ("must await it" in str(error(result)), paid) == (True, [])


@pytest.mark.parametrize("retry_policy", [TWICE, None])
async def test_a_failure_that_a_later_call_like_it_made_good_is_not_tried_again(store, retry_policy):
    tries, paid, passes = itertools.count(1), [], itertools.count(1)

    def charge(card):
        if next(tries) == 1:
            raise ConnectionError("reset")
        paid.append(card)

    def work(ctx):
        for _ in range(2):
            with contextlib.suppress(ConnectionError):
                ctx.once("charge", charge, "card")
                break
        assert next(passes) > 1
        return "done"

    workflow = alone(work, store, retry_policy=retry_policy)
    result = await workflow.run()
    assert output(result if retry_policy else await retry_workflow(workflow, result.run_id)) == "done"
    assert paid == ["card"]


async def test_a_retry_of_gathered_calls_tries_just_the_one_that_failed():
    sent = []

    async def work(ctx):
        def send(item):
            sent.append(item)
            return 1 / (item + ctx.attempt - 1)

        return (await asyncio.gather(*(ctx.once("send", send, item) for item in range(2))))[1]

    assert (output(await alone(work, retry_policy=TWICE).run()), sorted(sent)) == (1, [0, 0, 1])


async def test_a_failure_is_tried_again_after_an_earlier_success_or_a_per_attempt_call():
    async def work(ctx):
        await ctx.once("divide", divmod, 1, 1)
        try:
            return await ctx.once("divide", lambda: 1 / (ctx.attempt - 1))
        finally:
            await ctx.once("report", Service(), per_attempt=True)

    assert output(await alone(work, retry_policy=TWICE).run()) == 1


async def test_odd_names_and_errors_leave_a_run_that_can_be_loaded(store):
    class Name(str):
        pass

    async def work(ctx):
        await asyncio.gather(ctx.interrupt(Name("ask"), reason=Name("Why?")), ctx.wait_for_signal(Name("go")))

    def fail(ctx):
        raise WorkflowStepError("no", type=404, traceback=["here"], permanent=None)

    results = [await alone(each, store).run() for each in (work, fail)]
    assert [(await WorkflowClient(store).get(each.run_id)).status for each in results] == ["suspended", "failed"]
