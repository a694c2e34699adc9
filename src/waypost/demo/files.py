"""Writing a file whole, once, and never over another."""

import contextlib
import itertools
import os
from pathlib import Path


def write_new(wanted: Path, text: str, key: str) -> Path:
    """Write to `wanted`, or the first free of NAME-2, NAME-3 and so on. It is safe to repeat with the same `key`."""
    content = text.encode()
    staged = wanted.parent / ".waypost" / f"{key}.tmp"
    staged.parent.mkdir(0o700, exist_ok=True)
    staged.unlink(missing_ok=True)  # After a crash it may be the very file that was published.
    try:
        with staged.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        names = itertools.chain([wanted], (wanted.with_stem(f"{wanted.stem}-{n}") for n in itertools.count(2)))
        written = next(path for path in names if _publish(staged, path, content))
    finally:
        staged.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It stays if the store is in it.
            staged.parent.rmdir()
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(wanted.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    return written


def _publish(staged: Path, path: Path, content: bytes) -> bool:
    try:
        os.link(staged, path)  # It appears whole, and unlike a rename it replaces nothing.
    except FileExistsError:
        return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    return True
