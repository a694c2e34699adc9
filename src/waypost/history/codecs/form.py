"""What every type's stored form has in common."""

import abc
from typing import Any

from waypost.history.unfit import Unfit
from waypost.history.values import JsonValue


class Form(abc.ABC):
    """How the values of one type are written as JSON, and read back. Both ways raise `Unfit`."""

    name: str  # The type, as messages and a union's tags call it.
    is_plain = False  # Whether each of its values is its own stored form.
    has_fields = False

    @abc.abstractmethod
    def dump(self, value: Any) -> JsonValue: ...

    @abc.abstractmethod
    def load(self, stored: JsonValue, lax: bool) -> Any:
        """With `lax`, also take what `dump` never writes but a person might, such as "5" for 5."""

    def is_native(self, stored: JsonValue) -> bool:
        """Whether this is the type that JSON itself gives such a value. In a union, that one needs no tag."""
        return False

    def resembles(self, stored: JsonValue) -> bool:
        """A quick look at the outermost level, which spares a union from loading each of its members in full."""
        return True

    def item(self) -> "Form | None":
        """Of its items, if it is stored as a list of them."""
        return None

    def dump_all(self, values: Any) -> list[JsonValue]:
        stored: list[JsonValue] = []
        try:
            for value in values:
                stored.append(self.dump(value))
        except Unfit as unfit:
            raise unfit.at(len(stored)) from None
        return stored

    def load_all(self, stored: list[JsonValue], lax: bool) -> list[Any]:
        values: list[Any] = []
        try:
            for each in stored:
                values.append(self.load(each, lax))
        except Unfit as unfit:
            raise unfit.at(len(values)) from None
        return values

    def dump_at(self, key: object, value: Any) -> JsonValue:
        try:
            return self.dump(value)
        except Unfit as unfit:
            raise unfit.at(key) from None

    def load_at(self, key: object, stored: JsonValue, lax: bool) -> Any:
        try:
            return self.load(stored, lax)
        except Unfit as unfit:
            raise unfit.at(key) from None

    def mismatch(self, value: object) -> Unfit:
        """It names only the value's type, since the value could be a secret and errors are stored."""
        return Unfit(f"expected {self.name}, got {'None' if value is None else type(value).__name__}.")
