"""Values from Pydantic, NumPy and pandas where no type is declared."""

import dataclasses
import datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, SecretBytes, SecretStr
from pydantic.alias_generators import to_camel

from waypost import ValidationError
from waypost.history.codecs import codec_for
from waypost.history.values import to_json


class Line(BaseModel, alias_generator=to_camel):
    unit_price: int = 0


class Lenient(BaseModel, alias_generator=to_camel, populate_by_name=True):
    unit_price: int = 0


class Bill(BaseModel, serialize_by_alias=True, extra="forbid"):
    lines: dict[int, list[Line]] = Field({}, alias="byDay")
    payer: str = Field("", validation_alias=AliasChoices("who", "by"), serialization_alias="paidBy")
    city: str = Field("", validation_alias=AliasPath("address", 1))
    note: str = Field("", serialization_alias="remark")

    @pydantic.computed_field
    def days(self) -> int:
        return len(self.lines)


@pydantic.dataclasses.dataclass
class Fee:
    in_cents: int = Field(0, alias="inCents")


@pytest.mark.parametrize(
    ("model", "stored"),
    [
        (Line(unitPrice=5), {"unitPrice": 5}),
        (Lenient(unitPrice=5), {"unit_price": 5}),
        (Fee(inCents=5), {"inCents": 5}),
        (pydantic.RootModel[list[Fee]]([Fee(inCents=5)]), [{"inCents": 5}]),
        (
            Bill(byDay={1: [Line(unitPrice=5)]}, by="Ann", address=[0, "Ulm"], note="Hi"),
            {"byDay": {"1": [{"unitPrice": 5}]}, "who": "Ann", "address": [None, "Ulm"], "note": "Hi"},
        ),
    ],
)
def test_a_stored_model_validates_back_to_an_equal_one(model, stored):
    assert to_json(model) == stored
    assert pydantic.TypeAdapter(type(model)).validate_python(stored) == model


class Holder(BaseModel):
    token: SecretStr | SecretBytes | None = None
    more: Any = None


class Revealed(BaseModel):
    token: SecretStr

    @pydantic.field_serializer("token")
    def reveal(self, token):
        return token.get_secret_value()


SECRET = SecretStr("made-up")
Plain = dataclasses.make_dataclass("Plain", ["token"])


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (SECRET, ""),
        (Plain(SECRET), "['token']"),
        (Holder(token=SECRET), "['token']"),
        (Holder(token=SecretBytes(b"made-up")), "['token']"),
        (Holder(more={"a": (Plain(SECRET),)}), "['more']['a'][0]['token']"),
        (Holder(more={SECRET}), "['more'][0]"),
    ],
)
def test_a_masked_secret_is_refused_with_its_path(value, path):
    with pytest.raises(ValidationError) as refusal:
        to_json(value, "It")
    assert str(refusal.value).startswith(f"It{path} cannot be stored: it is a secret")


def test_a_secret_that_its_model_reveals_is_stored():
    value = Revealed(token="made-up")
    assert to_json(value) == codec_for(Revealed).dump(value, "It") == {"token": "made-up"}


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (np.int64(5), 5),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float32(0.5), 0.5),
        (np.float64(0.1), 0.1),
        (np.bool_(True), True),
        (np.str_("a"), "a"),
        (np.datetime64("2030-01-31"), datetime.date(2030, 1, 31)),
        (np.datetime64("2030-01-31T09:00", "ns"), datetime.datetime(2030, 1, 31, 9)),
        (np.timedelta64(2 * 10**9, "ns"), datetime.timedelta(seconds=2)),
        (
            pd.Timestamp("2030-01-31 09:00", tz="Europe/Berlin"),
            datetime.datetime(2030, 1, 31, 9, tzinfo=ZoneInfo("Europe/Berlin")),
        ),
        (pd.Timedelta(days=2), datetime.timedelta(days=2)),
    ],
    ids=repr,
)
def test_numpy_and_pandas_scalars_are_their_plain_values(value, plain):
    assert repr(to_json([value])) == repr(to_json([plain]))
    codec = codec_for(type(plain))
    assert repr(codec.load(codec.dump(value, "It"), "It")) == repr(plain)


def test_nanoseconds_are_not_dropped():
    text = "2030-01-31T09:00:00.000000001"
    assert to_json([pd.Timestamp(text), np.datetime64(text)]) == [text, text]


@pytest.mark.parametrize(
    "value", [np.float32("nan"), np.datetime64("NaT", "s"), pd.NaT, pd.NA, np.arange(2), np.complex64(1)], ids=repr
)
def test_what_has_no_plain_value_is_refused(value):
    with pytest.raises(ValidationError, match=r"It\[0\] cannot be stored"):
        to_json([value], "It")
