"""What a step tells its run about the calls and waits inside it."""

from msgspec import Struct

from waypost.history.records import Wait
from waypost.history.values import JsonObject, JsonValue


class Ask(Struct, omit_defaults=True):
    """A wait as a step asks for it. The scheduler gives it a deadline and an interrupt."""

    wait: Wait
    timeout_ms: int | None = None
    reason: str | None = None
    payload: JsonValue = None
    metadata: JsonObject = {}
