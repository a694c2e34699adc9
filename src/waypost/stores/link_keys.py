"""The keys that sign links to questions. They are in the store, so that every process on it has them."""

import secrets

from waypost.errors import WorkflowStoreError
from waypost.stores.database import Transaction


def _opened(tx: Transaction, blob: bytes) -> bytes:
    try:
        return tx.sealer.open(blob, "waypost_link_keys")
    except ValueError as error:
        raise WorkflowStoreError(f"A key that signs links is damaged in the store: {error}. Rotate it.") from None


async def valid(tx: Transaction, namespace: str, now_ms: int) -> list[bytes]:
    """The keys whose links are accepted."""
    sql = "SELECT signing_key FROM waypost_link_keys WHERE namespace = $1 AND (until_ms IS NULL OR until_ms > $2)"
    return [_opened(tx, row[0]) for row in await tx.rows(sql, namespace, now_ms)]


async def current(tx: Transaction, namespace: str) -> bytes | None:
    """The key that signs new links."""
    sql = "SELECT signing_key FROM waypost_link_keys WHERE namespace = $1 AND until_ms IS NULL"
    return next((_opened(tx, row[0]) for row in await tx.rows(sql, namespace)), None)


async def create(tx: Transaction, namespace: str) -> bytes:
    """The current key, which is made if there is none."""
    await tx.lock(f"link keys {namespace}")
    if not (key := await current(tx, namespace)):
        key = secrets.token_bytes(32)
        sealed = tx.sealer.seal(key, "waypost_link_keys")
        await tx.execute("INSERT INTO waypost_link_keys VALUES ($1, $2, NULL)", namespace, sealed)
    return key


async def retire(tx: Transaction, namespace: str, now_ms: int, grace_ms: int) -> None:
    """No key so far signs another link, or is accepted after the grace."""
    await tx.lock(f"link keys {namespace}")
    sql = "UPDATE waypost_link_keys SET until_ms = $2 WHERE namespace = $1 AND (until_ms IS NULL OR until_ms > $2)"
    await tx.execute(sql, namespace, now_ms + grace_ms)
    await tx.execute("DELETE FROM waypost_link_keys WHERE namespace = $1 AND until_ms <= $2", namespace, now_ms)
