"""What a run stores of its way through a cycle. Nothing is stored of the steps and edges that it does not take."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from waypost.history.tables import NewPath


class Hop(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Where the run went from one visit of a step on a cycle."""

    number: int = 0  # Its place among the hops of its cycle, from 1. A hop into the cycle has none.
    targets: tuple[str, ...] = ()  # Visits, and steps after the cycle.
    # A refusal stands at this step until a later visit is approved. It is handled if it took an `on_reject` edge.
    refusal: Literal["handled", "unhandled"] | None = None


class Backtrack(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a restart takes back in a run's cycles. Each is a list of visits."""

    undecided: tuple[str, ...] = ()  # Their hops are decided again.
    unvisited: tuple[str, ...] = ()  # Nothing leads to them any more.
    rechecks: tuple[str, ...] = ()  # Their hops stand, but they run or ask again before anything else in the cycle.


def rename_paths(paths: tuple[str, ...], new_path: NewPath) -> tuple[str, ...]:
    return tuple(new for path in paths if (new := new_path(path)) is not None)


def rename_hop(hop: Hop, new_path: NewPath) -> Hop:
    return replace(hop, targets=rename_paths(hop.targets, new_path))
