import collections
import dataclasses
import datetime as dt
import enum
import functools
import json
import math
import pathlib
import random
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from pydantic_ai import ModelMessage, ModelRequest, ModelResponse, TextPart, ToolCallPart, UserPromptPart
from typing_extensions import TypeAliasType, TypedDict

from waypost import ValidationError
from waypost.history.codecs import codec_for

BERLIN = ZoneInfo("Europe/Berlin")
T = TypeVar("T")
Tree = TypeAliasType("Tree", "int | tuple[Tree, ...]")


class Colour(enum.Enum):
    RED = "red"
    PAIR = (1, 2)


class Size(enum.StrEnum):
    BIG = "big"


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: float = 0.0


@dataclasses.dataclass
class Page(Generic[T]):
    items: list[T]
    following: "Page[T] | None" = None


@dataclasses.dataclass
class Dates(Page[dt.date]):
    seen: int = dataclasses.field(default=0, init=False)


@dataclasses.dataclass
class Cents:
    amount: int

    def __post_init__(self):
        self.amount *= 100


class Span(NamedTuple):
    start: dt.date
    days: int = 1


class Draft(TypedDict):
    text: str
    tags: NotRequired[set[str]]


class Parcel(msgspec.Struct, rename="camel"):
    sent_at: dt.date
    note: str | msgspec.UnsetType = msgspec.UNSET


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Kitten(Cat):
    weeks: int = 1


class Bill(BaseModel):
    total_cents: int = Field(0, alias="totalCents", ge=0)
    payer: str = Field("", validation_alias=AliasChoices("who", "by"), serialization_alias="paidBy")
    city: str = Field("", validation_alias=AliasPath("address", 0))


class Login(BaseModel):
    token: pydantic.SecretStr


class Csv(BaseModel):
    words: Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split(","))]

    @pydantic.field_serializer("words")
    def joined(self, words):
        return ",".join(words)


class Priced(BaseModel):
    price: Decimal
    at: dt.datetime

    @pydantic.field_serializer("price")
    def rounded(self, price):
        return f"{price:.2f}"


@dataclasses.dataclass
class Left:
    inner: "Left | Right | None"
    label: int


@dataclasses.dataclass
class Right:
    inner: "Left | Right | None"
    label: str


class Loose(BaseModel, extra="allow", use_enum_values=True):
    colour: Colour = Colour.RED.value


class Open(BaseModel, extra="allow", strict=True):
    at: pydantic.AwareDatetime
    site: pydantic.HttpUrl | None = None
    data: pydantic.JsonValue = None
    total: Decimal = Decimal(0)


class Counted(BaseModel):
    key: str = Field("", exclude=True)
    _count: int = 0


@pydantic.dataclasses.dataclass(config={"strict": True})
class Line:
    unit_price: Decimal = Field(alias="unitPrice")


def counted():
    value = Counted()
    value._count = 1
    return value


def through_json(codec, value):
    return codec.load(json.loads(json.dumps(codec.dump(value, "It"), allow_nan=False)), "It")


DAY, NINE = dt.date(2030, 1, 31), dt.datetime(2030, 1, 31, 9, tzinfo=BERLIN)
NINE_TEXT = "2030-01-31T09:00:00+01:00[Europe/Berlin]"
STORED = [
    (None, None, None),
    (NewType("Id", int), 2**70, 2**70),
    (list[float], [1.5, math.inf, math.nan], [1.5, "Infinity", "NaN"]),
    (list[bytes], [b"hi", b"\xff\0"], ["hi", {"$base64": "/wA="}]),
    (Decimal, Decimal("1.10"), "1.10"),
    (pathlib.Path, pathlib.Path("a/b"), "a/b"),
    (dt.timedelta, dt.timedelta(days=2), "P2D"),
    (dt.datetime, NINE, NINE_TEXT),
    (dt.datetime, dt.datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN), "2030-10-27T02:30:00+01:00[Europe/Berlin]"),
    (dt.datetime, dt.datetime(2030, 3, 31, 2, 30, tzinfo=BERLIN), "2030-03-31T02:30:00+01:00[Europe/Berlin]"),
    (dt.datetime, dt.datetime(2030, 1, 1, tzinfo=dt.UTC), "2030-01-01T00:00:00Z"),
    (list[Colour], list(Colour), ["red", [1, 2]]),
    (Rights, Rights.READ | Rights.WRITE, 3),
    (list[Literal[1, True, "a"]], [True, 1, "a"], [True, 1, "a"]),
    (set[int], {10, 9}, [9, 10]),
    (tuple[int, tuple[str, ...]], (1, ("a",)), [1, ["a"]]),
    (dict[int, str], {2: "b", 1: "a"}, {"2": "b", "1": "a"}),
    (Mapping[dt.date, int], {DAY: 1}, {"2030-01-31": 1}),
    (dict[Point, int], {Point(1): 2}, [[{"x": 1, "y": 0.0}, 2]]),
    (dict[int | str, int], {1: 1, "1": 2}, [[1, 1], ["1", 2]]),
    (collections.Counter[str], collections.Counter("aa"), {"a": 2}),
    (dict[str, Any], {"a": [1, None]}, {"a": [1, None]}),
    (list[Sequence[int]], [[1], (1,)], [[1], {"$type": "tuple[int]", "$value": [1]}]),
    (list[float | int | None], [1, 1.0, None], [1, 1.0, None]),
    (list[dt.date | str], ["2030-01-31", DAY], ["2030-01-31", {"$type": "date", "$value": "2030-01-31"}]),
    (str | Size, Size.BIG, {"$type": "Size", "$value": "big"}),
    (Cat | Dog, Dog(name="Rex"), {"$type": "Dog", "name": "Rex"}),
    (Cat | Kitten, Kitten(name="Tom"), {"name": "Tom", "weeks": 1}),
    (Cat | dict[str, str], {"$type": "Cat"}, {"$type": "dict[str, str]", "$value": {"$type": "Cat"}}),
    (Tree, (1, (2, ())), [1, [2, []]]),
    (Page[Decimal], Page([], Page([Decimal(1)])), {"items": [], "following": {"items": ["1"], "following": None}}),
    (Dates, Dates([DAY]), {"items": ["2030-01-31"], "following": None, "seen": 0}),
    (Span, Span(DAY), {"start": "2030-01-31", "days": 1}),
    (Draft, {"text": "a", "tags": {"b"}}, {"text": "a", "tags": ["b"]}),
    (Parcel, Parcel(DAY), {"sentAt": "2030-01-31"}),
    (Bill, Bill(totalCents=5, by="Ann", address=["Ulm"]), {"totalCents": 5, "who": "Ann", "city": "Ulm"}),
    (Csv, Csv(words="a,b"), {"words": "a,b"}),
    (Priced, Priced(price="1.005", at=NINE), {"price": "1.005", "at": NINE_TEXT}),
    (float | Point, Point(1), {"x": 1, "y": 0.0}),
    (pydantic.Base64Bytes, b"hi", "aGk="),
    (Counted, Counted(), {}),
    (Loose, Loose(colour="red", more=1), {"colour": "red", "more": 1}),
    (
        Open,
        Open(at=NINE, site="https://example.com", data={"a": [1]}, more=1),
        {"at": NINE_TEXT, "site": "https://example.com/", "data": {"a": [1]}, "total": "0", "more": 1},
    ),
    (Line, Line(unitPrice=Decimal("2.50")), {"unitPrice": "2.50"}),
    (pydantic.RootModel[set[bytes]], pydantic.RootModel[set[bytes]]({b"a"}), ["a"]),
    (Annotated[int, Field(gt=0)] | Annotated[int, Field(lt=0)], -1, -1),
]


@pytest.mark.parametrize(("annotation", "value", "stored"), STORED, ids=lambda each: type(each).__name__)
def test_a_value_is_stored_readably_and_comes_back_the_same(annotation, value, stored):
    codec = codec_for(annotation)
    assert repr(codec.dump(value, "It")) == repr(stored)
    again = through_json(codec, value)
    assert again == value if isinstance(value, set) else repr(again) == repr(value)


def test_an_agents_messages_come_back_equal():
    messages = [ModelRequest([UserPromptPart("Hi")]), ModelResponse([TextPart("So"), ToolCallPart("f", {"a": 1})])]
    assert through_json(codec_for(list[ModelMessage]), messages) == messages


def test_a_deep_tree_of_classes_that_look_alike_comes_back_equal():
    tree = functools.reduce(lambda inner, _: Right(inner, "a"), range(60), None)
    assert through_json(codec_for(Left | Right), tree) == tree


def test_a_generic_model_need_not_be_made_with_its_argument():
    class Box(BaseModel, Generic[T]):
        content: T

    assert through_json(codec_for(Box[dt.date]), Box(content=DAY)) == Box(content=DAY)


def circular():
    page = Page([])
    page.following = page
    return page


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (list[int], [1, True], r"It\[1\] cannot be stored: expected int, got bool"),
        (list[int], (1,), r"expected list\[int\], got tuple"),
        (dict[str, Point], {"a": Point("1")}, r"It\['a'\]\['x'\] .* expected int, got str"),
        (dict[str, int], {1: 1}, "in one of its keys"),
        (Point, {"x": 1}, "expected Point, got dict"),
        (Point | None, Point(None), r"It\['x'\] .* got None"),
        (int | None, "1", r"expected int \| None, got str"),
        (float, 2**53 + 1, "no float is equal"),
        (dt.date, NINE, "expected date, got datetime"),
        (tuple[int, int], (1,), "expected 2 items, got 1"),
        (Literal["a", "b"], "c", "none of 'a', 'b'"),
        (Draft, {"text": "a", "tag": set()}, "no field 'tag'. Did you mean 'tags'"),
        (Draft, {}, "needs 'text'"),
        (Cat, Kitten(name="Tom"), r"Declare it as Cat \| Kitten"),
        (list[Cents], [Cents(1)], r"It\[0\]\['amount'\] .* come back changed"),
        (Bill, Bill.model_construct(totalCents=-1), r"It\['totalCents'\] .* greater than or equal to 0"),
        (Annotated[int, msgspec.Meta(gt=0)], 0, ">= 1"),
        (list[Login], [Login(token="made-up")], r"It\[0\]\['token'\] .* secret"),
        (Counted, Counted(key="made-up"), r"It\['key'\] .* exclude=True"),
        (Counted, counted(), "private attributes"),
        (dict[str, Any], {"a": [DAY]}, r"It\['a'\]\[0\] .* no type is declared for this date"),
        (random.Random | None, random.Random(), "Random has no stored form.* deps"),
        (str, "\ud800", "broken Unicode"),
        (Page[int], circular(), "contains itself"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_what_would_not_come_back_equal_is_refused_with_its_path(annotation, value, message):
    with pytest.raises(ValidationError, match=message) as refusal:
        codec_for(annotation).dump(value, "It")
    assert "made-up" not in str(refusal.value)


@pytest.mark.parametrize(
    ("annotation", "typed", "value"),
    [
        (str, "1.10", "1.10"),
        (str | None, "007", "007"),
        (str, "true", "true"),
        (int | str, "5", 5),
        (float, "5", 5.0),
        (float | str, "1.5", 1.5),
        (bool, "yes", True),
        (Decimal, "1.10", Decimal("1.10")),
        (Colour, "RED", Colour.RED),
        (dt.datetime, "2030-01-31T09:00[Europe/Berlin]", NINE),
        (Point, '{"x": "1"}', Point(1)),
        (Bill, '{"total_cents": 5}', Bill(totalCents=5)),
        (Cat | Kitten, '{"name": "Tom", "weeks": 2}', Kitten(name="Tom", weeks=2)),
        (Any, "[1]", [1]),
    ],
)
def test_what_a_person_types_is_read_by_its_type(annotation, typed, value):
    codec = codec_for(annotation)
    assert repr(codec.load(codec.parse(typed, "It"), "It")) == repr(value)


def test_a_value_may_be_given_as_its_json_but_not_as_another_type():
    codec = codec_for(list[Point])
    assert codec.accept([{"x": 1}], "It") == codec.accept([Point(1)], "It") == [{"x": 1, "y": 0.0}]
    with pytest.raises(ValidationError, match=r"It\[0\]\['x'\] does not fit: expected int, got str"):
        codec.accept([{"x": "1"}], "It")


def test_without_a_type_a_value_is_json():
    assert through_json(codec_for(Any), (DAY, Point(1))) == ["2030-01-31", {"x": 1, "y": 0.0}]


def test_a_loaded_value_shares_nothing_with_the_store():
    stored = {"a": [[1]]}
    for annotation in (Any, dict, dict[str, list[list[int]]]):
        codec_for(annotation).load(stored, "It")["a"][0].append(2)
    assert stored == {"a": [[1]]}


def test_pydantic_is_not_imported_for_types_that_do_not_use_it():
    program = """
import dataclasses, sys
from waypost.history.codecs import codec_for
Row = dataclasses.make_dataclass("Row", [("tags", set[str])])
assert codec_for(list[Row]).dump([Row({"b", "c", "a"})], "It") == [{"tags": ["a", "b", "c"]}]
assert not {"pydantic", "numpy", "pandas"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


LEAVES = {
    type(None): [None],
    bool: [True, False],
    int: [0, 1, -(2**70)],
    float: [1.0, -0.0, 0.1, math.nan, -math.inf],
    str: ["", "1", "NaN", "red", "2030-01-31", "$type", "é\0"],
    bytes: [b"", b"1", b"\xff"],
    Decimal: [Decimal("1"), Decimal("1.10")],
    dt.date: [DAY],
    dt.datetime: [NINE, dt.datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN), dt.datetime(2030, 1, 31)],
    uuid.UUID: [uuid.UUID(int=1)],
    Colour: list(Colour),
    Point: [Point(1), Point(2, 0.5)],
}


def random_type(rng, depth):
    """An annotation, and a function that makes a value of it."""
    kind = rng.choice(["leaf", "list", "tuple", "set", "dict", "union", "union", "class", "class"]) if depth else "leaf"
    leaf = rng.choice(list(LEAVES))
    if kind == "leaf":
        return leaf, lambda: rng.choice(LEAVES[leaf])
    (one, make_one), (other, make_other) = random_type(rng, depth - 1), random_type(rng, depth - 1)
    some = [each for each in LEAVES[leaf] if each == each]
    if kind == "list":
        return list[one], lambda: [make_one() for _ in range(rng.randrange(3))]
    if kind == "tuple":
        return tuple[one, other], lambda: (make_one(), make_other())
    if kind == "set":
        return set[leaf], lambda: set(rng.choices(some, k=rng.randrange(3)))
    if kind == "dict":
        return dict[leaf, one], lambda: {rng.choice(some): make_one() for _ in range(rng.randrange(3))}
    if kind == "union":
        return one | other, lambda: rng.choice([make_one, make_other])()
    name, fields = f"C{rng.getrandbits(40)}", {"a": one, "b": other}
    cls = rng.choice(
        [
            lambda: dataclasses.make_dataclass(name, fields.items()),
            lambda: msgspec.defstruct(name, list(fields.items()), rename="upper"),
            lambda: TypedDict(name, fields),
            lambda: pydantic.create_model(name, __config__={"arbitrary_types_allowed": True}, **fields),
        ]
    )()
    return cls, lambda: cls(a=make_one(), b=make_other())


def exactly(value):
    """Something to compare that tells types and zones apart, and takes NaN for NaN."""
    if isinstance(value, set):
        return set(map(exactly, value))
    if isinstance(value, list | tuple):
        return type(value), list(map(exactly, value))
    if isinstance(value, dict):
        return exactly(list(value.items()))
    if hasattr(value, "a"):
        return type(value), exactly(value.a), exactly(value.b)
    return repr(value)


@pytest.mark.parametrize("seed", range(4))
def test_random_values_of_random_types_come_back_the_same(seed):
    rng = random.Random(seed)
    for _ in range(100):
        annotation, make = random_type(rng, 3)
        for value in (make() for _ in range(5)):
            assert exactly(through_json(codec_for(annotation), value)) == exactly(value), annotation


@pytest.mark.parametrize("seed", range(2))
def test_json_of_another_type_is_loaded_or_refused_and_never_crashes(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(300):
        (annotation, _), (other, make) = random_type(rng, 2), random_type(rng, 2)
        codec, value = codec_for(annotation), make()
        stored = codec_for(other).dump(value, "It")
        for attempt, given in ((codec.load, stored), (codec.dump, value)):
            try:
                attempt(given, "It")
            except ValidationError:
                refused += 1
    assert refused > 300
