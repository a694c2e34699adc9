"""A workflow's `state_type`: its fields, and the state as an instance of it."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin

from waypost.calls.views import StateView
from waypost.errors import ValidationError
from waypost.history.codecs import Codec, codec_for
from waypost.history.codecs.annotations import hints_of
from waypost.history.codecs.classes import Fields, own_checks
from waypost.history.libraries import config_of, input_paths
from waypost.history.unfit import Unfit
from waypost.history.values import JsonObject


@dataclasses.dataclass(frozen=True, slots=True)
class StateField:
    codec: Codec
    required: bool
    default: Callable[[Callable[[], dict[str, Any]]], Any] | None = None  # It is given a way to get the other fields.


class StateType:
    """The state's keys are the type's field names."""

    def __init__(self, declared: Any) -> None:
        self.cls: Any = get_origin(declared) or declared
        cls = self.cls
        self.is_dict = isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")
        self._is_pydantic = hasattr(cls, "__pydantic_fields__") and not getattr(cls, "__pydantic_root_model__", False)
        if not isinstance(cls, type) or not (self.is_dict or self._is_pydantic or dataclasses.is_dataclass(cls)):
            raise ValidationError(f"state_type must be a TypedDict, a dataclass or a Pydantic model; got {declared!r}.")
        self.name: str = cls.__name__
        self.fields = _model_fields(cls) if self._is_pydantic else _plain_fields(cls, codec_for(declared))
        self.aliases = _aliases(cls)
        # Code of its own may look at any field, so it needs the whole state each time.
        self.has_own_checks = hasattr(cls, "__post_init__") or (self._is_pydantic and _has_validators(cls))

    def annotated_reducers(self) -> dict[str, str]:
        """For each field that is declared like `Annotated[list, operator.add]`, that function's name."""
        if self._is_pydantic:
            notes = {key: field.metadata for key, field in self.cls.__pydantic_fields__.items()}
        else:
            hints = hints_of(self.cls, {self.name: self.cls})
            notes = {key: _notes(hints[key]) for key in self.fields}
        return {key: each.__name__ for key, found in notes.items() for each in found if inspect.isroutine(each)}

    def read(self, stored: JsonObject, key: str) -> Any:
        """One field. A run that began before the field was added gets its default."""
        field = self.fields[key]
        if key in stored:
            return field.codec.load(stored[key], f"The state's {key!r}")
        if field.default is None:
            raise ValidationError(f"The state has no {key!r}, which {self.name} requires. Pass it in state=.")
        return field.default(lambda: {each: self.read(stored, each) for each in self.fields if each in stored})

    def build(self, values: dict[str, Any]) -> Any:
        """A true instance, from values by field name."""
        try:
            with own_checks(self.name):
                if not self._is_pydantic:
                    return self.cls(**values)
                by_name = {"by_name": True, "by_alias": False} if self.aliases else {}
                return self.cls.__pydantic_validator__.validate_python(values, strict=False, **by_name)
        except Unfit as unfit:
            raise unfit.error("The state", "does not fit") from None

    def load(self, stored: JsonObject) -> Any:
        return self.build({key: self.read(stored, key) for key in self.fields if key in stored or not self.is_dict})

    def view(self, stored: JsonObject) -> Any:
        """The state as a step sees it: read-only, and with each field loaded only when it is read."""
        if self.is_dict:
            return _DictView(stored, self)
        view: Any = object.__new__(self._view_class)
        _own(view)[_READER] = _Reader(stored, self)
        return view

    @functools.cached_property
    def _view_class(self) -> type:
        return type(self.cls)(self.name, (self.cls,), {"__module__": self.cls.__module__, **_VIEW_METHODS})  # type: ignore[no-any-return]


def _notes(hint: Any) -> tuple[Any, ...]:
    """What `Annotated` adds to a type, also inside `Required` or `NotRequired`."""
    if get_origin(hint) is Annotated:
        return get_args(hint)[1:]
    return _notes(get_args(hint)[0]) if get_origin(hint) in (Required, NotRequired) else ()


def _plain_fields(cls: type, whole: Codec) -> dict[str, StateField]:
    assert isinstance(whole.form, Fields)
    declared = {each.name: each for each in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    return {
        name: StateField(whole.part(form), required, _dataclass_default(declared[name]) if declared else None)
        for name, _, form, required in whole.form.fields
        if not declared or declared[name].init  # Any other is worked out by the class, and is no part of the state.
    }


def _dataclass_default(field: "dataclasses.Field[Any]") -> Callable[..., Any] | None:
    if (factory := field.default_factory) is not dataclasses.MISSING:
        return lambda _: factory()
    return None if field.default is dataclasses.MISSING else lambda _: field.default


def _model_fields(cls: Any) -> dict[str, StateField]:
    def described(field: Any) -> StateField:
        def default(others: Callable[[], dict[str, Any]]) -> Any:
            wants_others = getattr(field, "default_factory_takes_validated_data", False)
            return field.default_factory(others()) if wants_others else field.get_default(call_default_factory=True)

        annotation = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
        return StateField(codec_for(annotation), field.is_required(), None if field.is_required() else default)

    if not getattr(cls, "__pydantic_complete__", True) and hasattr(cls, "model_rebuild"):
        cls.model_rebuild(raise_errors=False)
    return {name: described(field) for name, field in cls.__pydantic_fields__.items()}


def _aliases(cls: type) -> dict[str, str]:
    """From each other key that Pydantic takes for a field, to that field's name."""
    fields = getattr(cls, "__pydantic_fields__", {})
    keys = ((path[0], name) for name, field in fields.items() for path in input_paths(cls, name, field))
    return {key: name for key, name in keys if key != name}


def _has_validators(cls: Any) -> bool:
    decorators = cls.__pydantic_decorators__
    kinds = decorators.field_validators, decorators.model_validators, decorators.validators, decorators.root_validators
    settings = [
        name for name in config_of(cls) if name.startswith("str_") or name in ("use_enum_values", "allow_inf_nan")
    ]
    return bool(any(kinds) or settings or getattr(cls, "__pydantic_post_init__", None))


class _DictView(StateView):
    """A TypedDict. Keys that it does not declare, such as a `for_each`'s `item`, are there as JSON."""

    __slots__ = ("_type",)

    def __init__(self, stored: JsonObject, state_type: StateType) -> None:
        super().__init__(stored)
        self._type = state_type

    def __getitem__(self, key: str) -> Any:
        if key not in self._read and key in self._type.fields and key in self.stored:
            self._read[key] = self._type.read(self.stored, key)
        return super().__getitem__(key)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dict  # So that `isinstance` agrees with the type checker.

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}


# A dataclass or a model would need every field to be built, so that each of 10,000 items would load all the others.
# A step therefore gets an empty instance of a subclass, which passes each attribute on to a `_Reader`.
_READER = "_waypost_reader"


class _Reader(StateView):
    __slots__ = ("_instance", "_type")

    def __init__(self, stored: JsonObject, state_type: StateType) -> None:
        super().__init__(stored)
        self._type = state_type
        self._instance: Any = None

    def attribute(self, name: str) -> Any:
        if name == "__class__":
            return self._type.cls
        if self._instance is None and name in self._type.fields and not self._type.has_own_checks:
            return self._field(name)
        if self._instance is None:  # For a method or a property, which may use any field.
            self._instance = self._type.build({key: self._field(key) for key in self._type.fields})
        return getattr(self._instance, name)

    def _field(self, name: str) -> Any:
        if name not in self._read:
            self._read[name] = self._type.read(self.stored, name)
        return self._read[name]

    def instance(self) -> Any:
        return self.attribute("__reduce_ex__").__self__


def _own(view: object) -> dict[str, Any]:
    return object.__getattribute__(view, "__dict__")  # type: ignore[no-any-return]


_VIEW_METHODS: dict[str, Callable[..., Any]] = {
    "__getattribute__": lambda view, name: _own(view)[_READER].attribute(name),
    "__setattr__": lambda view, name, value: _own(view)[_READER].__setitem__(name),
    "__delattr__": lambda view, name: _own(view)[_READER].__setitem__(name),
    "__repr__": lambda view: repr(_own(view)[_READER].instance()),
    "__copy__": lambda view: copy.copy(_own(view)[_READER].instance()),
}


def stored_state(view: Any) -> JsonObject:
    """The JSON behind a step's `ctx.state`, whatever its type. It is the run's own, and must not be changed."""
    reader: StateView = view if issubclass(type(view), StateView) else _own(view)[_READER]
    return reader.stored
