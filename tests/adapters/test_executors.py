import asyncio
import threading
from dataclasses import asdict, replace

import pytest

from waypost import adapters
from waypost.adapters import (
    CallbackWorkflowAdapter,
    WorkflowAdapter,
    WorkflowStepExecutorRegistry,
    WorkflowStepOutcome,
    WorkflowStepRequest,
)
from waypost.errors import ValidationError, WorkflowDefinitionMismatchError

REQUEST = WorkflowStepRequest("refund", "1", "d1", "run-1", "pay", "payments.pay")


def pay(request):
    return WorkflowStepOutcome.for_request(request, status="completed", output="paid")


async def pay_later(request):
    return pay(request)


class Payer:
    async def __call__(self, request):
        return pay(request)


@pytest.mark.parametrize("callback", [pay, pay_later, Payer(), lambda request: pay_later(request)])
async def test_a_callback_may_be_plain_or_async(callback):
    assert await CallbackWorkflowAdapter("mine", callback).dispatch(REQUEST) == pay(REQUEST)


async def test_plain_callbacks_block_neither_the_loop_nor_each_other():
    everyone = threading.Barrier(50, timeout=60)

    def meet(request):
        everyone.wait()
        return pay(request)

    adapter = CallbackWorkflowAdapter("mine", meet)
    assert await asyncio.gather(*(adapter.dispatch(REQUEST) for _ in range(50))) == [pay(REQUEST)] * 50


async def test_a_cancelled_dispatch_ends_only_when_its_thread_has():
    started, release = threading.Event(), threading.Event()

    def block(request):
        started.set()
        release.wait(60)
        return pay(request)

    dispatch = asyncio.create_task(CallbackWorkflowAdapter("mine", block).dispatch(REQUEST))
    await asyncio.to_thread(started.wait)
    dispatch.cancel()
    done, _ = await asyncio.wait([dispatch], timeout=0.05)
    release.set()
    assert not done
    with pytest.raises(asyncio.CancelledError):
        await dispatch


@pytest.mark.parametrize(
    ("callback", "named"),
    [(lambda _: "paid", "returned str"), (lambda _: pay(replace(REQUEST, node_id="ship")), "another step")],
)
async def test_a_callback_must_answer_its_request(callback, named):
    with pytest.raises(ValidationError, match=named):
        await CallbackWorkflowAdapter("mine", callback).dispatch(REQUEST)


def test_a_callback_must_be_callable():
    with pytest.raises(ValidationError, match="must be a function"):
        CallbackWorkflowAdapter("mine", "pay")


@pytest.mark.parametrize(
    ("backend", "offered"),
    [
        ("dbos", "durable_steps native_step_retries explicit_resume fork cancellation durable_timers"),
        ("temporal", "durable_steps native_step_retries signals cancellation durable_timers"),
        ("restate", "durable_steps native_step_retries signals durable_timers"),
        ("prefect", "native_step_retries"),
    ],
)
def test_a_factory_labels_the_callback_with_its_engine(backend, offered):
    adapter = getattr(adapters, f"create_{backend}_workflow_adapter")(pay)
    assert isinstance(adapter, WorkflowAdapter)
    assert (adapter.backend, adapter.callback) == (backend, pay)
    assert [name for name, has in asdict(adapter.capabilities).items() if has] == offered.split()


@pytest.fixture
def registry():
    registry = WorkflowStepExecutorRegistry()
    registry.register(executor_ref="payments.pay", definition_digest="d1", executor=pay)
    return registry


async def test_a_registry_serves_two_definitions_side_by_side(registry):
    registry.register(executor_ref="payments.pay", definition_digest="d2", executor=pay_later)
    assert registry.resolve(replace(REQUEST, definition_digest="d2")) is pay_later
    assert await registry.dispatch(REQUEST) == pay(REQUEST)


def test_a_registry_refuses_an_unknown_ref_or_another_digest(registry):
    with pytest.raises(ValidationError, match=r"'ship'.*payments\.pay"):
        registry.resolve(replace(REQUEST, executor_ref="ship"))
    with pytest.raises(WorkflowDefinitionMismatchError, match=r"d2.*d1"):
        registry.resolve(replace(REQUEST, definition_digest="d2"))


def test_an_executor_is_never_replaced_silently(registry):
    with pytest.raises(ValidationError, match="already has an executor"):
        registry.register(executor_ref="payments.pay", definition_digest="d1", executor=pay_later)
    assert registry.resolve(REQUEST) is pay
