"""The public store: the journal, seen as whole checkpoints."""

import builtins
import contextlib
import itertools
from collections.abc import Collection, Iterator
from typing import Any

from waypost.errors import WorkflowConflictError, WorkflowRunNotFoundError
from waypost.history import transitions
from waypost.history.attachments import Source
from waypost.history.checkpoint import (
    FINISHED,
    WorkflowCheckpoint,
    deserialize_workflow_checkpoint,
    serialize_workflow_checkpoint,
)
from waypost.history.checkpoints import checkpoints
from waypost.history.format import Change
from waypost.history.paths import static
from waypost.history.replay import Replay
from waypost.history.values import JsonObject, check_count, check_name, fingerprint
from waypost.stores import journal, leases, remains, retention
from waypost.stores.commit import Commit
from waypost.stores.database import Database, OnDatabase, Transaction, ever_true
from waypost.stores.leases import SqlLeaseManager
from waypost.stores.log import Log, fetch_log, locate
from waypost.stores.removal import Remover
from waypost.stores.runs import SqlJournal
from waypost.stores.sealing.keyring import Keyring
from waypost.stores.sealing.keys import GivenKeys, read_keys

_ENDINGS = {transitions.STEP_FINISH, transitions.STEP_SKIPPED, transitions.STEP_CANCELLED}


class Store(OnDatabase):
    """A built-in store. It is a `WorkflowCheckpointStore` and a `CheckpointStorage`, and brings its own leases."""

    def __init__(self, database: Database, namespace: str = "default", key: GivenKeys = None) -> None:
        super().__init__(database, namespace)
        database.keyring = database.keyring or Keyring(read_keys(key, self.namespace), self.namespace, database.label)
        self.journal = SqlJournal(database, namespace)
        self.leases = SqlLeaseManager(database, namespace)

    async def append(
        self, checkpoint: WorkflowCheckpoint, *, expected_sequence: int | None = None
    ) -> WorkflowCheckpoint:
        document = as_document(checkpoint)

        async def append(tx: Transaction) -> None:
            head = await journal.lock_head(tx, self.namespace, checkpoint.run_id)
            if tx.repeated and await self._holds(tx, document):
                return
            latest = head[0] if head else None
            follows = 0 if latest is None else latest + 1
            if expected_sequence != latest or checkpoint.sequence != follows:
                raise _conflict(
                    document,
                    f"it needs sequence={follows} and expected_sequence={latest}, "
                    f"not {checkpoint.sequence} and {expected_sequence}",
                )
            await write_document(tx, self.namespace, document)

        await self.journal.attachments.storing(lambda: self.database.write(append))
        return deserialize_workflow_checkpoint(document)

    async def save(self, checkpoint: WorkflowCheckpoint) -> str:
        """Add a checkpoint after its run's latest, gaps allowed. Saving the same one again changes nothing."""
        document = as_document(checkpoint)

        async def save(tx: Transaction) -> None:
            await tx.lock(f"run {self.namespace} {checkpoint.run_id}")
            await journal.lock_head(tx, self.namespace, checkpoint.run_id)
            if await self._holds(tx, document):
                return
            if await leases.is_owned(tx, self.namespace, checkpoint.run_id):
                raise _conflict(document, "the run has a live owner")
            await write_document(tx, self.namespace, document)

        await self.journal.attachments.storing(lambda: self.database.write(save))
        return checkpoint.checkpoint_id

    async def _holds(self, tx: Transaction, document: JsonObject) -> bool:
        stored = await _read_checkpoint(tx, self.namespace, document["checkpoint_id"])
        return stored is not None and fingerprint(serialize_workflow_checkpoint(stored)) == fingerprint(document)

    async def load_latest(self, run_id: str) -> WorkflowCheckpoint | None:
        with contextlib.suppress(WorkflowRunNotFoundError):
            return (await self.journal.log(run_id)).replay().checkpoint()
        return None

    async def load_checkpoint(self, checkpoint_id: str) -> WorkflowCheckpoint | None:
        check_name(checkpoint_id, "checkpoint_id")
        return await self.database.read(
            lambda tx: _read_checkpoint(tx, self.namespace, checkpoint_id, self.journal.attachments)
        )

    load = load_checkpoint

    async def find_by_idempotency_key(self, idempotency_key: str) -> WorkflowCheckpoint | None:
        run_id = await self.journal.find(idempotency_key)
        return await self.load_latest(run_id) if run_id else None

    async def list_checkpoints(self, run_id: str) -> builtins.list[WorkflowCheckpoint]:
        return [checkpoint for _, checkpoint in await self._positioned(run_id)]

    async def list(self, workflow_id: str | None = None) -> builtins.list[WorkflowCheckpoint]:
        """The checkpoints of one run id or one workflow name, or all, in the order of their saving."""
        sql, args = "SELECT run_id FROM waypost_runs WHERE namespace = $1", [self.namespace]
        if workflow_id is not None:
            sql = f"{sql} AND run_id = $2 UNION {sql} AND workflow_name = $2"
            args.append(check_name(workflow_id, "workflow_id"))
        rows = await self.database.read(lambda tx: tx.rows(sql, *args))
        found = [each for row in rows for each in await self._positioned(row[0])]
        return [checkpoint for _, checkpoint in sorted(found, key=lambda each: each[0])]

    async def _positioned(self, run_id: str) -> builtins.list[tuple[int, WorkflowCheckpoint]]:
        with contextlib.suppress(WorkflowRunNotFoundError):
            log = await self.journal.log(run_id, whole=True)
            positions = []

            def steps() -> Iterator[tuple[Change, Replay]]:
                for entry, change, replay in log.steps():
                    positions.append(entry.position)
                    yield change, replay

            found = checkpoints(steps())
            return builtins.list(zip(positions, found, strict=True))
        return []

    async def checkpoint_before(self, run_id: str, step: str) -> WorkflowCheckpoint:
        """The last checkpoint at which the step at this path had not begun. A fork from it runs the step."""
        log = await self.journal.log(run_id, whole=True)
        starts = _moves(log, step, {transitions.STEP_START}, "has not begun")
        return _checkpoint_at(log, max(starts[0] - 1, 0))

    async def checkpoint_after(self, run_id: str, step: str) -> WorkflowCheckpoint:
        """The checkpoint at which the step at this path ended. A fork from it keeps the step's result."""
        log = await self.journal.log(run_id, whole=True)
        return _checkpoint_at(log, _moves(log, step, _ENDINGS, "has not ended")[-1])

    async def delete(self, checkpoint_id: str) -> bool:
        """Delete one checkpoint, and leave every other readable. Return whether it existed."""
        check_name(checkpoint_id, "checkpoint_id")
        delete = ever_true(lambda tx: retention.delete_checkpoint(tx, self.namespace, checkpoint_id))
        if deleted := await self.database.write(delete):
            await Remover(self.database, self.namespace).finish()
        return deleted


def as_document(checkpoint: WorkflowCheckpoint) -> dict[str, Any]:
    """A checkpoint's JSON form, checked for what the indexed columns can hold."""
    document = serialize_workflow_checkpoint(checkpoint)
    for name in (
        "checkpoint_id",
        "run_id",
        "workflow_name",
        "definition_digest",
        "idempotency_key",
        "forked_from_run_id",
    ):
        if document[name] is not None:
            check_name(document[name], f"A checkpoint's {name}")
    for name in ("created_at_ms", "updated_at_ms"):
        check_count(document[name] or 0, f"A checkpoint's {name}", least=0)
    for interrupt in checkpoint.pending_interrupts:
        check_name(interrupt.interrupt_id, "An interrupt's id")
    return document


async def write_document(tx: Transaction, namespace: str, document: JsonObject) -> None:
    """Make a whole checkpoint the run's latest, storing only how it differs from the one before."""
    await remains.sweep_all(tx, namespace)
    await tx.lock(f"checkpoint {namespace} {document['checkpoint_id']}")
    if await _read_checkpoint(tx, namespace, document["checkpoint_id"]):
        raise _conflict(document, "another checkpoint has its id")
    log = await fetch_log(tx, namespace, document["run_id"])
    replay = log.replay() if log else Replay()
    previous = replay.sequence
    if log:
        before = replay.document()
        if before["status"] in FINISHED:
            raise _conflict(document, f"the run is {before['status']}")
        if document["sequence"] <= previous:
            raise _conflict(document, f"the run is already at sequence {previous}")
        for name in ("workflow_name", "idempotency_key"):
            if before[name] != document[name]:
                raise _conflict(document, f"the run's {name} is {before[name]!r}, not {document[name]!r}")
    change = replay.change_to(document)
    replay.apply(change)
    run = replay.run()
    run.log_bytes = log.size if log else 0
    commit = Commit.of(run, [change], previous=previous, replay=replay)
    commit.checkpoint_id, commit.queues, commit.copied = document["checkpoint_id"], True, True
    await journal.write_commit(tx, namespace, commit)
    if run.status == "failed" and (retry := await journal.retry_of(tx, namespace, run.run_id)):
        await journal.remember_retry(tx, namespace, run.run_id, retry)  # The retry was copied here first.


async def _read_checkpoint(
    tx: Transaction, namespace: str, checkpoint_id: str, source: Source | None = None
) -> WorkflowCheckpoint | None:
    found = await locate(tx, namespace, checkpoint_id)
    if found and (log := await fetch_log(tx, namespace, found[0], whole=True, source=source)):
        for _, change, replay in log.steps():
            if change.sequence == found[1]:
                return replay.checkpoint()
    return None


def _moves(log: Log, step: str, kinds: Collection[str], otherwise: str) -> list[int]:
    """The places in the log of the step's transitions of these kinds."""
    check_name(step, "A step's path")
    with log.reading():
        changes = itertools.chain.from_iterable(each for _, each in log.changes())
        paths = {index: change.path or "" for index, change in enumerate(changes) if change.type in kinds}
    if found := [index for index, path in paths.items() if path == step]:
        return found
    alike = next((path for path in reversed(paths.values()) if static(path) == static(step)), None)
    advice = f"Name one of its laps, visits or items, such as {alike!r}." if alike else "Check its path."
    raise WorkflowRunNotFoundError(f"Step {step!r} {otherwise} in the history of run {log.run_id}. {advice}")


def _checkpoint_at(log: Log, index: int) -> WorkflowCheckpoint:
    return next(itertools.islice(log.steps(), index, None))[2].checkpoint()


def _conflict(document: JsonObject, reason: str) -> WorkflowConflictError:
    message = f"Checkpoint {document['checkpoint_id']} cannot be added to run {document['run_id']}: {reason}."
    return WorkflowConflictError(message, run_id=document["run_id"])
