"""Reading all that a store holds of each run, to find damage before the run is needed. It changes nothing."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from waypost.errors import WorkflowStoreError
from waypost.history.checkpoint import FINISHED, WorkflowInterrupt
from waypost.history.format import decode_changes
from waypost.history.replay import Replay
from waypost.history.run import Run
from waypost.history.values import JsonObject, same
from waypost.stores import attachments
from waypost.stores.database import Row, Transaction
from waypost.stores.log import Log, fetch_entries, fetch_log
from waypost.stores.store import Store

_STATES_KEPT = 1000

_HEADLESS = """
    SELECT DISTINCT run_id FROM waypost_entries e WHERE namespace = $1
    AND NOT EXISTS (SELECT 1 FROM waypost_runs r WHERE r.namespace = $1 AND r.run_id = e.run_id)
    AND NOT EXISTS (SELECT 1 FROM waypost_remains d WHERE d.namespace = $1 AND d.run_id = e.run_id)"""


@dataclass(slots=True)
class Verification:
    runs: int = 0  # How many were read.
    damaged: dict[str, str] = field(default_factory=dict)  # What is wrong, by run id.
    problems: list[str] = field(default_factory=list)  # Of the database itself.

    @property
    def is_sound(self) -> bool:
        return not (self.damaged or self.problems)


@dataclass(slots=True)
class _Records:
    """Of one run, as of one moment."""

    status: str
    digest: str
    inherits: str | None
    log: Log
    from_snapshot: Log | None
    inbox: Sequence[Row]
    attachments: set[str]


async def verify(store: Store) -> Verification:
    return await _Verifier(store).verify()


class _Verifier:
    def __init__(self, store: Store) -> None:
        self._store, self._database, self._namespace = store, store.database, store.namespace
        self._states: dict[str, JsonObject] = {}  # Of threads' latest turns, so that a thread is read only once.
        self._sound: set[str] = set()  # The digests of definitions and attachments, which runs share.

    async def verify(self) -> Verification:
        await self._is_reachable()
        found = Verification(problems=await self._database.check())
        try:
            sql = "SELECT run_id FROM waypost_runs WHERE namespace = $1 ORDER BY position"
            runs = await self._database.read(lambda tx: tx.rows(sql, self._namespace))
        except WorkflowStoreError as error:
            await self._is_reachable()
            found.problems.append(f"The runs cannot be listed. {error}")
            return found
        for (run_id,) in runs:
            try:
                found.runs += await self._check(run_id)
            except WorkflowStoreError as error:
                await self._is_reachable()
                found.runs, found.damaged[run_id] = found.runs + 1, str(error)
        if not found.problems:
            for (run_id,) in await self._database.read(lambda tx: tx.rows(_HEADLESS, self._namespace)):
                found.damaged[run_id] = f"Run {run_id} has a log, but its row in waypost_runs is missing."
        return found

    async def _is_reachable(self) -> None:
        """An outage, or a key that is wrong, is an error of the call and no damage."""
        await self._database.read(lambda tx: tx.rows("SELECT 1"))

    async def _check(self, run_id: str) -> bool:
        """Return False if it was deleted meanwhile."""
        records = await self._database.read(lambda tx: self._fetch(tx, run_id))
        if records is None:
            return False
        log = records.log
        inherited = log.inherited() if log.ancestors else self._states.get(records.inherits or "")
        replay = log.replay(Replay(inherited=inherited))
        with log.reading():
            run = replay.run()
            _compare(run, records)
        if run.header.thread_id is not None and run.status == "completed":
            self._states.pop(records.inherits or "", None)
            self._states[run_id] = run.state
            if len(self._states) > _STATES_KEPT:
                del self._states[next(iter(self._states))]
        if records.digest not in self._sound:
            await self._store.journal.shape(records.digest)
            self._sound.add(records.digest)
        for digest in sorted(records.attachments - self._sound):
            await self._check_attachment(run_id, digest)
        return True

    async def _fetch(self, tx: Transaction, run_id: str) -> _Records | None:
        namespace, its = self._namespace, "WHERE namespace = $1 AND run_id = $2"
        heads = await tx.rows(f"SELECT sequence, status, digest, inherits FROM waypost_runs {its}", namespace, run_id)
        if not heads:
            return None
        sequence, status, digest, inherits = heads[0]
        log = (
            None if inherits is None or inherits in self._states else await fetch_log(tx, namespace, run_id, whole=True)
        )
        log = log or Log(tx.sealer, run_id, sequence, await fetch_entries(tx, namespace, run_id, -1))
        has_snapshot = await tx.rows(f"SELECT 1 FROM waypost_snapshots {its}", namespace, run_id)
        from_snapshot = await fetch_log(tx, namespace, run_id, shed_too=True) if has_snapshot else None
        inbox = await tx.rows(f"SELECT interrupt_id, data FROM waypost_interrupts {its}", namespace, run_id)
        used = await attachments.used_by(tx, namespace, [run_id])
        return _Records(status, digest, inherits, log, from_snapshot, inbox, used)

    async def _check_attachment(self, run_id: str, digest: str) -> None:
        async def is_sound(tx: Transaction) -> bool:
            hashed = hashlib.sha256()
            for number in itertools.count():
                if (chunk := await attachments.get_chunk(tx, self._namespace, digest, number)) is None:
                    break
                hashed.update(chunk)
            if hashed.hexdigest() == digest:
                self._sound.add(digest)
            sql = "SELECT 1 FROM waypost_runs WHERE namespace = $1 AND run_id = $2"
            is_used = digest in await attachments.used_by(tx, self._namespace, [run_id])
            return digest in self._sound or not (is_used and await tx.rows(sql, self._namespace, run_id))

        if not await self._database.read(is_sound):
            raise WorkflowStoreError(f"The attachment {digest} is damaged in the store. Restore it from a backup.")


def _compare(run: Run, records: _Records) -> None:
    """The log is the truth, and all else must agree with it. Raises `ValueError`."""
    log = records.log
    if run.status != records.status:
        raise ValueError(f"it is listed as {records.status}, and its log says {run.status}")
    if records.from_snapshot and (snapshot := records.from_snapshot.snapshot):
        if decode_changes(records.from_snapshot.content(snapshot), log.run_id)[0].sequence != snapshot.sequence:
            raise ValueError(f"its snapshot is not that of sequence {snapshot.sequence}")
        short = records.from_snapshot.run()
        has_nodes = short.nodes.items() <= run.nodes.items() if short.shed else short.nodes == run.nodes
        if not (short.status == run.status and has_nodes and same(short.state, run.state)):
            raise ValueError("its snapshot disagrees with its log")
    asked = set() if run.status in FINISHED else set(run.interrupts)
    if asked != {row[0] for row in records.inbox}:
        raise ValueError("the inbox does not have the questions that its log has open")
    for interrupt_id, blob in records.inbox:
        try:
            content = log.sealer.open(blob, "waypost_interrupts", log.run_id)
            copy = msgspec.json.decode(content, type=WorkflowInterrupt)
        except (ValueError, msgspec.DecodeError):
            copy = None
        if copy != run.interrupts[interrupt_id]:
            raise ValueError(f"the inbox's copy of its question {interrupt_id} is not the one in its log")
