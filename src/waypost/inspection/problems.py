"""What is wrong with an answer, in plain words and by field."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from waypost.history.values import JsonObject, JsonValue, as_text

_WRONG_FORM = "This is not in the form that is expected."
_TYPES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "yes or no",
    "array": "a list",
    "object": "an object",
    "null": "empty",
}
_LIMITS = {
    "minimum": "This must be at least {}.",
    "maximum": "This must be at most {}.",
    "exclusiveMinimum": "This must be more than {}.",
    "exclusiveMaximum": "This must be less than {}.",
    "multipleOf": "This must be a multiple of {}.",
    "minLength": "This needs {} or more characters.",
    "maxLength": "This takes {} characters at most.",
    "minItems": "This needs {} or more entries.",
    "maxItems": "This takes {} entries at most.",
    "const": "This must be {}.",
    "uniqueItems": "No entry may be there twice.",
    "additionalProperties": "This has a field that is not expected.",
}


class FieldProblem(Struct, frozen=True):
    """`path` leads to the field, and is empty for the answer as a whole."""

    path: tuple[str | int, ...]
    message: str

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path))}: {self.message}" if self.path else self.message


def misfits(schema: JsonObject, value: JsonValue) -> list[FieldProblem]:
    """Every place where the value breaks a JSON Schema."""
    import jsonschema  # Slow to import.
    import referencing
    from referencing.exceptions import Unresolvable

    # With an empty registry, a `$ref` fetches nothing.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
    try:
        return list(dict.fromkeys(each for error in validator.iter_errors(value) for each in _problems(error)))
    except (re.error, Unresolvable):
        return []


def _problems(error: Any) -> Iterator[FieldProblem]:
    path, rule, limit = tuple(error.absolute_path), error.validator, error.validator_value
    # Of "this or null" and the like, what counts is the one choice that has the value's type.
    mistyped = {each.relative_schema_path[0] for each in error.context if each.validator == "type" and not each.path}
    inner = [each for each in error.context if each.relative_schema_path[0] not in mistyped]
    if len({each.relative_schema_path[0] for each in inner}) == 1:
        yield from (problem for each in inner for problem in _problems(each))
    elif rule == "required":
        yield from (FieldProblem((*path, key), "This must be filled in.") for key in limit if key not in error.instance)
    elif rule == "type":
        names = limit if isinstance(limit, list) else [limit]
        yield FieldProblem(path, f"This must be {' or '.join(_TYPES[name] for name in names)}.")
    elif rule == "enum":
        yield FieldProblem(path, f"This must be one of {', '.join(map(as_text, limit))}.")
    else:
        yield FieldProblem(path, _LIMITS.get(rule, _WRONG_FORM).format(as_text(limit)))


def reworded(message: str) -> str:
    """A message of Pydantic's or msgspec's as a sentence. A pattern would tell an approver nothing."""
    if re.search(r"match(ing)? (pattern|regex)", message):
        return _WRONG_FORM
    message = re.sub(r"^(Value error|Assertion failed), | - at `\$.*`$", "", message.strip())
    message = re.sub(r"^(Input|String|Value|Decimal input) should", "This should", message)
    return message[:1].upper() + message[1:] + ("" if message.endswith((".", "!", "?")) else ".")
