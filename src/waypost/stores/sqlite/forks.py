"""Making `os.fork` wait until no thread is inside SQLite.

A child has none of its parent's other threads. Whatever one of them had locked would stay locked there for good, and
whatever it had half written would stay half written. `subprocess` does not run these hooks, and needs none.
"""

import contextlib
import os
import threading
import weakref


class ForkAware:
    """Use its state only while holding `mutex`: a fork waits for that, and then calls the two hooks."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        with _registering:
            _aware.add(self)

    def before_fork(self) -> None:
        """Let go of what a child must never have."""

    def in_child(self) -> None:
        """Let go of what belongs to the parent."""


_aware: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()
_registering = threading.RLock()
_paused: list[ForkAware] = []
_held = contextlib.ExitStack()  # Ctrl-C can cut `_pause` short, and the fork then goes ahead.

# For state that the whole process shares. A fork takes it last, so it may be taken while a `mutex` is held.
process_mutex = threading.RLock()


def _pause() -> None:
    _held.enter_context(_registering)
    for each in list(_aware):
        _held.enter_context(each.mutex)
        _paused.append(each)
        each.before_fork()
    _held.enter_context(process_mutex)


def _resume() -> None:
    _paused.clear()
    _held.pop_all().close()


def _resume_in_child() -> None:
    for each in _paused:
        each.in_child()
    _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_in_child)
