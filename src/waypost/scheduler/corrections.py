"""An approver's correction to a tool call: merged into the model's arguments, and checked before it counts."""

import re
from typing import Any

from waypost.errors import WorkflowInterruptError
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.values import JsonObject, JsonValue, same

_FORMATS = ("date", "uuid", "ipv4", "ipv6")  # Those that jsonschema checks without further packages.


def corrected(interrupt: WorkflowInterrupt, value: JsonValue, where: str) -> JsonValue:
    """The answer to store. For a correction that is all of the call's arguments, so the record shows what ran."""
    arguments = interrupt.tool_arguments
    if arguments is None or not isinstance(value, dict) or not value:
        return value
    schema = interrupt.tool_schema or {}  # Release 0.1 stored none.
    merged = _merged(arguments, value, schema, schema, where)
    if same(merged, arguments):
        return None
    # The tool may have taken arguments from the model that its schema does not, such as "5" for 5.
    earlier = _faults(schema, arguments)
    if faults := [fault for fault in _faults(schema, merged) if fault not in earlier]:
        raise WorkflowInterruptError(f"{where} is still open, since the correction does not fit at {faults[0]}")
    return merged


def _merged(old: JsonObject, correction: JsonObject, rules: JsonObject, root: JsonObject, where: str) -> JsonObject:
    """An argument that has named fields is corrected field by field too. Any other is replaced whole."""
    merged, fields = dict(old), rules.get("properties")
    is_open = fields is None or rules.get("additionalProperties") or rules.get("patternProperties")
    for key, value in correction.items():
        if not is_open and key not in rules["properties"] and key not in old:  # The tool might ignore it in silence.
            raise WorkflowInterruptError(
                f"{where} is still open, since the call has no {key!r} to correct. "
                f"It has {', '.join(rules['properties']) or 'nothing that can be corrected'}."
            )
        inner = _resolved((fields or {}).get(key), root)
        by_field = isinstance(value, dict) and isinstance(old.get(key), dict) and inner.get("properties")
        merged[key] = _merged(old[key], value, inner, root, where) if by_field else value
    return merged


def _resolved(rules: Any, root: JsonObject) -> JsonObject:
    """With "this or null" reduced to "this", and a reference followed."""
    if not isinstance(rules, dict):
        return {}
    options = [each for each in rules.get("anyOf", ()) if each != {"type": "null"}]
    if len(options) == 1:
        return _resolved(options[0], root)
    referred = root.get("$defs", {}).get(rules.get("$ref", "").removeprefix("#/$defs/"))
    return referred if isinstance(referred, dict) else rules


def _faults(schema: JsonObject, arguments: JsonObject) -> list[str]:
    import jsonschema  # Slow to import.
    import referencing
    from referencing.exceptions import Unresolvable

    # With an empty registry, a `$ref` fetches nothing.
    validator = jsonschema.validators.validator_for(schema)(
        schema, registry=referencing.Registry(), format_checker=jsonschema.FormatChecker(_FORMATS)
    )
    try:
        errors = [jsonschema.exceptions.best_match([each]) for each in validator.iter_errors(arguments)]
    except (re.error, Unresolvable):  # Python cannot follow this schema. The tool's own check still comes.
        return []
    return [f"{each.json_path}: {each.message[:500]}" for each in errors if each]
