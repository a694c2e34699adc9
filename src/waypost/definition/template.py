"""Input templates: `{order.items[0].name}` looks up JSON keys and items, and nothing else."""

import functools
import re
import string
from collections.abc import Mapping

from waypost.errors import ValidationError
from waypost.history.values import MAX_BYTES, JsonValue, as_text

_FIELD = re.compile(r"[^.\[\]]+(\.[^.\[\]]+|\[[^\[\]]+\])*")
_PART = re.compile(r"\[([^\[\]]+)\]|([^.\[\]]+)")


@functools.lru_cache(maxsize=1024)
def parse(template: str) -> tuple[tuple[str, str | None], ...]:
    """Pairs of literal text and the field that follows it."""
    advice = "A field looks like {key} or {key.member[0]}; write a literal brace twice."
    try:
        pieces = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ValidationError(f"The input_template {template[:80]!r} is malformed: {error}. {advice}") from None
    for _, name, format_spec, conversion in pieces:
        if name is not None and (format_spec or conversion or not _FIELD.fullmatch(name)):
            raise ValidationError(f"The input_template has a malformed field {name!r}. {advice}")
    return tuple((literal, name) for literal, name, _, _ in pieces)


def render(template: str, state: Mapping[str, JsonValue]) -> str:
    pieces, size = [], 0
    for literal, name in parse(template):
        pieces += [literal, "" if name is None else as_text(_look_up(name, state))]
        size += len(literal) + len(pieces[-1])
        if size > MAX_BYTES:
            raise ValidationError(f"The filled input_template is over the limit of {MAX_BYTES >> 20} MiB.")
    return "".join(pieces)


def _look_up(name: str, value: JsonValue) -> JsonValue:
    for bracketed, bare in _PART.findall(name):
        part = bracketed or bare
        if isinstance(value, Mapping) and part in value:
            value = value[part]
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", part) and -len(value) <= int(part) < len(value):
            value = value[int(part)]
        else:
            raise ValidationError(
                f"The input_template needs {{{name}}}, but the state has no {part!r} there. "
                "Pass it in state=, or have an earlier step write it."
            )
    return value
