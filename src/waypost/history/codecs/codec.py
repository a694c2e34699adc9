"""Storing a value of a declared type so that it comes back equal."""

import contextlib
import functools
import inspect
import json
from typing import Any

from waypost.errors import ValidationError
from waypost.history.codecs.annotations import Compiler
from waypost.history.codecs.form import Form
from waypost.history.codecs.scalars import Json
from waypost.history.unfit import Unfit
from waypost.history.values import MAX_DEPTH, JsonValue, as_json, is_json, same, to_json

_TOO_DEEP = f"it is nested over {MAX_DEPTH} deep, or contains itself."


class Codec:
    """`what` names the value in errors, as in "The result of charge". Each of those is a `ValidationError`."""

    def __init__(self, form: Form, *, runs_user_code: bool) -> None:
        self.form = form
        self.is_typed = not isinstance(form, Json)
        self._runs_user_code = runs_user_code and not form.is_plain

    def part(self, form: Form) -> "Codec":
        """The codec of a type inside this one."""
        return Codec(form, runs_user_code=self._runs_user_code)

    @functools.cached_property
    def item(self) -> "Codec":
        """Of one item, if the type is a list or its like. Otherwise that is JSON."""
        return self.part(self.form.item() or Json())

    def dump(self, value: object, what: str) -> JsonValue:
        """Check the value against the type, and return its stored form, which shares nothing with it."""
        if not self.is_typed:
            return to_json(value, what)
        try:
            stored = as_json(self.form.dump(value))
            if self._runs_user_code:
                _check_same(stored, self.form.dump(self.form.load(stored, False)))
        except Unfit as unfit:
            raise unfit.error(what, "cannot be stored") from None
        except RecursionError:
            raise Unfit(_TOO_DEEP).error(what, "cannot be stored") from None
        return stored

    def load(self, stored: JsonValue, what: str) -> Any:
        """A new value, from its stored form or from what a person would write: "5" for 5, or an enum's name."""
        try:
            return self.form.load(stored, False)
        except (Unfit, RecursionError):
            return self._load(stored, what, lax=True)

    def accept(self, given: object, what: str) -> JsonValue:
        """Like `dump`, but it also takes the value as JSON, such as a dict for a dataclass."""
        try:
            return self.dump(given, what)
        except ValidationError:
            if not is_json(given):
                raise
        return self.dump(self._load(given, what, lax=False), what)

    def takes(self, value: object) -> bool:
        """Whether a type is declared, and the value is of it."""
        with contextlib.suppress(ValidationError):
            if self.is_typed:
                self.dump(value, "")
                return True
        return False

    def recode(self, stored: JsonValue, source: "Codec") -> JsonValue:
        """In this type's form, what another has stored. The two differ where only one needs a union's tag.

        A value that is not of this type is left as it is, since its JSON may yet fit.
        """
        with contextlib.suppress(ValidationError):
            if self.is_typed and source.is_typed and self.form.name != source.form.name:
                return self.dump(source.load(stored, ""), "")
        return stored

    def check(self, stored: JsonValue, what: str) -> None:
        """That JSON which came from elsewhere is the stored form of such a value."""
        if self.is_typed:
            self._load(stored, what, lax=False)

    def fits(self, stored: JsonValue) -> bool:
        try:
            self.form.load(stored, False)
        except Unfit:
            return False
        return True

    def parse(self, text: str, what: str) -> JsonValue:
        """The stored form of a word on the command line. `1.10` is text for a str, and exact for a Decimal."""
        try:
            readings = [to_json(json.loads(text), what), text]
        except (ValueError, RecursionError, ValidationError):
            readings = [text]
        if self.is_typed and type(readings[0]) is float and "float" not in self.form.name.split(" | "):
            readings.reverse()
        for reading in readings:
            with contextlib.suppress(Unfit):
                return self.dump(self.form.load(reading, False), what)
        return self.dump(self.load(readings[0], what), what)

    def _load(self, stored: JsonValue, what: str, *, lax: bool) -> Any:
        try:
            return self.form.load(stored, lax)
        except Unfit as unfit:
            raise unfit.error(what, "does not fit") from None
        except RecursionError:
            raise Unfit(_TOO_DEEP).error(what, "does not fit") from None


def _check_same(stored: JsonValue, again: JsonValue) -> None:
    """A validator that changes its input, say from euros to cents, would change it anew on each replay."""
    if same(stored, again):
        return
    if type(stored) is type(again) and type(stored) in (dict, list) and len(stored) == len(again):
        for key in (key for key in stored if key in again) if type(stored) is dict else range(len(stored)):
            try:
                _check_same(stored[key], again[key])
            except Unfit as unfit:
                raise unfit.at(key) from None
    raise Unfit("it would come back changed, since a validator or a constructor alters it each time that it runs.")


def codec_for(annotation: Any) -> Codec:
    """The codec of a type. Without one (`Any`, `object` or `inspect.Parameter.empty`), values are JSON."""
    try:
        hash(annotation)
    except TypeError:
        return _compile(annotation)
    return _cached(annotation)


def _compile(annotation: Any) -> Codec:
    compiler = Compiler()
    form = compiler.form(Any if annotation is inspect.Parameter.empty else annotation, {})
    return Codec(form, runs_user_code=compiler.runs_user_code)


_cached = functools.lru_cache(maxsize=4096)(_compile)
