from typing import Literal

import pytest
from pydantic import BaseModel, Field

from waypost.inspection.problems import misfits, reworded


class Address(BaseModel):
    code: str = Field(pattern=r"^\d{4}$")
    floor: int = Field(0, ge=0)


class Order(BaseModel):
    speed: Literal["slow", "fast"]
    to: Address | None
    stops: list[Address] = []


def test_every_misfit_is_told_at_its_own_field_also_inside_an_optional_group():
    found = misfits(
        Order.model_json_schema(), {"speed": 1, "to": {"code": "x", "floor": -1}, "stops": [{"floor": 1.5}]}
    )
    assert set(map(str, found)) >= {
        "speed: This must be one of slow, fast.",
        "to.code: This is not in the form that is expected.",
        "to.floor: This must be at least 0.",
        "stops.0.code: This must be filled in.",
        "stops.0.floor: This must be a whole number.",
    }
    assert misfits(Order.model_json_schema(), {"speed": "slow", "to": None}) == []


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ("Value error, the end is before the start", "The end is before the start."),
        ("String should match pattern '^[A-Z]+$'", "This is not in the form that is expected."),
        ("Input should be a valid decimal", "This should be a valid decimal."),
        ("Invalid RFC3339 encoded date - at `$.due`", "Invalid RFC3339 encoded date."),
    ],
)
def test_a_validators_message_becomes_a_sentence(given, plain):
    assert reworded(given) == plain
