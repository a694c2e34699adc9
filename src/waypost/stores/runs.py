"""The journal as the runtime uses it: whole runs out, commits in."""

from collections.abc import Awaitable, Callable, Collection
from typing import Protocol

import msgspec

from waypost.definition.shape import Shape
from waypost.errors import WorkflowConflictError, WorkflowRunNotFoundError, WorkflowStoreError
from waypost.history.format import Change
from waypost.history.records import Header
from waypost.history.run import Run
from waypost.history.values import JsonObject, check_name
from waypost.stores import family, journal
from waypost.stores.attachments import StoredAttachments
from waypost.stores.commit import Commit
from waypost.stores.database import Database, Transaction
from waypost.stores.log import Log, fetch_log, locate
from waypost.stores.stopped_turns import stopped_turns

_THREAD_FLOOR_BYTES = 16 * 1024
_THREAD_GAIN = 6

# Applies changes to the run that it is given, and returns them. It may be called again, or on another thread.
Decision = Callable[[Run], list[Change]]


class Journal(Protocol):
    async def load(self, run_id: str, known: Run | None = None) -> Run:
        """Given an earlier load as `known`, only what came after is read. Raises `WorkflowRunNotFoundError`."""

    async def load_at(self, checkpoint_id: str) -> Run: ...

    async def find(self, idempotency_key: str) -> str | None: ...

    def commit(self, commit: Commit) -> Awaitable[None]:
        """Raises `Outdated`, `KeyTaken` or `WorkflowLeaseLostError`, and then has stored nothing."""

    async def amend(self, run: Run, decide: Decision) -> Run:
        """Without the lease, add changes that are decided on the very latest state. Return the run after them."""

    async def sequences(self, run_ids: Collection[str]) -> dict[str, int]: ...

    async def shape(self, digest: str) -> Shape | None: ...

    async def define(self, digest: str, shape: Shape) -> None: ...

    async def check_thread_unmoved(self, header: Header) -> None:
        """Raise if a later run of the thread has completed."""

    async def stopped_turns(self, header: Header) -> list[str]:
        """The thread's runs that failed or were cancelled since the last that completed, newest first."""

    async def thread_state(self, header: Header) -> tuple[str | None, JsonObject]:
        """The id and the state of the thread's last completed run.

        The new run refers to that id instead of storing the state again. It is None when following such references
        has become much slower than reading a copy.
        """


def no_such_run(run_id: str, store: object) -> WorkflowRunNotFoundError:
    return WorkflowRunNotFoundError(f"There is no run {run_id!r} in {store}. Check the id and the store.")


def no_such_checkpoint(checkpoint_id: str) -> WorkflowRunNotFoundError:
    return WorkflowRunNotFoundError(f"There is no checkpoint {checkpoint_id!r}. List the run's to see their ids.")


class SqlJournal:
    def __init__(self, database: Database, namespace: str) -> None:
        self.database = database
        self.namespace = namespace
        self.attachments = StoredAttachments(database, namespace)
        self._stored_shapes: set[str] = set()

    async def log(self, run_id: str, *, after: Run | None = None, whole: bool = False) -> Log:
        check_name(run_id, "run_id")
        log = await self.database.read(
            lambda tx: fetch_log(tx, self.namespace, run_id, after=after, whole=whole, source=self.attachments)
        )
        if log is None:
            raise no_such_run(run_id, self.database.label)
        return log

    async def load(self, run_id: str, known: Run | None = None) -> Run:
        return (await self.log(run_id, after=known)).run(known)

    async def load_at(self, checkpoint_id: str) -> Run:
        check_name(checkpoint_id, "checkpoint_id")
        if found := await self.database.read(lambda tx: locate(tx, self.namespace, checkpoint_id)):
            for _, change, replay in (await self.log(found[0], whole=True)).steps():
                if change.sequence == found[1]:
                    return replay.run()
        raise no_such_checkpoint(checkpoint_id)

    async def find(self, idempotency_key: str) -> str | None:
        check_name(idempotency_key, "idempotency_key")
        return await self.database.read(lambda tx: journal.run_with_key(tx, self.namespace, idempotency_key))

    def commit(self, commit: Commit) -> Awaitable[None]:
        if commit.definition and commit.definition[0] in self._stored_shapes:
            commit.definition = None
        if commit.definition or commit.attachments:
            return self._commit_with_extras(commit)
        return self.database.commit(self.namespace, commit)

    async def _commit_with_extras(self, commit: Commit) -> None:
        await self.attachments.storing(lambda: self.database.commit(self.namespace, commit))
        self.attachments.adopt(commit.attachments)
        if commit.definition:
            self._stored_shapes.add(commit.header.definition_digest)

    async def amend(self, run: Run, decide: Decision) -> Run:
        tried: list[tuple[Run, Commit]] = []

        async def amend(tx: Transaction) -> Run:
            if run.header.tie:
                await family.lock_waiters(tx, self.namespace, [run.run_id])
            if run.header.thread_id is not None:
                await journal.lock_thread(tx, self.namespace, run.header.thread_id)
            for after, commit in tried:
                if await journal.has_landed(tx, self.namespace, commit):
                    return after
            await journal.lock_head(tx, self.namespace, run.run_id)
            log = await fetch_log(tx, self.namespace, run.run_id, after=run, source=self.attachments)
            if log is None:
                raise no_such_run(run.run_id, self.database.label)
            latest = log.run(run)
            if changes := decide(latest):
                tried.append((latest, Commit.of(latest, changes)))
                await journal.write_commit(tx, self.namespace, tried[-1][1])
            return latest

        latest = await self.attachments.storing(lambda: self.database.write(amend))
        for after, commit in tried:
            if after is latest:
                self.attachments.adopt(commit.attachments)
        return latest

    async def sequences(self, run_ids: Collection[str]) -> dict[str, int]:
        sql = "SELECT run_id, sequence FROM waypost_runs WHERE namespace = $1 AND run_id = ANY($2)"
        rows = await self.database.read(lambda tx: tx.rows(sql, self.namespace, tx.array(run_ids)))
        return {row[0]: row[1] for row in rows}

    async def shape(self, digest: str) -> Shape | None:
        sql = "SELECT shape FROM waypost_definitions WHERE namespace = $1 AND digest = $2"

        async def read(tx: Transaction) -> Shape | None:
            for (blob,) in await tx.rows(sql, self.namespace, digest):
                try:
                    return msgspec.json.decode(tx.sealer.open(blob, "waypost_definitions", digest), type=Shape)
                except (ValueError, msgspec.DecodeError) as error:
                    raise WorkflowStoreError(f"The definition {digest} is damaged in the store: {error}") from None
            return None

        return await self.database.read(read)

    async def define(self, digest: str, shape: Shape) -> None:
        await self.database.write(lambda tx: journal.write_definition(tx, self.namespace, digest, shape))

    async def check_thread_unmoved(self, header: Header) -> None:
        sql = """SELECT run_id FROM waypost_runs WHERE namespace = $1 AND thread_id = $2 AND status = 'completed'
                 AND position > (SELECT position FROM waypost_runs WHERE namespace = $1 AND run_id = $3) LIMIT 1"""
        for row in await self.database.read(lambda tx: tx.rows(sql, self.namespace, header.thread_id, header.run_id)):
            raise WorkflowConflictError(
                f"Thread {header.thread_id!r} has moved on with run {row[0]}, whose turn a retry of "
                f"{header.run_id} would overwrite. Start a new run on the thread.",
                run_id=row[0],
            )

    async def stopped_turns(self, header: Header) -> list[str]:
        return await self.database.read(lambda tx: stopped_turns(tx, self.namespace, header))

    async def thread_state(self, header: Header) -> tuple[str | None, JsonObject]:
        thread_id = header.thread_id or ""

        async def fetch(tx: Transaction) -> Log | None:
            first = await journal.first_unfinished(tx, self.namespace, thread_id)
            if first not in (None, header.run_id):
                raise journal.thread_is_busy(header, first or "")
            last = await last_completed(tx, self.namespace, thread_id)
            return await fetch_log(tx, self.namespace, last, whole=True, source=self.attachments) if last else None

        log = await self.database.read(fetch)
        if log is None:
            return None, {}
        state = log.run().state
        replayed = sum(each.size for each in (log, *log.ancestors))
        worth_storing = replayed > _THREAD_FLOOR_BYTES + _THREAD_GAIN * len(msgspec.json.encode(state))
        return None if worth_storing else log.run_id, state


async def last_completed(tx: Transaction, namespace: str, thread_id: str) -> str | None:
    sql = """SELECT run_id FROM waypost_runs WHERE namespace = $1 AND thread_id = $2 AND status = 'completed'
             ORDER BY position DESC LIMIT 1"""
    return next((row[0] for row in await tx.rows(sql, namespace, thread_id)), None)
