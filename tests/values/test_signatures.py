from __future__ import annotations

import dataclasses
import datetime
import functools
from decimal import Decimal
from typing import TYPE_CHECKING

import pytest

from waypost import ValidationError
from waypost.history.codecs import Signature

if TYPE_CHECKING:
    from waypost import WorkflowFunctionContext


def ship(
    ctx: WorkflowFunctionContext, order: Order, /, fee: Decimal = Decimal(1), *more: bytes, note=None, **days: Day
) -> Order: ...


SHIP = Signature(ship, skip=1)
Day = datetime.date


@dataclasses.dataclass
class Order:
    items: tuple[str, ...]


def test_arguments_are_stored_by_name_and_come_back_as_their_types():
    args, kwargs = [Order(("a",)), Decimal("2.0"), b"x"], {"by": Day(2030, 1, 1), "note": [1]}
    stored = SHIP.dump(args, kwargs)
    assert stored == {"order": {"items": ["a"]}, "fee": "2.0", "more": ["x"], "note": [1], "days": {"by": "2030-01-01"}}
    assert SHIP.load(stored) == (args, kwargs)
    assert SHIP.result.load(stored["order"], "The result") == args[0]


def test_a_call_is_stored_alike_however_it_is_spelled():
    spellings = SHIP.dump([Order(()), Decimal(2)], {"note": 1}), SHIP.dump([Order(())], {"note": 1, "fee": Decimal(2)})
    assert repr(spellings[0]) == repr(spellings[1])


def test_defaults_are_stored_only_on_request():
    assert SHIP.dump([Order(())], {}) == {"order": {"items": []}}
    filled = {"order": {"items": []}, "fee": "1", "note": None, "more": [], "days": {}}
    assert SHIP.accept({"order": {"items": []}}, defaults=True) == filled
    assert SHIP.load({"order": {"items": []}, "other": 1}) == ([Order(()), Decimal(1)], {})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SHIP.dump([], {}), "does not fit ship.*'order'"),
        (lambda: SHIP.dump([Order((1,))], {}), r"ship, order\['items'\]\[0\] cannot be stored"),
        (lambda: SHIP.dump([Order(())], {"by": "today"}), r"days\['by'\].*expected date"),
        (lambda: SHIP.accept({"ordr": {}}), "no parameter 'ordr'. Did you mean 'order'"),
        (lambda: SHIP.load({}), "lacks the argument 'order'"),
        (lambda: SHIP.load({"order": {"items": []}, "more": 1}), "more must be a list"),
        (lambda: Signature(ship).dump([None, Order(())], {}), "annotations of ship.*'WorkflowFunctionContext'"),
    ],
)
def test_a_call_that_does_not_fit_is_refused_by_name(call, message):
    with pytest.raises(ValidationError, match=message):
        call()


def test_wrappers_partials_and_local_types_are_seen_through():
    @dataclasses.dataclass
    class Local:
        day: Day

    def plan(first: int, local: Local, day: Day): ...

    wrapped = functools.wraps(plan)(lambda *args: None)
    signature = Signature(functools.partial(wrapped, 1), "plan", names={"Local": Local})
    args = [Local(Day.min), Day.max]
    assert signature.load(signature.dump(args, {})) == (args, {})
