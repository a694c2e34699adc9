"""What a step may return in place of its bare output."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from waypost.history.values import JsonValue


@dataclass(frozen=True, slots=True)
class Replace:
    """A write that bypasses its key's reducer."""

    value: JsonValue


@dataclass(slots=True)
class WorkflowFunctionResult:
    """What a step returns to write more of the state than its output key."""

    output: JsonValue = None
    state_patch: Mapping[str, JsonValue] = field(default_factory=dict)
    metadata: Mapping[str, JsonValue] = field(default_factory=dict)


WRAPPERS = (WorkflowFunctionResult, Replace)
