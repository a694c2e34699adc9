"""Input templates: `{order.items[0].name}` looks up JSON keys and items, and nothing else."""

import functools
import itertools
import re
import string
from collections.abc import Mapping

from waypost.errors import ValidationError
from waypost.history.attachments import Attachment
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


def render(template: str, state: Mapping[str, JsonValue]) -> str | list[str | Attachment]:
    """Text. If a field holds attachments, a list of the texts around them and the attachments themselves."""
    pieces: list[str | Attachment] = []
    size = 0
    for literal, name in parse(template):
        added = [literal] if name is None else [literal, *_pieces_of(_look_up(name, state))]
        pieces += added
        size += sum(map(len, added))
        if size > MAX_BYTES:
            raise ValidationError(f"The filled input_template is over the limit of {MAX_BYTES >> 20} MiB.")
    parts: list[str | Attachment] = []
    for is_text, group in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        together = list(group)
        parts += ["".join(map(str, together))] if is_text else together
    if all(isinstance(part, str) for part in parts):
        return "".join(map(str, parts))
    return [part for part in parts if not isinstance(part, str) or part.strip()]  # Providers refuse blank text.


def _pieces_of(value: JsonValue) -> list[str | Attachment]:
    members = value if type(value) is list else [value]
    if Attachment not in map(type, members):
        return [as_text(value)]
    return [member if type(member) is Attachment else as_text(member) for member in members]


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
