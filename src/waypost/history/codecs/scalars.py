"""The stored forms of single values: numbers, text, bytes, times and choices."""

import base64
import contextlib
import datetime
import decimal
import enum
import fractions
import ipaddress
import math
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from waypost.history.attachments import Attachment, as_attachment
from waypost.history.codecs.form import Form
from waypost.history.libraries import standard_scalar
from waypost.history.unfit import Unfit
from waypost.history.values import JsonValue, as_json, as_text, copy, same

_TRUTHS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class Json(Form):
    """`Any` inside a declared type. Nothing says how to rebuild a richer value there, so it must be JSON already."""

    name, is_plain = "Any", True

    def dump(self, value: Any) -> JsonValue:
        stored = as_json(value)
        _check_unchanged(value, stored)
        return stored

    def load(self, stored: JsonValue, lax: bool) -> Any:
        return copy(stored)

    def is_native(self, stored: JsonValue) -> bool:
        return True


def _check_unchanged(value: Any, stored: JsonValue) -> None:
    if stored == value:
        return
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            try:
                _check_unchanged(member, stored[key])
            except Unfit as unfit:
                raise unfit.at(key) from None
    raise Unfit(f"no type is declared for this {type(value).__name__}, so it would come back as JSON. Declare it.")


class Unsupported(Form):
    """It refuses values and not the type, so that `client: Client | None = None` works while that is None."""

    def __init__(self, name: str) -> None:
        self.name = name

    def dump(self, value: Any) -> JsonValue:
        raise Unfit(f"{self.name} has no stored form. Use a dataclass or a model for data, and deps for all else.")

    def load(self, stored: JsonValue, lax: bool) -> Any:
        return self.dump(stored)

    def resembles(self, stored: JsonValue) -> bool:
        return False


class Attached(Form):
    name = "Attachment"

    def dump(self, value: Any) -> JsonValue:
        if attachment := as_attachment(value):
            return attachment
        raise self.mismatch(value)

    def load(self, stored: JsonValue, lax: bool) -> Any:
        return self.dump(stored)

    def is_native(self, stored: JsonValue) -> bool:
        return type(stored) is Attachment

    def resembles(self, stored: JsonValue) -> bool:
        return isinstance(stored, dict)


class Primitive(Form):
    """None, bool, int or str, each of which JSON holds as it is."""

    is_plain = True

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self._only = {cls}
        self.name = "None" if cls is type(None) else cls.__name__

    def dump(self, value: Any) -> JsonValue:
        if type(value) is self._cls:
            return value
        value = standard_scalar(value)
        if isinstance(value, self._cls) and type(stored := as_json(value)) is self._cls:
            return stored
        raise self.mismatch(value)

    def load(self, stored: JsonValue, lax: bool) -> Any:
        if type(stored) is self._cls:
            return stored
        if lax and self._cls is bool and type(stored) is str and stored.lower() in _TRUTHS:
            return _TRUTHS[stored.lower()]
        if lax and self._cls is int:
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.convert(stored, int, strict=False)
        raise self.mismatch(stored)

    def dump_all(self, values: Any) -> list[JsonValue]:
        return list(values) if self._only.issuperset(map(type, values)) else super().dump_all(values)

    def load_all(self, stored: list[JsonValue], lax: bool) -> list[Any]:
        return stored.copy() if self._only.issuperset(map(type, stored)) else super().load_all(stored, lax)

    def is_native(self, stored: JsonValue) -> bool:
        return type(stored) is self._cls

    resembles = is_native


class Float(Form):
    """A number, or "NaN", "Infinity" or "-Infinity". An int is taken, as type checkers take it."""

    name = "float"

    def dump(self, value: Any) -> JsonValue:
        if type(value) is not float:
            value = self._from_number(standard_scalar(value))
        return value if math.isfinite(value) else _NOT_FINITE[repr(value)]

    def load(self, stored: JsonValue, lax: bool) -> Any:
        if type(stored) is str and (lax or stored in _NOT_FINITE.values()):
            with contextlib.suppress(ValueError):
                return float(stored)
        return self._from_number(stored)

    def _from_number(self, number: Any) -> float:
        if isinstance(number, bool) or not isinstance(number, int | float):
            raise self.mismatch(number)
        with contextlib.suppress(OverflowError):
            if isinstance(number, float) or float(number) == number:
                return float(number)
        raise Unfit("no float is equal to this integer. Declare it as int.")

    def is_native(self, stored: JsonValue) -> bool:
        return type(stored) is float


class Bytes(Form):
    """Text if the bytes are UTF-8, and else `{"$base64": ...}`."""

    def __init__(self, cls: type[bytes] | type[bytearray]) -> None:
        self._cls, self.name = cls, cls.__name__

    def dump(self, value: Any) -> JsonValue:
        if not isinstance(value, self._cls):
            raise self.mismatch(value)
        if b"\0" not in value:  # JSON spends six bytes on each.
            with contextlib.suppress(UnicodeDecodeError):
                return value.decode()
        return {"$base64": base64.b64encode(value).decode()}

    def load(self, stored: JsonValue, lax: bool) -> Any:
        with contextlib.suppress(ValueError):
            match stored:
                case str():
                    return self._cls(stored.encode())
                case {"$base64": str(text)}:
                    return self._cls(base64.b64decode(text, validate=True))
        raise self.mismatch(stored)


class Spelled(Form):
    """A value that is stored as text, such as a date or a UUID."""

    def __init__(self, cls: type, read: Callable[[str], Any] | None = None, write: Callable[[Any], str] = str) -> None:
        self._cls, self._read, self._write, self.name = cls, read or cls, write, cls.__name__

    def dump(self, value: Any) -> JsonValue:
        value = standard_scalar(value)
        if self._cls is decimal.Decimal and type(value) is int:  # As in `total: Decimal = 0`.
            value = decimal.Decimal(value)
        # Python calls a datetime a date, yet never equal to one.
        if not isinstance(value, self._cls) or (self._cls is datetime.date and isinstance(value, datetime.datetime)):
            raise self.mismatch(value)
        return self._write(value)

    def load(self, stored: JsonValue, lax: bool) -> Any:
        if type(stored) in (int, float) and self._cls in (decimal.Decimal, fractions.Fraction, complex):
            stored = repr(stored)
        if type(stored) is not str:
            raise self.mismatch(stored)
        try:
            return self._read(stored)
        except (ValueError, ArithmeticError, OSError, zoneinfo.ZoneInfoNotFoundError):
            raise Unfit(f"the text is no {self.name}{_EXAMPLES.get(self.name, '')}.") from None


_EXAMPLES = {
    "datetime": ", such as 2030-01-31T09:00 or 2030-01-31T09:00[Europe/Berlin]",
    "date": ", such as 2030-01-31",
    "time": ", such as 09:00",
    "timedelta": ", such as PT90S or P2D",
}


def _write_time(moment: datetime.datetime | datetime.time) -> str:
    """A named zone follows the offset in brackets, as in RFC 9557."""
    text, zone = moment.isoformat(), moment.tzinfo
    if zone is None or (zone.utcoffset(None) is not None and not isinstance(zone, zoneinfo.ZoneInfo)):
        return text.removesuffix("+00:00") + "Z" if text.endswith("+00:00") else text
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):  # The second is pytz's.
        return f"{text}[{name}]"
    raise Unfit("its time zone has no name. Use zoneinfo.ZoneInfo, or a fixed offset.")


def _read_time(text: str) -> datetime.time:
    text, _, name = text.removesuffix("]").partition("[")
    time = datetime.time.fromisoformat(text)
    return time.replace(tzinfo=zoneinfo.ZoneInfo(name)) if name else time


def _read_datetime(text: str) -> datetime.datetime:
    text, _, name = text.removesuffix("]").partition("[")
    moment = datetime.datetime.fromisoformat(text)
    if not name:
        return moment
    zone = zoneinfo.ZoneInfo(name)
    for fold in (0, 1):  # When clocks go back an hour comes twice, and the offset tells which is meant.
        local = moment.replace(tzinfo=zone, fold=fold)
        if moment.utcoffset() in (None, local.utcoffset()):
            return local
    return moment.astimezone(zone)  # The zone's rules have changed since. The instant stays.


class Choice(Form):
    """A `Literal` or an enum, stored as the chosen value."""

    def __init__(self, name: str, choices: Sequence[Any]) -> None:
        self.name = name
        self._choices = [(each, _stored_choice(each)) for each in choices]
        self.is_plain = all(same(*pair) for pair in self._choices)

    def dump(self, value: Any) -> JsonValue:
        value = standard_scalar(value)
        for choice, stored in self._choices:
            if (
                isinstance(value, type(choice))
                and value == choice
                and isinstance(value, bool) == (type(choice) is bool)
            ):
                return stored
        raise self._not_a_choice(value, [repr(choice) for choice, _ in self._choices])

    def load(self, stored: JsonValue, lax: bool) -> Any:
        for choice, each in self._choices:
            if same(each, stored):
                return choice
        for choice, each in self._choices if lax else ():
            if stored in (as_text(each), getattr(choice, "name", each)):
                return choice
        raise self._not_a_choice(stored, [repr(each) for _, each in self._choices])

    def _not_a_choice(self, value: object, choices: list[str]) -> Unfit:
        return Unfit(f"this {type(value).__name__} is none of {', '.join(choices[:20])}.")

    def is_native(self, stored: JsonValue) -> bool:
        return any(same(choice, stored) for choice, _ in self._choices)

    def resembles(self, stored: JsonValue) -> bool:
        return any(same(each, stored) for _, each in self._choices)


def _stored_choice(choice: Any) -> JsonValue:
    try:
        return as_json(choice)
    except Unfit:
        return choice.name if isinstance(choice, enum.Enum) else repr(choice)


class Flags(Form):
    def __init__(self, cls: type[enum.Flag]) -> None:
        self._cls, self.name = cls, cls.__name__

    def dump(self, value: Any) -> JsonValue:
        if not isinstance(value, self._cls):
            raise self.mismatch(value)
        return value.value

    def load(self, stored: JsonValue, lax: bool) -> Any:
        with contextlib.suppress(ValueError, KeyError):
            if type(stored) is int:
                return self._cls(stored)
            if lax and type(stored) is str:
                return self._cls[stored]
        raise self.mismatch(stored)


_AS_THEY_PRINT = (
    *(decimal.Decimal, fractions.Fraction, complex, uuid.UUID),
    *(pathlib.Path, pathlib.PurePath, pathlib.PurePosixPath, pathlib.PureWindowsPath, type(pathlib.Path())),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network),
    zoneinfo.ZoneInfo,
)

SCALARS: dict[object, Form] = {
    **{cls: Primitive(cls) for cls in (type(None), bool, int, str)},
    **{cls: Spelled(cls) for cls in _AS_THEY_PRINT},
    float: Float(),
    Attachment: Attached(),
    bytes: Bytes(bytes),
    bytearray: Bytes(bytearray),
    datetime.datetime: Spelled(datetime.datetime, _read_datetime, _write_time),
    datetime.time: Spelled(datetime.time, _read_time, _write_time),
    datetime.date: Spelled(datetime.date, datetime.date.fromisoformat, datetime.date.isoformat),
    datetime.timedelta: Spelled(datetime.timedelta, lambda text: msgspec.convert(text, datetime.timedelta), as_json),
}
