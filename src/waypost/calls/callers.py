"""Telling whether two tasks of a step take their turns in an order that a replay is sure to repeat.

asyncio says neither who started a task nor when. But a task inherits its starter's context, which here carries the
calls made so far; and a count of all tasks, taken whenever an unknown one calls, shows which were there together.
"""

import asyncio
import contextvars
import itertools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, TypeAlias

# Weakly, or a task would keep itself, and its step's state, alive through its own context.
Task: TypeAlias = "weakref.ref[asyncio.Task[Any]]"

_moments = itertools.count(1)
_first_seen: "weakref.WeakKeyDictionary[asyncio.Task[Any], int]" = weakref.WeakKeyDictionary()
_calls: "contextvars.ContextVar[Mapping[Task, int]]" = contextvars.ContextVar("waypost_calls")


class Caller(NamedTuple):
    """A task as it makes a call."""

    task: Task
    since: int | None  # When it was first seen. None for the step's own or an effect's, which started all the others.
    calls: Mapping[Task, int]  # The moments of this call, and of its ancestors' last ones before they started it.

    @classmethod
    def now(cls, root: "asyncio.Task[Any] | None") -> Self | None:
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

    def follows(self, earlier: "Caller") -> bool:
        moment = earlier.calls[earlier.task]
        if self.calls.get(earlier.task, 0) >= moment:
            return True  # It is that task, or was started by it since.
        return _is_done(earlier.task) and (self.since is None or self.since > moment or self.task in earlier.calls)


def _is_done(reference: Task) -> bool:
    return (task := reference()) is None or task.done()
