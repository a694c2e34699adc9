"""Writing into a thread's turn the state that it has so far read from the turn before, so that that one can go."""

from collections import defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from waypost.errors import WorkflowStoreError
from waypost.history.attachments import revive
from waypost.history.format import UnknownFormat, encode_changes
from waypost.stores import attachments
from waypost.stores.database import Transaction
from waypost.stores.journal import rewrite_entry, stand_alone
from waypost.stores.log import Entry, Log, fetch_log


async def heirs_of(tx: Transaction, namespace: str, run_ids: list[str]) -> dict[str, list[str]]:
    """By each of these runs, the others that start from its state."""
    sql = "SELECT inherits, run_id FROM waypost_runs WHERE namespace = $1 AND inherits = ANY($2) FOR UPDATE"
    heirs, doomed = defaultdict(list), set(run_ids)
    for run_id, heir in await tx.rows(sql, namespace, tx.array(run_ids)) if run_ids else ():
        if heir not in doomed:
            heirs[run_id].append(heir)
    return heirs


@dataclass(frozen=True, slots=True)
class Handover:
    entries: list[tuple[Entry, bytes]]  # Those that refer to the turn before, each with its new content.
    attachments: set[str]

    @classmethod
    def of(cls, log: Log) -> "Handover | None":
        """None if damage, to it or to an earlier run, makes it impossible. It then goes on reading as damaged."""
        try:
            with log.reading():
                joins = [(entry, changes) for entry, changes in log.changes() if any(c.inherits for c in changes)]
                state = log.inherited()
        except WorkflowStoreError as error:
            if isinstance(error.__cause__, UnknownFormat):  # It is sound, and a newer Waypost can keep it so.
                raise
            return None
        if state is None:  # The previous run is gone.
            return None
        entries = [
            (entry, encode_changes([replace(c, inherits=None, inherited=state) if c.inherits else c for c in changes]))
            for entry, changes in joins
        ]
        return cls(entries, {each.digest for each in revive(state)})

    @property
    def size(self) -> int:
        return sum(len(content) for _, content in self.entries)


async def hand_over(tx: Transaction, namespace: str, run_id: str, planned: Handover | None) -> None:
    """For a run that is locked. What was `planned` before that is used if its entries have not changed since."""
    handover = planned
    sql = "SELECT data FROM waypost_entries WHERE namespace = $1 AND run_id = $2 AND sequence = $3"
    for entry, _ in planned.entries if planned else ():
        if [row[0] for row in await tx.rows(sql, namespace, run_id, entry.sequence)] != [entry.data]:
            handover = None
    if handover is None and (log := await fetch_log(tx, namespace, run_id, whole=True)):
        handover = Handover.of(log)
    if handover:
        await attachments.add_uses(tx, namespace, run_id, handover.attachments)
        for entry, content in handover.entries:
            await rewrite_entry(tx, namespace, run_id, entry.sequence, content, entry.previous, entry.sequence)
        await stand_alone(tx, namespace, run_id)
