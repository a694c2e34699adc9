"""From a type annotation to its stored form."""

import collections
import collections.abc as abc
import dataclasses
import datetime
import enum
import functools
import sys
import types
import typing
from typing import Annotated, Any, ForwardRef, Literal, NewType, TypeVar, get_args, get_origin

import msgspec

from waypost.errors import ValidationError
from waypost.history.codecs.classes import ByPydantic, Constrained, Either, Field, Fields, Instance, Model, Root
from waypost.history.codecs.containers import AnyCollection, Items, Row, Set, Table, Union
from waypost.history.codecs.form import Form
from waypost.history.codecs.scalars import SCALARS, Choice, Flags, Json, Unsupported
from waypost.history.libraries import config_of, input_paths
from waypost.history.values import JsonValue

_SEQUENCES = {list: list, abc.MutableSequence: list, collections.deque: collections.deque}
_SETS = {set: set, abc.MutableSet: set, frozenset: frozenset, abc.Set: frozenset}
_MAPPINGS = {dict: dict, abc.Mapping: dict, abc.MutableMapping: dict, collections.OrderedDict: collections.OrderedDict}
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")  # By name: typing_extensions has its own.
_SERIALIZERS = ("PlainSerializer", "WrapSerializer", "Json", "EncodedBytes", "EncodedStr")  # Pydantic's.

TypeArguments = abc.Mapping[Any, Form]  # What the type variables of the enclosing generic class stand for.


def hints_of(owner: Any, names: abc.Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A class's or a function's annotations, with those that are strings looked up, also among `names`."""
    try:
        return typing.get_type_hints(owner, localns=dict(names) if names else None, include_extras=True)
    except Exception as error:
        raise ValidationError(
            f"The annotations of {getattr(owner, '__qualname__', owner)} cannot be read: {error}. "
            "Define or import each type at the top of the module, and not under TYPE_CHECKING."
        ) from None


class _Recursive(Form):
    """Stands for a type alias inside its own definition."""

    target: Form

    def __init__(self, name: str) -> None:
        self.name = name

    def dump(self, value: Any) -> JsonValue:
        return self.target.dump(value)

    def load(self, stored: JsonValue, lax: bool) -> Any:
        return self.target.load(stored, lax)


class Compiler:
    def __init__(self) -> None:
        self.runs_user_code = False  # Whether loading calls a constructor or a validator, which may change a value.
        self._made: dict[object, Form] = {}  # Also those still being made, which is what ends a recursive type.

    def form(self, annotation: Any, bound: TypeArguments) -> Form:
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if annotation is Any or annotation is object:
            return Json()
        if annotation is None:
            return SCALARS[type(None)]
        if isinstance(annotation, TypeVar):
            return bound.get(annotation) or self.form(annotation.__bound__ or Any, {})
        if isinstance(annotation, NewType):
            return self.form(annotation.__supertype__, bound)
        if annotation is typing.LiteralString:
            return SCALARS[str]
        if getattr(origin, "_name", None) in _QUALIFIERS:
            return self.form(arguments[0] if arguments else Any, bound)
        if origin is Annotated:
            return self._annotated(annotation, bound)
        if origin is Literal:
            return Choice(f"Literal[{', '.join(map(repr, arguments))}]", arguments)
        if origin is typing.Union or origin is types.UnionType:
            return _union([self.form(each, bound) for each in arguments if each is not msgspec.UnsetType])
        if origin is tuple and annotation not in (tuple, typing.Tuple) and ... not in arguments:  # noqa: UP006
            return Row([self.form(each, bound) for each in arguments])
        if isinstance(annotation, str | ForwardRef):
            return self._reference(annotation, bound)
        if not isinstance(origin, type) and type(origin).__name__ != "TypeAliasType":
            return Unsupported(repr(annotation))
        if origin in SCALARS:
            return SCALARS[origin]
        if origin is abc.Callable or origin is type:
            return Unsupported("A function or a class")
        forms = [self.form(each, bound) for each in arguments if each is not ...]
        return _container(origin, forms) or self._named(origin, forms)

    def _reference(self, reference: str | ForwardRef, bound: TypeArguments) -> Form:
        """Looking up annotations leaves a reference only where an alias refers to itself."""
        if not getattr(reference, "__forward_evaluated__", False):
            return Unsupported(f"The type {getattr(reference, '__forward_arg__', reference)!r}, given as a string,")
        assert isinstance(reference, ForwardRef)
        return self._alias(reference.__forward_arg__, reference.__forward_arg__, reference.__forward_value__, bound)

    def _alias(self, key: object, name: str, value: Any, bound: TypeArguments) -> Form:
        if key not in self._made:
            self._made[key] = inside = _Recursive(name)
            self._made[key] = inside.target = self.form(value, bound)
        return self._made[key]

    def _annotated(self, annotation: Any, bound: TypeArguments) -> Form:
        inner, *notes = get_args(annotation)
        form = self.form(inner, bound)
        libraries = {type(each).__module__.partition(".")[0] for each in notes}
        if "msgspec" in libraries:
            self.runs_user_code = True
            return Constrained(form, functools.partial(msgspec.convert, type=annotation))
        if "pydantic" in libraries or ("annotated_types" in libraries and "pydantic" in sys.modules):
            if _has_serializer(notes) or isinstance(form, Unsupported):
                return _by_pydantic(form.name, annotation)
            # Of a `Field`, only the constraints: Pydantic warns of an alias that is outside a model.
            if checks := [check for each in notes for check in getattr(each, "metadata", [each])]:
                return self._checked_by_pydantic(form, Annotated[inner, *checks])
        return form

    def _checked_by_pydantic(self, form: Form, annotation: Any) -> Form:
        import pydantic  # Whoever declared the type has it.

        self.runs_user_code = True
        return Constrained(form, pydantic.TypeAdapter(annotation).validate_python)

    def _named(self, cls: Any, arguments: list[Form]) -> Form:
        key = cls, *(each.name for each in arguments)
        if key in self._made:
            return self._made[key]
        bound: TypeArguments = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
        if not isinstance(cls, type):
            holder = types.SimpleNamespace(__annotations__={"value": cls.__value__})
            value = hints_of(holder, {**vars(sys.modules[cls.__module__]), cls.__name__: cls})["value"]
            return self._alias(key, cls.__name__, value, bound)
        if issubclass(cls, enum.Enum):
            return Flags(cls) if issubclass(cls, enum.Flag) else Choice(cls.__name__, list(cls))
        bound = self._inherited(cls, bound)
        if hasattr(cls, "__pydantic_fields__"):
            return self._model(key, cls, bound)
        if described := _describe(cls):
            form, fields = described
            self._made[key] = form
            self.runs_user_code |= isinstance(form, Instance)
            hints = hints_of(cls, {cls.__name__: cls})
            form.define(
                [_field(name, stored, hints.get(name, Any), needed, self, bound) for name, stored, needed in fields]
            )
            return form
        if cls.__module__ == "pydantic.types" and cls.__name__.endswith("Datetime"):  # Such as AwareDatetime.
            return self._checked_by_pydantic(SCALARS[datetime.datetime], cls)
        if hasattr(cls, "__get_pydantic_core_schema__"):
            return _by_pydantic(cls.__name__, cls)
        return Unsupported(cls.__name__)

    def _inherited(self, cls: type, bound: TypeArguments) -> TypeArguments:
        """With what its bases were given, as in `class Orders(Page[Order])`."""
        for base in getattr(cls, "__orig_bases__", ()):
            if variables := getattr(get_origin(base), "__parameters__", ()):
                given = {each: self.form(kind, bound) for each, kind in zip(variables, get_args(base), strict=False)}
                bound = {**self._inherited(get_origin(base), given), **bound}
        return bound

    def _model(self, key: object, cls: Any, bound: TypeArguments) -> Form:
        if not getattr(cls, "__pydantic_complete__", True) and hasattr(cls, "model_rebuild"):
            cls.model_rebuild(raise_errors=False)
        fields, decorators = cls.__pydantic_fields__, cls.__pydantic_decorators__
        has_own_form = decorators.model_serializers or decorators.field_serializers
        own = _by_pydantic(cls.__name__, cls) if has_own_form or config_of(cls).get("use_enum_values") else None
        self.runs_user_code = True

        def form_of(field: Any) -> Form:
            if _has_serializer(field.metadata):
                return self.form(Annotated[field.annotation, *field.metadata], bound)
            return self.form(field.annotation, bound)  # The model checks the constraints.

        if getattr(cls, "__pydantic_root_model__", False):
            root = Root(cls)
            self._made[key] = Either(own, root) if own else root
            root.root = form_of(fields["root"])
            return self._made[key]
        paths = {name: min(input_paths(cls, name, field), key=len) for name, field in fields.items()}
        model = Model(cls, by_name=any(len(path) > 1 for path in paths.values()))
        self._made[key] = Either(own, model) if own else model
        keys = {name: path[0] if len(path) == 1 else name for name, path in paths.items()}
        model.define([Field(name, keys[name], form_of(field), field.is_required()) for name, field in fields.items()])
        return self._made[key]


def _field(name: str, key: str, hint: Any, required: bool, compiler: Compiler, bound: TypeArguments) -> Field:
    # A TypedDict cannot see these two in annotations that are strings.
    qualifier = getattr(get_origin(hint), "_name", None)
    required = {"Required": True, "NotRequired": False}.get(qualifier or "", required)
    return Field(name, key, compiler.form(hint, bound), required)


def _describe(cls: Any) -> tuple[Fields, list[tuple[str, str, bool]]] | None:
    """The class's form, and each field's name, its stored key and whether it is required."""
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return Fields(cls), [(name, name, name in cls.__required_keys__) for name in cls.__annotations__]
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        named: Any = cls
        return Instance(cls), [(name, name, name not in named._field_defaults) for name in named._fields]
    if issubclass(cls, msgspec.Struct):
        form = Instance(cls, ignores_unknown=not cls.__struct_config__.forbid_unknown_fields)
        return form, [(each.name, each.encode_name, each.required) for each in msgspec.structs.fields(cls)]
    if dataclasses.is_dataclass(cls):
        fields, missing = dataclasses.fields(cls), dataclasses.MISSING
        form = Instance(cls, set_later={each.name for each in fields if not each.init})
        return form, [
            (each.name, each.name, each.init and each.default is each.default_factory is missing) for each in fields
        ]
    return None


def _container(cls: Any, arguments: list[Form]) -> Form | None:
    first, second, *_ = *arguments, Json(), Json()
    if cls in _SEQUENCES or cls is tuple:
        return Items(_SEQUENCES.get(cls, tuple), first)
    if cls in _SETS:
        return Set(_SETS[cls], first)
    if cls in _MAPPINGS:
        return Table(_MAPPINGS[cls], first, second)
    if cls is collections.Counter:
        return Table(cls, first, SCALARS[int])
    if cls in (abc.Sequence, abc.Collection, abc.Iterable):
        return AnyCollection(first, with_sets=cls is not abc.Sequence)
    return None


def _union(members: list[Form]) -> Form:
    flat = [each for member in members for each in (member.members if type(member) is Union else [member])]
    return flat[0] if len(flat) == 1 else Union(flat)


def _has_serializer(notes: abc.Sequence[object]) -> bool:
    return any(type(each).__name__ in _SERIALIZERS for each in notes)


def _by_pydantic(name: str, annotation: Any) -> Form:
    try:
        return ByPydantic(name, annotation)
    except (TypeError, RuntimeError):  # Pydantic has no schema for it either.
        return Unsupported(name)
