"""A SQLite store on disk: creating it, and noticing when its files are deleted or replaced."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from waypost.errors import WorkflowStoreError
from waypost.stores.sqlite.descriptors import Inode, inode_of
from waypost.stores.sqlite.locks import Locks
from waypost.stores.sqlite.owners import Owners, lock_file

DEFAULT_FOLDER = ".waypost"
_FINE_TICK_NS = 50 * 10**6
_COARSE_TICK_NS = 3 * 10**9  # For file systems that keep whole seconds.


class StoreFile:
    """What the connections of one store object share."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        self.may_create = create
        self.owners = Owners(path)
        self.open_files: list[OpenFiles] = []

    def ensure_exists(self) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise WorkflowStoreError(f"Waypost needs SQLite 3.35 or newer; this Python has {sqlite3.sqlite_version}.")
        for files in self.open_files.copy():
            files.check_in_place()
        if self.path.is_dir():
            raise WorkflowStoreError(f"{self.path} is a folder. Name a file, such as {self.path / 'waypost.db'}.")
        if self.path.exists():
            return
        if not self.may_create:
            raise WorkflowStoreError(f"There is no store at {self.path}. Check the path, or run a workflow first.")
        folder = self.path.parent
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.name == DEFAULT_FOLDER:
            (folder / ".gitignore").write_text("*\n")
        # Under the lock, since closing this descriptor would drop the locks of a thread that is creating the tables.
        with contextlib.suppress(FileExistsError), self.setting_up():
            if not self.path.exists():
                for suffix in "-wal", "-shm":  # Left by a deleted store, which some process may still have open.
                    Path(f"{self.path}{suffix}").unlink(missing_ok=True)
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        self.owners.folder.mkdir(0o700, exist_ok=True)
        let_go = lock_file(self.owners.folder / "set-up", wait=True)
        try:
            yield
        finally:
            let_go()


class OpenFiles:
    """The database, -wal and -shm files as a connection opened them.

    SQLite goes on writing to files that have been deleted, and reports each commit as stored.
    """

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._folder = str(path.parent)
        self._inodes = {name: _inode(name) for name in (self._path, f"{path}-wal", f"{path}-shm")}
        self._checked_folder_ns: int | None = None
        self._modified_ns = 0
        self._checkpoint_mark: object = None
        self._overwritten = False

    def check_in_place(self) -> None:
        """The files are looked at only when their folder has changed: a `stat` of the log slows its next sync."""
        if self._overwritten:
            raise _lost(self._path, "overwritten")
        now_ns = time.time_ns()
        try:
            folder_ns = os.stat(self._folder).st_ctime_ns
        except FileNotFoundError:
            raise _lost(self._path, "deleted") from None
        if folder_ns == self._checked_folder_ns:
            return
        for name, inode in self._inodes.items():
            if (found := _inode(name)) != inode:
                raise _lost(name, "replaced" if found else "deleted")
        # A second change within one tick of the file system's clock would get the same time.
        tick_ns = _FINE_TICK_NS if folder_ns % 10**9 else _COARSE_TICK_NS
        self._checked_folder_ns = folder_ns if now_ns - folder_ns > tick_ns else None

    def check_before_write(self, locks: Locks, seconds: float) -> None:
        self.check_in_place()
        # Only checkpoints write to the database. If it has changed without one, something was copied over it.
        if self._checkpoint_mark and os.stat(self._path).st_mtime_ns != self._modified_ns:
            with locks.no_checkpoints(seconds):
                self._overwritten = locks.checkpoint_mark() == self._checkpoint_mark
            self.check_in_place()

    def note_checkpoints(self, locks: Locks) -> None:
        """Call it after each write, while no other can start."""
        if (mark := locks.checkpoint_mark()) != self._checkpoint_mark:
            with contextlib.suppress(OSError):  # The write is stored. The next one reports what is wrong.
                self._checkpoint_mark, self._modified_ns = mark, os.stat(self._path).st_mtime_ns

    def may_checkpoint(self) -> bool:
        """Whether the log still belongs to the database. If it was only deleted, a checkpoint saves its commits."""
        found = {name: _inode(name) for name in self._inodes}
        replaced = any(found[name] not in (None, inode) for name, inode in self._inodes.items())
        return found[self._path] is not None and not replaced and not self._overwritten


def _inode(path: str) -> Inode | None:
    try:
        return inode_of(os.stat(path))
    except FileNotFoundError:
        return None


def _lost(path: str, how: str) -> WorkflowStoreError:
    return WorkflowStoreError(
        f"{path} was {how} while the store was in use, so nothing more is saved. "
        "To go on with what is there now, close the store or restart the program."
    )
