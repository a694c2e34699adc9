"""A question's schema. It is stored as JSON Schema, so that answers can be checked without the workflow's code."""

from collections.abc import Mapping
from typing import Any, get_args

import msgspec
from msgspec import inspect

from waypost.errors import ValidationError
from waypost.history.attachments import JSON_SCHEMA, Attachment, revive
from waypost.history.values import JsonObject, JsonValue, copy, to_json_object


def json_schema(schema: Any) -> JsonObject:
    if isinstance(schema, Mapping):
        return _checked(to_json_object(schema, "The question's schema"))
    try:
        if _has_model(schema):
            described = _adapter(schema).json_schema()
        else:
            described = msgspec.json.schema(schema, schema_hook=_own_schema)
    except TypeError as error:
        raise ValidationError(f"{schema!r} has no JSON Schema: {error}") from None
    return to_json_object(described, "The question's schema")


def with_times(described: JsonObject, schema: Any) -> JsonObject:
    """Say which strings are times, for a form's pickers. msgspec says it only of those that must have a zone."""
    if isinstance(schema, Mapping) or _has_model(schema):
        return described
    described = copy(described)
    unvisited = dict(described.get("$defs", {}))

    def mark(kind: inspect.Type, part: JsonObject) -> None:
        if "$ref" in part:
            part = unvisited.pop(part["$ref"].rpartition("/")[2], {})
        if isinstance(kind, inspect.Metadata):
            mark(kind.type, part)
        elif isinstance(kind, inspect.DateTimeType):
            part.setdefault("format", "date-time-local" if kind.tz is False else "date-time")
        elif isinstance(kind, inspect.TimeType):
            part.setdefault("format", "time")
        elif isinstance(kind, inspect.CollectionType):
            mark(kind.item_type, part.get("items", {}))
        elif isinstance(kind, inspect.UnionType):  # A form has fields only for "this or None".
            kinds = [each for each in kind.types if not isinstance(each, inspect.NoneType)]
            parts = [each for each in part.get("anyOf", ()) if each.get("type") != "null"]
            if len(kinds) == len(parts) == 1:
                mark(kinds[0], parts[0])
        elif "properties" in part:
            for field in getattr(kind, "fields", ()):
                mark(field.type, part["properties"].get(field.encode_name, {}))

    mark(inspect.type_info(schema), described)
    return described


def typed(value: JsonValue, schema: Any) -> Any:
    """The answer as an instance of the schema, if that is a Python type."""
    if isinstance(schema, Mapping):
        return value
    if _has_model(schema) and revive([value]):  # As JSON text, attachments would not know their store.
        return _adapter(schema).validate_python(value)
    if _has_model(schema):
        return _adapter(schema).validate_json(msgspec.json.encode(value))
    return msgspec.convert(value, schema)


def _own_schema(kind: type) -> JsonObject:
    if kind is not Attachment:
        raise NotImplementedError
    return JSON_SCHEMA


def _checked(schema: JsonObject) -> JsonObject:
    """A fault that showed only with the answer would leave a question that nobody can answer."""
    import jsonschema  # Slow to import.
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    def follow_references(resource: Resource[Any], resolver: Any) -> None:
        if isinstance(resource.contents, dict) and (reference := resource.contents.get("$ref")):
            try:
                resolver.lookup(reference)
            except Unresolvable:
                raise ValidationError(
                    f"The question's schema refers to {reference!r}, which is not in it. Put that under $defs."
                ) from None
        for inner in resource.subresources():
            follow_references(inner, resolver.in_subresource(inner))

    if not isinstance(schema.get("$schema", ""), str):
        raise ValidationError("The question's schema is no valid JSON Schema: $schema must be a string.")
    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValidationError(f"The question's schema is no valid JSON Schema: {error.message}") from None
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    follow_references(root, Registry().resolver_with_root(root))
    return schema


def _has_model(schema: object) -> bool:
    return hasattr(schema, "__pydantic_core_schema__") or any(map(_has_model, get_args(schema)))


def _adapter(schema: Any) -> Any:
    import pydantic  # Whoever made the model has it.

    return pydantic.TypeAdapter(schema)


def problems(error: ValueError) -> list[JsonObject]:
    """What a type has against an answer, by field, for a form to show."""
    if not hasattr(error, "errors"):
        return [{"path": [], "message": str(error)}]
    return [
        {"path": list(each["loc"]), "message": each["msg"].removeprefix("Value error, ")} for each in error.errors()
    ]
