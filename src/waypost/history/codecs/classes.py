"""The stored forms of types with named fields: TypedDicts, dataclasses, named tuples, Structs and Pydantic models."""

import contextlib
import difflib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from waypost.history.codecs.form import Form
from waypost.history.codecs.scalars import Choice, Json
from waypost.history.libraries import config_of, model_as_json
from waypost.history.unfit import Unfit
from waypost.history.values import JsonObject, JsonValue


class Field(NamedTuple):
    name: str
    key: str  # In the stored object. It differs from the name where the field has an alias.
    form: Form
    required: bool


def no_such(noun: str, name: object, known: Collection[str], owner: str) -> str:
    close = difflib.get_close_matches(str(name), known, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(list(known)[:20]) or 'none'}."
    return f"{owner} has no {noun} {name!r}. {advice}"


class Fields(Form):
    """An object with a member for each field. This base class is a TypedDict, whose values are plain dicts."""

    has_fields = True
    ignores_unknown = False

    def __init__(self, cls: Any) -> None:
        self.cls, self.name = cls, cls.__name__
        self.fields: list[Field] = []
        self._choices: list[Field] = []
        self._by_key: dict[str, Field] = {}

    def define(self, fields: list[Field]) -> None:
        """Apart from the constructor, since a field's type may refer to this very class."""
        self.fields = fields
        self._choices = [each for each in fields if isinstance(each.form, Choice)]
        self._by_key = {each.name: each for each in fields} | {each.key: each for each in fields}
        self.is_plain = type(self) is Fields and all(each.form.is_plain for each in fields)

    def dump(self, value: Any) -> JsonValue:
        if not isinstance(value, Mapping):
            raise self.mismatch(value)
        self._check_required(value)
        for field in self._choices:  # First, so that a union does not dump all the rest for the wrong member.
            if field.name in value:
                field.form.dump_at(field.name, value[field.name])
        return {key: self._field(key).form.dump_at(key, member) for key, member in value.items()}

    def load(self, stored: JsonValue, lax: bool) -> Any:
        if type(stored) is not dict:
            raise self.mismatch(stored)
        members = {}
        for key, member in stored.items():
            if key in self._by_key or not self.ignores_unknown:
                field = self._field(key)
                members[field.name] = field.form.load_at(key, member, lax)
        self._check_required(members)
        return members

    def _field(self, key: str) -> Field:
        if key not in self._by_key:
            raise Unfit(no_such("field", key, [each.key for each in self.fields], self.name))
        return self._by_key[key]

    def _check_required(self, names: Collection[str]) -> None:
        for field in self.fields:
            if field.required and field.name not in names:
                raise Unfit(f"{self.name} needs {field.key!r}.")

    def resembles(self, stored: JsonValue) -> bool:
        if type(stored) is not dict or not stored.keys() <= self._by_key.keys():
            return False
        if any(each.required and each.key not in stored and each.name not in stored for each in self.fields):
            return False
        return all(each.form.resembles(stored[each.key]) for each in self._choices if each.key in stored)


class Instance(Fields):
    """A dataclass, a named tuple or a Struct."""

    def __init__(self, cls: Any, *, set_later: Collection[str] = (), ignores_unknown: bool = False) -> None:
        super().__init__(cls)
        self._set_later = set_later  # The fields that its constructor does not take.
        self.ignores_unknown = ignores_unknown

    def dump(self, value: Any) -> JsonValue:
        self.check_class(value)
        members = ((each, getattr(value, each.name, msgspec.UNSET)) for each in self.fields)
        return {
            each.key: each.form.dump_at(each.key, member) for each, member in members if member is not msgspec.UNSET
        }

    def check_class(self, value: object) -> None:
        if value.__class__ is self.cls:  # Not `type`, so that a step can pass on its `ctx.state`.
            return
        if isinstance(value, self.cls):
            given = type(value).__name__
            raise Unfit(f"this {given} would come back as a {self.name}. Declare it as {self.name} | {given}.")
        raise self.mismatch(value)

    def load(self, stored: JsonValue, lax: bool) -> Any:
        return self.build(super().load(stored, lax))

    def build(self, members: dict[str, Any]) -> Any:
        """An instance from its fields' values, by name."""
        with own_checks(self.name):
            instance = self.cls(**{name: each for name, each in members.items() if name not in self._set_later})
        for name in members.keys() & self._set_later:
            object.__setattr__(instance, name, members[name])
        return instance


class Model(Instance):
    """A Pydantic model or dataclass.

    Waypost writes the fields, since Pydantic's JSON loses NaN, a zone's name and which member of a union a value is.
    Pydantic validates them on the way back.
    """

    def __init__(self, cls: Any, *, by_name: bool) -> None:
        extra = config_of(cls).get("extra")
        super().__init__(cls, ignores_unknown=extra != "forbid")
        self._keeps_extras = extra == "allow"
        self._excluded = {name for name, field in cls.__pydantic_fields__.items() if field.exclude}
        self._options = {"by_name": True} if by_name else {}

    def check_class(self, value: object) -> None:
        if _generic_origin(value.__class__) is not _generic_origin(self.cls):  # `Page(...)` equals `Page[int](...)`.
            super().check_class(value)

    def dump(self, value: Any) -> JsonValue:
        self.check_class(value)
        kept = (each for each in self.fields if each.name not in self._excluded)
        stored = {each.key: each.form.dump_at(each.key, getattr(value, each.name, None)) for each in kept}
        stored |= Json().dump(getattr(value, "__pydantic_extra__", None) or {})
        if self._excluded or getattr(value, "__pydantic_private__", None):
            self._check_nothing_is_lost(value, self.load(stored, False))
        return stored

    def _check_nothing_is_lost(self, value: Any, again: Any) -> None:
        """What a model keeps out of its JSON is never stored, since it may be a key."""
        for name in self._excluded:
            if getattr(value, name) != getattr(again, name):
                raise Unfit("the field has exclude=True, so it would be lost. Pass it through deps.").at(name)
        if getattr(value, "__pydantic_private__", None) != getattr(again, "__pydantic_private__", None):
            raise Unfit(f"the private attributes of this {self.name} would be lost. Make them fields.")

    def load(self, stored: JsonValue, lax: bool) -> Any:
        try:
            members = Fields.load(self, stored, lax)
            extras = {key: each for key, each in stored.items() if self._keeps_extras and key not in self._by_key}
            return self.build(members, Json().load(extras, lax))
        except Unfit:
            # The model's own validators may take other input than its fields' types, or want it raw.
            with contextlib.suppress(Unfit), own_checks(self.name):
                return self.cls.__pydantic_validator__.validate_json(msgspec.json.encode(stored), **self._options)
            raise

    def build(self, members: dict[str, Any], extras: JsonObject | None = None) -> Any:
        given = {each.key: members[each.name] for each in self.fields if each.name in members} | (extras or {})
        with own_checks(self.name):
            # A strict dataclass takes only an instance. The fields have been loaded as their types already.
            return self.cls.__pydantic_validator__.validate_python(given, strict=False, **self._options)

    def resembles(self, stored: JsonValue) -> bool:
        if self._keeps_extras and type(stored) is dict:
            stored = {key: each for key, each in stored.items() if key in self._by_key}
        return super().resembles(stored)


def _generic_origin(cls: type) -> object:
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


class Root(Form):
    """A Pydantic `RootModel`, stored as its one value."""

    root: Form

    def __init__(self, cls: Any) -> None:
        self._cls, self.name = cls, cls.__name__

    def dump(self, value: Any) -> JsonValue:
        if type(value) is not self._cls:
            raise self.mismatch(value)
        return self.root.dump(value.root)

    def load(self, stored: JsonValue, lax: bool) -> Any:
        root = self.root.load(stored, lax)
        with own_checks(self.name):
            return self._cls(root)


class ByPydantic(Form):
    """A type that has its own serializer, or that only Pydantic knows, such as `HttpUrl`."""

    def __init__(self, name: str, annotation: Any) -> None:
        import pydantic  # Whoever declared the type has it.

        self.name = name
        self._holder: Any = pydantic.RootModel[annotation]

    def dump(self, value: Any) -> JsonValue:
        try:
            stored = model_as_json(self._holder.model_construct(value), round_trip=True, warnings="error")
        except Unfit as unfit:
            raise self.mismatch(value) if "UnexpectedValue" in str(unfit) else unfit from None
        again = self.load(stored, False)
        if again != value or _zones(again) != _zones(value):
            raise Unfit(f"Pydantic does not read this {self.name} back equal from the JSON that it writes for it.")
        return stored

    def load(self, stored: JsonValue, lax: bool) -> Any:
        with own_checks(self.name):
            return self._holder.model_validate_json(msgspec.json.encode(stored)).root


def _zones(value: Any) -> list[str]:
    """The names of the time zones in a value, which `==` does not compare."""
    if name := getattr(getattr(value, "tzinfo", None), "key", None):
        return [name]
    if hasattr(type(value), "__pydantic_fields__"):
        value = getattr(value, "__dict__", {})
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [name for each in members for name in _zones(each)]


class Either(Form):
    """A model with serializers of its own: stored as those write it if that reads back equal, and else by field."""

    def __init__(self, own: Form, by_field: Form) -> None:
        self._own, self._by_field, self.name = own, by_field, own.name
        self.has_fields = by_field.has_fields

    def dump(self, value: Any) -> JsonValue:
        with contextlib.suppress(Unfit):
            return self._own.dump(value)
        return self._by_field.dump(value)

    def load(self, stored: JsonValue, lax: bool) -> Any:
        with contextlib.suppress(Unfit):
            return self._own.load(stored, lax)
        return self._by_field.load(stored, lax)


class Constrained(Form):
    """`Annotated[int, Field(gt=0)]` and its like: the inner type's form, and the library's check."""

    def __init__(self, inner: Form, validate: Callable[[Any], Any]) -> None:
        self._inner, self._validate, self.name = inner, validate, inner.name

    def dump(self, value: Any) -> JsonValue:
        stored = self._inner.dump(value)
        with own_checks(self.name):
            self._validate(value)
        return stored

    def load(self, stored: JsonValue, lax: bool) -> Any:
        value = self._inner.load(stored, lax)
        with own_checks(self.name):
            return self._validate(value)

    def item(self) -> Form | None:
        return self._inner.item()

    def resembles(self, stored: JsonValue) -> bool:
        return self._inner.resembles(stored)

    def is_native(self, stored: JsonValue) -> bool:
        return self._inner.is_native(stored)


@contextlib.contextmanager
def own_checks(name: str) -> Iterator[None]:
    """Around a type's constructor or validators, which are the user's code and may raise anything."""
    try:
        yield
    except RecursionError:
        raise
    except Exception as error:
        if type(error).__module__.startswith("pydantic_core") and hasattr(error, "errors"):
            first = error.errors()[0]  # Not its text, which repeats the input.
            raise Unfit(f"{first['msg']}.").at(*first["loc"]) from None
        raise Unfit(f"{name} refuses it: {error}") from None
