"""A question's schema. It is stored as JSON Schema, so that answers can be checked without the workflow's code."""

from collections.abc import Mapping
from typing import Any

import msgspec

from waypost.errors import ValidationError
from waypost.history.values import JsonObject, JsonValue, to_json_object


def json_schema(schema: Any) -> JsonObject:
    if isinstance(schema, Mapping):
        import jsonschema  # Slow to import.

        converted = to_json_object(schema, "The question's schema")
        try:
            jsonschema.validators.validator_for(converted).check_schema(converted)
        except jsonschema.SchemaError as error:
            raise ValidationError(f"The question's schema is no valid JSON Schema: {error.message}") from None
        return converted
    try:
        described = schema.model_json_schema() if _is_model(schema) else msgspec.json.schema(schema)
    except TypeError as error:
        raise ValidationError(f"{schema!r} has no JSON Schema: {error}") from None
    return to_json_object(described, "The question's schema")


def typed(value: JsonValue, schema: Any) -> Any:
    """The answer as an instance of the schema, if that is a Python type."""
    if isinstance(schema, Mapping):
        return value
    return (
        schema.model_validate_json(msgspec.json.encode(value)) if _is_model(schema) else msgspec.convert(value, schema)
    )


def _is_model(schema: object) -> bool:
    return hasattr(schema, "model_json_schema")
