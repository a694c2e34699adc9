"""Locks of Waypost's own around a connection, since SQLite's are easily lost.

SQLite uses POSIX locks, and a process loses all that it has on a file when any of its code closes that file: a step
that searches or copies its working folder is enough. Other processes then delete the write-ahead log as unused, write
at the same time, or overwrite pages that are being read. So each thing that SQLite's locks ensure is ensured again
here, by locks that only their own descriptor can drop. The bytes are those of https://sqlite.org/walformat.html.
"""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

from waypost.stores.sqlite.descriptors import Bytes, Descriptor, Holding, tries

# SQLite's own bytes. A shared lock on one keeps every program, Waypost or not, from the work that it names.
_DELETE_LOG = Bytes(0x4000_0002, 510)  # In the database. The other three are in the -shm file.
_CHECKPOINT = Bytes(121)
_RESTART_LOG = Bytes(127)
_RESET_INDEX = Bytes(128)

# Bytes of the database that SQLite does not lock, by which Waypost's connections take turns.
_OPENING = Bytes(0x4000_0200)
_WRITING = Bytes(0x4000_0202)
_READERS_WAIT = Bytes(0x4000_0204)
_SCRUBBING = Bytes(0x4000_0206)
_READING = Bytes(0x4000_0208)

# The start of the -shm file: two copies of a header, which differ only while a commit writes them, then checkpoints.
_INDEX = Bytes(0, 132)
_HEADER_BYTES = 48
_PROGRESS = struct.Struct("=16xI12x8s56xI28xI")  # Frames in the log, its salt, frames copied, frames tried.


class Locks:
    """One connection's. They do nothing where the system has no such locks. A wait past `seconds` is a TimeoutError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.database = Descriptor.open(path)
        self._index: Descriptor | None = None

    @property
    def keep_files(self) -> bool:
        """Whether the -wal and -shm files stay, even while SQLite's connection is closed."""
        return self._index is not None

    def opening(self, seconds: float) -> Holding:
        """For opening and closing, when SQLite decides whether it is the only one to use the files."""
        return Holding(self.database, _OPENING, seconds)

    def writing(self, seconds: float) -> Holding:
        """For commits and checkpoints.

        That the two never overlap also rules out the WAL-reset bug, by which SQLite before 3.51.3 can lose a commit.
        """
        return Holding(self.database, _WRITING, seconds)

    def scrubbing(self, seconds: float) -> Holding:
        """One at a time, since each keeps off the checkpoints that the other needs."""
        return Holding(self.database, _SCRUBBING, seconds)

    @contextlib.contextmanager
    def without_readers(self, seconds: float) -> Iterator[bool]:
        """Start no new reads, and wait for those under way. Yield whether they ended in time.

        Take it before `writing`, so that commits do not have to wait for readers too.
        """
        with contextlib.ExitStack() as held:
            is_quiet = False
            with contextlib.suppress(TimeoutError):
                held.enter_context(Holding(self.database, _READERS_WAIT, seconds))
                held.enter_context(Holding(self.database, _READING, seconds))
                is_quiet = True
            yield is_quiet

    @contextlib.contextmanager
    def reading(self, seconds: float) -> Iterator[None]:
        """Keep the pages of a read as they are. Commits go on meanwhile, since they only add to the log."""
        if not (self.database and (index := self._index)):
            yield
            return
        for _ in tries(seconds):
            if not self.database.is_taken(_READERS_WAIT):
                break
        self.database.take(_READING, shared=True, seconds=seconds)
        try:
            index.take(_CHECKPOINT, shared=True, seconds=seconds)
            start = index.read(_INDEX)
            if start[:_HEADER_BYTES] == start[_HEADER_BYTES : 2 * _HEADER_BYTES]:
                frames, _, copied, _ = _PROGRESS.unpack(start)
                if copied != frames:  # A checkpoint that has lost its lock may be under way, and a restart follow it.
                    index.take(_RESTART_LOG, shared=True, seconds=seconds)
                yield
            else:  # A writer may have died there. SQLite then rebuilds the index, which counts as a write.
                index.release(_CHECKPOINT)
                with self.writing(seconds):
                    yield
        finally:
            index.release(Bytes(_CHECKPOINT.start, _RESET_INDEX.start - _CHECKPOINT.start))
            self.database.release(_READING)

    def keep_log(self, seconds: float) -> None:
        """No connection that closes takes itself for the last, and deletes the -wal and -shm files."""
        if self.database:
            self.database.take(_DELETE_LOG, shared=True, seconds=seconds)

    def let_log_go(self) -> None:
        """From 3.51 on, SQLite also leaves the files while anyone has a lock on the index."""
        if self.database:
            self.database.release(_DELETE_LOG)
        if self._index:
            self._index.release(_RESET_INDEX)

    def keep_index(self, seconds: float) -> None:
        """No connection that opens takes itself for the first, and empties the -shm file.

        Call it after SQLite's first read, which must be free to empty what a crash has left there.
        """
        if self.database:
            self._index = self._index or Descriptor(f"{self._path}-shm")
            self._index.take(_RESET_INDEX, shared=True, seconds=seconds)

    def no_checkpoints(self, seconds: float) -> Holding:
        """Wait out those of other programs, which do not take `writing`, and let none start."""
        return Holding(self._index, _CHECKPOINT, seconds, shared=True)

    def forbid_checkpoints(self, seconds: float) -> None:
        """The same, until `allow_checkpoints`."""
        if self._index:
            self._index.take(_CHECKPOINT, shared=True, seconds=seconds)

    def allow_checkpoints(self) -> None:
        if self._index:
            self._index.release(_CHECKPOINT)

    def checkpoint_mark(self) -> object:
        """A value that changes before a checkpoint writes to the database, or None if there is no telling."""
        return self._index and _PROGRESS.unpack(self._index.read(_INDEX))[1:]

    def close(self) -> None:
        for descriptor in self._index, self.database:
            if descriptor:
                descriptor.close()
