"""Refusing the fields that a stored public dataclass does not have.

Waypost's structs refuse an unknown field by themselves, but msgspec drops one from a dataclass. So JSON that may hold a
dataclass is read a second time, as structs with the same fields. Both checks raise `msgspec.ValidationError`.
"""

import dataclasses
from typing import Any

import msgspec
from msgspec import Struct

from waypost.history.checkpoint import WorkflowCheckpointMigration, WorkflowInterrupt
from waypost.history.usage import WorkflowBudget, WorkflowUsage


def _exactly(public: type) -> Any:
    names = [(each.name, Any, None) for each in dataclasses.fields(public)]
    return msgspec.defstruct(public.__name__, names, forbid_unknown_fields=True) | None


_Usage, _Budget, _Interrupt, _Migration = map(
    _exactly, (WorkflowUsage, WorkflowBudget, WorkflowInterrupt, WorkflowCheckpointMigration)
)


class _Holder(Struct):
    """A change, a line of an export, Waypost's part of a checkpoint, or anything in those that leads to a dataclass."""

    usage: _Usage = None  # type: ignore[valid-type]
    step_usage: dict[str, _Usage] = {}  # type: ignore[valid-type]
    budget: _Budget = None  # type: ignore[valid-type]
    interrupts: dict[str, _Interrupt] | None = None  # type: ignore[valid-type]
    later_interrupts: list[_Interrupt] = []  # type: ignore[valid-type]
    migrations: list[_Migration] = []  # type: ignore[valid-type]

    changes: "list[_Holder]" = []
    effect: "_Holder | None" = None
    base: "_Holder | None" = None
    rest: "_Holder | None" = None
    run: "_Holder | None" = None
    last: "_Holder | None" = None


_decode = msgspec.json.Decoder(_Holder | list[_Holder]).decode


def check_json(data: bytes | str) -> None:
    _decode(data)


def check_value(value: object) -> None:
    msgspec.convert(value, _Holder)
