"""The tables, as numbered migrations. A new store runs them all; an older one runs those that it lacks.

`N.sql` brings a store from format N - 1 to N on every database. `N.postgres.sql` or `N.sqlite.sql`, if there is one,
runs after it. A statement ends with a semicolon at the end of a line.
"""

from importlib import resources
from typing import Literal

from waypost.errors import WorkflowStoreError

FORMAT_VERSION = 2


def check_format(label: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise WorkflowStoreError(
            f"The store {label} is in format {version}, and this Waypost reads up to format "
            f"{FORMAT_VERSION}. Upgrade Waypost."
        )


def statements(database: Literal["postgres", "sqlite"], *, after: int) -> list[str]:
    """What brings a store from the format `after` to the current one. An empty database is in format 0."""
    numbers = range(after + 1, FORMAT_VERSION + 1)
    return [each for number in numbers for name in (number, f"{number}.{database}") for each in script(f"{name}.sql")]


def script(name: str) -> list[str]:
    file = resources.files(__package__).joinpath(name)
    return file.read_text("utf-8").split(";\n")[:-1] if file.is_file() else []
