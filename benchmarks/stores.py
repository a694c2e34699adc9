"""The database that a contestant is given, and how large it has grown."""

import sqlite3
import subprocess
from contextlib import closing
from dataclasses import dataclass

TABLE_BYTES = "SELECT coalesce(sum(pg_total_relation_size(relid)), 0) FROM pg_stat_user_tables"


@dataclass(frozen=True)
class Store:
    url: str
    psql: str | None = None  # A driver would count towards the memory of contestants that use another.

    @property
    def path(self):
        """The SQLite file, or None for Postgres."""
        return None if self.psql else self.url.removeprefix("sqlite:///")

    def size(self):
        """Bytes in tables and indexes, dead space included, and the write-ahead log left out."""
        if self.psql:
            return int(subprocess.check_output([self.psql, "-XAt", "-c", TABLE_BYTES, self.url]))
        with closing(sqlite3.connect(self.path)) as db:
            pages = db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
            return pages.fetchone()[0]
