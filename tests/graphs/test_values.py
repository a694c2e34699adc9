import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import uuid
from typing import Any

import pydantic
import pytest

from tests.graphs.kit import answer, attempts, graph, history, writes
from waypost import ValidationError, workflow_checkpoint_from_json, workflow_checkpoint_to_json


@dataclasses.dataclass
class Point:
    x: Any


class Order(pydantic.BaseModel):
    day: datetime.date = datetime.date(2026, 1, 2)
    price: float = 1.5
    extra: Any = None


class Colour(enum.Enum):
    RED = "red"


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


def circular():
    loop = []
    loop.append(loop)
    return loop


KEPT = [None, True, 1, 1.0, -0.0, 1e308, 5e-324, 2**64, -(10**400), "", "a\0b", "\\u0000", "🦉", {"z": 1, "a\0": {}}]
CONVERTED = [
    ((1, (2,)), [1, [2]]),
    (Point(Point((1,))), {"x": {"x": [1]}}),
    (Order(), {"day": "2026-01-02", "price": 1.5, "extra": None}),
    (Colour.RED, "red"),
    (enum.IntEnum("Level", "LOW").LOW, 1),
    (datetime.date(2026, 1, 2), "2026-01-02"),
    (datetime.datetime(2026, 1, 2, 3, 4, tzinfo=datetime.UTC), "2026-01-02T03:04:00Z"),
    (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    (decimal.Decimal("1.10"), "1.10"),
    (collections.Counter("aab"), {"a": 2, "b": 1}),
]


async def test_values_are_the_same_before_and_after_a_reload(step, store):
    returned, expected = KEPT + [pair[0] for pair in CONVERTED], repr(KEPT + [pair[1] for pair in CONVERTED])
    steps = [step("a", returned), *(step(name, lambda ctx: repr(ctx.state["a"])) for name in ("before", "after"))]
    flow = graph(steps, "a>before>after", interrupt_before=["after"], checkpoint_store=store)
    result = await answer(flow, await flow.run())
    stored = workflow_checkpoint_from_json(workflow_checkpoint_to_json(await store.load_latest(result.run_id)))
    assert result.state["before"] == result.state["after"] == expected
    assert repr(stored.state["a"]) == repr(stored.nodes["a"].output) == expected


async def test_writes_that_python_calls_equal_are_still_stored(step, store):
    values = [1, 1.0, True, [0], [False], [0.0, 1], [-0.0, 1], {"a": 1, "b": 2}, {"b": 2, "a": 1}, {"b": 2, "a": True}]
    steps = [step(str(number), value, output_key="k") for number, value in enumerate(values)]
    flow = graph(steps, ">".join(each.name for each in steps), checkpoint_store=store)
    finishes = [each for each in await history(flow, await flow.run()) if each.transition.type.endswith("step-finish")]
    assert repr([each.state["k"] for each in finishes]) == repr(values)


@pytest.mark.parametrize(
    "value",
    [
        *(float("nan"), float("inf"), {1: "a", "1": "b"}, {None: 1}, {1}, b"x", "\ud800", {"\udfff": 1}, object(), 1j),
        *(Point({1}), Point, iter([]), circular(), Order(price=float("nan")), Order(extra=object())),
        *(Order(extra={1: "a", "1": "b"}), Order(extra=[float("inf")])),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_what_is_not_json_fails_the_step_with_its_path(step, value):
    result = await graph([step("a", {"rows": [0, value]}, retry_policy=attempts(3))]).run()
    assert (result.status, result.state, step.ran) == ("failed", {}, ["a"])
    assert isinstance(result.error, ValidationError)
    assert "['rows'][1]" in str(result.error)


async def test_a_bad_patch_fails_the_step_whole(step):
    result = await graph([step("a", writes(good=1, bad={1}))]).run()
    assert (result.status, result.state) == ("failed", {})
    assert "['bad']" in str(result.error)


async def test_nesting_may_be_200_deep(step, store):
    flow = graph([step("a", nested(200)), step("b", nested(201))], "a>b", checkpoint_store=store)
    result = await flow.run()
    stored = workflow_checkpoint_from_json(workflow_checkpoint_to_json(await store.load_latest(result.run_id)))
    assert (stored.status, stored.state) == ("failed", {"a": nested(200)})
    assert "200 deep" in str(result.error)


@pytest.mark.parametrize(
    "make",
    [
        lambda ctx: "x" * 2**26,
        lambda ctx: "\0" * 2**24,
        lambda ctx: [["x" * 2**20] * 2**10] * 2**10,
        lambda ctx: writes(one="x" * 2**25, other="y" * 2**25),
    ],
    ids=["text", "escapes", "shared", "patch"],
)
async def test_a_result_over_64_mib_fails_the_step(step, make):
    result = await graph([step("a", make)]).run()
    assert result.status == "failed"
    assert "64 MiB" in str(result.error)
