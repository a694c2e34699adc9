"""What an output function did as a record, and back. Types come from the agent's code, and never from the store."""

import contextlib
import typing
from collections.abc import Awaitable, Iterator, Sequence
from typing import Any

import msgspec
import pydantic
from pydantic_ai import ModelRetry, NativeOutput, PromptedOutput, TextOutput, ToolOutput
from pydantic_ai.exceptions import ToolRetryError

from waypost.history.values import JsonObject


def types_of(output_type: Any) -> Iterator[Any]:
    """The types in an agent's `output_type`, and those that its functions say they return."""
    match output_type:
        case ToolOutput(output=inner) | TextOutput(output_function=inner):
            yield from types_of(inner)
        case NativeOutput(outputs=inner) | PromptedOutput(outputs=inner):
            yield from types_of(inner)
        case Sequence() if not isinstance(output_type, str):
            for inner in output_type:
                yield from types_of(inner)
        case _ if isinstance(output_type, type) or typing.get_origin(output_type):
            yield output_type
        case _:
            with contextlib.suppress(NameError, TypeError, KeyError):
                yield typing.get_type_hints(output_type)["return"]


async def record_of(processing: Awaitable[Any], types: Sequence[Any]) -> JsonObject:
    try:
        result = await processing
    except (ModelRetry, ToolRetryError, pydantic.ValidationError) as retry:
        return {"retry": str(retry.__cause__ or retry) if isinstance(retry, ToolRetryError) else str(retry)}
    for kind in types:
        with contextlib.suppress(pydantic.PydanticUserError, ValueError):
            adapter = pydantic.TypeAdapter(kind)
            text = adapter.dump_json(result, by_alias=True, round_trip=True, warnings="error")
            if type(again := adapter.validate_json(text)) is type(result) and again == result:
                return {"value": msgspec.json.decode(text), "type": repr(kind)}
    return {"value": result}


def result_of(record: JsonObject, types: Sequence[Any]) -> Any:
    if "retry" in record:
        raise ModelRetry(record["retry"])
    for kind in types:
        if repr(kind) == record.get("type"):
            return pydantic.TypeAdapter(kind).validate_json(msgspec.json.encode(record["value"]))
    return record["value"]
