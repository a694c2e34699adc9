"""Who is alive: each process that writes keeps a file of its own locked, and the system frees that at any death."""

import contextlib
import os
import re
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from waypost.stores.sqlite import forks

_OWNER_ID = re.compile(r"waypost-\d+-[0-9a-f]{12}")  # Others were named by a user, and go by expiry alone.
_SWEEP_AFTER_SECONDS = 60


def lock_file(path: Path, *, wait: bool) -> Callable[[], None]:
    """Return the function that lets go of the lock. Without `wait`, one that is held is an OSError.

    Other code may open and close the file without harm, and a forked child that lets go leaves its parent's hold.
    """
    try:
        import fcntl
    except ImportError:
        from filelock import FileLock  # Only here, since its release would unlock for a forked child's parent too.

        lock = FileLock(path, thread_local=False)
        lock.acquire(blocking=wait)
        return lock.release
    number = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(number, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BaseException:
        os.close(number)
        raise
    return lambda: os.close(number)


class Owners(forks.ForkAware):
    """The folder of lock files beside a store."""

    def __init__(self, store: Path) -> None:
        self.folder = store.with_name(f"{store.name}-owners")
        self._own: dict[Path, Callable[[], None]] = {}
        weakref.finalize(self, _retire, self._own)
        super().__init__()

    def show_alive(self, owner_id: str) -> None:
        """For as long as this object lives."""
        path = self.folder / owner_id
        with forks.process_mutex:
            if path in self._own and path.exists():
                return
            _retire(self._own)
            self.folder.mkdir(0o700, exist_ok=True)
            self._own[path] = lock_file(path, wait=True)
        for stale in self.folder.glob("waypost-*"):
            with contextlib.suppress(OSError):
                if time.time() - stale.stat().st_mtime > _SWEEP_AFTER_SECONDS:
                    self.is_gone(stale.name)

    def is_gone(self, owner_id: str) -> bool:
        """The file of one that is gone is removed."""
        path = self.folder / owner_id
        if path in self._own or not _OWNER_ID.fullmatch(owner_id):
            return False
        try:
            if path.exists():
                _retire({path: lock_file(path, wait=False)})
        except OSError:  # The owner holds it, or there is no telling.
            return False
        return True

    def in_child(self) -> None:
        """A child that kept its parent's lock would make the parent seem alive after its death."""
        while self._own:
            self._own.popitem()[1]()


def _retire(locks: dict[Path, Callable[[], None]]) -> None:
    with forks.process_mutex:
        while locks:
            path, let_go = locks.popitem()
            let_go()
            with contextlib.suppress(OSError):
                path.unlink()
