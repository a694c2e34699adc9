"""Taking laps and visits out of a run in memory. The log keeps them; `scheduler/spent.py` says which may go."""

import itertools
from collections.abc import Collection, Iterator, Mapping

from waypost.history import tables
from waypost.history.outputs import Outputs
from waypost.history.paths import indexed, indexed_around
from waypost.history.records import Shed
from waypost.history.run import Run


def at_hand(run: Run, path: str, latest: int) -> Iterator[int]:
    """The numbers of a loop's laps, or of a step's visits, that have not been shed. Latest first."""
    if (shed := run.shed.get(path)) is None:
        return iter(range(latest, 0, -1))
    return itertools.chain(range(latest, shed.through, -1), shed.kept)


def shed(run: Run, spent: Mapping[str, Collection[int]]) -> None:
    """`spent` has their numbers, by loop or step. The trace goes with them.

    Tables are replaced and not changed, so a shallow copy that was made earlier keeps all that it had.
    """
    gone = {indexed(path, number) for path, numbers in spent.items() for number in numbers}

    def stays(path: str) -> bool:
        return path not in gone and gone.isdisjoint(indexed_around(path))

    run.shed = run.shed.copy()
    for path, numbers in spent.items():
        through = max(*numbers, run.shed[path].through if path in run.shed else 0)
        run.shed[path] = Shed(through, tuple(each for each in at_hand(run, path, through) if each not in numbers))
    run.answers = {key: each for key, each in run.answers.items() if stays(each.path)}
    tables.keep_paths(run, stays)
    run.completed, run.lines, run.longest = Outputs(run.completed, run.lines, run.longest).tidied()
    run.trace = run.trace[-1:]
