"""Running the shared SQL on one Postgres connection."""

import functools
import re
from collections.abc import Iterable, Sequence

from waypost.stores.database import Row
from waypost.stores.migrations import FORMAT_VERSION
from waypost.stores.postgres.watchdog import WatchedConnection
from waypost.stores.sealing.sealer import Sealer


@functools.lru_cache(maxsize=1024)
def translated(sql: str, prefix: str, *, read_only: bool = False) -> str:
    if read_only:  # A dry run reads with the SQL of a deletion.
        sql = re.sub(r"\s+FOR (UPDATE|SHARE)( OF \w+)?( SKIP LOCKED)?", "", sql)
    sql = re.sub(r"\bowner_is_gone\([\w.]+\)", "FALSE", sql)
    # Sent as text, so that a JSON codec on a user's own pool cannot encode it again.
    sql = re.sub(
        r"json_array_elements_text\((\$\d+)\)", r"json_array_elements_text(CAST(CAST(\1 AS TEXT) AS JSON))", sql
    )
    sql = sql.replace("now_ms()", "CAST(floor(date_part('epoch', now()) * 1000) AS BIGINT)")
    return re.sub(r"\bwaypost_", f"{prefix}_", sql)


class PostgresTransaction:
    format_version = FORMAT_VERSION
    sealer: Sealer

    def __init__(
        self, connection: WatchedConnection, prefix: str, *, repeated: bool = False, read_only: bool = False
    ) -> None:
        self.repeated = repeated
        self._connection = connection
        self.prefix = prefix
        self._read_only = read_only
        self._notifies = False

    async def rows(self, sql: str, *args: object) -> Sequence[Row]:
        rows: list[Row] = await self._connection.fetch(translated(sql, self.prefix, read_only=self._read_only), *args)
        return rows

    async def execute(self, sql: str, *args: object) -> int:
        status = await self._connection.execute(translated(sql, self.prefix), *args)
        count = status.rpartition(" ")[2]
        return int(count) if count.isdigit() else 0

    async def execute_verbatim(self, sql: str) -> None:
        await self._connection.execute(sql)

    async def lock(self, name: str) -> None:
        await self.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", f"{self.prefix} {name}")

    async def notify(self) -> None:
        self._notifies = True

    def array(self, values: Iterable[str]) -> object:
        return list(values)

    async def commit(self) -> None:
        await self.execute("NOTIFY waypost_work; COMMIT" if self._notifies else "COMMIT")
