"""A question's schema. It is stored as JSON Schema, so that answers can be checked without the workflow's code."""

from collections.abc import Mapping
from typing import Any, get_args

import msgspec

from waypost.errors import ValidationError
from waypost.history.attachments import JSON_SCHEMA, Attachment, revive
from waypost.history.values import JsonObject, JsonValue, to_json_object


def json_schema(schema: Any) -> JsonObject:
    if isinstance(schema, Mapping):
        return _checked(to_json_object(schema, "The question's schema"))
    try:
        if has_model(schema):
            described = adapter(schema).json_schema()
        else:
            described = msgspec.json.schema(schema, schema_hook=_own_schema)
    except TypeError as error:
        raise ValidationError(f"{schema!r} has no JSON Schema: {error}") from None
    return to_json_object(described, "The question's schema")


def typed(value: JsonValue, schema: Any) -> Any:
    """The answer as an instance of the schema, if that is a Python type."""
    if isinstance(schema, Mapping):
        return value
    if has_model(schema) and revive([value]):  # As JSON text, attachments would not know their store.
        return adapter(schema).validate_python(value)
    if has_model(schema):
        return adapter(schema).validate_json(msgspec.json.encode(value))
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


def has_model(schema: object) -> bool:
    return hasattr(schema, "__pydantic_core_schema__") or any(map(has_model, get_args(schema)))


def adapter(schema: Any) -> Any:
    import pydantic  # Whoever made the model has it.

    return pydantic.TypeAdapter(schema)


def problems(error: ValueError) -> list[JsonObject]:
    """What a type has against an answer, by field, for a form to show."""
    if not hasattr(error, "errors"):
        return [{"path": [], "message": str(error)}]
    return [
        {"path": list(each["loc"]), "message": each["msg"].removeprefix("Value error, ")} for each in error.errors()
    ]
