"""One open question, read from the inbox, so that answering it need not load its run."""

import contextlib

import msgspec

from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.records import Header
from waypost.history.run import Run
from waypost.stores.database import Transaction

# An answer to one of these depends on nothing else in the run, and changes nothing else in it.
_SELF_CONTAINED = ("gate", "visits", "question", "suspension")


async def fetch_question(tx: Transaction, namespace: str, run_id: str, interrupt_id: str) -> Run | None:
    """A run with only its head and this interrupt. None if that is not open, or if an answer needs more."""
    sql = """SELECT workflow_name, digest, sequence, status, i.data
             FROM waypost_interrupts i JOIN waypost_runs r ON r.namespace = i.namespace AND r.run_id = i.run_id
             WHERE i.namespace = $1 AND i.run_id = $2 AND i.interrupt_id = $3"""
    for name, digest, sequence, status, data in await tx.rows(sql, namespace, run_id, interrupt_id):
        with contextlib.suppress(ValueError, msgspec.DecodeError):  # If this copy is damaged, the log has the question.
            interrupt = msgspec.json.decode(tx.sealer.open(data, "waypost_interrupts", run_id), type=WorkflowInterrupt)
            if interrupt.interrupt_id == interrupt_id and interrupt.kind in _SELF_CONTAINED:
                return Run(Header(run_id, name, "", digest), sequence, status, interrupts={interrupt_id: interrupt})
    return None
