"""Checkpoints as rows, each compressed against the one that it follows. What they contain is not looked at here."""

import contextlib
from typing import NamedTuple

import zstandard

from waypost.errors import WorkflowStoreError
from waypost.stores.commit import checksum
from waypost.stores.database import Transaction
from waypost.stores.sealing.sealer import Sealer

_MAX_DEPTH = 128  # A load unpacks at most so many rows.

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS waypost_framework (
           position BIGSERIAL PRIMARY KEY,
           namespace TEXT NOT NULL,
           checkpoint_id TEXT NOT NULL,
           workflow_name TEXT NOT NULL,
           base BIGINT,               -- the position of the row that it is compressed against
           depth BIGINT NOT NULL,     -- at least the number of rows that it needs
           checksum BIGINT NOT NULL,  -- of its content
           data BYTEA NOT NULL)""",
    "CREATE UNIQUE INDEX IF NOT EXISTS waypost_framework_id ON waypost_framework (namespace, checkpoint_id)",
    """CREATE INDEX IF NOT EXISTS waypost_framework_name ON waypost_framework (namespace, workflow_name, position)
       WHERE workflow_name IS NOT NULL""",  # The condition keeps the planner from using it to find an id.
    "CREATE INDEX IF NOT EXISTS waypost_framework_base ON waypost_framework (base)",
)
_COLUMNS = "position, checkpoint_id, base, depth, checksum, data"


class Record(NamedTuple):
    position: int
    checkpoint_id: str
    base: int | None
    depth: int
    checksum: int
    data: bytes
    sealer: Sealer

    def holds(self, content: bytes) -> bool:
        return self.checksum in self.sealer.blinded(checksum(content))

    def unpack(self, base: bytes) -> bytes:
        with contextlib.suppress(zstandard.ZstdError, ValueError):
            data = self.sealer.open(self.data, "waypost_framework", self.checkpoint_id)
            # As a stream, since a damaged header could claim any size.
            content = zstandard.ZstdDecompressor(_dictionary(base), 2**31).decompressobj().decompress(data)
            if self.holds(content):
                return content
        raise WorkflowStoreError(
            f"Checkpoint {self.checkpoint_id} is damaged in the store, and so are those that follow from it. "
            "Restore them from a backup, or delete them, newest first."
        )


def _pack(content: bytes, base: bytes) -> bytes:
    # The defaults would forget the start of a large base.
    window_log = min(max(len(base) + len(content), 2**20).bit_length(), 31)
    settings = zstandard.ZstdCompressionParameters.from_level(
        3, source_size=len(content), dict_size=len(base), window_log=window_log, hash_log=min(window_log - 4, 24)
    )
    return zstandard.ZstdCompressor(dict_data=_dictionary(base), compression_params=settings).compress(content)


def _dictionary(base: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(base, zstandard.DICT_TYPE_RAWCONTENT)


class Table:
    """One namespace, in one transaction."""

    def __init__(self, tx: Transaction, namespace: str) -> None:
        self._tx = tx
        self._namespace = namespace

    async def probe(self) -> None:
        await self._tx.rows("SELECT 1 FROM waypost_framework LIMIT 0")

    async def create(self) -> None:
        await self._tx.lock("framework table")
        for statement in _SCHEMA:
            await self._tx.execute(statement)

    async def load(self, checkpoint_id: str) -> bytes | None:
        record = await self._find(checkpoint_id)
        return await self._content(record.position) if record else None

    async def latest(self, workflow_name: str) -> bytes | None:
        where = "namespace = $1 AND workflow_name = $2 ORDER BY position DESC LIMIT 1"
        found = await self._select(where, self._namespace, workflow_name)
        return await self._content(found[0].position) if found else None

    async def ids(self, workflow_name: str) -> list[str]:
        sql = """SELECT checkpoint_id FROM waypost_framework
                 WHERE namespace = $1 AND workflow_name = $2 ORDER BY position"""
        return [row[0] for row in await self._tx.rows(sql, self._namespace, workflow_name)]

    async def contents(self, workflow_name: str) -> list[bytes]:
        where = "namespace = $1 AND workflow_name = $2 ORDER BY position"
        unpacked: dict[int | None, bytes] = {}
        for record in await self._select(where, self._namespace, workflow_name):
            unpacked[record.position] = record.unpack(unpacked.get(record.base) or await self._content(record.base))
        return list(unpacked.values())

    async def save(
        self, checkpoint_id: str, workflow_name: str, content: bytes, previous_id: str | None, at_hand: bytes | None
    ) -> None:
        """`at_hand` is what the previous checkpoint contained when this process saved it."""
        await self._lock()
        if existing := await self._find(checkpoint_id):
            await self._detach(existing)
            await self._rewrite(existing, content, existing.base, await self._content(existing.base))
            sql = "UPDATE waypost_framework SET workflow_name = $2 WHERE position = $1"
            await self._tx.execute(sql, existing.position, workflow_name)
            return
        position, depth, base = None, 1, b""
        if (previous := await self._find(previous_id)) and previous.depth < _MAX_DEPTH:
            position, depth = previous.position, previous.depth + 1
            base = at_hand if at_hand and previous.holds(at_hand) else await self._content(position)
        await self._tx.execute(
            """INSERT INTO waypost_framework (namespace, checkpoint_id, workflow_name, base, depth, checksum, data)
               VALUES ($1, $2, $3, $4, $5, $6, $7)""",
            *(
                self._namespace,
                checkpoint_id,
                workflow_name,
                position,
                depth,
                *self._sealed(checkpoint_id, content, base),
            ),
        )

    async def delete(self, checkpoint_id: str) -> bool:
        await self._lock()
        if record := await self._find(checkpoint_id):
            await self._detach(record)
            await self._tx.execute("DELETE FROM waypost_framework WHERE position = $1", record.position)
        return record is not None

    async def _lock(self) -> None:
        """With one writer at a time, positions are in the order of the commits, and no base goes while in use."""
        await self._tx.lock(f"framework {self._namespace}")

    async def _detach(self, record: Record) -> None:
        """Let the rows that need this one do with its base."""
        if followers := await self._select("base = $1", record.position):
            base = await self._content(record.base)
            content = record.unpack(base)
            for follower in followers:
                await self._rewrite(follower, follower.unpack(content), record.base, base)

    async def _rewrite(self, record: Record, content: bytes, base_position: int | None, base: bytes) -> None:
        sql = "UPDATE waypost_framework SET base = $2, checksum = $3, data = $4 WHERE position = $1"
        await self._tx.execute(sql, record.position, base_position, *self._sealed(record.checkpoint_id, content, base))

    def _sealed(self, checkpoint_id: str, content: bytes, base: bytes) -> tuple[int, bytes]:
        sealer = self._tx.sealer
        return sealer.blind(checksum(content)), sealer.seal(_pack(content, base), "waypost_framework", checkpoint_id)

    async def _content(self, position: int | None) -> bytes:
        content = b""
        if position is not None:
            where = """position IN (
                WITH RECURSIVE needed (at) AS (
                    SELECT CAST($1 AS BIGINT) UNION SELECT base FROM waypost_framework, needed WHERE position = at)
                SELECT at FROM needed) ORDER BY position"""
            for record in await self._select(where, position):
                content = record.unpack(content)
        return content

    async def _find(self, checkpoint_id: str | None) -> Record | None:
        found = await self._select("namespace = $1 AND checkpoint_id = $2", self._namespace, checkpoint_id)
        return found[0] if found else None

    async def _select(self, where: str, *args: object) -> list[Record]:
        rows = await self._tx.rows(f"SELECT {_COLUMNS} FROM waypost_framework WHERE {where}", *args)
        return [Record._make((*row, self._tx.sealer)) for row in rows]
