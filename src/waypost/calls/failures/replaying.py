"""Making an error from its record: an instance of a new subclass of the original's classes, with what was kept.

No constructor runs, since its arguments are not known.
"""

import contextlib
import inspect
from collections.abc import Collection
from typing import Any, NoReturn

from waypost.calls.failures.http import RETRY_HEADERS
from waypost.calls.failures.stored import KEY, Replayed, StoredError, StoredResponse, class_named, stored_in
from waypost.errors import ValidationError, WorkflowStepError
from waypost.history.failure import WorkflowFailure
from waypost.history.records import Record

# Printing a traceback reads these classes' attributes, so those that were not kept have to stay None.
_READ_BY_TRACEBACKS = (SyntaxError, ImportError, AttributeError, NameError)
_PYDANTIC_DETAILS = ("errors", "error_count", "json", "title")


def error_of(record: Record) -> Exception:
    assert record.failure is not None
    error = _rebuilt(stored_in(record), record.failure, in_format_1=KEY not in (record.value or {}))
    assert isinstance(error, Exception)
    return error


def _rebuilt(
    stored: StoredError, failure: WorkflowFailure | None = None, *, in_format_1: bool = False
) -> BaseException:
    message = stored.message or ""
    failure = failure or WorkflowFailure(message or stored.type, stored.type)
    classes = [found for name in stored.classes.split() if (found := class_named(name))]
    values = dict(stored.attributes)
    values |= {name: _Headers(f"{stored.type}.{name}", kept) for name, kept in stored.headers.items()}
    if stored.response:
        values["response"] = _Response(f"{stored.type}.response", stored.response)
    if in_format_1:
        classes, values = [WorkflowStepError, *classes], vars(failure.to_exception()) | values
    members = [_rebuilt(member) for member in stored.members]

    namespace = {
        "__stored__": stored,
        "__failure__": failure,
        "__str__": lambda _: message,
        "__repr__": BaseException.__repr__,
    }
    error = _instance(stored, classes, namespace, members)
    # On the class too, where they hide its defaults, properties and slots.
    hidden = () if isinstance(error, _READ_BY_TRACEBACKS) else stored.withheld
    for name, value in (_stand_ins(type(error), hidden) | values).items():
        setattr(type(error), name, value)
    vars(error).update(values)
    if not members:
        BaseException.__setattr__(error, "args", (message,) if stored.args is None else tuple(stored.args))
    if stored.cause:
        BaseException.__setattr__(error, "__context__" if stored.implicit else "__cause__", _rebuilt(stored.cause))
    return error


def _instance(
    stored: StoredError, classes: list[type[BaseException]], namespace: dict[str, Any], members: list[BaseException]
) -> BaseException:
    """Some classes cannot be extended, or have changed since, and then their bases have to do."""
    for start in range(len(classes)):
        with contextlib.suppress(Exception):
            return _blank(type(stored.type, (Replayed, *classes[start:]), namespace), stored, members)
    return _blank(type(stored.type, (Replayed, Exception), namespace), stored, members)


def _blank(kind: Any, stored: StoredError, members: list[BaseException]) -> BaseException:
    if "__getattr__" in dir(kind):
        kind.__getattr__ = _missing
    if BaseExceptionGroup in kind.__mro__:
        error = BaseExceptionGroup.__new__(kind, stored.args[0] if stored.args else "", members)
    elif "from_exception_data" in dir(kind):  # Pydantic's ValidationError, which can be made in no other way.
        for name in _PYDANTIC_DETAILS:
            setattr(kind, name, _Withheld(f"{stored.type}.{name}"))
        error = kind.from_exception_data(stored.type, [])
    else:
        builtin = kind.__base__
        while builtin.__module__ != "builtins":  # A class's own `__new__` may want arguments.
            builtin = builtin.__base__
        error = builtin.__new__(kind)
    assert isinstance(error, BaseException)
    return error


def _stand_ins(kind: type, withheld: Collection[str]) -> dict[str, object]:
    """Libraries probe an error for private marks of their own, so a private attribute is simply absent.

    A public property that reads one must still say that it was not kept.
    """
    found: dict[str, object] = {}
    if any(name.startswith("_") for name in withheld):
        for name, member in inspect.getmembers_static(kind, lambda member: isinstance(member, property)):
            if not name.startswith("_"):
                found[name] = _Withheld(f"{kind.__name__}.{name}", member)
    return found | {
        name: _Absent() if name.startswith("_") else _Withheld(f"{kind.__name__}.{name}") for name in withheld
    }


def _not_kept(what: str) -> NoReturn:
    # No AttributeError, which `getattr(error, name, None)` would turn into another branch than the first pass took.
    raise ValidationError(
        f"{what} was not kept when the error was recorded, since it could hold a secret, and this is a replay. "
        "Catch the error inside the recorded call, and return what you need of it."
    )


def _missing(self: object, name: str) -> NoReturn:
    """For any attribute of something whose original made its attributes up as they were asked for."""
    if name.startswith("_"):
        raise AttributeError(name)
    _not_kept(f"{vars(self).get('_what', type(self).__name__)}.{name}")


class _Absent:
    def __get__(self, error: object, kind: type | None = None) -> NoReturn:
        raise AttributeError("A replayed error lacks this private attribute.")


class _Withheld:
    """With `inherited`, a property is withheld only if it needs something that is absent."""

    def __init__(self, what: str, inherited: property | None = None) -> None:
        self._what, self._inherited = what, inherited

    def __get__(self, error: object, kind: type | None = None) -> object:
        if error is None:
            return self
        if self._inherited:
            with contextlib.suppress(AttributeError):
                return self._inherited.__get__(error, kind)
        _not_kept(self._what)


class _Headers:
    __getattr__ = _missing

    def __init__(self, what: str, kept: dict[str, str]) -> None:
        self._what, self._kept = what, kept

    def __getitem__(self, name: str) -> str:
        return self._kept[self._known(name)]

    def __contains__(self, name: str) -> bool:
        return self._known(name) in self._kept

    def __iter__(self) -> NoReturn:
        _not_kept(f"The whole of {self._what}")

    def get(self, name: str, default: object = None) -> object:
        return self._kept.get(self._known(name), default)

    def _known(self, name: str) -> str:
        return name.lower() if name.lower() in RETRY_HEADERS else _not_kept(f"{self._what}[{name!r}]")


class _Response:
    __getattr__ = _missing

    def __init__(self, what: str, stored: StoredResponse) -> None:
        self._what, self._truthy = what, stored.truthy
        self.status_code = stored.status_code
        self.headers = _Headers(f"{what}.headers", stored.headers)

    def __bool__(self) -> bool:
        return self._truthy

    def __repr__(self) -> str:
        return f"<Response [{self.status_code}]>"
