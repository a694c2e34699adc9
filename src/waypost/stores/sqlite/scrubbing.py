"""Giving back the space of deleted rows, and wiping what `secure_delete` misses, while commits go on.

When SQLite moves rows between pages, their old bytes can stay in the gap in the middle of a page, and deleting a row
later does not reach that copy. SQLite's only remedy is VACUUM, which writes the whole store twice while every commit
waits, and needs as much free disk. So the gaps are zeroed here, straight in the file. That is safe because:

- Only bytes that SQLite never reads change, so a write that is cut short or lost leaves the page as valid as before.
- They are written only while the log is empty and no commit or checkpoint can run, so the file has the current page.
- Emptying the log makes every connection drop its cached pages, so none can write an old gap back.

The search for such gaps takes no turn from commits. It goes through the file a slice at a time, and keeps checkpoints
off meanwhile. A commit may move a page's gap into the part that was searched already, but that page is then in the log.
So after each slice, the pages in the log are treated too.
"""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from waypost.stores.database import BATCH_BYTES
from waypost.stores.sqlite import session as sessions
from waypost.stores.sqlite.pages import Pages
from waypost.stores.sqlite.session import Session

TURN_SECONDS = 0.01  # Between two transactions of a long job. A writer in another process tries every 5 ms.

_STEP_SECONDS = 0.03
_QUEUE_SECONDS = 3600  # For another process's scrubbing to end.
_READ_PAGES, _SLICE_PAGES, _SLICE_GAPS = 256, 8192, 256


def room_beside(path: Path) -> int:
    """How much one transaction may change. All of it goes into the log first, and others need the disk too."""
    return max(min(shutil.disk_usage(path.parent).free // 8, BATCH_BYTES), 1)


def shrink(session: Session) -> None:
    """Move the pages at the end of the file into the free ones, and cut it."""
    while _move_some_pages(session):
        if room_beside(session.path) < BATCH_BYTES:
            session.empty_log()
        time.sleep(TURN_SECONDS)


def _move_some_pages(session: Session) -> bool:
    with session.transaction() as connection, connection.raw as raw:
        raw.execute("BEGIN IMMEDIATE")
        sql = "SELECT page_size, freelist_count FROM pragma_page_size, pragma_freelist_count"
        [(size, free)] = raw.execute(sql).fetchall()
        deadline = time.monotonic() + _STEP_SECONDS
        for _ in range(min(free, room_beside(session.path) // (2 * size) + 1)):
            raw.execute("PRAGMA incremental_vacuum(1)").fetchall()
            if time.monotonic() > deadline:
                break
        return bool(raw.execute(sql).fetchall()[0][1] < free)


def scrub(session: Session) -> None:
    """Leave no byte of a deleted row in the database or its log."""
    with session.transaction() as connection:
        locks = session.locks
        pages = Pages.of(locks.database, connection.raw) if locks.keep_files and locks.database else None
        if pages is None:
            connection.raw.execute("VACUUM")
    if pages is None or locks.database is None:
        next(True for _ in _tries() if session.empty_log())
        return
    with locks.scrubbing(_QUEUE_SECONDS):
        shrink(session)
        try:
            _zero_gaps(session, pages, set())
            for suspects in _slices(pages):
                _zero_gaps(session, pages, suspects)
        finally:
            locks.allow_checkpoints()
    locks.database.sync()


def _slices(pages: Pages) -> Iterator[set[int]]:
    """For each part of the file, its pages that have stale bytes."""
    suspects: set[int] = set()
    start = first = 2  # Page 1 has only the schema.
    while data := pages.read(first, _READ_PAGES):
        suspects.update(number for number, _ in pages.stale_gaps(first, data))
        first += _READ_PAGES
        if len(suspects) >= _SLICE_GAPS or first - start >= _SLICE_PAGES:
            yield suspects
            suspects, start = set(), first
            time.sleep(TURN_SECONDS)
    yield suspects


def _zero_gaps(session: Session, pages: Pages, suspects: set[int]) -> None:
    """Of these pages, and of those in the log. Afterwards checkpoints are kept off."""
    locks = session.locks
    for _ in _tries():
        with locks.without_readers(sessions.READERS_SECONDS) as is_quiet:
            if not is_quiet:
                continue
            with session.transaction() as connection:
                suspects |= pages.in_log(session.path)
                locks.allow_checkpoints()
                is_empty = sessions.try_to_empty_log(connection.raw)
                locks.forbid_checkpoints(sessions.BUSY_TIMEOUT_SECONDS)
                if is_empty:
                    return pages.zero_gaps(suspects)


def _tries() -> Iterator[None]:
    deadline, pause = time.monotonic() + sessions.BUSY_TIMEOUT_SECONDS, TURN_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(pause := min(2 * pause, 1))  # Let the readers work.
    raise TimeoutError("a read that began earlier has not ended")
