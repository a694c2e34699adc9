"""Reading a run's log. Rows are fetched in a transaction, and checked and folded outside it."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from waypost.errors import ValidationError, WorkflowStoreError
from waypost.history.attachments import Source
from waypost.history.format import Change, UnknownFormat, decode_changes
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.tables import clone
from waypost.history.values import JsonObject
from waypost.stores.commit import checksum
from waypost.stores.database import Row, Transaction
from waypost.stores.sealing.sealer import Sealer


class Entry(NamedTuple):
    previous: int
    sequence: int
    checksum: int
    data: bytes  # As it is stored.
    position: int = 0


@dataclass(slots=True)
class Log:
    """A run's entries after `start`, up to its head."""

    sealer: Sealer
    run_id: str
    head: int
    entries: Sequence[Entry]
    start: int = -1
    snapshot: Entry | None = None
    ancestors: "list[Log]" = field(default_factory=list)  # The runs whose state it inherits, oldest first.
    source: Source | None = None  # Of its attachments. Give it wherever the run's values reach user code.
    size: int = 0  # Of the entries' JSON, once `changes` has read them all.
    snapshot_size: int = 0  # Likewise, once `steps` has begun.

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except UnknownFormat as error:
            raise WorkflowStoreError(
                f"Run {self.run_id} was written by a newer Waypost: {error}. Upgrade Waypost to read it."
            ) from error
        except (msgspec.DecodeError, ValidationError, LookupError, TypeError, ValueError) as error:
            raise WorkflowStoreError(
                f"Run {self.run_id} is damaged in the store: {error}. Restore it from a backup, or delete it."
            ) from error

    def changes(self) -> Iterator[tuple[Entry, list[Change]]]:
        sequence, size = self.start, 0
        for entry in self.entries:
            if entry.previous != sequence:
                raise LookupError(f"the record after sequence {sequence} is missing")
            content = self.content(entry)
            yield entry, decode_changes(content, self.run_id, self.source)
            sequence, size = entry.sequence, size + len(content)
        if sequence != self.head:
            raise LookupError(f"the record after sequence {sequence} is missing")
        self.size = size

    def content(self, entry: Entry) -> bytes:
        """The JSON of one of its entries, or of its snapshot."""
        if not isinstance(entry.data, bytes) or checksum(entry.data) != entry.checksum:
            raise ValueError(f"the record at sequence {entry.sequence} does not match its checksum")
        try:
            if entry is self.snapshot:
                return self.sealer.open(entry.data, "waypost_snapshots", self.run_id, entry.sequence)
            return self.sealer.open(entry.data, "waypost_entries", self.run_id, entry.previous, entry.sequence)
        except ValueError as error:
            raise ValueError(f"the record at sequence {entry.sequence} does not open, as {error}") from None

    def inherited(self) -> JsonObject | None:
        state = None
        for ancestor in self.ancestors:
            ancestor.source = self.source
            state = ancestor.replay(Replay(inherited=state)).run().state
        return state

    def steps(self, replay: Replay | None = None) -> Iterator[tuple[Entry, Change, Replay]]:
        """Each change, with the one replay as it stands after that change."""
        replay = replay or Replay(inherited=self.inherited())
        with self.reading():
            if self.snapshot:
                content = self.content(self.snapshot)
                self.snapshot_size = len(content)
                replay.apply(*decode_changes(content, self.run_id, self.source))
            for entry, changes in self.changes():
                for change in changes:
                    replay.apply(change)
                    yield entry, change, replay

    def replay(self, replay: Replay | None = None) -> Replay:
        replay = replay or Replay(inherited=self.inherited())
        for _ in self.steps(replay):
            pass
        return replay

    def run(self, known: Run | None = None) -> Run:
        """The run at its head. If the entries go on from `known`, a copy of that is brought up to date."""
        known = clone(known) if known and known.sequence == self.start and not self.snapshot else None
        log_bytes = known.log_bytes if known else 0
        replay = self.replay(Replay(known, self.inherited()))
        with self.reading():
            run = replay.run()
        run.log_bytes = log_bytes + self.size
        return run


async def fetch_log(
    tx: Transaction,
    namespace: str,
    run_id: str,
    *,
    after: Run | None = None,
    whole: bool = False,
    shed_too: bool = False,
    source: Source | None = None,
) -> Log | None:
    """From the latest snapshot; or from the run `after`; or the `whole` history.

    Without `shed_too`, a snapshot that lacks laps or visits is passed over.
    """
    sql = "SELECT sequence, inherits FROM waypost_runs WHERE namespace = $1 AND run_id = $2"
    heads = await tx.rows(sql, namespace, run_id)
    if not heads:
        return None
    log = Log(tx.sealer, run_id, heads[0][0], [], after.sequence if after else -1, source=source)
    if not after and not whole and (snapshot := await fetch_snapshot(tx, namespace, run_id, shed_too=shed_too)):
        log.start, log.snapshot = snapshot.sequence, snapshot
    log.entries = await fetch_entries(tx, namespace, run_id, log.start)
    if after and log.entries and log.entries[0].previous != log.start:
        return await fetch_log(tx, namespace, run_id, source=source)  # It was compacted meanwhile.
    if heads[0][1] is not None and not (after and after.joined_thread):
        log.ancestors = await fetch_ancestors(tx, namespace, heads[0][1])
    return log


async def fetch_logs(tx: Transaction, namespace: str, run_ids: Collection[str], source: Source) -> dict[str, Log]:
    """Of those that are stored. Most are short and stand alone, and two queries read all of these."""
    sql = """SELECT run_id, sequence, inherits IS NULL AND (
                 SELECT 1 FROM waypost_snapshots s WHERE s.namespace = $1 AND s.run_id = r.run_id) IS NULL
             FROM waypost_runs r WHERE namespace = $1 AND run_id = ANY($2)"""
    heads = await tx.rows(sql, namespace, tx.array(run_ids))
    entries: dict[str, list[Entry]] = {run_id: [] for run_id, _, is_plain in heads if is_plain}
    sql = """SELECT run_id, previous_sequence, sequence, checksum, data, position FROM waypost_entries
             WHERE namespace = $1 AND run_id = ANY($2) ORDER BY run_id, sequence"""
    for run_id, *entry in await tx.rows(sql, namespace, tx.array(entries)) if entries else ():
        entries[run_id].append(Entry(*entry))
    logs = {}
    for run_id, head, is_plain in heads:
        if is_plain:
            logs[run_id] = Log(tx.sealer, run_id, head, entries[run_id], source=source)
        elif log := await fetch_log(tx, namespace, run_id, source=source):
            logs[run_id] = log
    return logs


async def fetch_snapshot(tx: Transaction, namespace: str, run_id: str, *, shed_too: bool) -> Entry | None:
    sql = """SELECT sequence, checksum, changes FROM waypost_snapshots
             WHERE namespace = $1 AND run_id = $2 AND has_shed <= $3"""
    return next((Entry(-1, *row) for row in await tx.rows(sql, namespace, run_id, int(shed_too))), None)


async def fetch_entries(tx: Transaction, namespace: str, run_id: str, after: int) -> list[Entry]:
    sql = """SELECT previous_sequence, sequence, checksum, data, position FROM waypost_entries
             WHERE namespace = $1 AND run_id = $2 AND sequence > $3 ORDER BY sequence"""
    return [Entry(*row) for row in await tx.rows(sql, namespace, run_id, after)]


async def fetch_ancestors(tx: Transaction, namespace: str, parent: str, known: str | None = None) -> list[Log]:
    """Oldest first. If the line comes to the run `known`, it begins there, with only that run's last entry."""
    rows: Sequence[Row] = await tx.rows(
        """WITH RECURSIVE line (depth, run_id, head, inherits) AS (
               SELECT 0, run_id, sequence, inherits FROM waypost_runs WHERE namespace = $1 AND run_id = $2
               UNION ALL
               SELECT depth + 1, r.run_id, r.sequence, r.inherits
               FROM line CROSS JOIN waypost_runs r WHERE r.namespace = $1 AND r.run_id = line.inherits
               AND line.run_id <> $3)
           SELECT line.run_id, head, previous_sequence, sequence, checksum, data
           FROM line LEFT JOIN waypost_entries e ON e.namespace = $1 AND e.run_id = line.run_id
           AND e.sequence >= CASE WHEN line.run_id = $3 THEN head ELSE 0 END
           ORDER BY depth DESC, sequence""",
        namespace,
        parent,
        known or "",
    )
    entries: dict[tuple[str, int], list[Entry]] = {}
    for run_id, head, *entry in rows:
        found = entries.setdefault((run_id, head), [])
        if entry[0] is not None:  # A run that has lost all its entries must read as damaged, not be passed over.
            found.append(Entry(*entry))
    return [Log(tx.sealer, run_id, head, each) for (run_id, head), each in entries.items()]


async def locate(tx: Transaction, namespace: str, checkpoint_id: str) -> tuple[str, int] | None:
    """The run and the sequence that a checkpoint id would mean. That sequence may have been deleted."""
    sql = "SELECT run_id, sequence FROM waypost_entries WHERE namespace = $1 AND checkpoint_id = $2"
    for row in await tx.rows(sql, namespace, checkpoint_id):
        return row[0], row[1]
    run_id, _, number = checkpoint_id.rpartition("@")
    if not (number.isascii() and number.isdigit() and len(number) < 16 and str(int(number)) == number):
        return None
    # `RUN@N` also finds a checkpoint that has an id of its own, since a loaded run knows only its sequence.
    sql = "SELECT 1 FROM waypost_runs WHERE namespace = $1 AND run_id = $2 AND sequence >= $3"
    return (run_id, int(number)) if await tx.rows(sql, namespace, run_id, int(number)) else None
