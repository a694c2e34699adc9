"""Which of a function's tasks and threads went on from a failed call.

A strand is one task or thread of the user's code. A call follows a failure if it begins afterwards in the strand that
got the failure, in one that started that strand, or in one that they start later. A sibling that was already there
does not follow it.

A workflow function's loop tells exactly who started each task, and when. On an ordinary loop a strand is known only
from its first call: it then inherits its nearest known ancestor through the context, and its age is the number that
asyncio puts in a task's name. Where that leaves a doubt, the call is taken to follow, so that a retry repeats less.
"""

import asyncio
import contextvars
import itertools
import math
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

_current: "contextvars.ContextVar[Strand]" = contextvars.ContextVar("waypost_strand")
_ticks = itertools.count()
_Identity: TypeAlias = tuple[str, str]  # A call's name and arguments.


def _running() -> object:
    return (asyncio._get_running_loop() and asyncio.current_task()) or threading.current_thread()


def _serial(runner: object) -> float:
    number = runner.get_name().removeprefix("Task-") if isinstance(runner, asyncio.Task) else ""
    return int(number) if number.isdecimal() else math.inf


def newest_serial() -> float:
    """Any task with a higher one is started later."""
    return max((serial for serial in map(_serial, asyncio.all_tasks()) if serial < math.inf), default=0)


class Strand:
    __slots__ = ("known_since", "parent", "root", "runner", "serial")

    def __init__(self, parent: "Strand | None" = None, serial: float = 0) -> None:
        self.parent = parent
        self.root: Strand | None = (parent.root or parent) if parent else None
        self.serial = serial
        self.known_since = next(_ticks)
        self.runner: weakref.ref[object] | None = None  # Weakly, since a task's context refers to its strand.

    def take_up(self, runner: object = None) -> None:
        """From now on it is that task, or the one that is running."""
        self.runner = weakref.ref(runner or _running())

    def current(self) -> "Strand":
        """Of a function's own strand: the one that is running, be it this one or one that stems from it."""
        strand, runner = _current.get(self), _running()
        if strand.root is not self:
            strand = self
        if strand.runner is None or strand.runner() is not runner:
            strand = Strand(strand, _serial(runner))
            strand.take_up(runner)
            _current.set(strand)
        return strand

    def enter(self, context: contextvars.Context) -> None:
        context.run(_current.set, self)

    def lineage(self) -> "Iterator[Strand]":
        strand: Strand | None = self
        while strand:
            yield strand
            strand = strand.parent


class _Setback(NamedTuple):
    """A call that failed or was given up, at the moment that the code learnt of it."""

    identity: _Identity
    strand: Strand
    newest: float  # The serial of the newest task.
    tick: int

    def is_followed_in(self, strand: Strand) -> bool:
        then = next(each for each in strand.lineage() if each.serial <= self.newest or each.parent is None)
        might_have_started_it = then.known_since > self.tick and then.serial < self.strand.serial
        return might_have_started_it or then in self.strand.lineage()


class Setbacks:
    """Those of one function that no lasting call has followed yet. A call looks only at those that it may follow."""

    def __init__(self, inherited: tuple[str, ...], on_record: set[str]) -> None:
        self._inherited = inherited
        self._on_record = on_record  # Those that a call has been saved as following, in any function of the step.
        self._own: dict[str, _Setback] = {}  # Oldest first.
        self._below: dict[Strand, dict[_Identity, dict[str, None]]] = {}  # In a strand, or one that stems from it.

    def add(self, record_name: str, identity: _Identity, strand: Strand, newest: float) -> None:
        self._remove(record_name)
        self._on_record.discard(record_name)
        self._own[record_name] = _Setback(identity, strand, newest, next(_ticks))
        for each in strand.lineage():
            self._below.setdefault(each, {}).setdefault(identity, {})[record_name] = None

    def _remove(self, name: str) -> None:
        if setback := self._own.pop(name, None):
            for each in setback.strand.lineage():
                equals = self._below[each][setback.identity]
                del equals[name]
                if not equals:
                    del self._below[each][setback.identity]

    def followed_by(self, strand: Strand, identity: _Identity, *, lasting: bool) -> tuple[str, ...]:
        """The names of those that a call follows, which begins now. A repeat of the same call does not count."""
        if not self._own and not self._inherited:
            return ()
        known_since = math.inf if strand.serial == math.inf else strand.known_since
        older = itertools.takewhile(lambda name: self._own[name].tick < known_since, self._own)
        below = (name for other, names in self._below.get(strand, {}).items() if other != identity for name in names)
        own = []
        for name in dict.fromkeys((*older, *below)):
            if name in self._on_record:
                self._remove(name)
            elif self._own[name].identity != identity and self._own[name].is_followed_in(strand):
                own.append(name)
        followed = (*self._inherited, *own)
        if lasting:
            self._inherited = ()
            for name in own:
                self._remove(name)
        return followed
