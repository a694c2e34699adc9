"""Wiping what `secure_delete` misses.

When SQLite moves rows between pages, their old bytes can stay in the unused middle of a page, and deleting a row later
does not reach that copy. VACUUM would, by writing the whole store twice while every commit waits. Reading it once and
zeroing those gaps is many times quicker. Pages are described in https://sqlite.org/fileformat2.html.
"""

import itertools
import sqlite3
import struct

from waypost.stores.sqlite.descriptors import Bytes, Descriptor

PAGE_BYTES = 2048

# Pages of other kinds start with a page number. Below this many pages, its first byte cannot be taken for a type.
_MAX_PAGES = 2 << 24

_HEADER_BYTES_BY_TYPE = {2: 12, 5: 12, 10: 8, 13: 8}
_HEADER = struct.Struct(">3xHH")  # How many rows the page has, and where their bytes start.
_LOCKED_OFFSET = 0x4000_0000  # SQLite leaves the page here unused.
_PAGES_A_READ = 512


def can_zero_gaps(raw: sqlite3.Connection) -> bool:
    """Not in a huge file, nor in one whose pages another program has laid out otherwise than Waypost does."""
    sql = "SELECT page_size, auto_vacuum, page_count FROM pragma_page_size, pragma_auto_vacuum, pragma_page_count"
    [(page_size, auto_vacuum, page_count)] = raw.execute(sql).fetchall()
    return bool(page_size == PAGE_BYTES and auto_vacuum and page_count < _MAX_PAGES)


def zero_gaps(database: Descriptor) -> None:
    """No checkpoint may run meanwhile. Only bytes that SQLite never reads are written, so a crash does no harm."""
    zeros = bytes(PAGE_BYTES)
    for first in itertools.count(2, _PAGES_A_READ):  # Page 1 has only the schema.
        offset = (first - 1) * PAGE_BYTES
        pages = database.read(Bytes(offset, _PAGES_A_READ * PAGE_BYTES))
        if not pages:
            break
        for number, start in enumerate(range(0, len(pages), PAGE_BYTES), first):
            if header_bytes := _HEADER_BYTES_BY_TYPE.get(pages[start]):
                rows, content = _HEADER.unpack_from(pages, start)
                gap_start = start + header_bytes + 2 * rows
                gap = pages[gap_start : start + content]
                if not zeros.startswith(gap) and content <= PAGE_BYTES and not _is_pointer_map(number):
                    database.write(offset + gap_start, zeros[: len(gap)])
    database.sync()


def _is_pointer_map(number: int) -> bool:
    """These come at even intervals, and their first byte can look like a type."""
    interval = PAGE_BYTES // 5 + 1
    expected = number - (number - 2) % interval
    return number == expected + ((expected - 1) * PAGE_BYTES == _LOCKED_OFFSET)
