"""A copy of a store that is in use, as of one moment."""

import contextlib
import os
import sqlite3
import tempfile
from pathlib import Path

from waypost.errors import ValidationError, WorkflowStoreError
from waypost.stores.sqlite.file import StoreFile
from waypost.stores.sqlite.session import Session


def back_up(file: StoreFile, target: Path) -> None:
    """The copy gets its name only once it is whole and synced. It is as private as the store, and as encrypted."""
    for taken in target, Path(f"{target}-wal"):  # SQLite would apply a log that it finds beside the copy.
        if os.path.lexists(taken):
            raise ValidationError(f"{taken} is there already, and was left as it is. Name a new file.")
    if not target.parent.is_dir():
        raise ValidationError(f"There is no folder {target.parent} for the backup.")
    try:
        with tempfile.TemporaryDirectory(".partial", f"{target.name}.", target.parent) as folder:
            partial = Path(folder) / "copy"
            partial.touch(0o600)
            with contextlib.closing(Session(file)) as session, session.transaction() as connection:
                # Unlike a copy of the pages, it takes along nothing that was deleted.
                connection.raw.execute("VACUUM INTO ?", [str(partial)])
            _sync(partial, os.O_RDWR)
            partial.rename(target)
        if os.name == "posix":
            _sync(target.parent, os.O_RDONLY)
    except (sqlite3.Error, OSError) as error:
        raise WorkflowStoreError(f"The backup of {file.path} to {target} failed: {error}.") from error


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
