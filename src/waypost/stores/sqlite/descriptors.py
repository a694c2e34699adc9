"""Byte-range locks that belong to an open file, not to the process. Linux and macOS have them (`F_OFD_SETLK`)."""

import functools
import os
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from waypost.stores.sqlite import forks

try:
    import fcntl
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = sys.platform in ("linux", "darwin")

Inode = tuple[int, int]


class Bytes(NamedTuple):
    start: int
    length: int = 1


class System(NamedTuple):
    """How a system's fcntl.h defines these locks. Python's `fcntl` lacks the commands if it was built on an old one."""

    set_lock: int
    get_lock: int
    flock: struct.Struct
    fields: tuple[str, ...]

    def request(self, kind: int, where: Bytes) -> bytes:
        values = {"type": kind, "whence": os.SEEK_SET, "start": where.start, "length": where.length, "pid": 0}
        return self.flock.pack(*(values[field] for field in self.fields))

    def kind_in(self, answer: bytes) -> int:
        return int(self.flock.unpack(answer)[self.fields.index("type")])


LINUX = System(37, 36, struct.Struct("hhqqi0q"), ("type", "whence", "start", "length", "pid"))
MACOS = System(90, 92, struct.Struct("qqihh"), ("start", "length", "pid", "type", "whence"))
_SYSTEM = MACOS if sys.platform == "darwin" else LINUX
_request = functools.cache(_SYSTEM.request)


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def tries(seconds: float) -> Iterator[None]:
    """Yield at once, and then after short pauses until the time is up."""
    yield
    deadline, pause = time.monotonic() + seconds, 0.0002
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 2, 0.005)
        yield


# Closing any descriptor of a file drops SQLite's own locks on it in the whole process, and those are what keeps out
# programs other than Waypost. So a descriptor stays open, as a spare, until no other of its file is in use.
_in_use: dict[int, Inode] = {}
_spare: dict[Inode, list[int]] = {}


class Descriptor:
    """An open file. Its locks conflict with those of every other, and with SQLite's, in this process as well."""

    def __init__(self, path: Path | str) -> None:
        with forks.process_mutex:
            spare = _spare.get(inode_of(os.stat(path)))
            self._number = spare.pop() if spare else os.open(path, os.O_RDWR)
            _in_use[self._number] = inode_of(os.fstat(self._number))

    @classmethod
    def open(cls, path: Path) -> "Descriptor | None":
        """None where this system has no such locks, or this process may only read the file."""
        if not AVAILABLE or not os.access(path, os.W_OK):
            return None
        descriptor = cls(path)
        try:
            descriptor.is_taken(Bytes(0))
        except OSError:
            descriptor.close()
            return None
        return descriptor

    def take(self, where: Bytes, *, shared: bool, seconds: float) -> None:
        request = _request(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, where)
        if not self._try(request) and not any(self._try(request) for _ in tries(seconds)):
            raise TimeoutError("database is locked")

    def _try(self, request: bytes) -> bool:
        try:
            fcntl.fcntl(self._number, _SYSTEM.set_lock, request)
        except BlockingIOError:
            return False
        return True

    def release(self, where: Bytes) -> None:
        fcntl.fcntl(self._number, _SYSTEM.set_lock, _request(fcntl.F_UNLCK, where))

    def is_taken(self, where: Bytes) -> bool:
        answer = fcntl.fcntl(self._number, _SYSTEM.get_lock, _request(fcntl.F_WRLCK, where))
        return _SYSTEM.kind_in(answer) != fcntl.F_UNLCK

    def read(self, where: Bytes) -> bytes:
        return os.pread(self._number, where.length, where.start)

    def write(self, offset: int, data: bytes) -> None:
        os.pwrite(self._number, data, offset)

    def sync(self) -> None:
        os.fsync(self._number)

    def close(self) -> None:
        with forks.process_mutex:
            if self._number < 0:
                return
            self.release(Bytes(0, 0))  # A length of 0 reaches to any end.
            inode = _in_use.pop(self._number)
            _spare.setdefault(inode, []).append(self._number)
            self._number = -1
            if inode not in _in_use.values():
                for number in _spare.pop(inode):
                    os.close(number)


class Holding:
    """A lock for a `with` block. Without a descriptor it does nothing."""

    def __init__(self, descriptor: Descriptor | None, where: Bytes, seconds: float, *, shared: bool = False) -> None:
        self._descriptor, self._where, self._seconds, self._shared = descriptor, where, seconds, shared

    def __enter__(self) -> None:
        if self._descriptor:
            self._descriptor.take(self._where, shared=self._shared, seconds=self._seconds)

    def __exit__(self, *_: object) -> None:
        if self._descriptor:
            self._descriptor.release(self._where)


def _leave_to_parent() -> None:
    """A child shares its parent's open files, and so their locks. It must neither release them nor keep them held."""
    for number in [*_in_use, *(number for numbers in _spare.values() for number in numbers)]:
        os.close(number)
    _in_use.clear()
    _spare.clear()


if AVAILABLE:
    os.register_at_fork(after_in_child=_leave_to_parent)
