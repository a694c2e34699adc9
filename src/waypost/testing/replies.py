"""What a test says in place of people and other systems."""

from collections.abc import Mapping

from waypost.errors import ValidationError
from waypost.history.values import JsonValue, to_json


def reply(replies: Mapping[str, object], parameter: str, name: str, payload: JsonValue = None) -> JsonValue:
    """A reply is a value, an exception to raise, or a function from the payload to either."""
    if name not in replies:
        raise ValidationError(f"The step waits for {name!r}. Give it a value: {parameter}={{{name!r}: ...}}.")
    given = replies[name]
    given = given(payload) if callable(given) else given
    if isinstance(given, Exception):
        raise given
    return to_json(given, f"{parameter}[{name!r}]")
