"""The names that identify the parts of a run. They are made and taken apart here, and nowhere else.

| Name | Example | Means |
|---|---|---|
| Path | `review[2]/draft` | Step `draft` in lap or item 2 of `review`. The run itself is the empty path. |
| Visit | `draft[3]` | The third visit of a step on a cycle. Its items or laps are `draft[3][0]` and so on. |
| Undo | `charge//undo` | The undo of step `charge`. That of a call in it has a number: `charge//undo[17]`. |
| Static path | `review/draft` | That step in the definition, whatever the lap or item |
| Edge id | `review[2]/draft->send` | An edge in that lap, by its own name or else by its ends |
| Gate id | `before:review[2]/draft` | The gate before or after a step |
| Record name | `once:order#1/once:pay#2` | In a step, the second call `pay` inside the first call `order` |

A step's name may hold anything but `/`, `[` and `]`, and an edge's anything but `/`. So `en->fr`, `before:x` and
`a#1` are ordinary names, and the ends of an edge cannot be read from its id: ask the definition.
"""

import re
from collections.abc import Callable, Iterator, Mapping

from waypost.errors import ValidationError
from waypost.history.values import check_name

RESERVED_CHARACTERS = "/[]"
_UNDO = "//undo"
_INDEX = re.compile(r"\[\d+\]")
_SEGMENT = re.compile(r"\[(\d+)\]|([^/\[]+)")
_OUTER_CALL = re.compile(r"(.*#\d+)/[a-z]+:", re.DOTALL)
_STEP_NAME = re.compile(r"(?:^|(?<=/))[^/\[]+")


# Paths


def indexed(path: str, index: int) -> str:
    return f"{path}[{index}]"


def is_indexed(path: str) -> bool:
    """Whether it is an item, a lap or a visit, rather than a step."""
    return path.endswith("]")


def split_index(path: str) -> tuple[str, int]:
    """The reverse of `indexed`."""
    holder, _, index = path[:-1].rpartition("[")
    return holder, int(index)


def prefix_of(path: str) -> str:
    """What the paths of the steps directly inside `path` begin with."""
    return f"{path}/" if path else ""


def parent(path: str) -> str:
    """The step, lap or item directly around it."""
    return split_index(path)[0] if is_indexed(path) else path.rpartition("/")[0]


def last_name(path: str) -> str:
    return path.rpartition("/")[2]


def inside(path: str, container: str) -> bool:
    return not container or (path.startswith(container) and path[len(container) : len(container) + 1] in ("/", "["))


def around(path: str) -> Iterator[str]:
    """The paths of the steps, laps and items that contain it, outermost first."""
    return (path[: cut.start()] for cut in re.finditer(r"[/\[]", path))


def indexed_around(path: str) -> Iterator[str]:
    """The paths of only the laps and items that contain it, innermost first."""
    while path := path[: path.rfind("]", 0, -1) + 1]:
        yield path


def segments(path: str) -> list[str | int]:
    """Its names and indexes: `["review", 2, "draft"]`."""
    return [name or int(index) for index, name in _SEGMENT.findall(path)]


def split_lap(path: str) -> tuple[int | None, str]:
    """In a run that is itself a loop, `[2]/draft` is lap 2 and `draft`. Any other path has no lap."""
    if not path.startswith("["):
        return None, path
    lap, _, rest = path[1:].partition("]/")
    return int(lap), rest


def without_indexes(path: str) -> str:
    return _INDEX.sub("", path)


def static(path: str) -> str:
    return without_indexes(path).lstrip("/")


def step_names(path: str) -> list[str]:
    """Of the steps that lead to it, and last its own: `["review", "draft"]`. The run and its own laps have none."""
    return [name for name in static(path).split("/") if name]


def with_names(path: str, new_name: Callable[[str], str]) -> str:
    """The path with each step in it renamed. `new_name` is given that step's static path."""
    return _STEP_NAME.sub(lambda name: new_name(static(path[: name.end()])), path)


def with_indexes(path: str, moves: Mapping[str, int | None]) -> str | None:
    """The path after items have moved, or None if one around it is gone. `moves` is by the items' old paths."""
    for item in (path, *indexed_around(path)):  # Innermost first, so that the outer ones still read as they did.
        if item in moves:
            if (index := moves[item]) is None:
                return None
            path = indexed(parent(item), index) + path[len(item) :]
    return path


def undo_path(path: str, number: int | None = None) -> str:
    return path + _UNDO if number is None else indexed(path + _UNDO, number)


def is_undo(path: str) -> bool:
    return _UNDO in path


def undone_step(path: str) -> str:
    """The reverse of `undo_path`. Any other path stays as it is."""
    return path.partition(_UNDO)[0]


# Edges


def edge_name(source: str, target: str, *, on_reject: bool = False) -> str:
    """Of an edge that was given none."""
    return f"{source}->{target} on reject" if on_reject else f"{source}->{target}"


def split_edge(edge_id: str) -> tuple[str, str]:
    """The path of the workflow, lap or item that the edge is in, and the edge's name."""
    holder, _, name = edge_id.rpartition("/")
    return holder, name


# Gates and answers


def gate_id(phase: str, path: str) -> str:
    return f"{phase}:{path}"


def split_gate(gate: str) -> tuple[str, str]:
    """The reverse of `gate_id`."""
    phase, _, path = gate.partition(":")
    return phase, path


def suspension_key(path: str) -> str:
    """Where a remote step finds the answer to its suspension among the resume values."""
    return f"step:{path}"


# Records


def record_base(kind: str, name: str, within: str | None = None) -> str:
    """What all the calls of one name share. `within` is the record of the call that they are made in."""
    return f"{kind}:{name}" if within is None else f"{within}/{kind}:{name}"


def numbered(base: str, count: int) -> str:
    return f"{base}#{count}"


def split_number(record_name: str) -> tuple[str, int]:
    """The reverse of `numbered`. A name without a number counts as 0."""
    base, _, count = record_name.rpartition("#")
    return (base, int(count)) if count.isdecimal() else (record_name, 0)


def made_within(record_name: str, outer: str) -> bool:
    """Whether the call was made inside the call `outer`, at any depth."""
    return record_name.startswith(f"{outer}/")


def made_in(record_name: str) -> str:
    """The record of the call that this one was made in, or the empty name if the step itself made it."""
    outer = "/" in record_name and _OUTER_CALL.match(record_name)
    return outer[1] if outer else ""


def _own_part(record_name: str) -> str:
    outer = made_in(record_name)
    return record_name[len(outer) + 1 :] if outer else record_name


def record_kind(record_name: str) -> str:
    return _own_part(record_name).partition(":")[0]


def record_label(record_name: str) -> str:
    """The name that the user's code has for the call."""
    return split_number(_own_part(record_name).partition(":")[2])[0]


def check_label(name: object, what: str) -> str:
    label = check_name(name, what)
    if "#" in label and _OUTER_CALL.match(label):
        raise ValidationError(f"{what} {label!r} reads like the record of one call inside another. Choose another.")
    return label
