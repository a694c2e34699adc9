"""Values from Pydantic, NumPy and pandas. They are known by their attributes, so none of those is imported."""

import collections
import dataclasses
import datetime
import math
from collections.abc import Mapping
from typing import Any

from waypost.history.attachments import Attachment
from waypost.history.unfit import Unfit

SECRET = "it is a secret, which would be stored as stars. Give it to the steps through deps."
_STARS = "**********"
_NO_TIME = "JSON has no NaT. Use None."


def standard_scalar(value: Any) -> Any:
    """The standard library's equal of a NumPy scalar or a pandas time. Any other value is returned as it is."""
    library = type(value).__module__.partition(".")[0]
    if library == "numpy" and getattr(value, "shape", None) == ():
        return _numpy_time(value) if value.dtype.kind in "mM" else _numpy_item(value)
    if library == "pandas" and isinstance(value, datetime.datetime | datetime.timedelta):
        return _pandas_time(value)
    return value


def _numpy_item(value: Any) -> Any:
    item = value.item()
    return value if type(item) is type(value) else item  # Python has no equal of a long double.


def _numpy_time(value: Any) -> Any:
    if value != value:
        raise Unfit(_NO_TIME)
    # `item` gives a bare count for a unit that Python's times lack, such as nanoseconds.
    item = value.item()
    if isinstance(item, int) and (in_microseconds := value.astype(f"{value.dtype.kind}8[us]")) == value:
        item = in_microseconds.item()
    return str(value) if isinstance(item, int) else item


def _pandas_time(value: Any) -> Any:
    """A time with nanoseconds becomes text, since Python's would drop them."""
    if value != value:
        raise Unfit(_NO_TIME)
    if isinstance(value, datetime.timedelta):
        delta: Any = value
        return delta.isoformat() if delta.nanoseconds else delta.to_pytimedelta()
    return value.isoformat() if value.nanosecond else value.to_pydatetime()


def is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def config_of(cls: type) -> Mapping[str, Any]:
    """Of a Pydantic model or a Pydantic dataclass."""
    return getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})


def input_paths(cls: type, name: str, field: Any) -> list[list[Any]]:
    """Where Pydantic looks for a field when it validates, such as `[["totalCents"], ["totals", 0]]`."""
    config, alias = config_of(cls), field.validation_alias or field.alias
    if alias is None or config.get("validate_by_alias") is False:
        return [[name]]
    paths = [[each] if isinstance(each, str) else each.path for each in getattr(alias, "choices", [alias])]
    return [*paths, [name]] if config.get("validate_by_name") or config.get("populate_by_name") else paths


def with_input_keys(cls: type, members: dict[str, Any], keys: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Move each member to where `cls` validates it from. `keys` has the present keys that are not fields' names."""
    moves = {}
    for name, field in getattr(cls, "__pydantic_fields__", {}).items():
        key, paths = keys.get(name, name) if keys else name, input_paths(cls, name, field)
        if [key] not in paths:
            moves[key] = min(paths, key=len)
    if not moves:
        return members
    moved: dict[str, Any] = {}
    for key, member in members.items():
        _put(moved, moves.get(key, [key]), member)
    return moved


def _put(container: Any, path: list[Any], member: object) -> Any:
    if not path:
        return member
    first, *rest = path
    if isinstance(first, str):
        container = {} if container is None else container
        container[first] = _put(container.get(first), rest, member)
    else:
        container = [] if container is None else container
        container += [None] * (max(first + 1, -first) - len(container))
        container[first] = _put(container[first], rest, member)
    return container


def model_as_json(model: Any, **options: Any) -> object:
    """A Pydantic model in its usual JSON form, with the keys that it validates back from."""
    try:
        return _mended(model, model.model_dump(mode="json", **options))
    except ValueError as error:
        raise Unfit(str(error)) from None


def _mended(value: Any, dumped: Any) -> Any:
    """Walk a value beside Pydantic's dump of it, to correct the keys and to refuse what the dump has lost."""
    if isinstance(value, str | int | None):
        return dumped
    if isinstance(value, Attachment) and dumped == value:  # The dump is only its reference.
        return value
    if isinstance(value, float) and not math.isfinite(value) and dumped is None:
        raise Unfit(f"JSON has no {value}. Use None or a string.")
    if is_secret(value) and dumped and dumped in (_STARS, str(value)):
        raise Unfit(SECRET)
    if getattr(value, "__pydantic_root_model__", False):
        return _mended(value.root, dumped)
    if isinstance(dumped, dict):
        if hasattr(type(value), "__pydantic_fields__") or dataclasses.is_dataclass(value):
            return _mended_fields(value, dumped)
        if isinstance(value, Mapping):
            if len({*map(str, value)}) < len(value):
                raise Unfit("two of its keys are the same string in JSON.")
            # A serializer may have dropped or added keys. If it has not, the order pairs those that were no strings.
            members = value if len(value) != len(dumped) else dict(zip(dumped, value.values(), strict=True))
            return {key: _mended_at(key, value.get(key, members.get(key)), each) for key, each in dumped.items()}
    is_collection = isinstance(value, list | tuple | set | frozenset | collections.deque)
    if is_collection and isinstance(dumped, list) and len(value) == len(dumped):
        items = [_mended_at(index, *pair) for index, pair in enumerate(zip(value, dumped, strict=True))]
        return in_order(items) if isinstance(value, set | frozenset) else items
    return dumped


def in_order(items: list[Any]) -> list[Any]:
    """A set's items as JSON, sorted, so that equal sets are stored alike in every process."""
    return sorted(items, key=lambda each: (0, each) if type(each) in (int, float) else (1, str(each), repr(each)))


def _mended_fields(value: Any, dumped: dict[str, Any]) -> dict[str, Any]:
    cls, config = type(value), config_of(type(value))
    fields = getattr(cls, "__pydantic_fields__", {}) if config.get("serialize_by_alias") else {}
    keys = {name: field.serialization_alias or name for name, field in fields.items()}
    names = {key: name for name, key in keys.items()}
    # A computed field is no input, so a model that forbids or keeps unknown keys would not validate back with it.
    computed = getattr(cls, "__pydantic_computed_fields__", ()) if config.get("extra") in ("forbid", "allow") else ()
    members = {
        key: _mended_at(key, getattr(value, names.get(key, key), None), member)
        for key, member in dumped.items()
        if key not in computed
    }
    return with_input_keys(cls, members, keys)


def _mended_at(key: object, value: object, dumped: object) -> Any:
    try:
        return _mended(value, dumped)
    except Unfit as unfit:
        raise unfit.at(key) from None
