"""A function's arguments as one JSON object, by parameter name."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, Union, get_args, get_origin

from waypost.errors import ValidationError
from waypost.history.codecs.annotations import hints_of
from waypost.history.codecs.classes import no_such
from waypost.history.codecs.codec import Codec, codec_for
from waypost.history.values import JsonObject, JsonValue

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Signature:
    """`skip` leaves out the first parameters, such as a context. `names` has local types that annotations may name.

    `wrappers` are classes that it may return around its result, and that say nothing of that result's type.
    Annotations are read on first use, so they may name a class that is defined below the function.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        *,
        skip: int = 0,
        names: Mapping[str, Any] | None = None,
        wrappers: tuple[type, ...] = (),
    ) -> None:
        self.name = name or getattr(function, "__name__", type(function).__name__)
        self._function, self._names, self._wrappers = function, names, wrappers
        whole = inspect.signature(function)
        self._signature = whole.replace(parameters=list(whole.parameters.values())[skip:])
        self.parameters = self._signature.parameters
        # Most calls give every parameter by position, and those need none of `inspect`'s slow binding.
        self._is_positional = all(each.kind in _POSITIONAL for each in self.parameters.values())

    @functools.cached_property
    def code(self) -> object:
        """What tells the function from another of its name."""
        return getattr(inspect.unwrap(self._function), "__code__", self._function)

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        """Only those that are needed, so that a skipped parameter's type may be imported under TYPE_CHECKING."""
        annotations = {name: each.annotation for name, each in self.parameters.items()}
        annotations["return"] = self._signature.return_annotation
        function: Any = inspect.unwrap(self._function)
        while isinstance(function, functools.partial):
            function = inspect.unwrap(function.func)
        holder = types.SimpleNamespace(
            __qualname__=self.name,
            __annotations__={name: each for name, each in annotations.items() if each is not Parameter.empty},
            __globals__=getattr(function, "__globals__", None) or getattr(function.__call__, "__globals__", {}),
        )
        variables = {each.__name__: each for each in getattr(function, "__type_params__", ())}
        return hints_of(holder, {**variables, **(self._names or {})})

    @functools.cached_property
    def codecs(self) -> dict[str, Codec]:
        """By parameter. That of `*args` or `**kwargs` is for each of its values."""
        return {name: codec_for(self._hints.get(name, Any)) for name in self.parameters}

    @functools.cached_property
    def result(self) -> Codec:
        declared = self._hints.get("return", Any)
        members = get_args(declared) if get_origin(declared) in (Union, types.UnionType) else (declared,)
        if len(bare := [each for each in members if each not in self._wrappers]) < len(members):
            declared = Union[(*bare, None)] if set(bare) - {type(None)} else Any  # A wrapper may hold no result.
        return codec_for(declared)

    @functools.cached_property
    def _conversions(self) -> list[tuple[str, object, Codec, str]]:
        """Each parameter's name, kind and codec, and what errors call it."""
        return [
            (name, each.kind, self.codecs[name], f"In the call of {self.name}, {name}")
            for name, each in self.parameters.items()
        ]

    def dump(self, args: Sequence[Any], kwargs: Mapping[str, Any], *, defaults: bool = False) -> JsonObject:
        """In the order of the parameters, so that `f(1, b=2)` and `f(b=2, a=1)` are stored alike.

        An argument that was left out is stored only with `defaults`.
        """
        if self._is_positional and not kwargs and len(args) == len(self.parameters):
            return self._convert(dict(zip(self.parameters, args, strict=True)), Codec.dump)
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            self._check_known([] if self._takes_any_keyword else list(kwargs))
            raise ValidationError(
                f"The call does not fit {self.name}({', '.join(self.parameters)}): {error}."
            ) from None
        return self._convert(self._with_defaults(given) if defaults else given, Codec.dump)

    def accept(self, given: Mapping[str, Any], *, defaults: bool = False, complete: bool = True) -> JsonObject:
        """Like `dump`, for arguments by name that may each be a value of its type or that value as JSON."""
        self._check_known(list(given))
        if complete:
            self._check_complete(given)
        return self._convert(self._with_defaults(given) if defaults else given, Codec.accept)

    def load(self, stored: Mapping[str, JsonValue]) -> tuple[list[Any], dict[str, Any]]:
        """The `args` and `kwargs` to call the function with. Keys that are no parameter are passed over."""
        if self._is_positional and stored.keys() == self.parameters.keys():
            return list(self._convert(stored, Codec.load).values()), {}
        self._check_complete(stored)
        values = self._convert(stored, Codec.load)
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            if parameter.kind is Parameter.VAR_POSITIONAL:
                args += values.get(name, ())
            elif parameter.kind is Parameter.VAR_KEYWORD:
                kwargs |= values.get(name, {})
            elif parameter.kind is not Parameter.KEYWORD_ONLY:
                args.append(values.get(name, parameter.default))
            elif name in values:
                kwargs[name] = values[name]
        return args, kwargs

    def _convert(self, given: Mapping[str, Any], convert: Callable[[Codec, Any, str], Any]) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for name, kind, codec, what in self._conversions:
            if name not in given:
                continue
            value = given[name]
            if kind not in _VARIADIC:
                converted[name] = convert(codec, value, what)
            elif kind is Parameter.VAR_POSITIONAL and isinstance(value, list | tuple):
                converted[name] = [convert(codec, each, f"{what}[{index}]") for index, each in enumerate(value)]
            elif kind is Parameter.VAR_KEYWORD and isinstance(value, Mapping):
                converted[name] = {key: convert(codec, each, f"{what}[{key!r}]") for key, each in value.items()}
            else:
                raise ValidationError(
                    f"{what} must be {'a list' if kind is Parameter.VAR_POSITIONAL else 'an object'}."
                )
        return converted

    def _with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {name: each.default for name, each in self.parameters.items() if each.default is not each.empty}
        empty: dict[object, object] = {Parameter.VAR_POSITIONAL: (), Parameter.VAR_KEYWORD: {}}
        variadic = {name: empty[each.kind] for name, each in self.parameters.items() if each.kind in _VARIADIC}
        return {**defaults, **variadic, **given}

    @property
    def _takes_any_keyword(self) -> bool:
        return any(each.kind is Parameter.VAR_KEYWORD for each in self.parameters.values())

    def _check_known(self, names: list[str]) -> None:
        for name in names:
            if name not in self.parameters:
                raise ValidationError(no_such("parameter", name, self.parameters, self.name)) from None

    def _check_complete(self, given: Mapping[str, Any]) -> None:
        for name, parameter in self.parameters.items():
            if name not in given and parameter.default is Parameter.empty and parameter.kind not in _VARIADIC:
                raise ValidationError(f"The call of {self.name} lacks the argument {name!r}.")
