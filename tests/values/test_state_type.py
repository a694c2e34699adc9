import copy
import dataclasses
import datetime as dt
import itertools
import operator
import pickle
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NotRequired

import pydantic
import pytest
from pydantic_ai import Agent
from typing_extensions import TypedDict

from waypost import (
    CallbackWorkflowAdapter,
    LoopAgent,
    ParallelAgent,
    SequentialAgent,
    ValidationError,
    WorkflowBuilder,
    WorkflowFunctionResult,
    WorkflowStep,
    WorkflowStepOutcome,
    WorkflowStepRequest,
    fork_workflow,
    resume_workflow,
    retry_workflow,
    upgrade_workflow,
)
from waypost.cli import main
from waypost.runtime.jobs.step_host import StepHost
from waypost.testing import crash_at_every_commit, note_effect, step_context

DAY = dt.date(2030, 1, 31)


@dataclasses.dataclass
class Cat:
    name: str


@dataclasses.dataclass
class Dog:
    name: str


class AsDict(TypedDict):
    day: dt.date
    count: NotRequired[int]
    pets: NotRequired[list[Cat | Dog]]
    tags: NotRequired[set[str]]


@dataclasses.dataclass(frozen=True, slots=True)
class AsDataclass:
    day: dt.date
    count: int = 0
    pets: list[Cat | Dog] = dataclasses.field(default_factory=list)
    tags: set[str] = dataclasses.field(default_factory=set)


class AsModel(pydantic.BaseModel):
    day: dt.date = pydantic.Field(alias="onDay")
    count: int = pydantic.Field(0, ge=0)
    pets: list[Cat | Dog] = []
    tags: set[str] = set()


@pytest.fixture(params=[AsDict, AsDataclass, AsModel])
def kind(request):
    return request.param


FIRST = {"day": DAY, "count": 0, "pets": [], "tags": set()}


def get(state, key):
    return state[key] if isinstance(state, dict) else getattr(state, key)


def step(key, function, name=None, **options):
    return WorkflowStep(name or f"set_{key}", function, output_key=key, **options)


def patch(name, **writes):
    return WorkflowStep(name, lambda ctx: WorkflowFunctionResult(state_patch=writes))


def chain(state_type, *steps, **options):
    return SequentialAgent(
        name="typed", steps=steps, state_type=state_type, **{"checkpoint_store": "memory://"} | options
    )


def more(ctx):
    return get(ctx.state, "count") + 1


def approve(flow, result, **options):
    return resume_workflow(flow, result.run_id, interrupt_id=result.interrupts[0].interrupt_id, **options)


async def test_steps_see_the_type_before_and_after_a_reload(kind, store):
    seen = []

    def look(ctx):
        assert isinstance(ctx.state, dict if kind is AsDict else kind)
        seen.append([get(ctx.state, key) for key in FIRST])

    steps = [
        step("pets", lambda ctx: [Dog("Rex"), Cat("Tom")]),
        patch("tag", tags={"a"}),
        look,
        WorkflowStep("z", look),
    ]
    flow = chain(kind, *steps, interrupt_before=["z"], checkpoint_store=store)
    result = (await approve(flow, await flow.run(state=FIRST))).raise_for_status()
    assert seen == [[DAY, 0, [Dog("Rex"), Cat("Tom")], {"a"}]] * 2
    assert (result.state["day"], result.state["tags"], list(result.state)) == ("2030-01-31", ["a"], list(FIRST))
    assert get(flow.state_of(result), "pets") == [Dog("Rex"), Cat("Tom")]
    assert flow.definition_digest == chain(None, *steps, interrupt_before=["z"]).definition_digest


async def test_the_state_acts_as_an_instance_but_cannot_be_assigned_to(kind):
    state = step_context(state=FIRST, state_type=kind).state
    real = kind(**FIRST) if kind is not AsModel else AsModel(onDay=DAY)
    assert state == real and real == state and repr(state) == repr(real)
    assert copy.copy(state) == copy.deepcopy(state) == pickle.loads(pickle.dumps(state)) == real
    if kind is AsDataclass:
        assert dataclasses.asdict(dataclasses.replace(state, count=1)) == FIRST | {"count": 1}
    else:
        assert (state.model_dump() if kind is AsModel else state | {}) == FIRST
    with pytest.raises(ValidationError, match=r"read-only.*'count'"):
        operator.setitem(state, "count", 1) if kind is AsDict else setattr(state, "count", 1)


async def test_a_step_loads_only_the_fields_that_it_reads():
    made = []

    @dataclasses.dataclass
    class Row:
        def __post_init__(self):
            made.append(self)

    state_type = dataclasses.make_dataclass("State", [("rows", list[Row]), ("count", int)])
    state = step_context(state={"rows": [Row()], "count": 1}, state_type=state_type).state
    made.clear()
    assert (state.count, made) == (1, [])
    assert state.rows == made


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ({"day": DAY, "cuont": 1}, "no field 'cuont'. Did you mean 'count'"),
        ({"day": DAY, "count": "1"}, r"state\['count'\].*expected int, got str"),
        ({"day": DAY, "pets": [{"name": "Tom"}]}, "could be a Cat or a Dog"),
        ({"count": 1}, "lacks 'day'"),
    ],
)
async def test_a_first_state_that_does_not_fit_starts_no_run(kind, first, message):
    flow = chain(kind, step("count", more))
    with pytest.raises(ValidationError, match=message):
        await flow.run(state=first)
    assert await flow.checkpoint_store.list() == []


async def test_the_first_state_may_be_an_instance_or_json():
    flow = chain(AsModel, step("count", more))
    for first in (AsModel(onDay=DAY), {"onDay": "2030-01-31"}, {"day": DAY}):
        assert flow.state_of(await flow.run(state=first)) == AsModel(onDay=DAY, count=1)


async def test_a_default_is_made_once_and_does_not_make_a_repeated_start_another():
    numbers = itertools.count()
    state_type = dataclasses.make_dataclass(
        "State", [("day", dt.date), ("count", int, dataclasses.field(default_factory=lambda: next(numbers)))]
    )
    flow = chain(
        state_type, WorkflowStep("a", lambda ctx: ctx.state.count), WorkflowStep("b", lambda ctx: ctx.state.count)
    )
    first, again = [await flow.run(state={"day": DAY}, idempotency_key="k") for _ in range(2)]
    assert ([each.output_text for each in first.step_results], again.run_id) == (["0", "0"], first.run_id)


def stray(ctx):
    return {"count": 1}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (step("count", lambda ctx: "many"), "'count'.*expected int, got str"),
        (step("count", lambda ctx: None), "'count'.*expected int, got None"),
        (patch("a", count=1, tag={"a"}), "no field 'tag'. Did you mean 'tags'"),
        (patch("a", count=1, pets=[Dog(1)]), r"\['pets'\]\[0\]\['name'\].*expected str"),
        (stray, "no field 'stray'.*state_patch"),
        (WorkflowStep("far", executor_ref="far"), "'count'.*expected int, got str"),
    ],
)
async def test_a_write_that_does_not_fit_fails_its_step_and_nothing_of_it_lands(kind, wrong, message):
    def far(request):
        return WorkflowStepOutcome.for_request(request, status="completed", state_patch={"count": "1"})

    result = await chain(kind, wrong, adapter=CallbackWorkflowAdapter("far", far)).run(state=FIRST)
    assert (result.status, result.state["count"]) == ("failed", 0)
    with pytest.raises(ValidationError, match=message):
        raise result.error


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ([step("cuont", more)], {}, "output_key of step 'set_cuont'.*Did you mean 'count'"),
        ([step("count", more, for_each="pet")], {}, "for_each.*Did you mean 'pets'"),
        ([step("count", more)], {"reducers": {"tag": operator.or_}}, "reducers.*Did you mean 'tags'"),
        ([step("count", more, error_policy="capture")], {}, "captures its error"),
        ([chain(None, step("cuont", more))], {}, "Did you mean 'count'"),
    ],
)
def test_a_key_that_the_definition_mistypes_is_named_when_it_is_built(kind, steps, options, message):
    with pytest.raises(ValidationError, match=message):
        chain(kind, *steps, **options)


@pytest.mark.parametrize("wrong", [dict, int, Cat("Tom"), "State"])
def test_other_state_types_are_refused(wrong):
    with pytest.raises(ValidationError, match="TypedDict, a dataclass or a Pydantic model"):
        chain(wrong, more)


class Range(pydantic.BaseModel):
    low: int = pydantic.Field(0, ge=0)
    high: int = 5

    @pydantic.model_validator(mode="after")
    def in_order(self):
        assert self.low <= self.high, "low is above high"
        return self


async def test_a_models_own_validators_check_every_change():
    assert "greater than or equal to 0" in str((await chain(Range, patch("a", low=-1)).run()).error)
    assert "above high" in str((await chain(Range, patch("a", low=6)).run()).error)
    flow = chain(Range, patch("a", low=6, high=7), interrupt_before=["a"])
    waiting = await flow.run()
    for call in (
        flow.run(state={"low": 6}),
        approve(flow, waiting, state_updates={"low": 6}),
        fork_workflow(flow, waiting.run_id, state_updates={"low": 6}),
    ):
        with pytest.raises(ValidationError, match="above high"):
            await call
    assert (await approve(flow, waiting)).state == {"low": 6, "high": 7}


async def test_conditions_and_stop_conditions_see_the_type(kind):
    def is_january(ctx):
        return get(ctx.state, "day").month == 1

    loop = LoopAgent(
        name="loop",
        steps=[step("count", more)],
        max_iterations=9,
        stop_condition=lambda result: get(result.state, "count") == get(result.state, "day").day // 10,
    )
    builder = WorkflowBuilder("graph", state_type=kind).add_step(stray).add_step(loop)
    flow = builder.add_edge("stray", "loop", condition=is_january).build(checkpoint_store="memory://")
    assert (await flow.run(state=FIRST)).raise_for_status().state["count"] == 3


async def test_reducers_get_and_give_the_type(kind):
    steps = [patch(name, tags={name}, pets=pet(name), count=1) for name, pet in (("a", Dog), ("b", Cat))]
    reducers = {
        "tags": operator.or_,
        "pets": lambda pets, pet: [*pets, type(pet)(pet.name.upper())],
        "count": operator.add,
    }
    flow = ParallelAgent(name="fan", steps=steps, reducers=reducers, state_type=kind, checkpoint_store="memory://")
    state = flow.state_of((await flow.run(state=FIRST)).raise_for_status())
    assert (get(state, "tags"), get(state, "count")) == ({"a", "b"}, 2)
    assert sorted(get(state, "pets"), key=lambda pet: pet.name) == [Dog("A"), Cat("B")]
    for reducer, written in ((operator.add, [5]), (lambda pets, _: [*pets, 5], [])):
        failed = await chain(kind, patch("a", pets=written), reducers={"pets": reducer}).run(state=FIRST)
        assert "expected Cat | Dog, got int" in str(failed.error)


def swap(ctx):
    return (Dog if isinstance(ctx.input, Cat) else Cat)(ctx.input.name + str(get(ctx.state, "day").year))


@pytest.mark.parametrize("work", [swap, chain(None, WorkflowStep("first", more, output_key="scratch"), swap)])
async def test_for_each_gives_typed_items_and_collects_typed_outputs(kind, work):
    flow = chain(kind, step("pets", work, for_each="pets"))
    result = (await flow.run(state=FIRST | {"pets": [Cat("a"), Dog("b")]})).raise_for_status()
    assert get(flow.state_of(result), "pets") == [Dog("a2030"), Cat("b2030")]


@dataclasses.dataclass
class Pricing:
    day: dt.date
    price: Decimal = Decimal("1.50")


@pytest.mark.parametrize("outer", [None, AsDataclass])
async def test_a_nested_workflow_sees_its_own_type(outer):
    inner = chain(Pricing, step("price", lambda ctx: ctx.state.price * ctx.state.day.day))
    flow = chain(outer, inner)
    assert (await flow.run(state={"day": DAY})).state["price"] == "46.50"
    assert (await flow.run(state={"day": DAY, "price": 2})).state["price"] == "62"
    with pytest.raises(ValidationError, match="price"):
        await flow.run(state={"day": DAY, "price": "dear"})


async def test_defaults_do_not_overwrite_what_a_thread_holds(store):
    flow = chain(AsDataclass, step("count", more), checkpoint_store=store)
    await flow.run(state={"day": DAY}, thread_id="t")
    second = await flow.run(thread_id="t")
    assert flow.state_of(second) == AsDataclass(DAY, 2)
    assert (await store.load_latest(second.run_id)).state == {"day": "2030-01-31", "count": 2, "pets": [], "tags": []}


async def test_updates_are_checked_in_answers_and_forks_and_kept_by_a_retry(kind):
    def tag(ctx):
        return {get(ctx.state, "day").strftime(ctx.deps)}

    flow = chain(kind, step("tags", tag), interrupt_before=["set_tags"])
    waiting = await flow.run(state=FIRST)
    for updates, message in (({"dy": DAY}, "Did you mean 'day'"), ({"day": 5}, "expected date")):
        for call in (
            approve(flow, waiting, state_updates=updates),
            fork_workflow(flow, waiting.run_id, state_updates=updates),
        ):
            with pytest.raises(ValidationError, match=message):
                await call
    fork = await fork_workflow(flow, waiting.run_id, state_updates={"day": "2031-01-01"})
    assert (await approve(flow, fork, deps="%Y")).state["tags"] == ["2031"]
    failed = await approve(flow, waiting, state_updates={"day": dt.date(2032, 1, 1)})
    assert (await retry_workflow(flow, failed.run_id, deps="%Y")).state["tags"] == ["2032"]


async def test_an_upgrade_holds_the_state_to_the_new_type(store):
    old = chain(None, WorkflowStep("a", more), interrupt_before=["a"], checkpoint_store=store)
    new = chain(
        Pricing, step("price", lambda ctx: ctx.state.price * 2, "a"), interrupt_before=["a"], checkpoint_store=store
    )
    for first, message in (({}, "lacks 'day'.*state_updates"), ({"day": "Monday"}, "'day' does not fit")):
        waiting = await old.run(state=first)
        with pytest.raises(ValidationError, match=message):
            await upgrade_workflow(new, waiting.run_id)
    await upgrade_workflow(new, waiting.run_id, state_updates={"day": DAY})
    assert new.state_of(await approve(new, waiting)) == Pricing(DAY, Decimal("3.00"))


async def test_an_upgrade_also_serves_when_only_the_type_has_changed():
    old = chain(None, WorkflowStep("a", lambda ctx: ctx.state.day.year), interrupt_before=["a"])
    new = chain(Pricing, *old.steps, interrupt_before=["a"], checkpoint_store=old.checkpoint_store)
    waiting = await old.run()
    for day in (DAY, dt.date.max):  # The second finds nothing to do.
        await upgrade_workflow(new, waiting.run_id, state_updates={"day": day})
    assert (await approve(new, waiting)).text == "2030"


async def test_steps_on_an_engine_see_the_type(kind):
    flow = chain(kind, chain(None, step("pets", swap, for_each="pets", executor_ref="swap")))
    host = StepHost([flow])

    async def send(request):
        return WorkflowStepOutcome.from_json(
            (await host.dispatch(WorkflowStepRequest.from_json(request.to_json()))).to_json()
        )

    result = await flow.with_adapter(CallbackWorkflowAdapter("far", send)).run(state=FIRST | {"pets": [Cat("a")]})
    assert get(flow.state_of(result.raise_for_status()), "pets") == [Dog("a2030")]


@dataclasses.dataclass
class Chat:
    pet: Cat | Dog | None = None
    messages: list[Any] = dataclasses.field(default_factory=list)


async def test_an_agent_writes_its_output_as_the_type_and_keeps_its_history():
    flow = chain(Chat, step("pet", Agent("test", output_type=Dog), history_key="messages"))
    first, second = [await flow.run(prompt="Name one.", thread_id="t") for _ in range(2)]
    assert flow.state_of(first).pet == Dog("a")
    assert len(second.state["messages"]) > len(first.state["messages"]) > 0


async def test_a_typed_run_survives_a_crash_at_every_commit():
    def notify(ctx):
        note_effect(repr(ctx.state), key=ctx.idempotency_key)

    steps = [step("pets", swap, for_each="pets"), patch("tag", tags={"b"}), notify]
    flow = chain(AsDataclass, *steps, reducers={"tags": operator.or_})
    await crash_at_every_commit(flow, state={"day": DAY, "pets": [Cat("a"), Dog("b")], "tags": {"a"}})


def test_the_command_line_reads_each_value_as_its_fields_type(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("typed_release.py").write_text(
        "import dataclasses, decimal, waypost\n"
        "State = dataclasses.make_dataclass('State', [('version', str), ('fee', decimal.Decimal), ('final', bool)])\n"
        "step = waypost.WorkflowStep('say', lambda ctx: repr(ctx.state))\n"
        "flow = waypost.SequentialAgent(name='release', steps=[step], state_type=State)\n"
    )
    command = ["run", "typed_release.py", "--store", "runs.db", "--set", "version=1.10", "--set", "fee=2.50", "--set"]
    assert main([*command, "final=yes"]) == 0
    assert "State(version='1.10', fee=Decimal('2.50'), final=True)" in "".join(capsys.readouterr())
    for mistake, message in (("final=3", "--set final does not fit"), ("finl=no", "Did you mean 'final'")):
        assert main([*command, mistake]) == 2
        assert message in capsys.readouterr().err


class NotedDict(TypedDict):
    seen: NotRequired[Annotated[list[int], operator.add]]


@dataclasses.dataclass
class NotedClass:
    seen: Annotated[list[int], operator.add]


class NotedModel(pydantic.BaseModel):
    seen: Annotated[list[int], operator.add]


@pytest.mark.parametrize("state_type", [NotedDict, NotedClass, NotedModel])
async def test_a_reducer_that_is_only_in_an_annotation_is_refused(state_type):
    steps = [WorkflowStep("look", lambda ctx: [2], output_key="seen")]
    with pytest.raises(ValidationError, match=r"seen is annotated with the function add, but has no reducer"):
        SequentialAgent(name="noted", steps=steps, state_type=state_type)

    workflow = SequentialAgent(name="noted", steps=steps, state_type=state_type, reducers={"seen": operator.add})
    assert (await workflow.run(state={"seen": [1]})).state["seen"] == [1, 2]
