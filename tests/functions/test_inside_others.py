"""A workflow function's own settings and types, where it is a step or is called."""

import operator
from dataclasses import dataclass, field
from decimal import Decimal

import pytest

from tests.functions.kit import DAY_MS, World
from waypost import (
    Replace,
    SequentialAgent,
    ValidationError,
    WorkflowBuilder,
    WorkflowFunctionResult,
    WorkflowRetryPolicy,
    WorkflowStep,
    resume_workflow,
    workflow,
)
from waypost.testing import SkippingClock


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


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


@dataclass
class Home:
    pets: list[Cat | Dog]
    pet: Cat | Dog | None = None
    fee: str | Decimal = ""


async def test_values_cross_between_its_types_and_the_states(memory):
    seen = []

    @workflow
    async def adopt(ctx) -> Dog:
        return Dog("Rex")

    @workflow
    async def charge(ctx) -> Decimal:
        return Decimal("1.50")

    @workflow
    async def walk(ctx, item: Dog, pet: Dog, fee: Decimal) -> None:
        seen.extend([item, pet, fee, ctx.state.fee])
        raise ConnectionError

    steps = [
        WorkflowStep("adopt", adopt, output_key="pet", undo=lambda ctx, pet: seen.append(pet)),
        WorkflowStep("charge", charge, output_key="fee"),
        WorkflowStep("walk", walk, for_each="pets"),
    ]
    await SequentialAgent(name="flow", steps=steps, state_type=Home, checkpoint_store=memory).run(
        state=Home([Dog("Bo")])
    )
    assert seen == [Dog("Bo"), Dog("Rex"), Decimal("1.50"), Decimal("1.50"), Dog("Rex")]


@pytest.mark.parametrize(
    ("declared", "returned", "value"),
    [
        (WorkflowFunctionResult, WorkflowFunctionResult(1, {"n": 1}), 1),
        (WorkflowFunctionResult | None, WorkflowFunctionResult(1), 1),
        (Dog | WorkflowFunctionResult, WorkflowFunctionResult(Dog("Rex")), Dog("Rex")),
        (Dog | WorkflowFunctionResult, WorkflowFunctionResult(state_patch={"n": 1}), None),
        (list[Dog], Replace([Dog("Rex")]), [Dog("Rex")]),
    ],
)
async def test_a_wrapped_result_is_for_a_step_and_is_refused_in_a_call(memory, declared, returned, value):
    @workflow(checkpoint_store=memory)
    async def inner(ctx) -> declared:
        return returned

    @workflow(checkpoint_store=memory)
    async def outer(ctx) -> None:
        await inner()

    assert await inner() == value
    assert "only a step writes the state" in str((await outer.run()).error)


async def test_a_handler_knows_its_timeout_by_the_documented_type(memory):
    @workflow
    async def ask(ctx) -> None:
        async with ctx.timeout("patience", DAY_MS):
            await ctx.interrupt("ok")

    builder = WorkflowBuilder("flow").add_step(ask).add_step(WorkflowStep("tell", lambda ctx: ctx.errors["ask"].type))
    flow = builder.add_edge("ask", "tell", on_reject=True).build(checkpoint_store=memory)
    with SkippingClock(auto=False) as clock:
        waiting = await flow.run()
        clock.advance(2 * DAY_MS)
        assert (await resume_workflow(flow, waiting.run_id)).text == "WorkflowTimeoutError"


def test_a_typed_list_must_have_room_for_the_items_that_may_fail():
    step = WorkflowStep("groom", lambda ctx: ctx.input, for_each="pets", output_key="pets", max_failures=1)
    with pytest.raises(ValidationError, match=r"has max_failures.*Cat \| Dog \| dict\[str, str\]"):
        SequentialAgent(name="flow", steps=[step], state_type=Home)


@dataclass
class Basket:
    pet: Cat | Dog = field(default_factory=lambda: Dog("Rex"))


@workflow(state_type=Basket)
async def walk(ctx, pet: Dog | None = None) -> str:
    if await ctx.interrupt("another?"):
        await ctx.continue_as_new(Dog("Bo"))
    return pet.name


MISMATCH = "parameter 'pet' of walk is declared as Dog | None, but Basket.pet as Cat | Dog"


@pytest.mark.parametrize("thread_id", [None, "t"])
async def test_an_argument_that_its_own_field_cannot_read_is_refused_with_both_types(thread_id):
    for flow, state in [(walk.with_args(Dog("Bo")), None), (walk, {"pet": Dog("Bo")})]:
        with pytest.raises(ValidationError) as refused:
            await flow.run(state=state, thread_id=thread_id)
        assert MISMATCH in str(refused.value)


@pytest.mark.parametrize("another", [False, True])
async def test_a_parameter_reads_its_fields_default_but_cannot_continue_with_another_form(another):
    result = await resume_workflow(walk, (await walk.run()).run_id, node_name="walk", resume_value=another)
    assert MISMATCH in str(result.error) if another else result.value == "Rex"
