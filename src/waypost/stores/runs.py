"""The journal as the runtime uses it: whole runs out, commits in."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Collection
from typing import Protocol

import msgspec

from waypost.definition.shape import Shape
from waypost.errors import WorkflowConflictError, WorkflowRunNotFoundError, WorkflowStoreError
from waypost.history.checkpoint import FINISHED
from waypost.history.format import Change
from waypost.history.records import Header
from waypost.history.run import Run
from waypost.history.values import check_name
from waypost.stores import family, journal
from waypost.stores.attachments import StoredAttachments
from waypost.stores.commit import Commit
from waypost.stores.database import Database, Operation, Transaction
from waypost.stores.log import Log, fetch_log, locate
from waypost.stores.questions import fetch_question
from waypost.stores.recent import Heritage, Line, Recent
from waypost.stores.stopped_turns import stopped_turns
from waypost.threads import in_background

# Applies changes to the run that it is given, and returns them. It may be called again, or on another thread.
Decision = Callable[[Run], list[Change]]


class Journal(Protocol):
    @property
    def recall(self) -> Callable[[str, int], Run] | None:
        """Reads a whole run as it was at a sequence, and blocks meanwhile. Without it, no run may shed anything."""

    async def load(self, run_id: str) -> Run:
        """The whole run. Raises `WorkflowRunNotFoundError`."""

    async def load_working(self, run_id: str) -> Run:
        """As much of it as continuing it takes, at a cost that does not grow with its spent laps and visits."""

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

    async def thread_state(self, header: Header) -> Heritage | None:
        """What the thread's last completed run has left."""


def no_such_run(run_id: str, store: object) -> WorkflowRunNotFoundError:
    return WorkflowRunNotFoundError(f"There is no run {run_id!r} in {store}. Check the id and the store.")


def no_such_checkpoint(checkpoint_id: str) -> WorkflowRunNotFoundError:
    return WorkflowRunNotFoundError(f"There is no checkpoint {checkpoint_id!r}. List the run's to see their ids.")


class SqlJournal:
    def __init__(self, database: Database, namespace: str) -> None:
        self.database = database
        self.namespace = namespace
        self.attachments = StoredAttachments(database, namespace)
        self.recall = self._recall if database.any_loop else None
        self._recent = Recent(database, namespace, self.attachments, shed_too=database.any_loop)
        self._stored_shapes: set[str] = set()

    async def log(self, run_id: str, *, whole: bool = False) -> Log:
        check_name(run_id, "run_id")
        log = await self.database.read(
            lambda tx: fetch_log(tx, self.namespace, run_id, whole=whole, source=self.attachments)
        )
        if log is None:
            raise no_such_run(run_id, self.database.label)
        return log

    async def load(self, run_id: str) -> Run:
        return (await self.log(run_id)).run()

    async def load_working(self, run_id: str) -> Run:
        if (run := await self._recent.load(check_name(run_id, "run_id"))) is None:
            raise no_such_run(run_id, self.database.label)
        run.recall = self.recall
        return run

    def _recall(self, run_id: str, sequence: int) -> Run:
        """An owner may be ahead of the store, and then gets the run as it is stored."""
        with contextlib.suppress(WorkflowRunNotFoundError):
            log = in_background(self.log(run_id, whole=True)).result()
            for _, change, replay in log.steps():
                if change.sequence == min(sequence, log.head):
                    return replay.run()
        raise WorkflowRunNotFoundError(
            f"Run {run_id} is long, so its result reads the earlier steps from the store, and they have been deleted."
        )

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
        if commit.status in FINISHED:
            self._recent.forget(commit.run_id)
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
        async def lock(tx: Transaction) -> None:
            if run.header.tie:
                await family.lock_waiters(tx, self.namespace, [run.run_id])
            if run.header.thread_id is not None:
                await journal.lock_thread(tx, self.namespace, run.header.thread_id)

        async def fetch(tx: Transaction) -> Run | None:
            log = await fetch_log(tx, self.namespace, run.run_id, after=run, source=self.attachments)
            return log.run(run) if log else None

        if (latest := await self._amend(run.run_id, fetch, decide, lock)) is None:
            raise no_such_run(run.run_id, self.database.label)
        return latest

    async def amend_question(self, run_id: str, interrupt_id: str, decide: Decision) -> bool:
        """Like `amend`, but `decide` sees nothing of the run except this open question. False if that will not do."""
        fetch = functools.partial(fetch_question, namespace=self.namespace, run_id=run_id, interrupt_id=interrupt_id)
        return bool(await self.database.read(fetch) and await self._amend(run_id, fetch, decide))

    async def _amend(
        self, run_id: str, fetch: Operation[Run | None], decide: Decision, lock_first: Operation[None] | None = None
    ) -> Run | None:
        tried: list[tuple[Run, Commit]] = []

        async def amend(tx: Transaction) -> Run | None:
            if lock_first:
                await lock_first(tx)
            for after, commit in tried:
                if await journal.has_landed(tx, self.namespace, commit):
                    return after
            await journal.lock_head(tx, self.namespace, run_id)
            if (latest := await fetch(tx)) and (changes := decide(latest)):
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

    async def thread_state(self, header: Header) -> Heritage | None:
        thread_id = header.thread_id or ""

        async def fetch(tx: Transaction) -> Line | None:
            first = await journal.first_unfinished(tx, self.namespace, thread_id)
            if first not in (None, header.run_id):
                raise journal.thread_is_busy(header, first or "")
            last = await last_completed(tx, self.namespace, thread_id)
            return await self._recent.fetch_line(tx, thread_id, last) if last else None

        line = await self.database.read(fetch)
        return self._recent.heritage(line) if line else None


async def last_completed(tx: Transaction, namespace: str, thread_id: str) -> str | None:
    sql = """SELECT run_id FROM waypost_runs WHERE namespace = $1 AND thread_id = $2 AND status = 'completed'
             ORDER BY position DESC LIMIT 1"""
    return next((row[0] for row in await tx.rows(sql, namespace, thread_id)), None)
