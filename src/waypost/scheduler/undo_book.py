"""Keeping `Run.undos` in step with the steps. The entries of calls follow from their records, without the scheduler."""

import contextlib
import itertools

from msgspec.structs import replace

from waypost.errors import ValidationError
from waypost.history import undos
from waypost.history.format import Change
from waypost.history.paths import around
from waypost.history.records import PENDING
from waypost.history.run import Run
from waypost.history.undos import OWN, Entries, Undo
from waypost.scheduler.queries import input_of
from waypost.scheduler.surroundings import surroundings
from waypost.scheduler.tree import Place


def is_in_flight(run: Run, path: str) -> bool:
    """Whether the step is, or is making, work with an undo, so that it must not be cut off."""
    return path in run.undos and bool(undos.unfinished(run.undos[path], run.nodes.get(path, PENDING)))


def runs_to_its_end(place: Place) -> bool:
    """A workflow with an undo does not: it is stopped between its steps or calls, and those are undone instead."""
    vertex = place.vertex
    return vertex.step.undo is not None and not (vertex.plan or vertex.body or place.maps)


class UndoBook:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._inside: dict[str, list[str]] = {}  # By container, the steps that have entries.
        self._indexed = 0

    def within(self, path: str) -> list[str]:
        """The step and those inside it, as far as they have entries."""
        table = self._run.undos
        for new in itertools.islice(reversed(table), len(table) - self._indexed):  # No path ever leaves the table.
            for outer in (*around(new), new):
                self._inside.setdefault(outer, []).append(new)
        self._indexed = len(table)
        return self._inside.get(path, [])

    def starting(self, place: Place, change: Change) -> None:
        change.undos = {place.path: {OWN: replace(self._own_entry(place), state="working")}}

    def _own_entry(self, place: Place) -> Undo:
        run = self._run
        if (before := run.undos.get(place.path, {}).get(OWN)) and before.is_open:
            return before
        given = run.nodes.get(place.path, PENDING).input
        with contextlib.suppress(ValidationError):  # A template that cannot be filled is about to fail the step.
            if given is None:
                given = input_of(run, place, run.views.get(place.path) or run.space(place.scope.space))
        iteration, item_index, _ = surroundings(run, place)
        given = None if given is run.header.prompt else given
        return Undo("working", run.sequence + 1, input=given, iteration=iteration, item_index=item_index)

    def finishing(self, place: Place, change: Change) -> None:
        """Its undo takes the place of those of the work inside it."""
        table, entries = self._run.undos, Entries()
        for path in self.within(place.path):
            if (replaced := undos.replaced_by_outer(table[path])) is None:
                change.undos = {place.path: {OWN: None}}
                return
            if replaced:
                entries[path] = replaced
        owed = replace(self._own_entry(place), state="owed", ended=self._run.sequence + 1, doubt=None)
        entries.setdefault(place.path, {})[OWN] = owed
        change.undos = entries

    def stopping(self, place: Place, change: Change) -> None:
        """`change` ends an attempt of the step, which owes no undo of its own."""
        path = place.path
        if (own := self._run.undos.get(path, {}).get(OWN)) and own.state == "working":
            failure = change.node.failure if change.node and place.vertex.step.undo else None
            change.undos = {path: {OWN: undos.without_result(own, failure, self._run.sequence + 1)}}
