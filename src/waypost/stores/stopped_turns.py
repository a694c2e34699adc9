"""The turns of a thread that failed or were cancelled since its last completed one."""

from waypost.history.records import Header
from waypost.stores.commit import retry_key
from waypost.stores.database import Transaction


async def stopped_turns(tx: Transaction, namespace: str, header: Header) -> list[str]:
    """Their ids, newest first. A turn that was retried is left out, since its retry has all that it did.

    For a run that is unfinished, so are the turns that were cancelled in the queue behind it. They follow it.
    """
    rows = await tx.rows(
        """SELECT run_id, idempotency_key FROM waypost_runs
           WHERE namespace = $1 AND thread_id = $2 AND status IN ('failed', 'cancelled') AND position > COALESCE((
               SELECT position FROM waypost_runs WHERE namespace = $1 AND thread_id = $2 AND status = 'completed'
               ORDER BY position DESC LIMIT 1), -1)
           AND position <= COALESCE((
               SELECT position FROM waypost_runs WHERE namespace = $1 AND run_id = $3
               AND status || '' IN ('running', 'suspended')), position)
           ORDER BY position DESC""",
        namespace,
        header.thread_id,
        header.run_id,
    )
    keys = {key for _, key in rows}
    return [run_id for run_id, _ in rows if retry_key(run_id) not in keys]
