"""Taking runs of format 1 into the tables of labels and spending.

That means reading every log, which would make a migration hold a large store for long. So the first query that needs
those tables does it, a batch at a time.
"""

import contextlib

from waypost.errors import WorkflowStoreError
from waypost.stores import journal
from waypost.stores.commit import usage_in
from waypost.stores.database import Database, Transaction
from waypost.stores.labels import encode_labels
from waypost.stores.log import fetch_log

_BATCH = 100
_UNINDEXED = "SELECT run_id, sequence FROM waypost_unindexed WHERE namespace = $1 ORDER BY run_id LIMIT $2"


async def catch_up(database: Database, namespace: str) -> None:
    async def is_behind(tx: Transaction) -> bool:
        if tx.format_version < 2:
            raise WorkflowStoreError(
                f"The store {database.label} is in format 1, which has no index of metadata or spending. "
                "Stop its processes of Waypost 0.1, and run: waypost migrate"
            )
        return bool(await tx.rows(_UNINDEXED, namespace, 1))

    while await database.read(is_behind):
        await database.write(lambda tx: _take_in_batch(tx, namespace))


async def _take_in_batch(tx: Transaction, namespace: str) -> None:
    for run_id, sequence in await tx.rows(f"{_UNINDEXED} FOR UPDATE", namespace, _BATCH):
        await tx.execute("DELETE FROM waypost_unindexed WHERE namespace = $1 AND run_id = $2", namespace, run_id)
        if (log := await fetch_log(tx, namespace, run_id, whole=True)) is None:
            continue
        labels, spent = None, []
        with contextlib.suppress(WorkflowStoreError), log.reading():  # A damaged run must not spoil the others' lists.
            spent = [(each[-1].at_ms, usage_in(each)) for entry, each in log.changes() if entry.sequence <= sequence]
            labels = encode_labels(log.run().header.metadata, tx.sealer)
        if labels:
            await journal.write_labels(tx, namespace, run_id, labels)
        for at_ms, usage in spent:
            if usage:
                await journal.write_spending(tx, namespace, run_id, at_ms, usage)
