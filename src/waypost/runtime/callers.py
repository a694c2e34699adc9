"""Telling whether two tasks of a step take their turns in an order that a replay is sure to repeat.

asyncio says neither who started a task nor when. But a task inherits its starter's context, which here carries the
calls made so far; and a count of all tasks, taken whenever an unknown one calls, shows which were there together.
"""

import asyncio
import contextvars
import itertools
import weakref
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

Task: TypeAlias = "asyncio.Task[Any]"

_moments = itertools.count(1)
_first_seen: "weakref.WeakKeyDictionary[Task, int]" = weakref.WeakKeyDictionary()
_calls: "contextvars.ContextVar[Mapping[Task, int]]" = contextvars.ContextVar("waypost_calls")


class Caller(NamedTuple):
    """A task as it makes a call."""

    task: Task
    is_root: bool  # The step's own task or an effect's, from which all that share its names descend.
    calls: Mapping[Task, int]  # The moments of this call, and of its ancestors' last ones before they started it.

    @classmethod
    def now(cls, *roots: Container[Task]) -> Self | None:
        """None on a thread, of which nothing can be told."""
        try:
            task = asyncio.current_task()
        except RuntimeError:
            task = None
        if task is None:
            return None
        is_root = any(task in each for each in roots)
        if not is_root and task not in _first_seen:
            moment = next(_moments)
            for each in asyncio.all_tasks():
                _first_seen.setdefault(each, moment)
        calls = {each: at for each, at in _calls.get({}).items() if not each.done()} | {task: next(_moments)}
        _calls.set(calls)
        return cls(task, is_root, calls)

    def follows(self, earlier: "Caller") -> bool:
        moment = earlier.calls[earlier.task]
        if self.calls.get(earlier.task, 0) >= moment:
            return True  # It is that task, or was started by it since.
        started_it = self.is_root or self.task in earlier.calls
        return earlier.task.done() and (started_it or _first_seen[self.task] > moment)
