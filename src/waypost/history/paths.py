"""Paths name a step's place in a run: `review[2]/draft` is step `draft` in lap or item 2 of `review`."""

import re
from collections.abc import Iterator

_INDEX = re.compile(r"\[\d+\]")
RESERVED_CHARACTERS = "/[]"


def indexed(path: str, index: int) -> str:
    return f"{path}[{index}]"


def prefix_of(path: str) -> str:
    """What the paths of the steps directly inside `path` begin with. The run itself is the empty path."""
    return f"{path}/" if path else ""


def inside(path: str, container: str) -> bool:
    return not container or (path.startswith(container) and path[len(container) : len(container) + 1] in ("/", "["))


def around(path: str) -> Iterator[str]:
    """The paths of the steps, laps and items that contain it."""
    return (path[: cut.start()] for cut in re.finditer(r"[/\[]", path))


def static(path: str) -> str:
    """The step's place in the definition, whatever the lap or item: `review/draft`."""
    return _INDEX.sub("", path).lstrip("/")
