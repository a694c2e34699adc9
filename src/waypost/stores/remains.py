"""The second half of a deletion: the rows of runs that are already gone.

A run goes in one short transaction, which deletes its head and notes it in `waypost_remains`. Its log and attachments
can be of any size, so they follow a batch at a time. Nothing reads them meanwhile, since every read starts at a head.
"""

from waypost.stores import attachments
from waypost.stores.database import Transaction

_RUNS_AT_ONCE = 200
_ROWS_AT_ONCE = 4000
_ROW_BYTES = 500  # What deleting a row costs beside its blob.
_LOGS = (("waypost_snapshots", "changes"), ("waypost_entries", "data"))


async def exist(tx: Transaction, namespace: str) -> bool:
    return bool(await tx.rows("SELECT 1 FROM waypost_remains WHERE namespace = $1 LIMIT 1", namespace))


async def log_bytes(tx: Transaction, namespace: str, run_ids: list[str]) -> int:
    size = 0
    for table, column in _LOGS if run_ids else ():
        sql = f"SELECT SUM(LENGTH({column})) FROM {table} WHERE namespace = $1 AND run_id = ANY($2)"
        size += int((await tx.rows(sql, namespace, tx.array(run_ids)))[0][0] or 0)
    return size


async def sweep(tx: Transaction, namespace: str, room: int) -> bool:
    """Delete about `room` bytes, and at least one row. Return whether more may be left."""
    sql = f"SELECT run_id FROM waypost_remains WHERE namespace = $1 ORDER BY run_id LIMIT {_RUNS_AT_ONCE} FOR UPDATE"
    run_ids = [row[0] for row in await tx.rows(sql, namespace)]
    if not run_ids:
        return False
    for table, column in _LOGS:
        if (room := await _delete_some(tx, namespace, run_ids, table, column, room)) <= 0:
            return True
    for digest in sorted(await attachments.used_by(tx, namespace, run_ids)):
        if (room := await attachments.release_some(tx, namespace, run_ids, digest, room - _ROW_BYTES)) <= 0:
            return True
    sql = "DELETE FROM waypost_remains WHERE namespace = $1 AND run_id = ANY($2)"
    await tx.execute(sql, namespace, tx.array(run_ids))
    return await exist(tx, namespace)


async def sweep_all(tx: Transaction, namespace: str) -> None:
    """Before a run is copied in, since it may be one that was just deleted, and bring the same ids."""
    while await sweep(tx, namespace, 2**62):
        pass


async def _delete_some(tx: Transaction, namespace: str, run_ids: list[str], table: str, column: str, room: int) -> int:
    """Return the room that is left, which is none if rows may be."""
    theirs = f"FROM {table} WHERE namespace = $1 AND run_id = ANY($2)"
    sql = f"SELECT run_id, sequence, LENGTH({column}) {theirs} ORDER BY run_id, sequence LIMIT {_ROWS_AT_ONCE}"
    rows = await tx.rows(sql, namespace, tx.array(run_ids))
    last: dict[str, int] = {}
    for run_id, sequence, size in rows:
        last[run_id] = sequence
        if (room := room - size - _ROW_BYTES) <= 0:
            break
    if last:
        sql = f"DELETE FROM {table} WHERE namespace = $1 AND run_id = $2 AND sequence <= $3"
        await tx.execute(sql, namespace, *last.popitem())
    if last:
        await tx.execute(f"DELETE {theirs}", namespace, tx.array(last))
    return 0 if len(rows) == _ROWS_AT_ONCE else room
