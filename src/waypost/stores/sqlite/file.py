"""A SQLite store on disk: creating and checking the file, and the lock files that show who is alive."""

import contextlib
import os
import re
import sqlite3
import threading
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

from waypost.errors import WorkflowStoreError
from waypost.stores.database import FORMAT_VERSION, check_format
from waypost.stores.sqlite.connection import Connection

if TYPE_CHECKING:
    from filelock import BaseFileLock

DEFAULT_FOLDER = ".waypost"
BUSY_TIMEOUT_SECONDS = 60
_APPLICATION_ID = int.from_bytes(b"WAYP")
_OWNER_ID = re.compile(r"waypost-\d+-[0-9a-f]{12}")  # Others were named by a user, and go by expiry alone.
_SWEEP_AFTER_SECONDS = 60


def _file_lock(path: Path) -> "BaseFileLock":
    from filelock import FileLock  # Slow to import, and not needed until a store is written.

    return FileLock(path, thread_local=False)


class StoreFile:
    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        self._create = create
        self._owners = path.with_name(f"{path.name}-owners")
        self._own_ids: set[str] = set()
        self._registering = threading.Lock()

    def connect(self) -> Connection:
        if sqlite3.sqlite_version_info < (3, 35):
            raise WorkflowStoreError(f"Waypost needs SQLite 3.35 or newer; this Python has {sqlite3.sqlite_version}.")
        if self.path.is_dir():
            raise WorkflowStoreError(f"{self.path} is a folder. Name a file, such as {self.path / 'waypost.db'}.")
        if not self.path.exists():
            if not self._create:
                raise WorkflowStoreError(f"There is no store at {self.path}. Check the path, or run a workflow first.")
            self._make_file()
        raw = sqlite3.connect(self.path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            connection = Connection(raw, self._is_gone)
            if (version := self._version(raw)) is None:
                version = self._set_up(connection)
            check_format(str(self.path), version)
            raw.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;")
            raw.execute("PRAGMA journal_size_limit = 8388608")
        except BaseException:
            raw.close()
            raise
        return connection

    def _make_file(self) -> None:
        folder = self.path.parent
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.name == DEFAULT_FOLDER:
            (folder / ".gitignore").write_text("*\n")
        # Not `touch`: closing a descriptor of a database drops the locks that this process has on it.
        with contextlib.suppress(FileExistsError), self._set_up_lock():
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))

    def _set_up_lock(self) -> "BaseFileLock":
        self._owners.mkdir(0o700, exist_ok=True)
        return _file_lock(self._owners / "set-up")

    def _version(self, raw: sqlite3.Connection) -> int | None:
        """None for an empty database."""
        sql = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
        advice = "It was left as it is. Choose another path for the store."
        no_database = f"{self.path} is not a Waypost store, nor any SQLite database. {advice}"
        if self.path.stat().st_size == 1:  # SQLite would take it for empty, and write over it.
            raise WorkflowStoreError(no_database)
        try:
            application, version, objects = raw.execute(sql).fetchone()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname != "SQLITE_NOTADB":
                raise
            raise WorkflowStoreError(no_database) from None
        if application == _APPLICATION_ID:
            return int(version)
        if application or objects:
            raise WorkflowStoreError(f"{self.path} is not a Waypost store, but another SQLite database. {advice}")
        if not self._create:
            raise WorkflowStoreError(f"{self.path} is not a Waypost store: it is empty. Run a workflow first.")
        return None

    def _set_up(self, connection: Connection) -> int:
        raw = connection.raw
        with self._set_up_lock():
            if (version := self._version(raw)) is not None:
                return version
            # Small pages waste little on entries of any size. Neither setting can change once there is a table.
            raw.executescript("PRAGMA page_size = 2048; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;")
            raw.execute("BEGIN IMMEDIATE")
            connection.create_tables()
            raw.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            raw.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            raw.execute("COMMIT")
        return FORMAT_VERSION

    def show_alive(self, owner_id: str) -> None:
        """Lock a file of this owner's for as long as the store object lives. The system frees it at any death."""
        with self._registering:
            if owner_id in self._own_ids:
                return
            self._owners.mkdir(0o700, exist_ok=True)
            for stale in self._owners.glob("waypost-*"):
                with contextlib.suppress(OSError):
                    if time.time() - stale.stat().st_mtime > _SWEEP_AFTER_SECONDS:
                        self._is_gone(stale.name)
            lock = _file_lock(self._owners / owner_id)
            lock.acquire()
            weakref.finalize(self, _retire, lock, os.getpid())
            self._own_ids.add(owner_id)

    def _is_gone(self, owner_id: str) -> bool:
        if owner_id in self._own_ids or not _OWNER_ID.fullmatch(owner_id):
            return False
        path = self._owners / owner_id
        try:
            if path.exists():
                lock = _file_lock(path)
                lock.acquire(blocking=False)
                _retire(lock, os.getpid())
        except OSError:  # Among them filelock's Timeout: the owner holds it.
            return False
        return True


def _retire(lock: "BaseFileLock", pid: int) -> None:
    if pid == os.getpid():  # A forked child must leave its parent's lock alone.
        lock.release()
        with contextlib.suppress(OSError):
            os.unlink(lock.lock_file)
