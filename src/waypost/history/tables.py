"""How the fields of a run are copied, restarted and renamed.

A field says so once, with a `Rule` in its annotation (see `StoredRun`). The functions here carry out the rules, so
cloning, checkpoints, forks, retries and upgrades need not name a field to treat it right.
"""

import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar, get_origin, get_type_hints

from msgspec import Struct
from msgspec.structs import fields, replace

from waypost.history.paths import gate_id, prefix_of, split_edge, split_gate

S = TypeVar("S", bound=Struct)
NewPath: TypeAlias = Callable[[str], str | None]  # From a path to its new one, or to None if that place is gone.


class Kept(enum.Enum):
    """What a new run takes over from the run that it is made from."""

    ALWAYS = enum.auto()
    BY_RETRY = enum.auto()  # A fork starts without it.
    IF_BEGUN = enum.auto()  # A fork drops the entry of a step that restarts with no finished work inside.
    NEVER = enum.auto()


@dataclass(frozen=True, slots=True)
class Rule:
    kept: Kept = Kept.ALWAYS
    by: Literal["path", "edge", "gate"] | None = None  # What a table's keys are, if a rename changes them.
    rename: Callable[[Any, NewPath], Any] | None = None  # For entries that hold paths. It returns None to drop one.
    nested: bool = False  # Its entries are dicts or lists that change in place, so a copy needs its own.
    public: bool = False  # A checkpoint shows it or does without it, so it is not under `metadata["waypost"]`.


@functools.cache
def rules_of(kind: type[Struct]) -> dict[str, Rule]:
    """By field. A plain value may go without a rule, but a table may not."""
    rules = {}
    for name, hint in get_type_hints(kind, include_extras=True).items():
        if get_origin(hint) in (dict, list, set):
            raise TypeError(f"{kind.__name__}.{name} needs a Rule that says how it is restarted and renamed.")
        rules[name] = getattr(hint, "__metadata__", [Rule()])[0]
    return rules


@functools.cache
def _defaults(kind: type[Struct]) -> dict[str, Callable[[], Any]]:
    def maker(field: Any) -> Callable[[], Any]:
        return field.default_factory if callable(field.default_factory) else lambda: field.default

    return {field.name: maker(field) for field in fields(kind)}


def _rules(run: Struct) -> Iterator[tuple[str, Rule]]:
    return iter(rules_of(type(run)).items())


def clone(run: S) -> S:
    """A run that can change without `run` changing. Values are shared, since nothing changes those."""
    twin = replace(run)
    for name, rule in _rules(run):
        table = getattr(run, name)
        if rule.nested:
            setattr(twin, name, {key: entry.copy() for key, entry in table.items()})
        elif type(table) in (dict, list, set):
            setattr(twin, name, table.copy())
    return twin


def _without(run: S, unwanted: Callable[[Rule], bool]) -> S:
    defaults = _defaults(type(run))
    return replace(run, **{name: defaults[name]() for name, rule in _rules(run) if unwanted(rule)})


def without_public(run: S) -> S:
    """What a checkpoint has no field for. It shares its tables with `run`."""
    return _without(run, lambda rule: rule.public)


def for_retry(source: S) -> S:
    return clone(_without(source, lambda rule: rule.kept is Kept.NEVER))


def for_fork(source: S, unbegun: Iterable[str]) -> S:
    """`unbegun` are the steps that restart with no finished work inside."""
    run = clone(_without(source, lambda rule: rule.kept in (Kept.NEVER, Kept.BY_RETRY)))
    tables = [getattr(run, name) for name, rule in _rules(run) if rule.kept is Kept.IF_BEGUN]
    for path in unbegun:
        for table in tables:
            table.pop(path, None)
    return run


def keep_paths(run: Struct, stays: Callable[[str], bool]) -> None:
    """Give the run new tables, with only the entries of the paths that stay."""
    path_of: dict[str, Callable[[str], str]] = {
        "path": str,
        "edge": lambda edge_id: split_edge(edge_id)[0],
        "gate": lambda gate: split_gate(gate)[1],
    }
    stays = functools.cache(stays)
    for name, rule in _rules(run):
        if rule.by and (table := getattr(run, name)):
            setattr(run, name, {key: entry for key, entry in table.items() if stays(path_of[rule.by](key))})


def renamed(source: S, new_path: NewPath, new_edge_name: Callable[[str, str], str] = lambda _, name: name) -> S:
    """A copy in which all that belongs to a path is at its new one, or gone.

    `new_edge_name` is given the old path of the workflow, lap or item that an edge is in, and the edge's old name.
    """

    def new_edge(edge_id: str) -> str | None:
        holder, name = split_edge(edge_id)
        moved = new_path(holder)
        return None if moved is None else prefix_of(moved) + new_edge_name(holder, name)

    def new_gate(gate: str) -> str | None:
        phase, path = split_gate(gate)
        moved = new_path(path)
        return None if moved is None else gate_id(phase, moved)

    new_keys = {"path": new_path, "edge": new_edge, "gate": new_gate}
    run = clone(source)
    for name, rule in _rules(run):
        table = getattr(run, name)
        if rule.by:
            table = {new: entry for key, entry in table.items() if (new := new_keys[rule.by](key)) is not None}
        if rule.rename:
            table = {key: new for key, entry in table.items() if (new := rule.rename(entry, new_path)) is not None}
        setattr(run, name, table)
    return run
