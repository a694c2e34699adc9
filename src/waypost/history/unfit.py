"""How a fault deep inside a value learns its path."""

from typing import Any, Self

from waypost.errors import ValidationError

_MOST_PATH_PARTS = 12


class Unfit(Exception):
    """Raised at the fault. Each list or object that it passes on its way out adds its index or key with `at`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.path: list[Any] = []  # Innermost first.

    def at(self, *parts: object) -> Self:
        self.path += reversed(parts)
        return self

    def error(self, what: str, verdict: str) -> ValidationError:
        path = "".join(f"[{part!r}]" for part in self.path[::-1][:_MOST_PATH_PARTS])
        return ValidationError(f"{what}{path} {verdict}: {self}".encode(errors="backslashreplace").decode())
