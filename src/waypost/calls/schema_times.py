"""What a form must know of the times in a question's schema, and the types' own libraries do not say."""

from collections.abc import Mapping
from typing import Any

from msgspec import inspect

from waypost.calls.schemas import adapter, has_model
from waypost.history.values import JsonObject, copy, to_json_object


def with_times(described: JsonObject, schema: Any) -> JsonObject:
    """Say which strings are times, and which of those take no zone, for a form's pickers."""
    if isinstance(schema, Mapping):
        return described
    return _of_pydantic(schema) if has_model(schema) else _of_msgspec(copy(described), schema)


def _of_pydantic(schema: Any) -> JsonObject:
    """Pydantic describes a `NaiveDatetime` as one with an offset, and then refuses the offset."""
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def datetime_schema(self, schema: Any) -> JsonObject:
            is_naive = schema.get("tz_constraint") == "naive"
            return super().datetime_schema(schema) | ({"format": "date-time-local"} if is_naive else {})

    return to_json_object(adapter(schema).json_schema(schema_generator=Generator), "The question's schema")


def _of_msgspec(described: JsonObject, schema: Any) -> JsonObject:
    """msgspec describes a time as a plain string, unless it must have a zone."""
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
