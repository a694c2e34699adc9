"""One connection to a store's file, from opening to closing, with the locks and checks around each transaction."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator

from waypost.errors import WorkflowStoreError
from waypost.stores.migrations import check_format
from waypost.stores.sqlite import schema
from waypost.stores.sqlite.connection import Connection
from waypost.stores.sqlite.descriptors import tries
from waypost.stores.sqlite.file import OpenFiles, StoreFile
from waypost.stores.sqlite.forks import ForkAware
from waypost.stores.sqlite.locks import Locks

BUSY_TIMEOUT_SECONDS = 60
READERS_SECONDS = 1  # How long one try at a checkpoint keeps new readers waiting for earlier ones,
_CHECKPOINT_SECONDS = 0.03  # and commits for the readers of other programs.
_SETTINGS = """PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;
               PRAGMA journal_size_limit = 8388608;"""


class Session(ForkAware):
    """It connects when it is used. One that has an `owner_id` writes, and one without only reads."""

    def __init__(self, file: StoreFile, owner_id: str | None = None) -> None:
        self.path = file.path
        self._file = file
        self._owner_id = owner_id
        self._connection: Connection | None = None
        self._locks: Locks | None = None
        self._files: OpenFiles | None = None  # None too while the file is not in WAL mode, as some backups are.
        super().__init__()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Hold the locks under which a transaction may run."""
        with self.mutex:
            try:
                connection = self._connection or self._connect()
                locks, files = self._locks, self._files
                assert locks
                if self._owner_id and files:
                    with locks.writing(BUSY_TIMEOUT_SECONDS):
                        files.check_before_write(locks, BUSY_TIMEOUT_SECONDS)
                        try:
                            yield connection
                        finally:
                            files.note_checkpoints(locks)
                else:
                    if files:
                        files.check_in_place()
                    with locks.reading(BUSY_TIMEOUT_SECONDS):
                        yield connection
            except (sqlite3.Error, OSError):
                self._disconnect()  # A connection that opened the file read-only would stay so.
                raise
            finally:
                if not self._files:
                    self._disconnect()

    def _connect(self) -> Connection:
        file = self._file
        file.ensure_exists()
        locks = self._locks = self._locks or Locks(file.path)
        raw = sqlite3.connect(file.path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
        connection = self._connection = Connection(raw, file.owners.is_gone)
        try:
            if not self._files:
                with locks.opening(BUSY_TIMEOUT_SECONDS):
                    self._open_files(connection, locks)
            with (locks.writing if self._owner_id else locks.reading)(BUSY_TIMEOUT_SECONDS):
                check_format(str(file.path), schema.format_version(raw, file.path) or 0)
                raw.executescript(_SETTINGS)
                if self._owner_id:
                    file.owners.show_alive(self._owner_id)
                    connection.prepare_to_write()
        except BaseException:
            self._disconnect()
            raise
        return connection

    def _open_files(self, connection: Connection, locks: Locks) -> None:
        file, raw = self._file, connection.raw
        locks.keep_log(BUSY_TIMEOUT_SECONDS)
        version = schema.format_version(raw, file.path)
        if version is None and not file.may_create:
            raise WorkflowStoreError(f"{file.path} is not a Waypost store: it is empty. Run a workflow first.")
        check_format(str(file.path), version or 0)
        if version is None or (self._owner_id and not _has_log(raw)):
            locks.let_log_go()  # To start a log, SQLite needs the whole file.
            with file.setting_up():
                if schema.format_version(raw, file.path) is None:
                    schema.create(connection)
                raw.execute("PRAGMA journal_mode = WAL").fetchall()
            locks.keep_log(BUSY_TIMEOUT_SECONDS)
            schema.format_version(raw, file.path)  # The first read opens the log.
        if _has_log(raw):
            locks.keep_index(BUSY_TIMEOUT_SECONDS)
            self._files = OpenFiles(file.path)
            file.open_files.append(self._files)

    @property
    def locks(self) -> Locks:
        """From its first transaction on."""
        assert self._locks
        return self._locks

    def empty_log(self) -> bool:
        """Return False if a reader kept that from happening."""
        with self.transaction():
            locks = self.locks
        with locks.without_readers(READERS_SECONDS) as is_quiet:
            if not is_quiet:
                return False
            with self.transaction() as connection:
                return try_to_empty_log(connection.raw)

    def close(self) -> None:
        """Leave every commit in the database file. The last connection to close also removes -wal and -shm."""
        with self.mutex:
            # Whatever fails here, the commits are safe in the log.
            with contextlib.suppress(sqlite3.Error, OSError, WorkflowStoreError):
                if self._files and not self._connection:
                    self._connect()
                if self._connection and self._locks and self._files and self._files.may_checkpoint():
                    self._close_connection(self._connection.raw, self._locks)
            self._disconnect()
            self._leave_files()

    def _close_connection(self, raw: sqlite3.Connection, locks: Locks) -> None:
        if self._owner_id:
            with contextlib.suppress(TimeoutError), locks.without_readers(READERS_SECONDS) as is_quiet:
                for _ in tries(READERS_SECONDS) if is_quiet else ():
                    with locks.writing(READERS_SECONDS):
                        if try_to_empty_log(raw):
                            break
                    time.sleep(_CHECKPOINT_SECONDS)
        with locks.opening(BUSY_TIMEOUT_SECONDS):
            locks.let_log_go()
            raw.close()

    def _disconnect(self) -> None:
        """Close SQLite's connection. The locks stay if they can keep the files as they are until the next one."""
        connection, self._connection = self._connection, None
        if connection:
            with contextlib.suppress(sqlite3.Error):
                connection.raw.close()
        if not (self._locks and self._locks.keep_files):
            self._leave_files()

    def _leave_files(self) -> None:
        if self._files:
            self._file.open_files.remove(self._files)
        if self._locks:
            self._locks.close()
        self._files = self._locks = None

    def before_fork(self) -> None:
        """SQLite shares what it knows of a file among a process's connections. In a child, all that would be false."""
        self._disconnect()

    def in_child(self) -> None:
        self._locks = None  # Its descriptors are closed already.
        self._leave_files()


def _has_log(raw: sqlite3.Connection) -> bool:
    return bool(raw.execute("PRAGMA journal_mode").fetchall()[0][0] == "wal")


def try_to_empty_log(raw: sqlite3.Connection) -> bool:
    """Copy the log into the database, and cut it to nothing. Return False if a reader kept that from happening."""
    raw.execute("PRAGMA busy_timeout = 0")
    try:
        # SQLite reports a checkpoint that was kept waiting in its first column, not as an error.
        results = (raw.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall() for _ in tries(_CHECKPOINT_SECONDS))
        return any(not rows[0][0] for rows in results)
    finally:
        raw.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_SECONDS * 1000}")
