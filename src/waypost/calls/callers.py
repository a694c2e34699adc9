"""Telling whether two tasks of a step take their turns in an order that a replay is sure to repeat.

asyncio says neither who started a task nor when. But a task inherits its starter's context, which here carries the
calls made so far; and a count of all tasks, taken whenever an unknown one calls, shows which were there together.
"""

import asyncio
import collections
import contextlib
import contextvars
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

from waypost.calls.journal import Journal
from waypost.calls.strands import Strand

# Weakly, or a task would keep itself, and its step's state, alive through its own context.
Task: TypeAlias = "weakref.ref[asyncio.Task[Any]]"

_moments = itertools.count(1)
_first_seen: "weakref.WeakKeyDictionary[asyncio.Task[Any], int]" = weakref.WeakKeyDictionary()
_calls: "contextvars.ContextVar[Mapping[Task, int]]" = contextvars.ContextVar("waypost_calls")


class _Caller(NamedTuple):
    """A task as it makes a call."""

    task: Task
    since: int | None  # When it was first seen. None for the step's own or an effect's, which started all the others.
    calls: Mapping[Task, int]  # The moments of this call, and of its ancestors' last ones before they started it.

    @classmethod
    def now(cls, root: object) -> Self | None:
        """None on a thread, of which nothing can be told."""
        try:
            task = asyncio.current_task()
        except RuntimeError:
            task = None
        if task is None:
            return None
        if task is not root and task not in _first_seen:
            moment = next(_moments)
            for each in asyncio.all_tasks():
                _first_seen.setdefault(each, moment)
        calls = {each: at for each, at in _calls.get({}).items() if not _is_done(each)}
        calls[weakref.ref(task)] = next(_moments)
        _calls.set(calls)
        return cls(weakref.ref(task), None if task is root else _first_seen[task], calls)

    def follows(self, earlier: "_Caller") -> bool:
        moment = earlier.calls[earlier.task]
        if self.calls.get(earlier.task, 0) >= moment:
            return True  # It is that task, or was started by it since.
        return _is_done(earlier.task) and (self.since is None or self.since > moment or self.task in earlier.calls)


def _is_done(reference: Task) -> bool:
    return (task := reference()) is None or task.done()


class Clashes:
    """Equal calls are told apart only by their order. Where each has a closure of its own, that order must be sure."""

    def __init__(self, journal: Journal, own: Strand) -> None:
        self._journal, self._own = journal, own
        self._latest: dict[tuple[str, str, str], _Caller] = {}
        self._busy: set[tuple[str, str, str]] = set()
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()

    def claim(self, kind: str, name: str, digest: str) -> None:
        """Call it in the task that makes the call. Even siblings that never overlap could swap records."""
        if caller := _Caller.now(self._own.runner and self._own.runner()):
            earlier, self._latest[kind, name, digest] = self._latest.get((kind, name, digest)), caller
            if earlier and not caller.follows(earlier):
                self._refuse(name)

    @contextlib.contextmanager
    def alone(self, kind: str, name: str, digest: str) -> Iterator[None]:
        if (kind, name, digest) in self._busy:
            self._refuse(name)
        self._busy.add((kind, name, digest))
        try:
            yield
        finally:
            self._busy.discard((kind, name, digest))

    def count(self, kind: str, name: str) -> int:
        self._counts[kind, name] += 1
        return self._counts[kind, name]

    def _refuse(self, name: str) -> NoReturn:
        raise self._journal.refuse(
            f"Step {self._journal.path!r} uses the name {name!r} in two tasks at once, with nothing to tell the calls "
            f"apart, so their records could be swapped. Give each its own, such as f'{name}-{{index}}'."
        )
