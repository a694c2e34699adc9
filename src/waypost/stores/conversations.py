"""A thread as a whole: its state and its turns."""

from dataclasses import dataclass
from typing import get_args

from waypost.history.checkpoint import WorkflowRunStatus, WorkflowState
from waypost.history.values import copy
from waypost.stores import listing
from waypost.stores.database import Transaction
from waypost.stores.listing import RunSummary
from waypost.stores.log import Log, fetch_log
from waypost.stores.runs import last_completed
from waypost.stores.store import Store

_ALL = 2**53


@dataclass(frozen=True, slots=True)
class WorkflowThread:
    thread_id: str
    state: WorkflowState  # What its last completed turn left, and the next will start from.
    turns: list[RunSummary]  # Oldest first.


async def read_thread(store: Store, thread_id: str) -> WorkflowThread:
    namespace, statuses = store.namespace, get_args(WorkflowRunStatus)

    async def fetch(tx: Transaction) -> tuple[list[RunSummary], Log | None]:
        turns = await listing.runs(tx, namespace, statuses=statuses, thread_id=thread_id, limit=_ALL)
        last = await last_completed(tx, namespace, thread_id)
        return turns[::-1], await fetch_log(tx, namespace, last, source=store.journal.attachments) if last else None

    turns, log = await store.database.read(fetch)
    return WorkflowThread(thread_id, copy(log.run().state) if log else {}, turns)
