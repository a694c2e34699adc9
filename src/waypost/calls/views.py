"""What user code sees of a run's values: copies, made as they are read."""

from collections.abc import Iterator, Mapping
from typing import NoReturn

from waypost.errors import ValidationError
from waypost.history.values import JsonObject, JsonValue, copy


class ReadOnlyState(ValidationError, TypeError):
    pass


class StateView(Mapping[str, JsonValue]):
    """Code may change what it reads here; that never reaches the run."""

    __slots__ = ("_read", "stored")

    def __init__(self, values: JsonObject) -> None:
        self.stored = values
        self._read: JsonObject = {}

    def __getitem__(self, key: str) -> JsonValue:
        if key not in self._read:
            self._read[key] = copy(self.stored[key])
        return self._read[key]

    def __contains__(self, key: object) -> bool:
        return key in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(tuple(self.stored))

    def __len__(self) -> int:
        return len(self.stored)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __setitem__(self, key: str, value: object = None) -> NoReturn:
        raise ReadOnlyState(
            f"The state is read-only. To write {key!r}, return it: with output_key={key!r} on the step, "
            f"or as WorkflowFunctionResult(state_patch={{{key!r}: ...}})."
        )

    __delitem__ = __setitem__


class AnswersView(StateView):
    """Resume values. Inside a nested workflow, a step's answer is also under its bare name."""

    __slots__ = ("_prefix",)

    def __init__(self, values: JsonObject, prefix: str) -> None:
        super().__init__(values)
        self._prefix = prefix

    def __getitem__(self, key: str) -> JsonValue:
        near = f"{self._prefix}{key}"
        return super().__getitem__(near if near in self.stored else key)

    def __contains__(self, key: object) -> bool:
        return key in self.stored or f"{self._prefix}{key}" in self.stored
