"""Long runs and threads that this process has read lately, so that reading one again folds only what is new.

Nothing here is trusted. It is made only from stored entries, and each read first checks, in its own transaction, that
the store still has the very entry at which the copy ends. So a run that was deleted, compacted or restored from a
backup is never served from memory.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from waypost.history.attachments import Source
from waypost.history.paths import is_undo
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.tables import clone
from waypost.history.values import JsonObject
from waypost.stores.database import Database, Transaction
from waypost.stores.log import Log, fetch_ancestors, fetch_entries, fetch_snapshot
from waypost.stores.shelf import SMALLEST_BYTES, Shelf

_THREAD_FLOOR_BYTES = 16 * 1024
_THREAD_GAIN = 6

_HEAD = """SELECT sequence, inherits, thread_id,
        (SELECT sequence FROM waypost_snapshots WHERE namespace = $1 AND run_id = $2 AND has_shed <= $4),
        (SELECT checksum FROM waypost_entries WHERE namespace = $1 AND run_id = $2 AND sequence = $3)
    FROM waypost_runs WHERE namespace = $1 AND run_id = $2"""


class Heritage(NamedTuple):
    """The state that a thread's turn has left."""

    run_id: str
    checksum: int  # Of that run's last entry.
    state: JsonObject
    has_leftovers: bool  # The state does not tell all: a step made calls and did not complete, or work was undone.
    log_bytes: int  # What it takes to work the state out from the store.
    state_bytes: int  # When it was last measured.

    @property
    def is_worth_storing(self) -> bool:
        """Whether following the references from turn to turn has become much slower than reading a copy."""
        return self.log_bytes > _THREAD_FLOOR_BYTES + _THREAD_GAIN * self.state_bytes


class Line(NamedTuple):
    """A thread's turns, oldest first, after one whose state is known."""

    thread_id: str
    known: Heritage | None
    turns: list[Log]


class _Fetched(NamedTuple):
    log: Log
    snapshot_at: int | None
    line: Line | None = None
    goes_on: bool = False  # From the copy, instead of from the snapshot.


@dataclass(slots=True, eq=False)
class _Copy:
    replay: Replay
    snapshot_at: int | None  # A later snapshot is smaller than the copy has grown, and replaces it.
    snapshot_bytes: int = 0
    log_bytes: int = 0
    end: tuple[int, int] = (-1, 0)  # The sequence and the checksum of its last entry.


class Recent:
    def __init__(self, database: Database, namespace: str, source: Source, *, shed_too: bool) -> None:
        """Without `shed_too`, it gives only whole runs."""
        self._database, self._namespace, self._source = database, namespace, source
        self._shed_too = shed_too
        self._runs = Shelf[_Copy]()
        self._threads = Shelf[Heritage]()

    async def load(self, run_id: str) -> Run | None:
        """The run as it is now, for the caller to change."""
        while True:
            copy = self._runs.get(run_id)
            fetched = await self._database.read(lambda tx: self._fetch(tx, run_id, copy))  # noqa: B023
            shelved = self._runs.take(run_id)
            if fetched is None:
                return None
            if not fetched.goes_on:
                heritage = self.heritage(fetched.line) if fetched.line else None
                inherited = heritage.state if heritage else None
                return self._fold(_Copy(Replay(inherited=inherited), fetched.snapshot_at), fetched.log)
            if shelved and shelved is copy:
                log, done = fetched.log, copy.end[0]  # Another load may have folded some of it meanwhile.
                rest = [entry for entry in log.entries if entry.sequence > done]
                return self._fold(copy, replace(log, entries=rest, start=done, head=max(done, log.head)))
            if shelved:
                self._runs.put(run_id, shelved, shelved.snapshot_bytes + shelved.log_bytes)

    def forget(self, run_id: str) -> None:
        self._runs.take(run_id)

    async def _fetch(self, tx: Transaction, run_id: str, copy: _Copy | None) -> _Fetched | None:
        namespace, (known, checksum) = self._namespace, copy.end if copy else (-1, 0)
        heads = await tx.rows(_HEAD, namespace, run_id, known, int(self._shed_too))
        if not heads:
            return None
        head, inherits, thread_id, snapshot_at, stored_checksum = heads[0]
        log = Log(tx.sealer, run_id, head, [], source=self._source)
        if copy and (snapshot_at, stored_checksum) == (copy.snapshot_at, checksum):
            log.entries = await fetch_entries(tx, namespace, run_id, known) if head > known else []
            return _Fetched(log, snapshot_at, goes_on=True)
        if snapshot_at is not None and (snapshot := await fetch_snapshot(tx, namespace, run_id, shed_too=True)):
            log.start, log.snapshot = snapshot.sequence, snapshot
        log.entries = await fetch_entries(tx, namespace, run_id, log.start)
        return _Fetched(log, snapshot_at, None if inherits is None else await self.fetch_line(tx, thread_id, inherits))

    def _fold(self, copy: _Copy, log: Log) -> Run:
        with log.reading():
            run = log.replay(copy.replay).run()
        copy.log_bytes += log.size
        copy.snapshot_bytes += log.snapshot_size
        run.log_bytes, run.snapshot_bytes = copy.log_bytes, copy.snapshot_bytes
        if log.entries:
            copy.end = log.head, log.entries[-1].checksum
        size = copy.snapshot_bytes + copy.log_bytes
        awaits_thread = run.header.thread_id is not None and not run.joined_thread
        if size < SMALLEST_BYTES or copy.end[0] < 0 or awaits_thread:
            return run
        twin = clone(run)
        self._runs.put(log.run_id, copy, size)
        return twin

    async def fetch_line(self, tx: Transaction, thread_id: str, run_id: str) -> Line:
        """What it takes to work out the state that one of a thread's turns has left."""
        known = self._threads.get(thread_id)
        turns = await fetch_ancestors(tx, self._namespace, run_id, known.run_id if known else None)
        if not (known and turns and turns[0].run_id == known.run_id):
            return Line(thread_id, None, turns)
        if [entry.checksum for entry in turns[0].entries] == [known.checksum]:
            return Line(thread_id, known, turns[1:])
        return Line(thread_id, None, await fetch_ancestors(tx, self._namespace, run_id))

    def heritage(self, line: Line) -> Heritage | None:
        """None if the turn is not stored."""
        latest = line.known
        for turn in line.turns:
            turn.source = self._source
            with turn.reading():
                run = turn.replay(Replay(inherited=latest.state if latest else None)).run()
            log_bytes, state_bytes = (latest.log_bytes, latest.state_bytes) if latest else (0, 0)
            checksum, has_leftovers = turn.entries[-1].checksum, bool(run.records) or any(map(is_undo, run.nodes))
            latest = Heritage(turn.run_id, checksum, run.state, has_leftovers, log_bytes + turn.size, state_bytes)
        if latest is None:
            return None
        if latest.is_worth_storing:  # Unless the state has grown too. Measuring it is as slow as storing it.
            latest = latest._replace(state_bytes=len(msgspec.json.encode(latest.state)))
        self._threads.put(line.thread_id, latest, latest.log_bytes)
        return latest
