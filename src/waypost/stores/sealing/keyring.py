"""The keys that a process was given, held against those that its store needs.

An encrypted namespace has one row in `waypost_keys`, which names the key to write with. Every write looks at that row
in its own transaction, and the row changes only while no write is under way. So from that moment on, nothing is stored
in the clear or under an earlier key, not even by a process that was already running.
"""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import msgspec
from msgspec import Struct

from waypost.errors import WorkflowStoreError
from waypost.stores.sealing.columns import SEALED
from waypost.stores.sealing.keys import KEY_VARIABLE, Key
from waypost.stores.sealing.sealer import CLEAR, EncryptingSealer, Sealer

_ROW = "SELECT key_id, state FROM waypost_keys WHERE namespace = $1"
# It locks no row, so writers never wait for each other. Its lock on the table keeps `_ALONE` waiting.
_ROW_HELD = f"{_ROW} AND NOT EXISTS (SELECT 1 FROM waypost_keys WHERE FALSE FOR SHARE)"
_ALONE = "LOCK TABLE waypost_keys IN EXCLUSIVE MODE"


class Statements(Protocol):
    async def rows(self, sql: str, *args: object) -> Sequence[Sequence[Any]]: ...

    async def execute(self, sql: str, *args: object) -> int: ...


class KeyState(Struct, frozen=True, forbid_unknown_fields=True):
    """It is stored encrypted, so only a holder of the key can declare that rows in the clear are to be trusted."""

    hash_key: bytes  # For `Sealer.blind`. It outlasts rotations, since a stored hash cannot be made again.
    earlier: tuple[str, ...] = ()  # The keys that rows may still be under.
    has_clear: bool = False

    @property
    def is_settled(self) -> bool:
        return not (self.earlier or self.has_clear)


class _Opened(NamedTuple):
    blob: bytes
    state: KeyState
    sealer: EncryptingSealer


async def has_table(tx: Statements, table: str) -> bool:
    """That of Microsoft Agent Framework's checkpoints is created only when it is needed."""
    return bool(await tx.rows(f"SELECT 1 WHERE to_regclass('{table}') IS NOT NULL"))


class Keyring:
    def __init__(self, keys: Sequence[Key], namespace: str, label: str) -> None:
        self.keys = {key.id: key for key in keys}
        self.encrypts_existing = False  # Whether a store that has data in the clear is taken over, or refused.
        self._namespace = namespace
        self._store = f"The store {label}" + ("" if namespace == "default" else f" (namespace {namespace})")
        self._opened: _Opened | None = None
        self._seen_clear = False

    @property
    def likely_sealer(self) -> Sealer | None:
        """For a commit's fast path, which is refused if the store's key is another."""
        if not self.keys:
            return CLEAR
        return self._opened.sealer if self._opened else None

    async def admit(self, tx: Statements, *, writes: bool) -> Sealer:
        """Return the transaction's sealer, or raise if this process lacks a key that the store needs."""
        if self._seen_clear and not writes:
            return CLEAR  # Should the store be encrypted later, each blob says so.
        # Two that held the table and then both wanted it alone would deadlock.
        may_be_first = bool(self.keys) and self._opened is None
        rows = await tx.rows(_ROW_HELD if writes and not may_be_first else _ROW, self._namespace)
        if not rows and not self.keys:
            self._seen_clear = True
            return CLEAR
        if not rows:
            return await self._take_over(tx) if writes else await self._before_first_write(tx)
        if writes and may_be_first:
            rows = await tx.rows(_ROW_HELD, self._namespace)
        return self._open(*rows[0]).sealer

    async def _before_first_write(self, tx: Statements) -> Sealer:
        has_clear = await self._has_data(tx)
        if has_clear and not self.encrypts_existing:
            raise WorkflowStoreError(
                f"{self._store} is not encrypted, and this process has a key. Encrypt the store with: waypost encrypt. "
                f"To use it in the clear, unset {KEY_VARIABLE} and give no key."
            )
        return EncryptingSealer([*self.keys.values()], has_clear=has_clear)

    async def _take_over(self, tx: Statements) -> Sealer:
        await tx.execute(_ALONE)
        if rows := await tx.rows(_ROW, self._namespace):
            return self._open(*rows[0]).sealer
        await self._before_first_write(tx)
        state = KeyState(secrets.token_bytes(32), has_clear=await self._has_data(tx))
        return (await self._save(tx, state)).sealer

    async def _has_data(self, tx: Statements) -> bool:
        for table in (column.table for column in SEALED):
            sql = f"SELECT 1 FROM {table} WHERE namespace = $1 LIMIT 1"
            if await has_table(tx, table) and await tx.rows(sql, self._namespace):
                return True
        return False

    def _open(self, key_id: str, blob: bytes) -> _Opened:
        if (opened := self._opened) and opened.blob == blob:
            return opened
        key = self._key(key_id, "is encrypted with")
        try:
            state = msgspec.json.decode(EncryptingSealer([key]).open(blob, "waypost_keys"), type=KeyState)
        except (ValueError, msgspec.DecodeError) as error:
            raise WorkflowStoreError(
                f"{self._store} has a damaged row in waypost_keys: {error}. Restore that row from a backup."
            ) from None
        earlier = [self._key(each, "is being rotated, and still has rows under") for each in state.earlier]
        sealer = EncryptingSealer([key, *earlier], state.hash_key, has_clear=state.has_clear)
        self._opened = opened = _Opened(blob, state, sealer)
        return opened

    def _key(self, key_id: str, relation: str) -> Key:
        if key_id not in self.keys:
            held = f"only key {' and '.join(self.keys)}" if self.keys else "no key"
            raise WorkflowStoreError(
                f"{self._store} {relation} key {key_id}, and this process has {held}. "
                f"Give it that key, in {KEY_VARIABLE} or as open_store's key=."
            )
        return self.keys[key_id]

    async def _save(self, tx: Statements, state: KeyState) -> _Opened:
        key = next(iter(self.keys.values()))
        blob = EncryptingSealer([key]).seal(msgspec.json.encode(state), "waypost_keys")
        sql = """INSERT INTO waypost_keys VALUES ($1, $2, $3)
                 ON CONFLICT (namespace) DO UPDATE SET key_id = excluded.key_id, state = excluded.state"""
        await tx.execute(sql, self._namespace, key.id, blob)
        return self._open(key.id, blob)

    async def begin_resealing(self, tx: Statements) -> bytes | None:
        """Make the first key the one to write with. If rows must follow, return the ticket for `end_resealing`."""
        await tx.execute(_ALONE)
        [(key_id, blob)] = await tx.rows(_ROW, self._namespace)
        opened, first = self._open(key_id, blob), next(iter(self.keys))
        if key_id != first:
            earlier = tuple(sorted({key_id, *opened.state.earlier} - {first}))
            opened = await self._save(tx, msgspec.structs.replace(opened.state, earlier=earlier))
        return None if opened.state.is_settled else opened.blob

    async def end_resealing(self, tx: Statements, ticket: bytes) -> None:
        """From now on, what is in the clear or under an earlier key counts as damaged."""
        await tx.execute(_ALONE)
        [(key_id, blob)] = await tx.rows(_ROW, self._namespace)
        state = self._open(key_id, blob).state
        if blob == ticket:
            await self._save(tx, KeyState(state.hash_key))
        elif key_id != next(iter(self.keys)) or not state.is_settled:
            raise WorkflowStoreError(f"{self._store} had its key changed again meanwhile, to {key_id}.")
