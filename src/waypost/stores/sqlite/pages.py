"""Finding the unused middle of a page in SQLite's files. See https://sqlite.org/fileformat2.html."""

import os
import sqlite3
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from waypost.stores.sqlite.descriptors import Bytes, Descriptor

# Pages that hold no rows start with a page number. Below this many pages, its first byte cannot be taken for a type.
_MAX_PAGES = 2 << 24
_MAX_PAGE_BYTES = 32768

_HEADER_BYTES_BY_TYPE = {2: 12, 5: 12, 10: 8, 13: 8}
_HEADER = struct.Struct(">3xHH")  # How many rows the page has, and where their bytes start.
_RESERVED = Bytes(20)  # In the file's header: how much of each page an extension keeps for itself.
_LOCKED_OFFSET = 0x4000_0000  # SQLite leaves the page here unused.
_LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24


class Pages:
    def __init__(self, database: Descriptor, size: int) -> None:
        self._database = database
        self.size = size
        self._zeros = bytes(size)

    @classmethod
    def of(cls, database: Descriptor, raw: sqlite3.Connection) -> "Pages | None":
        """None for a huge file, and for one that another program has laid out otherwise than Waypost does."""
        sql = "SELECT page_size, auto_vacuum, page_count FROM pragma_page_size, pragma_auto_vacuum, pragma_page_count"
        [(size, auto_vacuum, count)] = raw.execute(sql).fetchall()
        is_known = size <= _MAX_PAGE_BYTES and auto_vacuum and count < _MAX_PAGES and database.read(_RESERVED) == b"\0"
        return cls(database, size) if is_known else None

    def read(self, first: int, count: int) -> bytes:
        """Pages are numbered from 1."""
        return self._database.read(Bytes((first - 1) * self.size, count * self.size))

    def stale_gaps(self, first: int, pages: bytes) -> Iterator[tuple[int, Bytes]]:
        """Each page whose gap is not all zeros, and where in the file that gap is."""
        size = self.size
        for number, start in enumerate(range(0, len(pages) - size + 1, size), first):
            if header_bytes := _HEADER_BYTES_BY_TYPE.get(pages[start]):
                rows, gap_stop = _HEADER.unpack_from(pages, start)
                gap_start = header_bytes + 2 * rows
                if self._zeros.startswith(pages[start + gap_start : start + gap_stop]) or gap_stop > size:
                    continue
                # On a damaged page, the header could claim that rows lie in the gap.
                places = struct.unpack_from(f">{rows}H", pages, start + header_bytes)
                if min(places, default=size) >= gap_stop and not self._is_pointer_map(number):
                    yield number, Bytes((number - 1) * size + gap_start, gap_stop - gap_start)

    def zero_gaps(self, numbers: Iterable[int]) -> None:
        """Each page is read again here, so nothing else may write to the file meanwhile."""
        for number in sorted(numbers):
            for _, gap in self.stale_gaps(number, self.read(number, 1)):
                self._database.write(gap.start, self._zeros[: gap.length])

    def in_log(self, path: Path) -> set[int]:
        """The pages that the write-ahead log has, or had before it last started over."""
        with open(f"{path}-wal", "rb", buffering=0) as log:  # SQLite has no locks on it, which closing would drop.
            frames = range(_LOG_HEADER_BYTES, os.fstat(log.fileno()).st_size, _FRAME_HEADER_BYTES + self.size)
            return {int.from_bytes(os.pread(log.fileno(), 4, offset)) for offset in frames} - {0, 1}

    def _is_pointer_map(self, number: int) -> bool:
        """These come at even intervals, and their first byte can look like a type."""
        interval = self.size // 5 + 1
        expected = number - (number - 2) % interval
        return number == expected + ((expected - 1) * self.size == _LOCKED_OFFSET)
