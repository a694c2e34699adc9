"""Bringing every row under the store's current key, in short transactions beside running workers.

Each blob names its key, so the rows themselves say how far this has come, and it can be stopped at any moment.
"""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from waypost.errors import ValidationError
from waypost.stores.commit import checksum
from waypost.stores.database import Row, Transaction
from waypost.stores.sealing.columns import BLINDED, SEALED, Column
from waypost.stores.sealing.keyring import Keyring, has_table
from waypost.stores.sealing.keys import KEY_VARIABLE
from waypost.stores.sealing.sealer import HEADING_BYTES, EncryptingSealer
from waypost.stores.store import Store

_PAGE_ROWS = 500
_ROW_BYTES = 4096  # What rewriting a row costs beside its blob.

_IN_THE_CLEAR = "SELECT namespace FROM waypost_runs EXCEPT SELECT namespace FROM waypost_keys ORDER BY namespace"


@dataclass(slots=True)
class Resealed:
    key_id: str
    rows: int = 0
    damaged: list[str] = field(default_factory=list)  # The rows that did not open, and were left as they are.
    in_the_clear: list[str] = field(default_factory=list)  # Other namespaces of the same tables.


def own_keyring(store: Store) -> Keyring:
    if not ((keyring := store.database.keyring) and keyring.keys):
        raise ValidationError(f"There is no key to encrypt with. Put one in {KEY_VARIABLE}; make it: waypost key new")
    return keyring


async def reseal(store: Store, on_progress: Callable[[Resealed], None] = lambda _: None) -> Resealed:
    """Encrypt the store with the first of its keys, whether it is now in the clear or under another of them."""
    database, keyring = store.database, own_keyring(store)
    keyring.encrypts_existing = True
    done = Resealed(next(iter(keyring.keys)))
    if ticket := await database.write(keyring.begin_resealing):
        for column in SEALED + BLINDED:
            async for _ in _Pass(store, column, done).batches():
                on_progress(done)
        await database.write(lambda tx: keyring.end_resealing(tx, ticket))
    await database.reclaim()  # Also if nothing was left to do: an earlier try may have been stopped just before this.
    done.in_the_clear = [row[0] for row in await database.read(lambda tx: tx.rows(_IN_THE_CLEAR))]
    return done


class _Pass:
    """Over one column, in the order of its index."""

    def __init__(self, store: Store, column: Column, done: Resealed) -> None:
        self._database, self._namespace = store.database, store.namespace
        self._column = column
        self._done = done
        self._order = ", ".join(column.row)
        self._last: Row = ()

    async def batches(self) -> AsyncIterator[None]:
        while page := await self._database.read(self._next_page):
            waiting = [(row, size) for row, size in page if size is not None]
            while waiting:
                room, rows = await self._database.make_room(), []
                while waiting and room > 0:
                    row, size = waiting.pop(0)
                    rows.append(row)
                    room -= size + _ROW_BYTES
                await self._rewrite(rows)
                yield
            self._last = page[-1][0]

    async def _next_page(self, tx: Transaction) -> list[tuple[Row, int | None]]:
        """Each row, with its size if it has yet to be rewritten."""
        table, name = self._column.table, self._column.name
        if not await has_table(tx, table):
            return []
        heading: int | bytes
        if self._column in BLINDED:
            size, heading = f"CASE WHEN {name} >= $2 THEN 0 END", 0
        else:
            size, heading = f"CASE WHEN substr({name}, 1, {HEADING_BYTES}) <> $2 THEN length({name}) END", _heading(tx)
        after = f"AND ({self._order}) > ({self._parameters(3)})" if self._last else ""
        sql = f"""SELECT {size}, {self._order} FROM {table} WHERE namespace = $1 {after}
                  ORDER BY {self._order} LIMIT {_PAGE_ROWS}"""
        return [(tuple(row), size) for size, *row in await tx.rows(sql, self._namespace, heading, *self._last)]

    def _parameters(self, first: int) -> str:
        return ", ".join(f"${number}" for number, _ in enumerate(self._column.row, first))

    async def _rewrite(self, rows: list[Row]) -> None:
        async def rewrite(tx: Transaction) -> list[Row]:
            return [row for row in rows if not await self._rewrite_row(tx, row)]

        damaged = await self._database.write(rewrite)
        self._done.rows += len(rows) - len(damaged)
        self._done.damaged += [" ".join(map(str, (self._column.table, *row))) for row in damaged]

    async def _rewrite_row(self, tx: Transaction, row: Row) -> bool:
        """Return False if it is damaged. It is read again here, since it may have changed or gone."""
        column, sealer = self._column, tx.sealer
        assert isinstance(sealer, EncryptingSealer)
        where = f"WHERE namespace = $1 AND ({self._order}) = ({self._parameters(2)})"
        wanted = ", ".join((column.name, "checksum" if column.checksum else "0", *column.place))
        for old, old_checksum, *place in await tx.rows(
            f"SELECT {wanted} FROM {column.table} {where} FOR UPDATE", self._namespace, *row
        ):
            values: dict[str, int | bytes] = {}
            if column in BLINDED:
                values[column.name] = sealer.blind(old) if old >= 0 else old
            else:
                try:
                    new = values[column.name] = sealer.reseal(old, column.table, *place)
                except ValueError:
                    return False
                if column.checksum:  # A checksum that was wrong stays wrong.
                    values["checksum"] = checksum(new) ^ checksum(old) ^ old_checksum
            changes = ", ".join(f"{name} = ${number}" for number, name in enumerate(values, 2 + len(row)))
            await tx.execute(f"UPDATE {column.table} SET {changes} {where}", self._namespace, *row, *values.values())
        return True


def _heading(tx: Transaction) -> bytes:
    assert isinstance(tx.sealer, EncryptingSealer)
    return tx.sealer.heading
